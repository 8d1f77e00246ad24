"""`auto`, the default: ever longer searches, each on the queries that the last left standing."""

from dataclasses import dataclass, replace
from itertools import groupby

import torch

from pytest_vlprobust.attacks import scouting, squares
from pytest_vlprobust.attacks.base import Inputs, Traits
from pytest_vlprobust.attacks.margin_search import (
    Aim,
    Start,
    aims_by_case,
    aims_by_query,
    search_margins,
    witnesses,
)
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.attacks.word_swaps import Source, Swapping, swap_in_cases
from pytest_vlprobust.families import Family
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.tasks.contest import Case
from pytest_vlprobust.validation import check_count

REVISION = 1
LIMITED_REVISION = 2
"""Of `auto` with few targets, or under a `max_steps` that cuts a stage."""
QUICK_STEPS = 10
LONG_STEPS = 50
TARGETS = 9
NEAREST_TARGETS = 3
MOST_SCOUTED_TARGETS = 6
DEEP_STEPS = 100
FURTHER_STEPS = 50
LAST_TRIES: tuple[tuple[str, Start], ...] = (("restart", "random"), ("polish", "witness"))
JOINT_ROUNDS = 2
JOINT_STEPS = 15
WORDS_TRIED_AT_ONCE = 8

Stage = tuple[str, int]
"""A name, and which turn of it."""


@dataclass(frozen=True, kw_only=True)
class Auto(Swapping):
    keep_meaning: bool = True
    max_steps: int | None = None
    """The most steps, with a gradient or without, that any one query is given. By default, enough for every stage."""
    targets: int = TARGETS

    def __post_init__(self) -> None:
        check_count("targets", self.targets, 0)
        if self.max_steps is None:
            object.__setattr__(self, "max_steps", sum(_wanted_steps(max(self.targets, TARGETS)).values()))
        check_count("max_steps", self.max_steps, 1)

    @property
    def plan(self) -> dict[Stage, int]:
        """The steps of each stage. Targets are served last, so that more of them take nothing from another stage."""
        left, granted = self.max_steps or 0, {}
        for stage, steps in _wanted_steps(self.targets).items():
            granted[stage] = min(steps, left)
            left -= granted[stage]
        return granted

    @property
    def cut_stages(self) -> list[str]:
        wanted = _wanted_steps(self.targets)
        return list(dict.fromkeys(stage[0] for stage, steps in self.plan.items() if steps < wanted[stage]))

    @property
    def traits(self) -> Traits:
        is_limited = self.cut_stages or (scouting.STAGE, 0) in self.plan
        return Traits(
            family=Family.ADAPTIVE, revision=LIMITED_REVISION if is_limited else REVISION, helpers=self.helpers
        )

    def notes(self, eps: float) -> list[str]:
        if not (eps and self.cut_stages):
            return []
        return [f"max_steps={self.max_steps} cut these stages of auto short: {', '.join(self.cut_stages)}"]

    def run(self, problem: Problem) -> Inputs | None:
        swaps = problem.words and any(problem.texts)
        if not problem.eps and not swaps:
            return Inputs()
        plan, source = self.plan if problem.eps else dict.fromkeys(self.plan, 0), self.source(problem)
        if problem.blind:
            return self._without_stopping(problem, source, min(sum(plan.values()), LONG_STEPS))
        search_margins(problem, aims_by_case(problem), plan["quick", 0], "quick")
        search_margins(problem, aims_by_query(problem), plan["long", 0], "long", "witness")
        steps_each = plan.get((scouting.STAGE, 0), 0) // scouting.CANDIDATES
        turns = scouting.scouted(problem, aims_by_query(problem), self.targets, steps_each)
        # The further targets seldom succeed, so they gain more from sharing batches than from waiting for each other.
        rounds = groupby(enumerate(turns), lambda turn: (min(turn[0], NEAREST_TARGETS), plan["targeted", turn[0]]))
        for (_, steps), together in rounds:
            search_margins(problem, [aim for _, aims in together for aim in aims], steps, "targeted", "random")
        for stage, start in LAST_TRIES:
            aims = [_at_nearest_miss(problem, aim) for aim in aims_by_query(problem)]
            # These are often near misses, by less than half precision can see.
            search_margins(problem.in_float32(), aims, plan[stage, 0], stage, start)
        if swaps:
            _swap(problem, source, "text", on_witness=False)
            for turn in range(JOINT_ROUNDS if problem.eps else 0):
                aims = _swap(problem, source, "joint", on_witness=True)
                search_margins(problem, aims, plan["joint", turn], "joint", "witness")
        squares.search_squares(problem, aims_by_query(problem), plan[squares.STAGE, 0])
        return None

    def _without_stopping(self, problem: Problem, source: Source, steps: int) -> Inputs:
        """One image and one set of texts for each case, pushed as far as they go."""
        texts = problem.texts
        if problem.words and any(texts):
            harm = problem.objective.text_harm(problem.cases, None, for_image_query=True)
            texts = swap_in_cases(problem.cases, problem.words, source, harm, breadth=WORDS_TRIED_AT_ONCE)
        aims = [replace(aim, texts=texts[aim.row]) for aim in aims_by_case(problem)]
        return Inputs(torch.cat(search_margins(problem, aims, steps, "long")) if steps else None, texts)


