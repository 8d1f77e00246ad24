"""What every threat has in common. Images are B x C x H x W, in [0, 1]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import Tensor

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.units import LEVELS, Unit

TINY = 1e-30
# A distance is measured in float32, and may come out this much over the budget that it was held to.
SLACK = 1e-4


def per_row(values: Tensor) -> Tensor:
    """B values, shaped to go with B images."""
    return values[:, None, None, None]


def rounded(images: Tensor) -> Tensor:
    """To the nearest 8-bit levels."""
    return (images * LEVELS).round() / LEVELS


@dataclass(kw_only=True)
class Region:
    """Where some images may go."""

    clean: Tensor
    eps: Tensor
    """Each image's budget."""
    memory: dict[str, Tensor] = field(default_factory=dict)
    """For what a threat or an optimiser keeps between steps, with a row for each image."""
    steps: int = 0
    """Taken so far."""


@dataclass(frozen=True)
class Threat(ABC):
    """A subclass needs a `name`, `distance`, `project` and `steepest`."""

    eps: float
    quantize: bool = False
    """Whether the images must be on the 8-bit grid."""

    name: ClassVar[str]
    default_eps: ClassVar[float | None] = None
    default_ceiling: ClassVar[float | None] = None
    """The `eps` up to which a radius is sought."""
    first_checked_at: ClassVar[float] = 0.95
    """The share of a radius at which other searches first try to beat it."""
    is_norm: ClassVar[bool] = True
    """Whether half a change has half its distance. Only then is there a radius to seek."""
    bounds_each_value: ClassVar[bool] = False
    """Whether a change keeps its distance when it is enlarged to more pixels."""

    @classmethod
    def parse(cls, eps: object, quantize: bool) -> Self:
        if eps is None:
            raise InputError(f"norm={cls.name!r} has no default budget. Give eps.")
        threat = cls(Unit(cls.name).parse("eps", eps), quantize)
        if quantize and cls.is_norm and 0 < threat.eps < (1 - SLACK) / LEVELS:
            raise InputError(f"eps={eps} is under one 8-bit level, so no image could change. Pass quantize=False.")
        return threat

    @property
    def unit(self) -> Unit:
        return Unit(self.name)

    @abstractmethod
    def distance(self, change: Tensor) -> Tensor:
        """The size of each of B changes."""

    @abstractmethod
    def project(self, images: Tensor, region: Region) -> Tensor:
        """The nearest images that are allowed, and in [0, 1]."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of distance 1 that raises a linear loss most."""

    def step(self, images: Tensor, gradient: Tensor, size: Tensor, region: Region) -> Tensor:
        """Each image moved by its `size`, before projection."""
        return images + per_row(size) * self.steepest(gradient)

    def random_start(self, noise: Tensor, region: Region) -> Tensor:
        """An allowed image for each image of noise in [0, 1]. Noise of only 0 and 1 gives one at the edge."""
        return self.project(region.clean + per_row(region.eps / self.widest(noise)) * (2 * noise - 1), region)

    def on_grid(self, images: Tensor, region: Region) -> Tensor:
        """Allowed images as an 8-bit file would hold them, and still allowed."""
        nearest = rounded(images)
        fits = self.distance(nearest - region.clean) <= region.eps * (1 + SLACK)
        return nearest.where(per_row(fits), region.clean + ((images - region.clean) * LEVELS).trunc() / LEVELS)

    def turn(self, direction: Tensor, gradient: Tensor, size: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """For the search for a radius: a direction of distance 1, turned by `size` towards a gradient."""
        memory["mean"] = self.steepest(gradient).add(memory.get("mean", 0), alpha=0.5)
        turned = direction.addcmul(per_row(size), self.steepest(memory["mean"]))
        return turned / per_row(self.distance(turned).clamp(min=TINY))

    def widest(self, images: Tensor) -> float:
        """The distance from black to white, at the size of these images. It gives distances a scale."""
        return float(self.distance(torch.ones(1, *images.shape[1:], device=images.device)))
