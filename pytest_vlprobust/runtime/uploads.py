"""Images that reach the model through the user's `pipeline`. The attacker changes the upload, at its own size."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from threading import Lock
from typing import Any, cast
from weakref import proxy

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from pytest_vlprobust.data import Dataset
from pytest_vlprobust.data.images import image_size, open_image
from pytest_vlprobust.errors import InconclusiveError, InputError, first_line, no_verdict
from pytest_vlprobust.runtime.fingerprints import digest
from pytest_vlprobust.runtime.model_input_images import Pixels, input_size, to_levels
from pytest_vlprobust.runtime.preprocessing_geometry import Axis, measure_axes
from pytest_vlprobust.runtime.runner import Runner
from pytest_vlprobust.runtime.upload_stand_in import StandIn, fit_stand_in
from pytest_vlprobust.runtime.whole_images import WholeImages
from pytest_vlprobust.units import LEVELS

Pipeline = Callable[[Image.Image], Image.Image]

# A search holds some 25 float copies of an image, so a larger one is changed in blocks of several pixels.
PIXELS_SEARCHED = 1_000_000
BLOCKS_FOR_A_MODEL_PIXEL = 3
MOST_PIXELS_WITHOUT_BLOCKS = 4_000_000
REPEATS = 8
LEAST_AGREEMENT = 0.6
RANDOM = (
    "the pipeline gives another image each time, so no attack on it can be repeated. Fix its randomness for the test"
)
UNFOLLOWED = (
    "the search cannot follow the pipeline, so its gradients are only a guess. It follows resizing, fixed crops, "
    'padding, flips, filters and compression. To look further, use attack="square"'
)


def pixels_for(model: Any, data: Dataset, device: torch.device, pipeline: Pipeline | None, whole: bool) -> Pixels:
    if pipeline is not None:
        return Uploads(model, data, device, pipeline)
    return (WholeImages if whole else Pixels)(model, data, device)


class Uploads(Pixels):
    vary_in_size = True

    def __init__(self, model: Any, data: Dataset, device: torch.device, pipeline: Pipeline) -> None:
        super().__init__(model, data, device)
        self._pipeline, self._one_at_a_time = pipeline, Lock()  # It may write to a file of a fixed name.
        self._axes: dict[tuple[int, int], tuple[Axis, Axis] | None] = {}
        self._current: _Upload | None = None
        first = open_image(data[0].image)
        if len({digest(self.serve(first)) for _ in range(REPEATS)}) > 1:
            raise InconclusiveError(no_verdict(RANDOM))

    def batch_key(self, position: int) -> None:
        return None

    def serve(self, image: Image.Image) -> Tensor:
        with self._one_at_a_time:
            try:
                served = self._pipeline(image.copy())
                if isinstance(served, Image.Image):
                    served.load()
            except Exception as error:
                raise InputError(
                    f"the pipeline raised {type(error).__name__} on an RGB image of {image.width} x {image.height}: "
                    f"{first_line(error)}"
                ) from error
        if not isinstance(served, Image.Image) or not all(served.size):
            got = "an empty one" if isinstance(served, Image.Image) else type(served).__name__
            raise InputError(f"the pipeline must return a PIL image, and returned {got}.")
        return super().serve(served if served.mode == "RGB" else open_image(served))

    def axes(self, size: tuple[int, int]) -> tuple[Axis, Axis] | None:
        if size not in self._axes:
            self._axes[size] = measure_axes(self.serve, size)
        return self._axes[size]

    def _upload(self, position: int) -> _Upload:
        if self._current is None or self._current.position != position:
            self._current = _Upload(self, position)
        return self._current

    def original(self, position: int) -> NDArray[Any]:
        return _levels(open_image(self.data[position].image))

    def to_change(self, positions: Sequence[int]) -> Tensor:
        return torch.stack([torch.from_numpy(self._upload(position).whole) for position in positions])

    def to_search(self, positions: Sequence[int], in_blocks: bool) -> Tensor:
        for sample in () if in_blocks else map(self.data.__getitem__, positions):
            if (count := prod(image_size(sample.image))) > MOST_PIXELS_WITHOUT_BLOCKS:
                raise InputError(
                    f"{sample.id!r} has {count:,} pixels. With a pipeline, the limit is "
                    f"{MOST_PIXELS_WITHOUT_BLOCKS:,} for any budget but L-infinity. Use smaller images."
                )
        uploads = map(self._upload, positions)
        return torch.stack([torch.from_numpy(each.coarse if in_blocks else each.whole) for each in uploads])

    def as_witness(self, position: int, changed: NDArray[Any]) -> NDArray[Any]:
        return self._upload(position).spread(changed)

    def served(self, witness: NDArray[Any]) -> Tensor:
        return self.on_device(self.serve(Image.merge("RGB", list(map(Image.fromarray, witness))))[None])

    def in_front_of(self, runner: Runner, position: int) -> Runner:
        upload = self._upload(position)
        upload.is_filtered = True
        return runner.behind(upload.through)

    def switch_gradient(self, position: int) -> bool:
        # A JPEG drops a faint pattern and passes a strong one, so what the probe saw dropped may yet get through.
        upload = self._upload(position)
        was_filtered, upload.is_filtered = upload.is_filtered, False
        return was_filtered

    def doubt(self, position: int) -> str | None:
        return self._upload(position).doubt()


def _levels(image: Image.Image) -> NDArray[Any]:
    return np.stack([np.asarray(band) for band in image.split()])


class _Upload:
    """One image, and the way from a changed copy of it to the model's pixels."""

    def __init__(self, uploads: Uploads, position: int) -> None:
        self.uploads = cast(Uploads, proxy(uploads))
        self.position = position
        self._image = open_image(uploads.data[position].image)
        self.whole = _levels(self._image)
        self.is_filtered = True
        """Whether gradients come back through the stand-in's filter as well as its resizing."""
        self._last_served: dict[str, Tensor] = {}
        self._stand_ins: dict[bool, tuple[StandIn, float]] = {}

    @cached_property
    def _blocks(self) -> list[NDArray[Any]]:
        """Down and across, the lengths of the blocks. They line up with the model's pixels, so little is lost."""
        sides = list(zip(self.whole.shape[1:], input_size(self.uploads.model), strict=True))
        axes = self.uploads.axes(self._image.size) or [Axis(0, length / count, count) for length, count in sides]
        lengths = []
        for axis, (length, count) in zip(axes, sides, strict=True):
            edges = np.linspace(0, count, count * BLOCKS_FOR_A_MODEL_PIXEL + 1) * axis.step + axis.start
            lengths.append(np.diff(np.unique([0, *edges.round().clip(0, length).astype(int), length])))
        return lengths

    @cached_property
    def coarse(self) -> NDArray[Any]:
        """The mean of each block."""
        if prod(self._image.size) <= PIXELS_SEARCHED:
            return self.whole
        sums = self.whole
        for axis, blocks in enumerate(self._blocks, 1):
            sums = np.add.reduceat(sums, blocks.cumsum() - blocks, axis, np.uint32)
        means: NDArray[Any] = np.rint(sums / np.outer(*self._blocks)).astype(np.uint8)
        return means

    def spread(self, changed: NDArray[Any]) -> NDArray[Any]:
        """The upload in which each pixel has moved as its block did."""
        if changed.shape == self.whole.shape:
            return changed
        moved = (changed.astype(np.int16) - self.coarse).repeat(self._blocks[1], 2).repeat(self._blocks[0], 1)
        moved += self.whole
        spread: NDArray[Any] = moved.clip(0, LEVELS, out=moved).astype(np.uint8)
        return spread

    def _real(self, images: Tensor) -> Tensor:
        """The search, the judge and a surrogate ask about the same images in turn, so the last ones are kept."""
        levels, before = to_levels(images.detach().clamp(0, 1)).cpu(), self._last_served
        keys = list(map(digest, levels))
        self._last_served = {
            key: before[key] if key in before else self.uploads.served(self.spread(image.numpy()))
            for key, image in zip(keys, levels, strict=True)
        }
        return torch.cat([self._last_served[key] for key in keys])

    def through(self, images: Tensor) -> Tensor:
        """The real steps forward, and the stand-in backward."""
        real = self._real(images)
        if not (images.requires_grad and torch.is_grad_enabled()):
            return real
        stand_in, _ = self._stand_in(images.shape[2:] != self.whole.shape[1:])
        smooth = stand_in(images) if self.is_filtered else stand_in.resized(images)
        return real + (smooth - smooth.detach())

    def _stand_in(self, in_blocks: bool) -> tuple[StandIn, float]:
        """With how well it predicts the real steps."""
        if in_blocks not in self._stand_ins:
            if (axes := self.uploads.axes(self._image.size)) is None:
                raise InconclusiveError(no_verdict(UNFOLLOWED))
            levels = self.coarse if in_blocks else self.whole
            blocks = self._blocks if in_blocks else [np.ones(length, int) for length in levels.shape[1:]]
            image = self.uploads.on_device(torch.from_numpy(levels)[None])
            with torch.no_grad():
                self._stand_ins[in_blocks] = fit_stand_in(self._real, image, axes, blocks)
        return self._stand_ins[in_blocks]

    def doubt(self) -> str | None:
        if not self.uploads.serve(self._image).equal(self.uploads.levels([self.position])[0]):
            return RANDOM
        return UNFOLLOWED if any(agreement < LEAST_AGREEMENT for _, agreement in self._stand_ins.values()) else None
