"""A smooth stand-in for an upload path, to carry gradients back through it.

It resizes as the path does, and then passes each band of frequencies, and each colour, as much as the path was seen to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pytest_vlprobust.runtime.preprocessing_geometry import Axis
from pytest_vlprobust.units import LEVELS

MOST_BANDS = 8
PIXELS_FOR_A_BAND = 8
FITTED_AT, CHECKED_AT = 6, 16
"""In levels. The check takes a longer step, so that the noise of a JPEG does not drown it."""
RIDGE = 1e-3

Path = Callable[[Tensor], Tensor]
"""The real steps, from B x 3 x H x W in [0, 1] to the model's pixels."""


def _bicubic(gap: Tensor, width: float) -> Tensor:
    gap = gap / width
    return torch.where(gap < 1, (1.5 * gap - 2.5) * gap**2 + 1, -0.5 * (gap - 1) * (gap - 2) ** 2) * (gap < 2)


def _box(gap: Tensor, width: float) -> Tensor:
    return ((width + 1) / 2 - gap).clamp(0, 1)


def _resizing(kernel: Callable[[Tensor, float], Tensor], axis: Axis, blocks: NDArray[Any]) -> Tensor:
    """The matrix from an image's blocks, which have these lengths, to the model's pixels, along one axis."""
    length, centres = int(blocks.sum()), (axis.start + (torch.arange(axis.count) + 0.5) * axis.step)[:, None]
    weights = kernel((torch.arange(length) + 0.5 - centres).abs(), max(abs(axis.step), 1))
    weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-3) * ((centres > 0) & (centres < length))
    return torch.from_numpy(np.add.reduceat(weights.numpy(), blocks.cumsum() - blocks, 1))


def fit_stand_in(
    path: Path, image: Tensor, axes: Sequence[Axis], blocks: Sequence[NDArray[Any]]
) -> tuple[StandIn, float]:
    """At this 1 x 3 x H x W image. With the cosine between prediction and truth, for a change it was not fitted to.

    `axes` and `blocks` go down and then across.
    """
    sides = list(zip(axes, blocks, strict=True))
    plain = [StandIn(*(_resizing(kernel, *side).to(image) for side in sides)) for kernel in (_bicubic, _box)]
    fitting, checking = (_probe(plain[0], path, image, levels) for levels in (FITTED_AT, CHECKED_AT))
    fitted = [each.fitted(*fitting) for each in plain]
    change, seen = checking
    cosines = [float(torch.cosine_similarity(each(change).flatten(), seen.flatten(), 0)) for each in fitted]
    return max(zip(fitted, cosines, strict=True), key=lambda pair: pair[1])


def _probe(resize: StandIn, path: Path, image: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """A random change like an attack's, and what it really does to the model's pixels."""
    noise = torch.randn(1, 3, len(resize.rows), len(resize.columns), generator=torch.Generator().manual_seed(levels))
    # Most of it is grey, since that is what a JPEG keeps.
    noise = (noise + noise.sum(1, keepdim=True)).to(image)
    change = (resize.rows.T @ noise @ resize.columns).sign() * levels / LEVELS
    ahead, behind = (image + change).clamp(0, 1), (image - change).clamp(0, 1)
    return ahead - behind, path(ahead) - path(behind)


@dataclass(frozen=True)
class StandIn:
    rows: Tensor
    columns: Tensor
    response: Tensor | None = None
    """For each frequency of the model's pixels, a 3 x 3 matrix from colours to colours."""

    def resized(self, images: Tensor) -> Tensor:
        return self.rows @ images @ self.columns.T

    def __call__(self, images: Tensor) -> Tensor:
        pixels = self.resized(images)
        if self.response is None:
            return pixels
        spectrum = torch.einsum("yxoi,biyxp->boyxp", self.response, torch.view_as_real(torch.fft.rfft2(pixels)))
        filtered: Tensor = torch.fft.irfft2(torch.view_as_complex(spectrum.contiguous()), pixels.shape[2:])
        return filtered

    def fitted(self, change: Tensor, effect: Tensor) -> Self:
        """By least squares in each band."""
        predicted, seen = torch.fft.rfft2(self.resized(change)[0]), torch.fft.rfft2(effect[0])
        height, width = len(self.rows), len(self.columns)
        count = min(max(min(height, width) // PIXELS_FOR_A_BAND, 1), MOST_BANDS)
        frequency = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width)).to(change.device)
        bands, gains = (2 * count * frequency).long().clamp(max=count - 1), []
        for band in range(count):
            ours, theirs = predicted[:, bands == band], seen[:, bands == band]
            power = (ours @ ours.mH).real
            power += (RIDGE * power.trace() + 1e-20) * torch.eye(3, device=change.device)
            gains.append((theirs @ ours.mH).real @ power.inverse())
        return replace(self, response=torch.stack(gains)[bands])
