"""Image-to-text (TR) and text-to-image (IR) retrieval, by the cosine of embeddings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from itertools import count as counting_from
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_vlprobust.data import Dataset
from pytest_vlprobust.data.samples import Sample
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import Scorer, Task, commonest_share
from pytest_vlprobust.tasks.contest import Case, Contest, Outcome, QueryId, best, padded, pick
from pytest_vlprobust.tasks.gallery import Gallery, LoadImage


class Texts(NamedTuple):
    """The P texts of B cases."""

    embeddings: Tensor
    """P x D."""
    owner: Tensor
    """P: the case of each text."""
    of_case: Tensor
    """B x M, padded: the texts of each case."""


class Retrieval(Task):
    name = "retrieval"
    query_kinds = ("TR", "IR")
    kinds_answered_by_images = kinds_with_fixed_rivals = ("IR",)
    ranks = has_attacked_gallery = True
    text_noun = "caption"
    swaps_both_ways = False

    @classmethod
    def texts(cls, sample: Sample) -> tuple[str, ...]:
        return sample.captions

    @classmethod
    def labels(cls, sample: Sample) -> dict[str, Any]:
        return {"captions": sample.captions, "group": sample.group}

    @classmethod
    def fingerprinted(cls, sample: Sample) -> object:
        return sample.captions, sample.group

    def __init__(
        self,
        data: Dataset,
        gallery: Gallery,
        k: int,
        kinds: Sequence[str],
        attacked_captions: Mapping[int, Sequence[str]] | None = None,
        clean: Retrieval | None = None,
    ) -> None:
        """`clean` is the same task before the attack. It lends the embeddings of the captions that did not change."""
        super().__init__(data, gallery, k, kinds)
        self._clean, attacked = clean, attacked_captions or {}
        self.captions = tuple(text for at, sample in enumerate(data) for text in attacked.get(at, sample.captions))
        self._column_of = {text: column for column, text in enumerate(self.captions)}
        self._first_column = [0, *accumulate(len(sample.captions) for sample in data)]
        self._groups: dict[str, list[int]] = defaultdict(list)
        self._same_text: dict[str, list[int]] = defaultdict(list)
        self._images_of: dict[str, list[int]] = defaultdict(list)
        for position, sample in enumerate(data):
            if sample.group is not None:
                self._groups[sample.group].append(position)
            for column, text in zip(self.columns(position), sample.captions, strict=True):
                self._same_text[text].append(column)
                self._images_of[text].append(position)

    @cached_property
    def caption_embeddings(self) -> Tensor:
        if self._clean is None:
            return self.gallery.text_embeddings(self.captions)
        embeddings = self._clean.caption_embeddings.clone()
        if changed := [at for at, text in enumerate(self.captions) if text != self._clean.captions[at]]:
            embeddings[changed] = self.gallery.text_embeddings(tuple(self.captions[at] for at in changed))
        return embeddings

    @cached_property
    def image_embeddings(self) -> Tensor:
        return self.gallery.embeddings()

    def encode_gallery(self, samples: Sequence[int]) -> None:
        self.caption_embeddings  # noqa: B018
        super().encode_gallery(range(len(self.data)) if "IR" in self.kinds else samples)

    def columns(self, sample: int) -> range:
        """Where a sample's captions are among all captions."""
        return range(self._first_column[sample], self._first_column[sample + 1])

    def _group_of(self, sample: int) -> list[int]:
        group = self.data[sample].group
        return [sample] if group is None else self._groups[group]

    def mates(self, sample: int, slot: int) -> list[int]:
        """The other images that are right for one of a sample's captions: its group's, and those with the same text."""
        same_text = self._images_of[self.data[sample].captions[slot]]
        return sorted({*self._group_of(sample), *same_text} - {sample})

    def also_right(self, sample: int) -> list[int]:
        """The captions of other samples that are right for this image: its group's, and those with the same text."""
        texts = {text for each in self._group_of(sample) for text in self.data[each].captions}
        return sorted({column for text in texts for column in self._same_text[text]} - {*self.columns(sample)})

    def whole(self, sample: int) -> Case:
        texts = self.captions[self._first_column[sample] : self._first_column[sample + 1]]
        return Case(sample, texts, tuple(range(len(texts))))

    def cases(self, sample: int) -> list[Case]:
        return [self.whole(sample)]

    def queries(self, case: Case) -> list[QueryId]:
        is_whole = len(case.slots) == len(self.columns(case.sample))
        of_image = [QueryId(case.sample, "TR", None)] if "TR" in self.kinds and is_whole else []
        return of_image + [QueryId(case.sample, "IR", slot) for slot in case.slots if "IR" in self.kinds]

    def among_attacked(self, images: Mapping[int, LoadImage], texts: Mapping[int, Sequence[str]]) -> Task:
        return type(self)(self.data, self.gallery.with_images(images), self.k, self.kinds, texts, self)

    def embed_texts(self, runner: Runner, texts: Sequence[str]) -> Tensor:
        known = [text for text in texts if text in self._column_of]
        new = [text for text in texts if text not in self._column_of]
        parts = [self.caption_embeddings[runner.tensor([self._column_of[text] for text in known])]]
        if new:
            parts.append(runner.embed_texts(new))
        row_of = {text: row for row, text in enumerate(known + new)}
        return torch.cat(parts)[runner.tensor([row_of[text] for text in texts])]

    def texts_of(self, runner: Runner, cases: Sequence[Case]) -> Texts:
        ends = list(accumulate(len(case.texts) for case in cases))
        return Texts(
            self.embed_texts(runner, [text for case in cases for text in case.texts]),
            runner.tensor([row for row, case in enumerate(cases) for _ in case.texts]),
            padded(runner.device, [range(end - len(case.texts), end) for end, case in zip(ends, cases, strict=True)]),
        )

    def text_retrieval(self, runner: Runner, cases: Sequence[Case], texts: Texts, depth: int) -> Scorer:
        """By cosine. The right answers are the case's own texts, then those `also_right`."""
        others = [self.also_right(case.sample) for case in cases]
        not_wrong = [[*self.columns(case.sample), *more] for case, more in zip(cases, others, strict=True)]
        also_right = padded(runner.device, others)
        # Padding repeats a real column, so that it takes no wrong answer out.
        excluded = padded(runner.device, not_wrong)
        excluded = excluded.where(excluded >= 0, excluded[:, :1])
        captions = self.caption_embeddings

        def score(seen: Seen) -> Contest:
            cosines = seen.embedding @ captions.T
            right = torch.cat([pick(seen.embedding @ texts.embeddings.T, texts.of_case), pick(cosines, also_right)], 1)
            return Contest(right, *best(cosines.scatter(1, excluded, -inf), depth))

        return score

    def image_retrieval(self, runner: Runner, cases: Sequence[Case], texts: Texts, depth: int) -> Scorer:
        """By cosine. The right answers are the case's own image, then its `mates`."""
        own = runner.tensor([case.sample for case in cases])[texts.owner, None]
        mates = padded(runner.device, [self.mates(case.sample, slot) for case in cases for slot in case.slots])
        cosines = texts.embeddings @ self.image_embeddings.T
        of_mates = pick(cosines, mates)
        wrong = best(cosines.scatter(1, torch.cat([own, mates.where(mates >= 0, own)], 1), -inf), depth)
        return lambda seen: Contest(torch.cat([own_cosines(seen, texts)[:, None], of_mates], 1), *wrong)

    def query_order(self, runner: Runner, cases: Sequence[Case]) -> tuple[list[str], Tensor]:
        """The directions to score, and where the `queries` are among rows that come one direction after the other."""
        queries = [(row, query.kind) for row, case in enumerate(cases) for query in self.queries(case)]
        kinds = [kind for kind in ("TR", "IR") if any(kind == each for _, each in queries)]
        of_texts = counting_from(len(cases) if "TR" in kinds else 0)
        return kinds, runner.tensor([row if kind == "TR" else next(of_texts) for row, kind in queries])

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        texts, (kinds, order) = self.texts_of(runner, cases), self.query_order(runner, cases)
        makers = {"TR": self.text_retrieval, "IR": self.image_retrieval}
        directions = [makers[kind](runner, cases, texts, self.depth) for kind in kinds]
        return lambda seen: Contest.join([direction(seen) for direction in directions])[order]

    def targets(self, query: QueryId, outcome: Outcome, count: int) -> list[list[int]]:
        # The scores of the other images do not depend on the attacked one, so IR has nothing to aim at.
        return super().targets(query, outcome, count) if query.kind == "TR" else []

    def answer_embeddings(self, query: QueryId) -> tuple[Tensor, Tensor] | None:
        if self.judge.fused:
            return None
        return self.caption_embeddings[list(self.columns(query.sample))], self.caption_embeddings

    def text_margins(self, runner: Runner, seen: Seen, cases: Sequence[Case], for_image_query: bool) -> Tensor:
        texts = self.texts_of(runner, cases)
        if for_image_query:
            return own_cosines(seen, texts)
        return self.margins(self.image_retrieval(runner, cases, texts, self.k)(seen))

    def expected(self, query: QueryId) -> str:
        sample = self.data[query.sample]
        return sample.captions[0] if query.kind == "TR" else sample.id

    def describe(self, query: QueryId, answer: int) -> str:
        return self.captions[answer] if query.kind == "TR" else self.data[answer].id

    def commonest_answer(self, samples: int) -> dict[str, float]:
        captioned = [sample for sample in self.data if sample.captions]
        groups = [sample.id if sample.group is None else (sample.group,) for sample in captioned]
        by_caption = (group for group, sample in zip(groups, captioned, strict=True) for _ in sample.captions)
        # One caption is right for every image that has it, and one image for every copy of its captions.
        most_images = max(len(set(images)) for images in self._images_of.values())
        most_texts = max(sum(len(self._images_of[text]) for text in set(sample.captions)) for sample in captioned)
        shared = {"TR": most_images / len(captioned), "IR": most_texts / len(self.captions)} if most_images > 1 else {}
        by_group = {"TR": commonest_share(groups), "IR": commonest_share(by_caption)}
        return {kind: max(share, shared.get(kind, 0)) for kind, share in by_group.items()}


def own_cosines(seen: Seen, texts: Texts) -> Tensor:
    """P: each text with its own image. A matrix product, whose gradient, unlike an index's, is deterministic."""
    return (texts.embeddings @ seen.embedding.T).gather(1, texts.owner[:, None])[:, 0]
