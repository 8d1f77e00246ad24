"""L-infinity: no value of any pixel moves by more than eps."""

from typing import Self

import torch
from torch import Tensor

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.threats.base import TINY, Region, Threat, per_row, rounded
from pytest_vlprobust.units import LEVELS, LINF, Unit, parse_distance

DECAY = 0.5


class Linf(Threat):
    name = LINF
    default_eps = 2 / LEVELS
    default_ceiling = 8 / LEVELS
    bounds_each_value = True

    @classmethod
    def parse(cls, eps: object, quantize: bool) -> Self:
        distance = parse_distance("eps", eps)
        level = round(distance * LEVELS)
        if level and abs(distance * LEVELS - level) <= 0.1 + 1e-9:
            return cls(level / LEVELS, quantize)
        if distance and quantize:
            raise InputError(
                f"eps={eps} is {Unit().write(distance)}, which an 8-bit image cannot hold. "
                f"Use a whole number of levels, such as {max(level, 1)}/255, or pass quantize=False."
            )
        return cls(distance, quantize)

    def distance(self, change: Tensor) -> Tensor:
        return change.abs().amax((1, 2, 3))

    def project(self, images: Tensor, region: Region) -> Tensor:
        return images.clamp(*_bounds(region))

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def random_start(self, noise: Tensor, region: Region) -> Tensor:
        return torch.lerp(*_bounds(region), noise)

    def on_grid(self, images: Tensor, region: Region) -> Tensor:
        return rounded(images)

    def turn(self, direction: Tensor, gradient: Tensor, size: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """Adam with a short memory: near a transformer's boundary, one gradient is little like the next."""
        gradient = of_mean_size_1(gradient)
        memory["mean"] = gradient.add(memory.get("mean", 0), alpha=DECAY)
        memory["square"] = gradient.square().add_(memory.get("square", 0), alpha=DECAY)
        heading = of_mean_size_1(memory["mean"] * memory["square"].clamp(min=TINY).rsqrt_())
        return direction.addcmul(per_row(size), heading).clamp_(-1, 1)

    def widest(self, images: Tensor) -> float:
        return 1.0


def of_mean_size_1(images: Tensor) -> Tensor:
    return images / per_row(images.abs().mean((1, 2, 3)).clamp(min=TINY))


def _bounds(region: Region) -> tuple[Tensor, Tensor]:
    if "lower" not in region.memory:
        region.memory["lower"] = (region.clean - per_row(region.eps)).clamp_(min=0)
        region.memory["upper"] = (region.clean + per_row(region.eps)).clamp_(max=1)
    return region.memory["lower"], region.memory["upper"]
