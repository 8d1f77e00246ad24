"""An evaluation that attacks nothing."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from pytest_vlprobust.data.samples import Dataset
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.engine.scoring import Scoreboard
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.models import model_from
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec


class Survey(Evaluation):
    """It scores the clean queries, and keeps its board for scoring other inputs."""

    def __init__(self, model: nn.Module, data: Dataset, spec: Spec, run: Run) -> None:
        # Any corruption gives the settings that a counterexample needs.
        super().__init__(model, data, replace(spec, attack="noise"), run)
        self._tell_the_host()
        prepared = PreparedModel(model, data, self.spec, run)
        with prepared.active():
            self.board = Scoreboard(prepared, prepared.task(spec.gated_kinds))
            self._unattacked = self.board.unattacked()

    @cached_property
    def surrogate(self) -> nn.Module | None:
        """Loaded once, and only for a property with a real attack."""
        return None if self.spec.surrogate is None else model_from(self.spec.surrogate, self.spec.task.checkpoint)

    def clean_result(self) -> Result:
        board = self.board
        queries = [board.query(query, board.unchanged(query.sample), outcome) for query, outcome in board.clean.items()]
        found = self._result(board, queries, board.prepared.judge, reused=0)
        return replace(found, attack="none", unattacked=self._unattacked, settings=self.settings | {"options": {}})
