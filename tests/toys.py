"""Models small enough to reason about exactly."""

import torch
from PIL import Image
from torch import nn

from pytest_vlprobust import Dataset, Sample

SIZE = 16


def photo(number):
    levels = torch.randint(40, 216, (SIZE, SIZE, 3), generator=torch.Generator().manual_seed(number))
    return Image.fromarray(levels.byte().numpy())


def pixels(number):
    return torch.tensor(list(photo(number).tobytes())).view(SIZE, SIZE, 3).permute(2, 0, 1) / 255


def data(count=12, captions=1):
    return Dataset(
        [
            Sample(
                f"toy{n}",
                photo(n),
                tuple(f"{'the ' * extra}picture of item {n}" for extra in range(captions)),
                label=str(n),
            )
            for n in range(count)
        ],
        templates=("{}",),
    )


class Linear(nn.Module):
    """A linear image encoder. A text that ends in a number means that photo, blurred by `noise`."""

    image_size = SIZE

    def __init__(self, noise=1.0, width=24, count=64):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.layer = nn.utils.skip_init(nn.Linear, 3 * SIZE**2, width, bias=False)
        self.layer.weight.data = torch.randn(width, 3 * SIZE**2, generator=generator) / 5
        seen = self.layer(torch.stack([pixels(number) for number in range(count)]).flatten(1) - 0.5).detach()
        self.register_buffer("meanings", seen + noise * torch.randn(seen.shape, generator=generator))

    def encode_image(self, images):
        return self.layer(images.flatten(1) - 0.5)

    def encode_text(self, texts):
        last_words = [text.rpartition(" ")[2] for text in texts]
        return self.meanings[[int(word) if word.isdigit() else -1 for word in last_words]]


class Counting(Linear):
    images = 0

    def encode_image(self, images):
        self.images += len(images)
        return super().encode_image(images)


def boundaries(model, count, number):
    """For each other photo's text: a photo's lead over it, which is linear in the pixels, and its gradient."""
    texts = nn.functional.normalize(model.meanings[:count]).double()
    normals = (texts[number] - texts[torch.arange(count) != number]) @ model.layer.weight.detach().double()
    return normals @ (pixels(number).flatten().double() - 0.5), normals


def exact_radii(model, count, dual_norm=1):
    """For each photo, the least change that lets another photo's text tie with its own. In L-infinity by default."""
    found = (boundaries(model, count, number) for number in range(count))
    return [(leads / normals.norm(dual_norm, dim=1)).min().item() for leads, normals in found]


CELLS = 16
GREY = 120


def cell_lead(cell):
    return 16 + cell


def cell_levels(cell):
    levels = torch.full((3, SIZE, SIZE), GREY)
    levels[:, cell // 4 * 4 :, cell % 4 * 4 :][:, :4, :4] += cell_lead(cell)
    return levels


def cells_data():
    images = [Image.fromarray(cell_levels(cell).permute(1, 2, 0).byte().numpy()) for cell in range(CELLS)]
    return Dataset([Sample(str(cell), image, (f"cell {cell}",)) for cell, image in enumerate(images)])


def unchanged(values):
    return values


class Cells(nn.Module):
    """Names the brightest of 16 cells, so a TR query's radius is half of its cell's lead.

    It also responds to a checkerboard, which no clean image has. A `fragility` over 1 divides the radius by that much.
    """

    image_size = SIZE

    def __init__(self, fragility=0, front=unchanged, hide=unchanged, back=unchanged):
        super().__init__()
        self.front, self.hide, self.back = front, hide, back
        self.register_buffer("board", 1.0 - 2 * ((torch.arange(SIZE)[:, None] + torch.arange(SIZE)) % 2))
        self.fragility = nn.Parameter(torch.tensor(float(fragility)))

    def encode_image(self, images):
        levels = self.front(255 * images - GREY)
        responses = (levels + self.fragility * self.board * self.hide(levels)).mean(1, keepdim=True)
        return nn.functional.pad(self.back(nn.functional.avg_pool2d(responses, 4).flatten(1) / 255), (0, 1), value=1)

    def encode_text(self, texts):
        cells = [int(text.split()[-1]) if text.startswith("cell ") else CELLS for text in texts]
        return torch.eye(CELLS + 1, device=self.board.device)[cells]

    def breaks_at(self, cell, levels):
        """Whether a checkerboard of this size, one way up on the cell and the other way elsewhere, misleads it."""
        clean = cell_levels(cell)
        attacked = clean + levels * self.board * torch.where(clean > GREY, -1, 1)
        return self.encode_image(attacked[None] / 255)[0, :CELLS].argmax() != cell


class Exported:
    """A toy as a runtime other than torch would serve it: arrays out, and no gradient."""

    image_size = SIZE

    def __init__(self, model, flaw=unchanged):
        self._model, self._flaw = model, flaw

    def encode_image(self, images):
        return self._model.encode_image(torch.from_numpy(self._flaw(images.numpy())).float()).detach().numpy()

    def encode_text(self, texts):
        return self._model.encode_text(texts).numpy()
