"""From a direction to a radius, by the judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from pytest_vlprobust.attacks.margin_search import Aim
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.attacks.radius_descent import Descent
from pytest_vlprobust.threats.base import per_row

TOLERANCE = 0.02
MOST_JUDGEMENTS = 10


@dataclass
class _Bracket:
    """Along one direction: the largest radius seen to be right, and the smallest seen to be broken."""

    clean_margin: float
    low_margin: float
    low: float = 0.0
    high: float = inf
    high_margin: float = 0.0

    def note(self, radius: float, margin: float) -> None:
        if margin <= 0:
            self.high, self.high_margin = radius, margin
        else:
            self.low, self.low_margin = radius, margin

    def next_radius(self, ceiling: float) -> float | None:
        """A little past where the margin, taken as linear, reaches 0. None when the radius is known well enough."""
        if self.high == inf:
            fallen = max(1 - self.low_margin / self.clean_margin, 1 / 3)
            # The margin falls ever more slowly, so a linear guess falls short.
            return None if self.low >= ceiling else min(self.low * (1 + TOLERANCE / 2) / fallen**2, ceiling)
        guess = self.low + (self.high - self.low) * self.low_margin / (self.low_margin - self.high_margin)
        if -self.high_margin > self.clean_margin:
            # The margin has jumped, as it does when an answer falls off a shortlist.
            guess = (self.low + self.high) / 2
        return None if guess >= self.high * (1 - TOLERANCE) else guess * (1 + TOLERANCE / 2)


def judge_descent(problem: Problem, aims: Sequence[Aim], found: Descent, places: list[int], stage: str) -> list[float]:
    """The judge's radii for the aims at these places."""
    first = [found.radii[at] * (1 + TOLERANCE / 2) for at in places]
    radii = find_boundary(problem, [aims[at] for at in places], found.directions[places], first, stage)
    judged = dict(zip(places, radii, strict=True))
    # A long descent ends in a valley so narrow that scaling its direction leads out of it.
    if missed := [at for at in places if judged[at] > found.sure_radii[at] * (1 + TOLERANCE)]:
        first = [found.sure_radii[at] for at in missed]
        radii = find_boundary(problem, [aims[at] for at in missed], found.sure_directions[missed], first, stage)
        judged |= {at: min(radius, judged[at]) for at, radius in zip(missed, radii, strict=True)}
    return list(judged.values())


def find_boundary(
    problem: Problem, aims: Sequence[Aim], directions: Tensor, radii: Sequence[float], stage: str
) -> list[float]:
    """Scale each direction, from its radius, until its query is only just broken. Returns those radii, or infinity."""
    margins = [problem.objective.clean[aim.queries[0]].margin + problem.overshoot for aim in aims]
    brackets = [_Bracket(margin, margin) for margin in margins]
    trials = {at: min(radius, problem.eps) for at, radius in enumerate(radii)}
    for _ in range(MOST_JUDGEMENTS):
        places, rows = list(trials), [aims[at].row for at in trials]
        images = (
            problem.images[rows]
            + per_row(problem.objective.tensor(list(trials.values()), torch.float32)) * directions[places]
        )
        texts, queries = [aims[at].texts for at in places], [aims[at].queries for at in places]
        judged = problem.submit(rows, images, texts, stage, nearest=True, queries=queries)
        for at, outcomes in zip(places, judged, strict=True):
            brackets[at].note(trials[at], outcomes[aims[at].queries[0]].margin + problem.overshoot)
        trials = {at: radius for at in places if (radius := brackets[at].next_radius(problem.eps)) is not None}
        if not trials:
            break
    return [bracket.high for bracket in brackets]
