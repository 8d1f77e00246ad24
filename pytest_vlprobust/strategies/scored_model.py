"""A model with its data, scored once when clean, so that an example costs only the passes on what it changed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from pytest_vlprobust.attacks.corruptions import check_boxes_still_fit
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.scoring import ScoredInput
from pytest_vlprobust.gate.fixed_limits import check_judgeable
from pytest_vlprobust.gate.measurement import Query, Witness
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.perturbations.base import Context, Perturbation
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.settings import Limits, Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.strategies.clean_survey import Survey
from pytest_vlprobust.strategies.real_attacks import Attack
from pytest_vlprobust.units import LEVELS


class ScoredModel:
    def __init__(self, model: nn.Module, data: Dataset, spec: Spec, run: Run) -> None:
        self._survey = Survey(model, data, spec, run)
        self.clean = self._survey.clean_result()
        self._board = self._survey.board
        self.prepared, self.task = self._board.prepared, self._board.task
        self._eligible: dict[tuple[float, float | None], list[int]] = {}
        self.reasons_logged: set[str] = set()

    def eligible(self, min_margin: float, min_clean: float | None) -> list[int]:
        """The positions of the samples with a query that is right by more than `min_margin`, narrowest first."""
        if (min_margin, min_clean) not in self._eligible:
            # A model that always gives one answer is perfectly stable.
            check_judgeable(self.clean, Limits(min_clean=min_clean).min_clean)
            margins = defaultdict(list)
            for query, outcome in self._board.clean.items():
                if outcome.margin > min_margin:
                    margins[query.sample].append(outcome.margin)
            self._eligible[min_margin, min_clean] = sorted(margins, key=lambda sample: min(margins[sample]))
        return self._eligible[min_margin, min_clean]

    def under(self, perturb: Perturbation | Attack, positions: Sequence[int]) -> Result:
        """The queries of these samples. Those that a perturbation leaves as they were are not among them."""
        if isinstance(perturb, Attack):
            return perturb.result(self._survey, positions)
        check_boxes_still_fit(perturb, type(self.task))
        prepared, queries = self.prepared, []
        with prepared.active():
            for some in batched(positions, 1 if prepared.pixels.vary_in_size else self.task.judged_at_once):
                queries += prepared.batch.halving(partial(self._judge, perturb, some))
        return replace(self.clean, queries=[query for query in queries if query.changed != "nothing"])

    def _judge(self, perturb: Perturbation, positions: Sequence[int]) -> list[Query]:
        board, changed, queries = self._board, list(self._change(perturb, positions)), []
        for entry, outcomes in zip(changed, board.judge(changed), strict=True):
            # Only a sample that broke is ever shown, so the others' images need not stay in memory.
            if not any(board.clean[query].margin > 0 >= outcome.margin for query, outcome in outcomes.items()):
                entry = replace(entry, witness=board.unchanged(entry.case.sample).witness)
            queries += [board.query(query, entry, outcome) for query, outcome in outcomes.items()]
        return queries

    def _change(self, perturb: Perturbation, positions: Sequence[int]) -> Iterator[ScoredInput]:
        """Those of the samples that the perturbation changes."""
        self.prepared.pixels.prefetch(positions)
        for position in positions:
            clean = self.prepared.pixels.to_change([position])[0]
            case, context = self.task.whole(position), Context.of(self.task, position, self._board.clean)
            image = perturb.change_levels(clean, context)
            texts = tuple(perturb.change_text(text, context) for text in case.texts)
            distance = int((image.short() - clean).abs().max()) / LEVELS
            if distance or texts != case.texts:
                witness, queries = Witness(texts, image.contiguous().numpy().copy), tuple(self.task.queries(case))
                yield ScoredInput(case._replace(texts=texts), witness, distance, "property", queries)
