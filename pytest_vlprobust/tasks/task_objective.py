"""The objective that a task makes of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from pytest_vlprobust.runtime.runner import Runner, Seen, batched
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import Case, Contest, Outcome, QueryId
from pytest_vlprobust.tasks.objective import Harm, Objective

FLOAT16_LOSS_SCALE = 1024.0


@dataclass
class TaskObjective(Objective):
    task: Task
    cases: Sequence[Case]
    clean: Mapping[QueryId, Outcome]
    search: Runner
    """The model that gives the gradients, perhaps at a lower precision."""
    float32_search: Runner
    judge_sees: Runner
    """The model under test, as the attacked images reach it."""
    most_images: int | None = None
    """Set where the images are larger than the model's own."""
    draws: int = 1
    judges_noise: float = 0.0

    def __post_init__(self) -> None:
        self.rule, self.device, self.swaps_both_ways = self.task.rule, self.search.device, self.task.swaps_both_ways
        self.first_step = self.task.first_step
        self.in_half_precision = self.search.precision in ("bf16", "fp16") and self.search is not self.float32_search
        self.loss_scale = FLOAT16_LOSS_SCALE if self.search.precision == "fp16" else 1.0

    @property
    def batch_size(self) -> int:
        return min(self.search.batch.images, self.most_images or self.search.batch.images)

    def queries(self, case: Case) -> list[QueryId]:
        return self.task.queries(case)

    def scores(self, cases: Sequence[Case], leads: Sequence[Sequence[int]]) -> Callable[[Tensor], Contest]:
        scorer = self.task.scorer(self.search, cases, leads)
        return lambda images: scorer(self.search.see(images))

    @torch.no_grad()
    def judge(self, cases: Sequence[Case], images: Tensor) -> list[dict[QueryId, Outcome]]:
        return self.task.outcomes(cases, self.judge_sees.see(images))

    def name_of(self, case: Case) -> str:
        return self.task.data[case.sample].id

    def bearing_on(self, case: Case, queries: Sequence[QueryId]) -> Case:
        return self.task.bearing_on(case, queries)

    def targets(self, query: QueryId, count: int) -> list[list[int]]:
        return self.task.targets(query, self.clean[query], count)

    def can_move_rivals(self, query: QueryId) -> bool:
        return query.kind not in self.task.kinds_with_fixed_rivals

    def in_float32(self) -> Self:
        return replace(self, search=self.float32_search)

    def text_harm(self, cases: Sequence[Case], images: Tensor | None, for_image_query: bool) -> Harm:
        def harm(seen: Seen, varied: list[Case], _: list[int]) -> Tensor:
            return -self.task.text_margins(self.search, seen, varied, for_image_query)

        samples = [case.sample for case in cases]
        return self.with_images(
            cases, self.task.gallery.seen(samples) if images is None else self.search.see(images), harm
        )

    def with_images(
        self, cases: Sequence[Case], seen: Seen, harm: Callable[[Seen, list[Case], list[int]], Tensor]
    ) -> Harm:
        """A harm that needs each text's image. `harm` gets a few images, their variants as cases, and the owners."""
        places = [(row, slot) for row, case in enumerate(cases) for slot in case.slots]

        def score(owners: Sequence[int], variants: Sequence[str]) -> Tensor:
            by_row = groupby(zip(owners, variants, strict=True), key=lambda pair: places[pair[0]][0])
            groups = [(row, list(pairs)) for row, pairs in by_row]
            parts = []
            # Each image brings many variants, so fewer images go at once.
            for some in batched(groups, max(self.batch_size // 4, 1)):
                varied = [
                    Case(
                        cases[row].sample,
                        tuple(text for _, text in pairs),
                        tuple(places[owner][1] for owner, _ in pairs),
                    )
                    for row, pairs in some
                ]
                parts.append(
                    harm(seen[[row for row, _ in some]], varied, [owner for _, pairs in some for owner, _ in pairs])
                )
            return torch.cat(parts)

        return score
