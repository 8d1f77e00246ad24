"""From crafted inputs to the outcome of each query, by the model under test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from numpy.typing import NDArray

from pytest_vlprobust.engine.crafting import Crafted
from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.engine.witness_file import WitnessFile
from pytest_vlprobust.errors import InconclusiveError, no_verdict
from pytest_vlprobust.gate.measurement import Query, Witness
from pytest_vlprobust.progress import progress
from pytest_vlprobust.runtime.model_input_images import Pixels
from pytest_vlprobust.runtime.runner import Seen, batched
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import NOBODY, Case, Outcome, QueryId
from pytest_vlprobust.tasks.gallery import LoadImage


@dataclass(frozen=True, slots=True)
class ScoredInput:
    case: Case
    witness: Witness
    distance: float
    stage: str
    queries: tuple[QueryId, ...]


def _witness_image(pixels: Pixels, position: int, load: LoadImage) -> NDArray[Any]:
    return pixels.as_witness(position, load())


class Scoreboard:
    def __init__(self, prepared: PreparedModel, task: Task) -> None:
        self.prepared, self.task = prepared, task
        self.clean = prepared.clean_outcomes(task)
        self.commonest_answer = task.commonest_answer(len(prepared.positions))
        self._witnesses = WitnessFile()
        self._entries: dict[QueryId, ScoredInput] = {}
        self._unscored: list[ScoredInput] = []
        self._outcomes: dict[QueryId, Outcome] = {}

    def add(self, crafted: Crafted) -> None:
        load = partial(_witness_image, self.prepared.pixels, crafted.case.sample, self._witnesses.add(crafted.image))
        witness = Witness(crafted.case.texts, load)
        entry = ScoredInput(crafted.case, witness, crafted.distance, crafted.stage, crafted.queries)
        self._entries |= dict.fromkeys(crafted.queries, entry)
        if crafted.outcomes is None:
            self._unscored.append(entry)
        else:
            self._outcomes |= crafted.outcomes

    def score(self) -> list[Query]:
        if self.prepared.spec.gallery == "attacked":
            self._score_among_attacked()
        else:
            with progress("scoring attacked inputs", len(self._unscored), "image") as advance:
                for entries in batched(self._unscored, self.task.judged_at_once):
                    self.prepared.batch.halving(partial(self._score_among_clean, entries))
                    advance(len(entries))
        return [
            self.query(query, self._entries.get(query), self._outcomes.get(query, clean))
            for query, clean in self.clean.items()
        ]

    def judge(self, entries: Sequence[ScoredInput]) -> Iterator[dict[QueryId, Outcome]]:
        """The outcomes of each entry's queries, among clean distractors. An image that is unchanged costs no pass."""

        def see(some: Sequence[ScoredInput]) -> Iterator[Seen]:
            changed = [self.prepared.pixels.served(entry.witness.image) for entry in some if entry.distance]
            fresh, rows = self.task.judge.see(torch.cat(changed)) if changed else None, count()
            for entry in some:
                yield fresh[[next(rows)]] if fresh and entry.distance else self.task.gallery.seen([entry.case.sample])

        for block in batched(entries, self.task.judged_at_once):
            seen = Seen.join([each for some in batched(block, self.prepared.batch.images) for each in see(some)])
            cases = [self.task.bearing_on(entry.case, entry.queries) for entry in block]
            for entry, outcomes in zip(block, self.task.outcomes(cases, seen), strict=True):
                yield {query: outcomes[query] for query in entry.queries}

    def _score_among_clean(self, entries: Sequence[ScoredInput]) -> None:
        for outcomes in self.judge(entries):
            self._outcomes |= outcomes

    def _score_among_attacked(self) -> None:
        by_sample = {entry.case.sample: entry for entry in self._unscored}
        if len(by_sample) != len(self._unscored):
            raise InconclusiveError(no_verdict('gallery="attacked" needs one attacked image for each sample'))
        images = {sample: entry.witness.load for sample, entry in by_sample.items() if entry.distance}
        captions = {sample: entry.case.texts for sample, entry in by_sample.items()}
        self.task = self.task.among_attacked(images, captions)
        self._outcomes = self.prepared.clean_outcomes(self.task)

    def unchanged(self, sample: int) -> ScoredInput:
        texts = self.task.texts(self.prepared.data[sample])
        witness = Witness(texts, partial(self.prepared.pixels.original, sample))
        return ScoredInput(Case(sample, texts, tuple(range(len(texts)))), witness, 0.0, "none", ())

    def unattacked(self) -> list[Query]:
        """With `labels`, the rest of the data, on which only clean accuracy is held."""
        if not self.prepared.spec.labels:
            return []
        others = sorted(set(self.task.with_queries(self.prepared.data)) - set(self.prepared.positions))
        outcomes = self.prepared.clean_outcomes(self.task, others)
        return [self.query(query, self.unchanged(query.sample), outcome) for query, outcome in outcomes.items()]

    def query(self, query: QueryId, entry: ScoredInput | None, outcome: Outcome) -> Query:
        clean, whole = self.clean.get(query, outcome), self.task.texts(self.prepared.data[query.sample])
        if entry is None:
            if clean.margin > 0 and query.kind in self.prepared.spec.gated_kinds:
                raise InconclusiveError(no_verdict("the attack gave no inputs for a query that is right when clean"))
            entry = self.unchanged(query.sample)
        own = entry.case.part(query.slot)
        rival, answer = outcome.rivals[0], outcome.said
        if answer is None:
            answer = "" if rival == NOBODY else self.task.describe(query, rival)
        return Query(
            sample=self.prepared.data[query.sample].id,
            kind=query.kind,
            index=query.slot or 0,
            right_clean=clean.margin > 0,
            right_adversarial=outcome.margin > 0,
            clean_rank=clean.rank,
            rank=outcome.rank,
            clean_margin=clean.margin,
            margin=outcome.margin,
            expected=self.task.expected(query),
            answer=answer,
            clean_texts=tuple(whole[slot] for slot in own.slots),
            texts=own.texts,
            distance=entry.distance,
            stage=entry.stage,
            witness=entry.witness,
            clean_answer=(clean.said or "") if self.task.generates() else "",
            is_valid=self.task.is_valid(query, answer) if outcome.margin <= 0 else None,
        )
