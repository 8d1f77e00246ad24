"""The one gradient loop. Attacks differ in the loss, the optimiser and the views that they give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import torch
from torch import Tensor

from pytest_vlprobust.progress import count_step
from pytest_vlprobust.threats.base import Region, Threat

Loss = Callable[[Tensor], Tensor]
"""From B images, one value to raise for each."""
View = Callable[[Tensor], Tensor]


@dataclass(kw_only=True)
class Walk(Region):
    """Where a search stands. Every tensor has a row for each image."""

    threat: Threat
    rows: Tensor
    """Which of the caller's images each one is."""
    image: Tensor
    lost_gradients: dict[int, str] = field(default_factory=dict)
    """By the caller's row, what went wrong."""

    def scatter(self, noise: Tensor) -> Self:
        """Start from a random point, given noise in [0, 1]."""
        self.image = self.threat.random_start(noise, self)
        return self

    def project(self, images: Tensor) -> Tensor:
        return self.threat.project(images, self)

    def as_stored(self, images: Tensor) -> Tensor:
        """As the judge would get them."""
        return self.threat.on_grid(images, self) if self.threat.quantize else images

    def keep(self, kept: list[int]) -> None:
        self.rows, self.clean, self.image, self.eps = (
            self.rows[kept],
            self.clean[kept],
            self.image[kept],
            self.eps[kept],
        )
        self.memory = {name: state[kept] for name, state in self.memory.items()}


class Optimiser(Protocol):
    def step(self, walk: Walk, loss: Tensor, gradient: Tensor, step: int) -> Tensor:
        """The next images, before projection."""


class Watcher(Protocol):
    """Sees each iterate between the forward and the backward pass, and may end the search for some images."""

    def watch(self, images: Tensor) -> tuple[Tensor, list[int]]:
        """The loss, and which images to go on with."""

    def keep(self, kept: list[int]) -> None: ...


def ascend(
    walk: Walk,
    loss: Loss,
    optimiser: Optimiser,
    steps: int,
    *,
    views: Sequence[View] = (),
    watcher: Watcher | None = None,
    loss_scale: float = 1.0,
) -> Tensor:
    """Raise the loss on the images and on their `views`, and return the last iterate.

    With a watcher, iterates are evaluated on the 8-bit grid. With none, no step waits for the device.
    """
    walk.memory |= {"flat_steps": torch.zeros_like(walk.rows), "broke_down": torch.zeros_like(walk.rows).bool()}
    for step in range(steps + (watcher is not None)):
        images = (walk.as_stored(walk.image) if watcher else walk.image).detach().requires_grad_()
        with torch.set_grad_enabled(step < steps):
            values, kept = watcher.watch(images) if watcher else (loss(images), None)
            if step == steps or kept == []:
                break
            gradient = _gradient(values, images, loss_scale)
            # One view at a time, so that views cost no memory.
            for view in views:
                gradient = gradient + _gradient(loss(view(images)), images, loss_scale)
        size = torch.linalg.vector_norm(gradient.flatten(1), float("inf"), dim=1)
        walk.memory["flat_steps"] += size == 0
        walk.memory["broke_down"] |= ~size.isfinite()
        walk.image = walk.project(optimiser.step(walk, values.detach(), gradient.nan_to_num(0, 0, 0), step))
        walk.steps += 1
        count_step()
        if watcher and kept and len(kept) < len(walk.rows):
            _note_lost_gradients(walk, torch.tensor(sorted({*range(len(walk.rows))} - {*kept})))
            walk.keep(kept)
            watcher.keep(kept)
    _note_lost_gradients(walk, torch.arange(len(walk.rows)))
    return walk.image


def _note_lost_gradients(walk: Walk, ended: Tensor) -> None:
    rows, flat_steps, broke_down = walk.rows[ended], walk.memory["flat_steps"][ended], walk.memory["broke_down"][ended]
    flat = flat_steps > walk.steps // 2
    walk.lost_gradients |= dict.fromkeys(rows[flat].tolist(), "the gradient is zero, as when outputs are saturated")
    walk.lost_gradients |= dict.fromkeys(rows[broke_down].tolist(), "the gradient is NaN or infinite")


def _gradient(values: Tensor, images: Tensor, scale: float) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(images)
    return torch.autograd.grad(values.sum() * scale, images, materialize_grads=True)[0]
