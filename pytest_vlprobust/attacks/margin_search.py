"""A search on the task's margin that hands each success to the judge, and drops what is broken."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

import torch
from torch import Tensor

from pytest_vlprobust.attacks.gradient_loop import Walk
from pytest_vlprobust.attacks.losses import smooth_lead
from pytest_vlprobust.attacks.optimisers import AdaptiveSteps
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.tasks.contest import Contest, QueryId, padded
from pytest_vlprobust.threats.base import per_row
from pytest_vlprobust.units import LEVELS

# A broken query adds this to its image's loss, so that no earlier iterate still counts as the best.
REWARD = 100.0

Start = Literal["clean", "witness", "random", "corner"]
Pace = Callable[[int], float]
"""By how much of the clean margin a search must have moved it after so many steps, or else give up."""


@dataclass(frozen=True)
class Aim:
    """Queries of one case, to be broken by one image."""

    row: int
    queries: tuple[QueryId, ...]
    texts: tuple[str, ...]
    target: Sequence[int] = ()
    """The rivals to push ahead. With none, whichever lead."""
    eps: float | None = None
    """A budget of its own. Its queries then count as standing until they are broken within that."""
    draw: tuple[object, ...] = ()
    """Sets its random start apart from those of like aims."""


def aims_by_case(problem: Problem) -> list[Aim]:
    aims = [Aim(row, tuple(problem.gated(row)), case.texts) for row, case in enumerate(problem.cases)]
    return aims if problem.blind else still_standing(problem, aims)


def aims_by_query(problem: Problem) -> list[Aim]:
    return [Aim(row, (query,), problem.cases[row].texts) for row, query in problem.standing()]


def still_standing(problem: Problem, aims: Sequence[Aim]) -> list[Aim]:
    narrowed = [
        replace(aim, queries=tuple(query for query in aim.queries if problem.is_standing(query, aim.eps)))
        for aim in aims
    ]
    return [aim for aim in narrowed if aim.queries]


def targeted(problem: Problem, aims: Sequence[Aim], count: int) -> list[list[Aim]]:
    """Aims of one query each at their nearest wrong answers, then at their second nearest, and so on."""
    turns: list[list[Aim]] = [[] for _ in range(count)]
    for aim in aims:
        (query,) = aim.queries
        for turn, target in zip(turns, problem.objective.targets(query, count), strict=False):
            turn.append(replace(aim, target=target))
    return turns


def walk_for(problem: Problem, aims: Sequence[Aim], start: Tensor | None = None) -> Walk:
    return problem.walk([aim.row for aim in aims], start, [aim.eps or problem.eps for aim in aims])


class Scores:
    """The search model's contests for the queries of some aims."""

    def __init__(self, problem: Problem, aims: Sequence[Aim]) -> None:
        objective = problem.objective
        cases = [objective.bearing_on(problem.cases[aim.row]._replace(texts=aim.texts), aim.queries) for aim in aims]
        leads = [[*aim.target, *problem.leads(aim.queries)] for aim in aims]
        self._scorer = objective.scores(cases, [list(dict.fromkeys(each)) for each in leads])
        scored = [(at, query) for at, case in enumerate(cases) for query in objective.queries(case)]
        asked = [set(aim.queries) for aim in aims]
        wanted = [place for place, (at, query) in enumerate(scored) if query in asked[at]]
        self._wanted = objective.tensor(wanted)
        self.queries = [scored[place] for place in wanted]
        """For each row of the contest, the index of its aim and its query."""
        self.targets = padded(objective.device, [aims[at].target for at, _ in self.queries])
        self.of_aim = (
            objective.tensor(range(len(aims)))[:, None] == objective.tensor([at for at, _ in self.queries])
        ).float()

    def __call__(self, images: Tensor) -> Contest:
        return self._scorer(images)[self._wanted]


