"""The objective of a model that gives no gradient: its own scores, with a surrogate's gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import Case, Contest, Outcome, QueryId
from pytest_vlprobust.tasks.task_objective import TaskObjective


@dataclass(kw_only=True)
class SurrogateObjective(TaskObjective):
    """`task` and `search` are the surrogate's. Every step is scored by the model under test."""

    under_test: Task

    def __post_init__(self) -> None:
        super().__post_init__()
        # The scores are the judge's own, so the surrogate's precision cannot blur them.
        self.rule, self.in_half_precision = self.under_test.rule, False

    def scores(self, cases: Sequence[Case], leads: Sequence[Sequence[int]]) -> Callable[[Tensor], Contest]:
        guide, scorer = super().scores(cases, leads), self.under_test.scorer(self.judge_sees, cases, leads)

        def contest(images: Tensor) -> Contest:
            with torch.no_grad():
                true = scorer(self.judge_sees.see(images.detach()))
            return true.with_gradient_of(guide(images)) if images.requires_grad and torch.is_grad_enabled() else true

        return contest

    @torch.no_grad()
    def judge(self, cases: Sequence[Case], images: Tensor) -> list[dict[QueryId, Outcome]]:
        return self.under_test.outcomes(cases, self.judge_sees.see(images))

    def targets(self, query: QueryId, count: int) -> list[list[int]]:
        return self.under_test.targets(query, self.clean[query], count)
