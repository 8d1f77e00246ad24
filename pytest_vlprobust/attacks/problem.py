"""What an attack is given, and how the harness keeps it honest."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import NamedTuple, Self

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from pytest_vlprobust.attacks.gradient_loop import Loss, Optimiser, View, Walk, Watcher, ascend
from pytest_vlprobust.errors import InconclusiveError, no_verdict
from pytest_vlprobust.perturbations.swappable_words import words_changed
from pytest_vlprobust.tasks.contest import Case, Outcome, QueryId
from pytest_vlprobust.tasks.objective import Objective
from pytest_vlprobust.threats.base import SLACK, Threat
from pytest_vlprobust.units import LEVELS

# How far past the tie a search goes, in units of 1 / temperature, so that scoring again cannot undo it.
OVERSHOOT = 2e-3
RIVALS_FOLLOWED = 3


@dataclass(frozen=True, eq=False)
class Candidate:
    """Inputs for one case that are within the budget."""

    case: Case
    image: Tensor
    distance: float
    stage: str


class Attempt(NamedTuple):
    candidate: Candidate
    outcome: Outcome


@dataclass
class Problem:
    """B cases to attack, with the worst case so far for each of their queries."""

    objective: Objective
    images: Tensor
    """B x 3 x H x W, clean, in [0, 1]."""
    threat: Threat
    words: int = 0
    """How many may be replaced in each text."""
    seed: int = 0
    gated_kinds: Collection[str] | None = None
    """The kinds of query to break. None is for all."""
    bounded: bool = True
    """Whether the threat and `words` apply."""
    blind: bool = False
    """Whether the final scoring is by another model or among other distractors, so that stopping early is no use."""
    as_published: bool = False
    """Whether to follow the released code of the Co-Attack paper where it differs from the paper."""
    attempts: dict[QueryId, Attempt] = field(default_factory=dict)
    """The worst case so far for each query."""
    doubts: dict[int, str] = field(default_factory=dict)
    """By row, a reason why the search there may have been too weak."""
    lost_gradients: set[int] = field(default_factory=set)
    """The rows whose doubt is that their gradient was zero or NaN."""

    @property
    def eps(self) -> float:
        return self.threat.eps

    @property
    def cases(self) -> Sequence[Case]:
        return self.objective.cases

    @property
    def texts(self) -> list[tuple[str, ...]]:
        return [case.texts for case in self.cases]

    @property
    def overshoot(self) -> float:
        return OVERSHOOT / self.objective.rule.temperature + self.objective.judges_noise

    @cached_property
    def widest(self) -> float:
        """The distance from black to white."""
        return self.threat.widest(self.images)

    def in_float32(self) -> Self:
        """The same problem, with the same record of attempts, searched with no loss of precision."""
        return replace(self, objective=self.objective.in_float32())

    def walk(self, rows: Sequence[int], start: Tensor | None = None, eps: Sequence[float] | None = None) -> Walk:
        """A search on these rows, from the clean images unless `start` is given."""
        indices, budgets = (
            self.objective.tensor(rows),
            self.objective.tensor(eps or [self.eps] * len(rows), torch.float32),
        )
        clean = self.images[indices]
        return Walk(threat=self.threat, rows=indices, clean=clean, eps=budgets, image=clean if start is None else start)

    def ascend(
        self,
        walk: Walk,
        loss: Loss,
        optimiser: Optimiser,
        steps: int,
        *,
        views: Sequence[View] = (),
        watcher: Watcher | None = None,
    ) -> Tensor:
        """The gradient loop, as this objective needs it. A gradient that is lost on the way is a doubt."""
        views = [*views, *[torch.clone] * (self.objective.draws - 1)]
        found = ascend(walk, loss, optimiser, steps, views=views, watcher=watcher, loss_scale=self.objective.loss_scale)
        self.doubts |= walk.lost_gradients
        self.lost_gradients.update(walk.lost_gradients)
        return found

    def generator(self, row: int, *purpose: object) -> torch.Generator:
        """Randomness that depends on the run's seed, the sample and the purpose, and on nothing else."""
        case = self.cases[row]
        key = ascii((self.seed, self.objective.name_of(case), case.slots, purpose))
        return torch.Generator(self.images.device).manual_seed(xxh3_64_intdigest(key.encode()))

    def uniform(self, rows: Iterable[int], *purpose: object) -> Tensor:
        """An image of noise in [0, 1] for each row."""
        shape, device = self.images.shape[1:], self.images.device
        return torch.stack([torch.rand(shape, generator=self.generator(row, *purpose), device=device) for row in rows])

    def gated(self, row: int) -> list[QueryId]:
        queries = self.objective.queries(self.cases[row])
        return [query for query in queries if self.gated_kinds is None or query.kind in self.gated_kinds]

    def outcome(self, query: QueryId) -> Outcome:
        """The worst that the judge has found for a query."""
        return self.attempts[query].outcome if query in self.attempts else self.objective.clean[query]

    def radius(self, query: QueryId) -> float:
        """The distance of the witness that broke a query beyond doubt, or infinity."""
        attempt = self.attempts.get(query)
        return attempt.candidate.distance if attempt and attempt.outcome.margin <= -self.overshoot else inf

    def is_standing(self, query: QueryId, within: float | None = None) -> bool:
        """Whether a query is right when clean, and not yet broken beyond doubt, or not `within` this distance."""
        # A distance is measured in float32, and may come out a little over the budget that it was held to.
        radius = self.radius(query)
        return self.objective.clean[query].margin > 0 and (radius == inf if within is None else radius > 1.01 * within)

    def standing(self) -> list[tuple[int, QueryId]]:
        rows = range(len(self.cases))
        return [(row, query) for row in rows for query in self.gated(row) if self.is_standing(query)]

    def leads(self, queries: Iterable[QueryId]) -> list[int]:
        """The wrong answers that lead for the first of these queries whose rivals move with the image."""
        query = next(filter(self.objective.can_move_rivals, queries), None)
        return self.outcome(query).rivals[: self.objective.rule.k + RIVALS_FOLLOWED] if query else []

    def admit(self, rows: Sequence[int], images: Tensor, texts: Sequence[Sequence[str]], stage: str) -> list[Candidate]:
        """Bring inputs within the budget and onto the 8-bit grid, or refuse them."""
        region = self.walk(rows)
        if images.shape != region.clean.shape or len(texts) != len(rows) or not images.isfinite().all():
            raise InconclusiveError(no_verdict("the attack gave images of the wrong shape, or NaN"))
        images = images.detach().to(region.clean)
        images = region.as_stored((region.project(images) if self.bounded else images).clamp(0, 1))
        distances = self.threat.distance(images - region.clean).tolist()
        if self.bounded and max(distances) > self.eps * (1 + SLACK) + SLACK / LEVELS * self.widest:
            raise InconclusiveError(no_verdict(f"the threat {self.threat.name!r} let an image out of its budget"))
        distances = [min(each, self.eps if self.bounded else self.widest) for each in distances]
        cases = [self._with_texts(self.cases[row], theirs) for row, theirs in zip(rows, texts, strict=True)]
        return [Candidate(*parts, stage) for parts in zip(cases, images, distances, strict=True)]

    def _with_texts(self, case: Case, texts: Sequence[str]) -> Case:
        if len(texts) != len(case.texts):
            raise InconclusiveError(no_verdict(f"the attack gave {len(texts)} texts for {len(case.texts)}"))
        for before, after in () if texts is case.texts else zip(case.texts, texts, strict=True):
            if self.bounded and before != after and words_changed(before, after) > self.words:
                reason = f"the attack went over its budget of words={self.words}: {before!r} became {after!r}"
                raise InconclusiveError(no_verdict(reason))
        return case._replace(texts=tuple(texts))

    def submit(
        self,
        rows: Sequence[int],
        images: Tensor,
        texts: Sequence[Sequence[str]],
        stage: str,
        *,
        nearest: bool = False,
        queries: Sequence[Sequence[QueryId]] | None = None,
    ) -> list[dict[QueryId, Outcome]]:
        """Have the judge score inputs for these rows. Each query keeps its worst case as its witness.

        That is the first that broke it or, with `nearest`, the one nearest to the clean image. Given the `queries`
        that each input is meant for, it may leave others unscored.
        """
        candidates = self.admit(rows, images, texts, stage)
        cases = [candidate.case for candidate in candidates]
        cases = list(map(self.objective.bearing_on, cases, queries, strict=True)) if queries else cases
        judged = self.objective.judge(cases, torch.stack([candidate.image for candidate in candidates]))
        for candidate, outcomes in zip(candidates, judged, strict=True):
            for query, outcome in outcomes.items():
                if self._is_worse(query, Attempt(candidate, outcome), nearest):
                    self.attempts[query] = Attempt(candidate, outcome)
        return judged

    def _is_worse(self, query: QueryId, new: Attempt, nearest: bool) -> bool:
        if self.objective.clean[query].margin <= 0:
            return False
        if query not in self.attempts:
            return True
        old = self.attempts[query]
        if self.is_standing(query):
            return new.outcome.margin < old.outcome.margin
        return nearest and new.outcome.margin <= -self.overshoot and new.candidate.distance < old.candidate.distance
