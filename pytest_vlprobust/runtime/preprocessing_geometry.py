"""Where on an image each of a model's pixels lies, measured by sending waves through the real preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from math import tau

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pytest_vlprobust.errors import InputError

Serve = Callable[[Image.Image], Tensor]
"""From an image to 3 x H x W levels."""

MIDDLE, AMPLITUDE = 128, 100
# Padding shows none of the wave, and the pixels beside it only part.
LEAST_SHOWN = 0.8
FINE_PERIOD = 32


@dataclass(frozen=True)
class Axis:
    """The model's pixel number n covers the image from `start + n * step` to one step further."""

    start: float
    step: float
    count: int


def measure_axes(serve: Serve, size: tuple[int, int]) -> tuple[Axis, Axis] | None:
    """Down and across, on an image of this size. None unless it is only resized, cut, padded or flipped."""
    across, down = (_measure(serve, size, axis) for axis in (0, 1))
    return (down, across) if across and down else None


def _measure(serve: Serve, size: tuple[int, int], axis: int) -> Axis | None:
    length = size[axis]
    # One slow wave tells the places apart, and a quick one then pins them down.
    centres, period = torch.tensor(length / 2), 1.1 * length
    for _ in range(2):
        waves = [serve(_wave(size, axis, period, turn / 4)).float().mean((0, 1 + axis)) for turn in range(4)]
        seen = torch.complex(waves[0] - waves[2], waves[3] - waves[1])
        shown = (seen.abs() > LEAST_SHOWN * seen.abs().max()).nonzero()[1:-1, 0]
        if len(shown) < 2:
            return None
        places = (centres + (seen * torch.exp(-1j * tau * centres / period)).angle() * period / tau)[shown]
        step, start = np.polyfit(shown.numpy() + 0.5, places.numpy(), 1).tolist()
        centres = start + (torch.arange(len(seen)) + 0.5) * step
        period = min(max(FINE_PERIOD * abs(step), length / 16), length / 2)
    if abs(step) * len(shown) < 1 or (places - centres[shown]).std() > max(abs(step), 1) / 2:
        return None
    return Axis(start, step, len(seen))


def _wave(size: tuple[int, int], axis: int, period: float, turns: float) -> Image.Image:
    line = np.rint(MIDDLE + AMPLITUDE * np.cos(tau * ((np.arange(size[axis]) + 0.5) / period + turns))).astype(np.uint8)
    return Image.fromarray(np.expand_dims(line, axis)).resize(size, Image.Resampling.NEAREST).convert("RGB")


def visible_window(serve: Serve, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The x, y, width and height of what the model is shown. A crop is smaller than the image, and padding larger."""
    axes = measure_axes(serve, size)
    if axes is None and serve(Image.new("RGB", size)).equal(serve(Image.new("RGB", size, "white"))):
        return (0, 0, *size)  # It does not draw on the picture, so it has no geometry to follow.
    if axes is None or any(axis.step < 0 for axis in axes):
        raise InputError(
            "grounding cannot tell where boxes lie after this model's preprocess. It may resize, crop and pad."
        )
    spans = []
    for axis, length in zip(axes[::-1], size, strict=True):
        side = axis.step * axis.count
        is_whole = max(abs(axis.start), abs(axis.start + side - length)) < max(axis.step, 1)
        spans.append((0, length) if is_whole else (round(axis.start), round(side)))
    (x, width), (y, height) = spans
    return x, y, width, height