def _wanted_steps(targets: int) -> dict[Stage, int]:
    """In the order in which a budget is shared out."""
    once = {"quick": QUICK_STEPS, "long": LONG_STEPS, "restart": DEEP_STEPS, "polish": LONG_STEPS}
    return (
        {(name, 0): steps for name, steps in (once | {squares.STAGE: squares.TRIES}).items()}
        | {("joint", turn): JOINT_STEPS for turn in range(JOINT_ROUNDS)}
        | {("targeted", turn): DEEP_STEPS if turn < NEAREST_TARGETS else FURTHER_STEPS for turn in range(targets)}
        | (
            {(scouting.STAGE, 0): scouting.CANDIDATES * scouting.STEPS_EACH}
            if 0 < targets <= MOST_SCOUTED_TARGETS
            else {}
        )
    )


def _at_nearest_miss(problem: Problem, aim: Aim) -> Aim:
    rivals = problem.outcome(aim.queries[0]).rivals[: problem.objective.rule.k]
    return replace(aim, target=rivals) if problem.objective.can_move_rivals(aim.queries[0]) else aim


def _swap(problem: Problem, source: Source, stage: str, *, on_witness: bool) -> list[Aim]:
    """Give each standing query its most harmful texts for the clean image, or for its witness so far.

    Returns the aims, with those texts, whose texts changed.
    """
    changed = []
    for for_image in (False, True):
        aims = [aim for aim in aims_by_query(problem) if (aim.queries[0].slot is None) == for_image]
        for some in batched(aims, problem.objective.batch_size):
            rows = [aim.row for aim in some]
            images = witnesses(problem, some) if on_witness else problem.images[rows]
            parts = [problem.cases[aim.row].part(aim.queries[0].slot) for aim in some]
            harm = problem.objective.text_harm(parts, images if on_witness else None, for_image)
            swapped = swap_in_cases(parts, problem.words, source, harm, breadth=WORDS_TRIED_AT_ONCE)
            texts = [
                _merged(problem.cases[row], part.slots, new)
                for row, part, new in zip(rows, parts, swapped, strict=True)
            ]
            problem.submit(rows, images, texts, stage, queries=[aim.queries for aim in some])
            changed += [replace(aim, texts=new) for aim, new in zip(some, texts, strict=True) if new != aim.texts]
    return changed


def _merged(case: Case, slots: tuple[int, ...], texts: tuple[str, ...]) -> tuple[str, ...]:
    """`slots` are all of the case's, or one."""
    at = case.slots.index(slots[0])
    return case.texts[:at] + texts + case.texts[at + len(texts) :]