class MarginSearch:
    def __init__(self, problem: Problem, aims: Sequence[Aim], stage: str, pace: Pace | None = None) -> None:
        self.problem, self.aims, self.stage, self.pace = problem, list(aims), stage, pace
        self._steps, self._moved = 0, [0.0] * len(aims)
        self.best_images = problem.images[[aim.row for aim in aims]]
        self._best = self.best_images.new_full((len(aims),), -inf)
        self._prepare()

    def _prepare(self) -> None:
        self._scores = Scores(self.problem, self.aims)
        self._update_open()

    def _update_open(self) -> None:
        problem, queries = self.problem, self._scores.queries
        self._open = [problem.blind or problem.is_standing(query, self.aims[at].eps) for at, query in queries]
        self._open_mask = self.problem.objective.tensor(self._open, torch.bool)

    def _loss(self, contest: Contest) -> Tensor:
        leads = smooth_lead(self.problem.objective.rule, contest, self._scores.targets)
        return self._scores.of_aim @ leads.where(self._open_mask, REWARD)

    def loss(self, images: Tensor) -> Tensor:
        return self._loss(self._scores(images))

    def watch(self, images: Tensor) -> tuple[Tensor, list[int]]:
        contest, images = self._scores(images), images.detach()
        if not self.problem.blind:
            looks_broken = (self.problem.objective.rule.margins(contest) <= -self.problem.overshoot) & self._open_mask
            found = zip(self._scores.queries, looks_broken.tolist(), strict=True)
            if hopeful := sorted({at for (at, _), broken in found if broken}):
                self._submit(hopeful, images)
                self._update_open()
        loss = self._loss(contest)
        better = loss.detach() > self._best
        self._best = loss.detach().where(better, self._best)
        self.best_images = images.where(per_row(better), self.best_images)
        if self.pace:
            self._steps += 1
            for (at, query), margin in zip(
                self._scores.queries, self.problem.objective.rule.margins(contest).tolist(), strict=True
            ):
                self._moved[at] = max(self._moved[at], abs(1 - margin / self.problem.objective.clean[query].margin))
        return loss, self._unfinished()

    def _unfinished(self) -> list[int]:
        rows = zip(self._scores.queries, self._open, strict=True)
        least = self.pace(self._steps - 1) if self.pace else 0
        return sorted({at for (at, _), is_open in rows if is_open and self._moved[at] >= least})

    def keep(self, kept: list[int]) -> None:
        self._moved = [self._moved[at] for at in kept]
        self.aims = [self.aims[at] for at in kept]
        self._best, self.best_images = self._best[kept], self.best_images[kept]
        self._prepare()

    def _submit(self, chosen: list[int], images: Tensor) -> None:
        aims = [self.aims[at] for at in chosen]
        rows, texts = [aim.row for aim in aims], [aim.texts for aim in aims]
        nearest, queries = aims[0].eps is not None, [aim.queries for aim in aims]
        self.problem.submit(rows, images[chosen], texts, self.stage, nearest=nearest, queries=queries)

    def reached(self) -> list[tuple[Aim, float]]:
        """The best loss of each aim that is still searched."""
        return list(zip(self.aims, self._best.tolist(), strict=True))

    def finish(self) -> None:
        """The search model can be wrong either way, so the judge sees the best iterate of all that still stand."""
        if not self.problem.blind and (unfinished := self._unfinished()):
            self._submit(unfinished, self.best_images)


def search_margins(
    problem: Problem,
    aims: Sequence[Aim],
    steps: int,
    stage: str,
    start: Start = "clean",
    pace: Pace | None = None,
) -> list[Tensor]:
    """Run gradient steps on each aim, from the clean image, its witness so far, a random point or a random corner.

    A random start is for exploring, so it takes APGD's own long first steps. When the problem is blind, no aim is
    dropped, and the result is their best iterates, a batch at a time.
    """
    return [search.best_images for search in searches(problem, aims, steps, stage, start, pace)]


def searches(
    problem: Problem, aims: Sequence[Aim], steps: int, stage: str, start: Start = "clean", pace: Pace | None = None
) -> Iterator[MarginSearch]:
    for batch in batched(aims, problem.objective.batch_size):
        # An earlier batch may have broken these on its way.
        some = batch if problem.blind else still_standing(problem, batch)
        if not some or not steps:
            continue
        walk, optimiser = walk_for(problem, some), AdaptiveSteps(_first_step(problem), steps)
        if start == "witness":
            walk.image = walk.project(witnesses(problem, some))
        elif start != "clean":
            noise = torch.cat([problem.uniform([aim.row], stage, aim.queries, aim.target, *aim.draw) for aim in some])
            walk.scatter(noise.round() if start == "corner" else noise)
            optimiser = AdaptiveSteps(2, steps, momentum=0, inertia=0.25)
        search = MarginSearch(problem, some, stage, pace)
        problem.ascend(walk, search.loss, optimiser, steps, watcher=search)
        search.finish()
        yield search


def _first_step(problem: Problem) -> float:
    """As a share of the budget. Under one level, a step would be rounded away."""
    return min(max(problem.objective.first_step, problem.widest / LEVELS / (problem.eps or inf)), 1)


def witnesses(problem: Problem, aims: Sequence[Aim]) -> Tensor:
    """The image that has come nearest to breaking each aim's first query."""
    attempts = [problem.attempts.get(aim.queries[0]) for aim in aims]
    return torch.stack(
        [
            attempt.candidate.image if attempt else problem.images[aim.row]
            for aim, attempt in zip(aims, attempts, strict=True)
        ]
    )
