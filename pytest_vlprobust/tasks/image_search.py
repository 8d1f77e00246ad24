"""Image search (II): an image is the query, and the other images of its group are right."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import inf
from typing import Any

from torch import Tensor

from pytest_vlprobust.capabilities import EmbedsImages
from pytest_vlprobust.data import Dataset, Sample
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import Scorer, Task, commonest_share
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId, best, padded, pick

KIND = "II"


def _groups(data: Dataset) -> list[str | None]:
    """Data with no groups is grouped by its labels, so that a folder for each group will do."""
    has_groups = any(sample.group is not None for sample in data)
    return [sample.group if has_groups else sample.label for sample in data]


class ImageSearch(Task):
    name = "image-search"
    needs = (EmbedsImages,)
    query_kinds = kinds_answered_by_images = (KIND,)
    ranks = True

    @classmethod
    def labels(cls, sample: Sample) -> dict[str, Any]:
        return {"group": sample.group, "label": sample.label}

    @classmethod
    def with_queries(cls, data: Dataset) -> list[int]:
        """An image that is alone in its group is only a distractor."""
        sizes = Counter(groups := _groups(data))
        return [position for position, group in enumerate(groups) if group is not None and sizes[group] > 1]

    @cached_property
    def _members(self) -> list[list[int]]:
        """For each sample, its group."""
        groups, by_name = _groups(self.data), dict[str | None, list[int]]()
        for position, group in enumerate(groups):
            by_name.setdefault(group, []).append(position)
        return [by_name[group] for group in groups]

    def _mates(self, sample: int) -> list[int]:
        return [other for other in self._members[sample] if other != sample]

    @cached_property
    def image_embeddings(self) -> Tensor:
        return self.gallery.embeddings()

    def encode_gallery(self, samples: Sequence[int]) -> None:
        super().encode_gallery(range(len(self.data)))

    def queries(self, case: Case) -> list[QueryId]:
        return [QueryId(case.sample, KIND, None)]

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        own, images = runner.tensor([case.sample for case in cases])[:, None], self.image_embeddings
        mates = padded(runner.device, [self._mates(case.sample) for case in cases])

        def score(seen: Seen) -> Contest:
            cosines = seen.embedding @ images.T
            wrong = cosines.scatter(1, own, -inf).scatter(1, mates.where(mates >= 0, own), -inf)
            return Contest(pick(cosines, mates), *best(wrong, self.depth))

        return score

    def answer_embeddings(self, query: QueryId) -> tuple[Tensor, Tensor]:
        return self.image_embeddings[self._mates(query.sample)], self.image_embeddings

    def expected(self, query: QueryId) -> str:
        return self.data[self._mates(query.sample)[0]].id

    def describe(self, query: QueryId, answer: int) -> str:
        return self.data[answer].id

    def commonest_answer(self, samples: int) -> dict[str, float]:
        return {KIND: commonest_share(self._members[position][0] for position in self.with_queries(self.data))}
