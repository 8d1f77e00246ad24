"""A search that needs no gradient, after the Square Attack (Andriushchenko et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.attacks.base import Traits
from pytest_vlprobust.attacks.margin_search import Aim, MarginSearch, Pace, aims_by_query, still_standing, walk_for
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.progress import count_step
from pytest_vlprobust.runtime.devices import tensor_on
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.threats.base import TINY, per_row
from pytest_vlprobust.validation import check_count

STAGE = "gradient-free"
TRIES = 100
LEAST_TRIES = 4
FIRST_AREA = 0.3
HALVINGS = 5
# As shares of the height and of the width.
STRIPS = [(1, 0.02), (1, 0.045), (0.33, 0.08), (0.33, 0.03)]
SHAPES = [*((side, side) for side in (0.6, 0.42, 0.27, 0.15, 0.06)), *STRIPS, *(strip[::-1] for strip in STRIPS)]
MEMORY = 0.99
# How many tries of usual worth each shape is credited with, and the power of its worth that gives its odds.
TRUST = 3
GREED = 2


class Painter:
    """Paints ever smaller squares. A try's random numbers give a place, and a side of the ball for each channel."""

    draws = 5

    def propose(self, state: dict[str, Tensor], draws: Tensor, progress: float) -> Tensor:
        side = sqrt(FIRST_AREA / 2 ** (HALVINGS * progress))
        return _colours(draws).where(_boxes(draws, [(side, side)] * len(draws), state["pattern"]), state["pattern"])

    def learn(self, state: dict[str, Tensor], gain: Tensor) -> None:
        """How far the last proposal raised each loss."""


class LearningPainter(Painter):
    """For a long search. It has squares and strips of many sizes, and mostly paints those that have paid.

    Defended models fall to large squares, and others to thin strips.
    """

    draws = 6

    def propose(self, state: dict[str, Tensor], draws: Tensor, progress: float) -> Tensor:
        gains = state.setdefault("gains", draws.new_zeros(len(draws), len(SHAPES)))
        tries = state.setdefault("tries", torch.zeros_like(gains))
        usual = gains.sum(1, keepdim=True) / tries.sum(1, keepdim=True).clamp(min=1) + TINY
        odds = (((gains / usual + TRUST) / (tries + TRUST)) ** GREED).cumsum(1)
        pattern, state["shape"] = state["pattern"], (odds < draws[:, 5:] * odds[:, -1:]).sum(1)
        box = _boxes(draws, [SHAPES[shape] for shape in state["shape"].tolist()], pattern)
        painted = _colours(draws).where(box, pattern)
        # A box that is already of that colour would waste a query.
        return (pattern ^ box).where(per_row((painted == pattern).flatten(1).all(1)), painted)

    def learn(self, state: dict[str, Tensor], gain: Tensor) -> None:
        made = functional.one_hot(state["shape"], len(SHAPES))
        state["gains"] = MEMORY * state["gains"] + made * gain.clamp(min=0)[:, None]
        state["tries"] = MEMORY * state["tries"] + made


@dataclass(frozen=True, kw_only=True)
class Square:
    """The search by itself, for a model that gives only scores."""

    queries: int = 1000
    """How many images the model is asked about, for each query."""

    def __post_init__(self) -> None:
        check_count("queries", self.queries, 1)

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.SCORES_ONLY, changes_text=False, revision=1)

    def notes(self, eps: float) -> list[str]:
        return [
            f"what held against square shows little: {self.queries:,} random tries find far less than a few gradients "
            'do. For a release gate, use attack="auto" with a surrogate'
        ]

    def run(self, problem: Problem) -> None:
        if problem.blind:
            raise InputError('square asks the model under test, so it takes no source, and gallery="clean".')
        search_squares(problem, aims_by_query(problem), self.queries, painter=LearningPainter())
        for row, query in problem.standing():
            if problem.outcome(query).margin == problem.objective.clean[query].margin:
                problem.doubts[row] = "no try moved the scores, so the search had nothing to follow. Give finer scores"


def while_promising(tries: int) -> float:
    """On a model of real size, random squares hardly move the margin, and a few tries show that."""
    return 0 if tries < LEAST_TRIES - 1 else min(0.1 + tries / TRIES, 0.5)


def search_squares(
    problem: Problem, aims: Sequence[Aim], tries: int, pace: Pace | None = None, painter: Painter | None = None
) -> None:
    """Start from vertical stripes, paint squares, and keep each one that helps."""
    for batch in batched(aims, problem.objective.batch_size):
        if tries and (some := still_standing(problem, batch)):
            _search(problem, some, tries, pace, painter or Painter())


def _search(problem: Problem, aims: Sequence[Aim], tries: int, pace: Pace | None, painter: Painter) -> None:
    walk, search = walk_for(problem, aims), MarginSearch(problem, aims, STAGE, pace)
    device = walk.clean.device
    generators = [problem.generator(aim.row, STAGE, aim.queries) for aim in aims]
    walk.memory["draws"] = torch.stack(
        [torch.rand(tries, painter.draws, generator=each, device=device) for each in generators]
    )
    # The search is over patterns of 0 and 1, each of which the threat turns into an image at the edge of its budget.
    stripes = problem.uniform([aim.row for aim in aims], STAGE)[:, :, :1] > 0.5
    proposal = walk.memory["pattern"] = stripes.expand_as(walk.clean)
    for attempt in range(tries):
        count_step()
        if attempt:
            proposal = painter.propose(walk.memory, walk.memory["draws"][:, attempt], attempt / tries)
        loss, kept = search.watch(walk.as_stored(walk.scatter(proposal.float()).image))
        if attempt:
            painter.learn(walk.memory, loss - walk.memory["best"])
        # An equal loss is accepted, so that the search can cross flat ground.
        better = loss >= walk.memory.get("best", loss)
        walk.memory["pattern"] = proposal.where(per_row(better), walk.memory["pattern"])
        walk.memory["best"] = loss.where(better, walk.memory.get("best", loss))
        if not kept:
            return
        if len(kept) < len(loss):
            walk.keep(kept)
            search.keep(kept)
    search.finish()


def _colours(draws: Tensor) -> Tensor:
    return draws[:, 2:5, None, None] > 0.5


def _boxes(draws: Tensor, shapes: Sequence[Sequence[float]], images: Tensor) -> Tensor:
    """B x 1 x H x W masks."""
    spans: list[Tensor] = []
    for axis, length in enumerate(images.shape[2:]):
        sides = tensor_on(draws.device, [max(round(shape[axis] * length), 1) for shape in shapes])
        offsets = torch.arange(length, device=draws.device) - (draws[:, axis] * (length - sides + 1)).long()[:, None]
        spans.append((offsets >= 0) & (offsets < sides[:, None]))
    return spans[0][:, None, :, None] & spans[1][:, None, None, :]
