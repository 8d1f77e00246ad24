"""The smallest eps that breaks each query: a measure that does not saturate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

import torch
from torch import Tensor

from pytest_vlprobust.attacks.base import Traits
from pytest_vlprobust.attacks.cascade import LONG_STEPS
from pytest_vlprobust.attacks.chase import Aim, Scores, aims_by_query, chase, still_standing, witnesses
from pytest_vlprobust.attacks.descent import Walk, ascend, per_row
from pytest_vlprobust.attacks.margins import as_logits, smooth_lead
from pytest_vlprobust.attacks.optimisers import TowardsBoundary
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.runner import Seen, batched
from pytest_vlprobust.spec import check_count

STAGE = "radius"
TOLERANCE = 0.02
MOST_JUDGEMENTS = 10


@dataclass(frozen=True, kw_only=True)
class Radius:
    steps: int = 10
    targets: int = 3
    """How many of the leading wrong answers are tried for the nearest."""

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)
        check_count("targets", self.targets, 1)

    @property
    def traits(self) -> Traits:
        return Traits(family="radius", changes_text=False, revision=1)

    def run(self, problem: Problem) -> None:
        if problem.blind or problem.spec.quantize:
            raise InputError('radius is found on the model under test, off the 8-bit grid, with gallery="clean".')
        for aims in batched(aims_by_query(problem), problem.search.batch.images):
            walk = self._towards_nearest_rival(problem, aims)
            ascend(problem, walk, _Lead(problem, aims), TowardsBoundary(problem.eps, self.steps), self.steps - 1)
            _find_boundary(problem, aims, walk.memory["direction"], walk.memory["radius"].tolist())
            # A radius that is too large would pass a weak model, so what is left gets a long search at the ceiling.
            left = still_standing(problem, aims)
            chase(problem, left, LONG_STEPS, STAGE, "witness")
            if late := [aim for aim in left if not problem.is_standing(aim.queries[0])]:
                directions = (witnesses(problem, late) - problem.images[[aim.row for aim in late]]) / problem.eps
                _find_boundary(problem, late, directions, [problem.eps] * len(late))

    def _towards_nearest_rival(self, problem: Problem, aims: Sequence[Aim]) -> Walk:
        """One step from the clean image for each leading rival. The best-scoring one is not always the nearest."""
        targets = [
            problem.task.targets(aim.queries[0], problem.clean_outcomes[aim.queries[0]], self.targets) or [[]]
            for aim in aims
        ]
        nearest = None
        for turn in range(max(map(len, targets))):
            places = [at for at, theirs in enumerate(targets) if turn < len(theirs)]
            some = [replace(aims[at], target=targets[at][turn]) for at in places]
            walk = Walk.around(problem, [aim.row for aim in some])
            ascend(problem, walk, _Lead(problem, some), TowardsBoundary(problem.eps, self.steps), 1)
            if nearest is None:
                nearest = walk
                continue
            nearer = walk.memory["radius"] < nearest.memory["radius"][places]
            replaced = problem.search.tensor(places)[nearer]
            nearest.image[replaced] = walk.image[nearer]
            for name, state in walk.memory.items():
                nearest.memory[name][replaced] = state[nearer]
        assert nearest is not None
        return nearest


class _Lead:
    """A loss that crosses 0 where each aim's one query breaks."""

    def __init__(self, problem: Problem, aims: Sequence[Aim]) -> None:
        self.problem, self.scores = problem, Scores(problem, aims)

    def __call__(self, seen: Seen) -> Tensor:
        task, contest, targets = self.problem.task, self.scores(seen), self.scores.targets
        smooth = smooth_lead(task, contest, targets if targets.shape[1] else contest.rivals[:, : task.k])
        # Several right answers must all be pushed down, so the gradient is smoothed over them. The value must not be.
        right = as_logits(task, contest.right.detach())
        return smooth + right.logsumexp(1) - right.amax(1) - task.temperature * self.problem.overshoot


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


def _find_boundary(problem: Problem, aims: Sequence[Aim], directions: Tensor, radii: Sequence[float]) -> None:
    """Scale each direction until the float32 judge finds its query only just broken."""
    margins = [problem.clean_outcomes[aim.queries[0]].margin + problem.overshoot for aim in aims]
    brackets = [_Bracket(margin, margin) for margin in margins]
    trials = {at: min(radius * (1 + TOLERANCE / 2), problem.eps) for at, radius in enumerate(radii)}
    for _ in range(MOST_JUDGEMENTS):
        places, rows = list(trials), [aims[at].row for at in trials]
        images = (
            problem.images[rows]
            + per_row(problem.search.tensor(list(trials.values()), torch.float32)) * directions[places]
        )
        judged = problem.submit(rows, images, [aims[at].texts for at in places], STAGE, nearest=True)
        for at, outcomes in zip(places, judged, strict=True):
            brackets[at].note(trials[at], outcomes[aims[at].queries[0]].margin + problem.overshoot)
        trials = {at: radius for at in places if (radius := brackets[at].next_radius(problem.eps)) is not None}
        if not trials:
            return
