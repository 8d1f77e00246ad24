"""All that an attack knows of a model and a task: scores that it can follow, and a judge."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.runtime.devices import tensor_on
from pytest_vlprobust.tasks.base import ACCURACY_KIND
from pytest_vlprobust.tasks.contest import NOBODY, Case, Contest, Outcome, QueryId, Rule

Harm = Callable[[Sequence[int], Sequence[str]], Tensor]
"""Given variants, each with the index of the text that it varies, in order of that index: higher is more harmful."""


class Objective(ABC):
    """For one batch of cases. The scores only guide the search, so they may come from another model than the judge."""

    cases: Sequence[Case]
    clean: Mapping[QueryId, Outcome]
    """How the judge finds each query before the attack."""
    rule: Rule
    device: torch.device
    swaps_both_ways = True
    in_half_precision = False
    loss_scale = 1.0
    first_step = 1.0
    """Of a search from the clean image, as a share of the budget."""
    draws = 1
    """How many gradients to average, for a model whose outputs are random."""
    judges_noise = 0.0
    """How far a margin may move when the model under test is run in another batch, or on another machine."""

    @property
    def batch_size(self) -> int:
        return len(self.cases)

    @abstractmethod
    def queries(self, case: Case) -> list[QueryId]: ...

    @abstractmethod
    def scores(self, cases: Sequence[Case], leads: Sequence[Sequence[int]]) -> Callable[[Tensor], Contest]:
        """A differentiable function of the cases' images, with a row for each of their queries in turn.

        `leads` are the wrong answers that led for each image when it was last judged.
        """

    @abstractmethod
    def judge(self, cases: Sequence[Case], images: Tensor) -> list[dict[QueryId, Outcome]]:
        """What the model under test makes of these images, with the cases' texts."""

    def name_of(self, case: Case) -> str:
        """Seeds follow this, so it must not depend on the batch."""
        return str(case.sample)

    def bearing_on(self, case: Case, queries: Sequence[QueryId]) -> Case:
        """What must be scored for these queries."""
        return case

    def targets(self, query: QueryId, count: int) -> list[list[int]]:
        """Sets of k wrong answers, each worth an attack of its own."""
        return [[rival] for rival in self.clean[query].rivals[:count] if rival != NOBODY]

    def can_move_rivals(self, query: QueryId) -> bool:
        """Whether the wrong answers' scores depend on the attacked image."""
        return True

    def text_harm(self, cases: Sequence[Case], images: Tensor | None, for_image_query: bool) -> Harm:
        """How much a variant of each of the cases' texts hurts, with these images or else the clean ones."""
        raise NotImplementedError("these cases have no texts")

    def in_float32(self) -> Self:
        """The same, with no loss of precision in the scores."""
        return self

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.long) -> Tensor:
        return tensor_on(self.device, values, dtype)


class ClassScores(Objective):
    """Any function from B images to B x C logits. It lets an attack run with no data set, task or engine."""

    def __init__(self, logits: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> None:
        self._logits, self._labels, self.device, self.rule = logits, labels, images.device, Rule(k=1, temperature=1.0)
        self.cases = [Case(row, (), ()) for row in range(len(images))]
        self.clean = {query: each for found in self.judge(self.cases, images) for query, each in found.items()}

    def queries(self, case: Case) -> list[QueryId]:
        return [QueryId(case.sample, ACCURACY_KIND, None)]

    def scores(self, cases: Sequence[Case], leads: Sequence[Sequence[int]]) -> Callable[[Tensor], Contest]:
        labels = self._labels[[case.sample for case in cases]]

        def contest(images: Tensor) -> Contest:
            logits = self._logits(images)
            return Contest.among(logits, functional.one_hot(labels, logits.shape[1]).bool(), logits.shape[1])

        return contest

    @torch.no_grad()
    def judge(self, cases: Sequence[Case], images: Tensor) -> list[dict[QueryId, Outcome]]:
        outcomes = self.rule.outcomes(self.scores(cases, ())(images))
        return [{self.queries(case)[0]: outcome} for case, outcome in zip(cases, outcomes, strict=True)]
