"""A transformers image processor, split where an attack changes the pixels: after resizing, before normalising."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.units import LEVELS


class ProcessorSteps:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        wide, tall = self._run(Image.new("RGB", (48, 32))), self._run(Image.new("RGB", (32, 64)))
        if wide.shape != tall.shape:
            raise InputError(
                "the image processor gives images of varying size, and a gate needs one size. "
                "Give it a `size` with a height and a width, or turn on `do_center_crop`."
            )
        self.size: tuple[int, int] = wide.shape[1], wide.shape[2]
        # Some processors shift or divide once more than their mean and deviation say, as ALIGN's does.
        squares = (self._run(Image.new("RGB", (32, 32), colour)) for colour in ("black", "white"))
        low, high = (each[:, self.size[0] // 2, self.size[1] // 2] for each in squares)
        measured = torch.stack([-low, torch.ones_like(low)]) / (high - low)
        # The stated figures are exact to the last bit, where they tell the whole story.
        stated = self._stated_statistics()
        self.mean, self.std = (stated if torch.allclose(stated, measured, atol=1e-5) else measured).tolist()

    def _run(self, image: Image.Image) -> Tensor:
        pixels: Tensor = self.processor(image, return_tensors="pt")["pixel_values"][0]
        if pixels.dim() != 3 or len(pixels) != 3:
            raise InputError("the image processor cuts an image into tiles or patches, and a gate needs it whole.")
        return pixels.float()

    def _stated_statistics(self) -> Tensor:
        processor = self.processor
        white = LEVELS * (processor.rescale_factor if processor.do_rescale else 1)
        figures = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        return torch.stack([torch.tensor(each, dtype=torch.float32).expand(3) / white for each in figures])

    def resized(self, image: Image.Image) -> Tensor:
        """3 x H x W in [0, 1], on the 8-bit grid."""
        normalised = self._run(image if image.mode == "RGB" else image.convert("RGB"))
        mean, std = normalised.new_tensor([self.mean, self.std])[..., None, None]
        levels: Tensor = ((normalised * std + mean) * LEVELS).round().clamp(0, LEVELS)
        return levels.contiguous() / LEVELS
