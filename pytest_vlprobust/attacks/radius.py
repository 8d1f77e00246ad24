"""The smallest eps that breaks each query: a measure that does not saturate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from torch import Tensor

from pytest_vlprobust.attacks import squares
from pytest_vlprobust.attacks.auto import LONG_STEPS
from pytest_vlprobust.attacks.base import Traits
from pytest_vlprobust.attacks.margin_search import (
    Aim,
    aims_by_query,
    search_margins,
    still_standing,
    targeted,
    witnesses,
)
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.attacks.radius_boundary import judge_descent
from pytest_vlprobust.attacks.radius_descent import challenge, shrink
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.tasks.contest import QueryId
from pytest_vlprobust.units import LEVELS
from pytest_vlprobust.validation import check_count

STAGE = "radius"
FURTHER_STEPS = 500
MOST_CHALLENGES = 5
MOST_MISSES = 3
AGREEMENT = 1.1
# Of descents from random corners. A wide basin can draw two descents in a row past a much deeper one.
AGREEMENTS_NEEDED = 2
MOST_ROUNDS = 6
CHECKED_AT = 0.95
CHECK_STEPS = 20
# A defended model's margin has plateaus and many cliffs, so no start shows early whether it will succeed.
LARGE_RADIUS = 1.5 / LEVELS
# A search whose own radius is further than this from the judge's was blurred by its precision.
MOST_BLUR = 1.1


@dataclass(frozen=True, kw_only=True)
class Radius:
    steps: int = 10
    """The least that a query gets. More also makes the steps shrink more slowly."""
    max_steps: int | None = None
    """The most in one descent. A query that is still improving then is a doubt."""
    targets: int = 3
    """At how many of the nearest wrong answers each radius is checked."""

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)
        check_count("targets", self.targets, 1)
        if self.max_steps is None:
            object.__setattr__(self, "max_steps", self.steps + FURTHER_STEPS)
        check_count("max_steps", self.max_steps, self.steps)

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.RADIUS, changes_text=False, revision=2)

    def run(self, problem: Problem) -> None:
        if problem.blind or problem.threat.quantize:
            raise InputError('radius is found on the model under test, off the 8-bit grid, with gallery="clean".')
        for aims in batched(aims_by_query(problem), problem.objective.batch_size):
            self._descend(problem, aims, None, STAGE)
            self._challenge(problem, [aim for aim in aims if aim.row not in problem.doubts])
            for share in (problem.threat.first_checked_at, *[CHECKED_AT] * (MOST_ROUNDS - 1)):
                unconverged = problem.doubts.keys() - problem.lost_gradients
                if not (aims := self._beaten(problem, [aim for aim in aims if aim.row not in unconverged], share)):
                    break
                # The stage goes with the query, since many that only a search with no gradient could beat are a doubt.
                for stage in (STAGE, squares.STAGE):
                    if some := [aim for aim in aims if problem.attempts[aim.queries[0]].candidate.stage == stage]:
                        self._descend(problem, some, witnesses(problem, some), stage)
            for aim in aims:
                problem.doubts[aim.row] = "a radius has not converged: other searches keep finding smaller ones"

    def _descend(self, problem: Problem, aims: Sequence[Aim], start: Tensor | None, stage: str) -> None:
        assert self.max_steps
        found = shrink(problem, aims, self.steps, self.max_steps, start)
        judged = judge_descent(problem, aims, found, list(range(len(aims))), stage)
        for aim in found.unconverged:
            reason = f"a radius had not converged after max_steps={self.max_steps}, so it may be too large. Raise that"
            problem.doubts.setdefault(aim.row, reason)
        if problem.objective.in_half_precision:
            pairs = zip(aims, found.radii, judged, strict=True)
            if blurred := [aim for aim, ours, true in pairs if _differ(ours, true, problem.eps)]:
                self._descend(problem.in_float32(), blurred, None, stage)

    def _challenge(self, problem: Problem, aims: Sequence[Aim]) -> None:
        """A transformer has basins whose radii differ twofold, so descend again from elsewhere until some agree."""
        assert self.max_steps
        misses, agreements = Counter[tuple[QueryId, ...]](), Counter[tuple[QueryId, ...]]()
        for turn in range(MOST_CHALLENGES):
            radii = [problem.radius(aim.queries[0]) for aim in aims]
            aims = [
                replace(aim, eps=CHECKED_AT * radius, draw=(turn,) if turn else ())
                for aim, radius in zip(aims, radii, strict=True)
                if CHECKED_AT * radius < LARGE_RADIUS * problem.widest and misses[aim.queries] < MOST_MISSES
            ]
            if not aims:
                return
            found = challenge(problem, aims, self.max_steps)
            ratios = [radius * CHECKED_AT / (aim.eps or inf) for aim, radius in zip(aims, found.radii, strict=True)]
            if won := [at for at, ratio in enumerate(ratios) if ratio < CHECKED_AT]:
                judge_descent(problem, aims, found, won, STAGE)
            for aim, ratio in zip(aims, ratios, strict=True):
                if ratio > AGREEMENT:
                    misses[aim.queries] += 1
                elif ratio < 1 / AGREEMENT:
                    agreements[aim.queries] = 0
                elif aim.draw:
                    agreements[aim.queries] += 1
            aims = [aim for aim in aims if agreements[aim.queries] < AGREEMENTS_NEEDED]

    def _beaten(self, problem: Problem, aims: Sequence[Aim], share: float) -> list[Aim]:
        """Those that searches of other kinds break at this share of their radius, or at the ceiling if none."""
        radii = [problem.radius(aim.queries[0]) for aim in aims]
        below = [replace(aim, eps=min(share * each, problem.eps)) for aim, each in zip(aims, radii, strict=True)]
        unbroken = [aim for aim, radius in zip(below, radii, strict=True) if radius == inf]
        search_margins(problem, unbroken, LONG_STEPS, STAGE, "witness")
        for turn, aimed in enumerate(targeted(problem, below, self.targets)):
            # A query with no wrong answer left to aim at gets another random start.
            by_query = {aim.queries: aim for aim in (*below, *aimed)}
            starts = [replace(aim, draw=(turn, aim.eps)) for aim in by_query.values()]
            large = [aim for aim in starts if (aim.eps or 0) >= LARGE_RADIUS * problem.widest]
            small = [
                aim for aim in starts if (aim.eps or 0) < LARGE_RADIUS * problem.widest and (aim.target or not turn)
            ]
            # From a corner, every pixel is as far from the clean image as it can be, and so outside any dead zone.
            search_margins(problem, large, CHECK_STEPS, STAGE, "corner")
            search_margins(problem, small, CHECK_STEPS, STAGE, "corner", _while_promising)
        squares.search_squares(problem, below, squares.TRIES, squares.while_promising)
        held = {aim.queries for aim in still_standing(problem, below)}
        return [aim for aim in aims if aim.queries not in held]


def _while_promising(steps: int) -> float:
    """A search from afar that is going to get there closes the margin about as 1 / steps."""
    return 0 if steps < 2 else 1 - 1 / steps


def _differ(one: float, other: float, ceiling: float) -> bool:
    smaller, larger = sorted(min(each, ceiling) for each in (one, other))
    return larger > MOST_BLUR * smaller
