"""A search that needs no gradient, after the Square Attack (Andriushchenko et al. 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_vlprobust.attacks.base import Traits
from pytest_vlprobust.attacks.margin_search import Aim, MarginSearch, Pace, aims_by_query, still_standing, walk_for
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.threats.base import per_row
from pytest_vlprobust.validation import check_count

STAGE = "gradient-free"
TRIES = 100
LEAST_TRIES = 4


class Sizes(NamedTuple):
    """The share of the image that a square covers, from the first try to the last."""

    first: float
    halvings: float
    haste: float = 1.0
    """Under 1, the early halvings come sooner."""

    def at(self, progress: float) -> float:
        return float(self.first / 2 ** (self.halvings * progress**self.haste))


AS_A_CHECK = Sizes(0.3, 5)
FOR_ITSELF = Sizes(0.3, 7, 0.5)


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
        search_squares(problem, aims_by_query(problem), self.queries, sizes=FOR_ITSELF)
        for row, query in problem.standing():
            if problem.outcome(query).margin == problem.objective.clean[query].margin:
                problem.doubts[row] = "no try moved the scores, so the search had nothing to follow. Give finer scores"


def while_promising(tries: int) -> float:
    """On a model of real size, random squares hardly move the margin, and a few tries show that."""
    return 0 if tries < LEAST_TRIES - 1 else min(0.1 + tries / TRIES, 0.5)


def search_squares(
    problem: Problem, aims: Sequence[Aim], tries: int, pace: Pace | None = None, sizes: Sizes = AS_A_CHECK
) -> None:
    """Start from vertical stripes, paint ever smaller squares, and keep each one that helps."""
    for batch in batched(aims, problem.objective.batch_size):
        if tries and (some := still_standing(problem, batch)):
            _search(problem, some, tries, pace, sizes)


def _search(problem: Problem, aims: Sequence[Aim], tries: int, pace: Pace | None, sizes: Sizes) -> None:
    walk, search = walk_for(problem, aims), MarginSearch(problem, aims, STAGE, pace)
    device = walk.clean.device
    generators = [problem.generator(aim.row, STAGE, aim.queries) for aim in aims]
    # For each try: where the square is, and the side of the ball that each channel takes.
    walk.memory["draws"] = torch.stack([torch.rand(tries, 5, generator=each, device=device) for each in generators])
    # The search is over patterns of 0 and 1, each of which the threat turns into an image at the edge of its budget.
    stripes = problem.uniform([aim.row for aim in aims], STAGE)[:, :, :1] > 0.5
    proposal = walk.memory["pattern"] = stripes.expand_as(walk.clean)
    for attempt in range(tries):
        if attempt:
            draws = walk.memory["draws"][:, attempt]
            square = _squares(draws[:, :2], sizes.at(attempt / tries), walk.clean.shape[2:])
            proposal = (draws[:, 2:, None, None] > 0.5).where(square, walk.memory["pattern"])
        loss, kept = search.watch(walk.as_stored(walk.scatter(proposal.float()).image))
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


def _squares(places: Tensor, area: float, size: Sequence[int]) -> Tensor:
    """B x 1 x H x W masks."""
    spans: list[Tensor] = []
    for place, length in zip(places.T, size, strict=True):
        side = max(round(sqrt(area) * length), 1)
        offsets = torch.arange(length, device=places.device) - (place * (length - side + 1)).long()[:, None]
        spans.append((offsets >= 0) & (offsets < side))
    return spans[0][:, None, :, None] & spans[1][:, None, None, :]
