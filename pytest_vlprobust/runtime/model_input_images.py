"""A data set's images at the model's size, as 8-bit tensors."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.capabilities import Preprocesses, can
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.data.images import image_size, open_image
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.devices import total_memory
from pytest_vlprobust.runtime.preprocessing_geometry import visible_window
from pytest_vlprobust.runtime.runner import Runner, as_tensor
from pytest_vlprobust.units import LEVELS

SHARE_OF_MEMORY_KEPT = 1 / 64


def input_size(model: Any) -> tuple[int, int]:
    height, width = (model.image_size,) * 2 if isinstance(model.image_size, int) else model.image_size
    return height, width


def to_levels(pixels: Tensor) -> Tensor:
    return (pixels * LEVELS).round().to(torch.uint8)


def levels_of(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_unit_range(image: Tensor) -> Tensor:
    """Float pixels, from either 8-bit levels or float pixels."""
    return image.float() / LEVELS if image.dtype == torch.uint8 else image


def as_pixels(images: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    return to_unit_range(torch.from_numpy(np.stack(images)).to(device))


def resize(pixels: Tensor, size: tuple[int, int], antialias: bool = False) -> Tensor:
    """Bicubic resizing as two matrix products, whose gradient is quick and, on a GPU too, deterministic."""
    rows, columns = (
        resize_matrix(*sides, antialias, pixels.device) for sides in zip(pixels.shape[2:], size, strict=True)
    )
    return (rows @ pixels @ columns.T).clamp(0, 1)


@lru_cache(maxsize=64)
def resize_matrix(before: int, after: int, antialias: bool = False, device: torch.device | None = None) -> Tensor:
    """The after x before matrix of bicubic resizing along one axis."""
    identity = torch.eye(before, dtype=torch.float32)[None, None]
    return functional.interpolate(identity, (after, before), mode="bicubic", antialias=antialias)[0, 0].to(device)


def preprocess(model: Any, image: Image.Image) -> Tensor:
    """3 x H x W levels."""
    height, width = input_size(model)
    if not can(model, Preprocesses):
        return levels_of(image.resize((width, height), Image.Resampling.BICUBIC))
    pixels = as_tensor(model.preprocess(image))
    if not isinstance(pixels, Tensor) or pixels.shape != (3, height, width):
        got = tuple(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
        raise InputError(f"preprocess must return a tensor of 3 x {height} x {width}, and returned {got}.")
    # NumPy, since torch would start its own threads inside each loading thread.
    values = pixels.detach().float().numpy(force=True)
    if not (values.min() >= 0 and values.max() <= 1):
        raise InputError(
            f"preprocess returned values from {values.min():.3g} to {values.max():.3g}, and eps is measured on [0, 1]. "
            "Move the normalisation from preprocess into the model."
        )
    return torch.from_numpy(np.rint(values * LEVELS).astype(np.uint8))


class Pixels:
    """Decodes in parallel, ahead of need, and keeps a bounded number of images.

    Here an attacker changes the model's own pixels. `Uploads` overrides the methods that say so.
    """

    vary_in_size = False
    """Whether each image that is attacked has a size of its own."""

    def __init__(self, model: Any, data: Dataset, device: torch.device) -> None:
        self.model, self.data, self.device = model, data, device
        self._room = self._images_kept()
        self._pool = ThreadPoolExecutor(max(torch.get_num_threads(), 2))
        self._jobs: dict[int, Future[Tensor]] = {}
        self._needed: set[int] = set()
        self._windows: dict[tuple[int, int], tuple[int, int, int, int]] = {}

    def _images_kept(self) -> int:
        return int(SHARE_OF_MEMORY_KEPT * total_memory(self.device)) // (3 * prod(input_size(self.model)))

    def batch_key(self, position: int) -> Hashable:
        """Images may be attacked together if they have the same. With None, an image goes alone."""
        return ()

    def overview(self, positions: Sequence[int]) -> Tensor:
        """`levels`, for a look at images that may not go together."""
        return self.levels(positions)

    def window(self, position: int) -> tuple[int, int, int, int]:
        if (size := image_size(self.data[position].image)) not in self._windows:
            self._windows[size] = visible_window(self.serve, size) if can(self.model, Preprocesses) else (0, 0, *size)
        return self._windows[size]

    def serve(self, image: Image.Image) -> Tensor:
        """The 3 x H x W levels that the model gets."""
        return preprocess(self.model, image)

    def _decode(self, position: int) -> Tensor:
        return self.serve(open_image(self.data[position].image))

    def original(self, position: int) -> NDArray[Any]:
        """The clean image that a witness is a change of, as 3 x H x W levels. Any thread may ask."""
        return self._decode(position).numpy()

    def to_change(self, positions: Sequence[int]) -> Tensor:
        """The levels that a corruption starts from."""
        return self.levels(positions)

    def to_search(self, positions: Sequence[int], in_blocks: bool) -> Tensor:
        """The levels that a search starts from. With `in_blocks`, one may stand for a block of a large image."""
        return self.levels(positions)

    def as_witness(self, position: int, changed: NDArray[Any]) -> NDArray[Any]:
        """From a changed copy of either of those, to the image that the attacker hands in."""
        return changed

    def served(self, witness: NDArray[Any]) -> Tensor:
        """The model's pixels, as 1 x 3 x H x W on the device."""
        return as_pixels([witness], self.device)

    def in_front_of(self, runner: Runner, position: int) -> Runner:
        """A runner that sees changed copies of this image."""
        return runner

    def switch_gradient(self, position: int) -> bool:
        """Carry gradients back to this image in another way from now on. False if there is none left to try."""
        return False

    def doubt(self, position: int) -> str | None:
        """Why a gradient that comes back to this image cannot be trusted, if so."""
        return None

    def prefetch(self, positions: Sequence[int]) -> None:
        """Start on what is needed next. It is kept until the next call, however often it is read."""
        before, self._needed = self._needed, set(positions)
        for position in before - self._needed:
            if position >= self._room and position in self._jobs:
                self._jobs.pop(position).cancel()
        self._start(positions)

    def _start(self, positions: Sequence[int]) -> None:
        for position in positions:
            if position not in self._jobs and position < len(self.data):
                self._jobs[position] = self._pool.submit(self._decode, position)

    def levels(self, positions: Sequence[int]) -> Tensor:
        """B x 3 x H x W, on the CPU."""
        self._start(positions)
        images = [self._jobs[position].result() for position in positions]
        for position in positions:
            if position >= self._room and position not in self._needed:
                self._jobs.pop(position, None)
        batch = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        return torch.stack(images, out=batch)

    def __call__(self, positions: Sequence[int]) -> Tensor:
        """B x 3 x H x W in [0, 1], on the device."""
        return self.on_device(self.levels(positions))

    def on_device(self, levels: Tensor) -> Tensor:
        return to_unit_range(levels.to(self.device, non_blocking=self.device.type == "cuda"))
