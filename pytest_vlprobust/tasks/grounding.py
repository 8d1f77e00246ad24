"""Visual grounding: Grad-CAM of the match logit, summed over proposed boxes."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from math import inf, sqrt
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from pytest_vlprobust.capabilities import Attends, Fuses, Matches
from pytest_vlprobust.data.images import image_size
from pytest_vlprobust.data.samples import Box, Sample
from pytest_vlprobust.runtime.model_input_images import input_size, resize_matrix
from pytest_vlprobust.runtime.runner import Pairing, Runner, Seen
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer, Task
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId

LEAST_OVERLAP = 0.5
# For each side of a grid box, as a share of the image's: how many places it takes along that axis.
GRID_PLACES = {0.2: 9, 0.3: 6, 0.45: 5, 0.65: 3, 0.85: 2, 1.0: 1}
NO_BOX = 0


def proposal_grid(width: int, height: int) -> list[Box]:
    spans = [
        ((1 - side) * at / max(places - 1, 1), side) for side, places in GRID_PLACES.items() for at in range(places)
    ]
    return [(x * width, y * height, wide * width, high * height) for x, wide in spans for y, high in spans]


def heat_maps(runner: Runner, tokens: Tensor, texts: Pairing) -> Tensor:
    """The Grad-CAM map of each pair, on the patch grid. It is differentiable in `tokens`, if they need a gradient."""
    heat = runner.over_pairs(partial(_grad_cam, runner), tokens, texts)
    height, width = input_size(runner.model)
    return torch.unflatten(heat, 1, (round(sqrt(heat.shape[1] * height / width)), -1))


def _grad_cam(runner: Runner, tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
    twice = tokens.requires_grad
    # Fused attention kernels have no second derivative.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():
        fused, attention = runner.model.fuse_with_attention(tokens, states.detach().requires_grad_(), mask)
        (gradient,) = torch.autograd.grad(runner.model.match_logit(fused[:, 0]).sum(), attention, create_graph=twice)
    weighted = attention.float() * gradient.float().clamp(min=0) * mask[:, None, :, None]
    return weighted.mean((1, 2))[:, 1:]  # type: ignore[no-any-return]


def box_weights(boxes: NDArray[np.float64], window: Sequence[int], grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    """P x rows and P x columns weights, whose products with a map give the boxes' scores.

    A score is the box's sum over the bicubically enlarged map, over the root of its area. That is linear in the map,
    so the map itself is never enlarged. It covers the `window`, the box that the model is shown.
    """
    weights = []
    for axis, cells in zip((1, 0), grid, strict=True):
        # In NumPy, since these sums need double precision, which Apple's GPUs lack.
        running = np.pad(resize_matrix(cells, window[axis + 2]).numpy().cumsum(0, np.float64), ((1, 0), (0, 0)))
        start, side = boxes[:, axis] - window[axis], boxes[:, axis + 2]
        first, last = (edge.astype(int).clip(0, window[axis + 2]) for edge in (start, start + side))
        sums = (running[last] - running[first]) / np.sqrt(side).clip(1e-6)[:, None]
        weights.append(torch.from_numpy(sums.astype(np.float32)))
    return weights[0], weights[1]


def overlaps[Boxes: (Tensor, NDArray[np.float64])](some: Boxes, others: Boxes) -> Boxes:
    """The intersection over the union of boxes, which are along the last axis. Not every device has float64."""
    start, size, their_start, their_size = some[..., :2], some[..., 2:], others[..., :2], others[..., 2:]
    shared = ((start + size).clip(max=their_start + their_size) - start.clip(min=their_start)).clip(min=0)
    shared, area, their_area = (sides[..., 0] * sides[..., 1] for sides in (shared, size.clip(min=0), their_size))
    return shared / (area + their_area - shared)  # type: ignore[no-any-return, unused-ignore]


class _Layout(NamedTuple):
    window: tuple[int, int, int, int]
    boxes: NDArray[np.float64]
    """P x 4. The first is empty, and stands for choosing no box: it wins when no score is above zero."""
    hits: Tensor
    """phrases x P."""


class Grounding(Task):
    name = head = checkpoint = "grounding"
    temperature = 10.0
    needs: ClassVar[tuple[type, ...]] = (Fuses, Matches, Attends)
    text_noun = "phrase"
    has_boxes = True

    @classmethod
    def texts(cls, sample: Sample) -> tuple[str, ...]:
        return tuple(phrase.text for phrase in sample.phrases)

    @classmethod
    def labels(cls, sample: Sample) -> dict[str, Any]:
        size, phrases = image_size(sample.image), [phrase._asdict() for phrase in sample.phrases]
        return {"size": size, "phrases": phrases, "proposals": sample.proposals or proposal_grid(*size)}

    @classmethod
    def fingerprinted(cls, sample: Sample) -> object:
        return sample.phrases, sample.proposals

    @classmethod
    def heat_map(cls, judge: Runner, image: Tensor, texts: Sequence[str]) -> Tensor:
        return heat_maps(judge, judge.see(image).tokens, judge.pair([texts]))[0]

    @cached_property
    def _layouts(self) -> dict[int, _Layout]:
        return {}

    def _layout(self, position: int) -> _Layout:
        if position not in self._layouts:
            sample = self.data[position]
            size = image_size(sample.image)
            boxes = np.array([(0, 0, 0, 0), *(sample.proposals or proposal_grid(*size))], np.float64)
            truths = np.array([phrase.box for phrase in sample.phrases], np.float64)
            hits = torch.from_numpy(overlaps(truths[:, None], boxes) >= LEAST_OVERLAP)
            self._layouts[position] = _Layout(self.gallery.pixels.window(position), boxes, hits)
        return self._layouts[position]

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        texts = runner.pair([case.texts for case in cases])
        layouts = [self._layout(case.sample) for case in cases]
        owner = runner.tensor([row for row, case in enumerate(cases) for _ in case.slots])
        hits = [layout.hits[slot] for layout, case in zip(layouts, cases, strict=True) for slot in case.slots]
        is_right = pad_sequence(hits, batch_first=True).to(runner.device)
        absent = runner.tensor(range(is_right.shape[1])) >= runner.tensor([len(row) for row in hits])[:, None]
        weights: list[Tensor] = []

        def score(seen: Seen) -> Contest:
            heat = heat_maps(runner, seen.tokens, texts)
            if not weights:
                axes = zip(
                    *(box_weights(layout.boxes, layout.window, heat.shape[1:]) for layout in layouts), strict=True
                )
                weights.extend(pad_sequence(list(axis), batch_first=True).to(runner.device)[owner] for axis in axes)
            scores = ((weights[0] @ heat) * weights[1]).sum(2)
            # The map's scale is arbitrary, so margins are shares of the top score.
            scores = scores / scores.abs().amax(1, keepdim=True).clamp(min=1e-20)
            out_of_play = absent.clone()
            out_of_play[:, NO_BOX] = scores.amax(1) > 0
            return Contest.among(scores.masked_fill(out_of_play, -inf), is_right, self.depth)

        return score

    def expected(self, query: QueryId) -> str:
        return box_text(self.data[query.sample].phrases[query.slot or 0].box)

    def describe(self, query: QueryId, answer: int) -> str:
        return "no box" if answer == NO_BOX else box_text(self._layout(query.sample).boxes[answer].tolist())

    def commonest_answer(self, samples: int) -> dict[str, float]:
        # Only the grid's boxes mean the same from one image to the next.
        if any(self.data[position].proposals for position in range(samples)) or samples == 1:
            return {ACCURACY_KIND: 0.0}
        hits = torch.cat([self._layout(position).hits for position in range(samples)])
        return {ACCURACY_KIND: float(hits.float().mean(0).max())}


def box_text(box: Sequence[float]) -> str:
    return "box " + ", ".join(f"{value:.0f}" for value in box)
