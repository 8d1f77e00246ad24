"""One evaluation within a test: its loading, its result and its verdict."""

from collections.abc import Mapping
from dataclasses import replace
from dis import get_instructions
from inspect import unwrap
from typing import Any, Self

import pytest
from torch import nn

from pytest_vlprobust.data import Dataset, load_data
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.errors import InconclusiveError, InputError, UnsupportedTaskError, no_verdict
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.gate.verdict import Rules, Verdict
from pytest_vlprobust.models.not_torch import as_module
from pytest_vlprobust.plugin import options, run_state
from pytest_vlprobust.plugin.applied_options import overrides
from pytest_vlprobust.plugin.checked_options import Choice
from pytest_vlprobust.plugin.collection import MARKER
from pytest_vlprobust.plugin.marker_parsing import Gate, gates_of
from pytest_vlprobust.plugin.models_and_data import ModelsAndData
from pytest_vlprobust.plugin.parametrizing import Planned
from pytest_vlprobust.report.records import baseline_record
from pytest_vlprobust.runtime.fingerprints import name_of
from pytest_vlprobust.settings import Limits, Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.validation import names_of, take

_ARGUMENTS = frozenset(
    {"attack", "eps", "norm", "patch", "words", "task", "model", "data", "direction", "max_asr", "min_radius"}
    | {"surrogate", "pipeline", "labels"}
)


class GateRun:
    def __init__(
        self, request: pytest.FixtureRequest, loader: ModelsAndData, gate: Gate, *, gated: bool = True
    ) -> None:
        self.request, self.loader, self.gate, self.gated = request, loader, gate, gated
        self.run_overrides: dict[str, Any] = {}
        chosen = getattr(getattr(request.node, "callspec", None), "params", {}).get("vlp_model")
        self._chosen = chosen if isinstance(chosen, Choice) else Choice(None, "")
        self.model_name = gate.model or self._chosen.spec or "vlp_model"
        self._given_model: nn.Module | None = None
        self.evaluation: Evaluation | None = None
        self.result: Result | None = None
        self.verdict: Verdict | None = None

    @classmethod
    def ungated(cls, request: pytest.FixtureRequest, loader: ModelsAndData, arguments: Mapping[str, Any]) -> Self:
        rest = dict(arguments)
        if limits := [name for name in (*names_of(Limits), "baseline") if name in rest]:
            raise InputError(f"vlp_evaluate applies no limit. Give {', '.join(limits)} to the result's check().")
        run = take(Run, rest)
        model = None if isinstance(rest.get("model"), str | None) else as_module(rest.pop("model"))
        gate_run = cls(request, loader, Gate.parse(rest, loader.settings), gated=False)
        gate_run.run_overrides, gate_run._given_model = run, model
        return gate_run

    def prepare(self) -> None:
        """All that can go wrong before the slow work."""
        gate = self.gate
        try:
            run, data = replace(self.loader.run, **self.run_overrides), self._data()
            self.evaluation = Evaluation(self._model(), data, self._with_surrogate_loaded(), run)
            self.gate = gate.for_model(self.model_name)
        except UnsupportedTaskError as error:
            if gate.skip_unsupported:
                pytest.skip(str(error))
            raise InputError(f"{error} To skip such tests, mark them with skip_unsupported=True.") from None

    def _with_surrogate_loaded(self) -> Spec:
        spec = self.gate.spec
        if not (isinstance(spec.surrogate, str) and spec.needs_gradient(self.gate.traits)):
            return spec
        return replace(spec, surrogate=self.loader.loaded.get(spec.surrogate, spec.task.checkpoint))

    def _model(self) -> nn.Module:
        task, specs = self.gate.spec.task.name, self.loader.settings.models(self.gate.spec.task.name)
        if self._given_model is not None:
            self.model_name = name_of(self._given_model)
            return self._given_model
        if self.gate.model:
            return self.loader.model(Choice(self.gate.model, task))
        if self._chosen.spec and self._chosen.task == task:
            self.loader.model(self._chosen)  # Here, a task that it cannot do may still be skipped.
        model = as_module(self.request.getfixturevalue("vlp_model"))
        origin = self.loader.origins.get(model)
        if origin and self._chosen.task != task:
            spec = origin.spec if origin.spec in specs or not specs else specs[0]
            model = self.loader.model(origin := Choice(spec, task))
        elif origin:
            model = self.loader.model(origin)  # Its file may have been written again since the fixture was set up.
        self.loader.option_behind("vlp_model", model, task)
        self.model_name = origin.spec if origin and origin.spec else name_of(model)
        return model

    def _data(self) -> Dataset:
        task = self.gate.spec.task.name
        if not self.gate.data:
            data = load_data(self.request.getfixturevalue("vlp_data"), task=task)
            if data not in self.loader.origins:
                self.loader.option_behind("vlp_data", data, task)
                return data
        return self.loader.data(Choice(self.gate.data, task))

    @property
    def rules(self) -> Rules:
        return self.gate.rules(self.loader.settings, self.request.path)

    @property
    def notes(self) -> list[str]:
        own = {name: getattr(self.gate, name) for name in ("model", "data", "samples")} | self.run_overrides
        own["surrogate"] = self.gate.spec.surrogate if isinstance(self.gate.spec.surrogate, str) else None
        return list(overrides(self.loader.config, {name: own[name] for name in own if name in options.OPTIONS}))

    def run(self) -> Result:
        if self.evaluation is None:
            raise InconclusiveError(no_verdict("the attack could not be set up"))
        if self.result is None:
            if self.gated:
                self.rules.reference(self.evaluation.settings)  # So that a mismatch does not wait for the attack.
            self.model_name += ", with changed weights" * self.loader.loaded.is_changed(self.evaluation.model)
            self.result = replace(self.evaluation.result(), model=self.model_name)
        return self.result

    def judge(self) -> None:
        __tracebackhide__ = True
        if self.gated:
            self.verdict = Verdict(self.run(), self.rules, self.model_name)
            run_state.applied_options(self.loader.config).witness(self.verdict, self.gate.limits)
            self.verdict.reach()
        elif self.result and self.result.doubts:
            # The test may have asserted on a rate that is too low.
            raise InconclusiveError(no_verdict(*self.result.doubts))

    @property
    def baseline(self) -> dict[str, Any] | None:
        return baseline_record(self.verdict) if self.verdict else None


def plan_gate_runs(request: pytest.FixtureRequest, loader: ModelsAndData) -> list[GateRun]:
    """The test's own gate, and those of markers that collection could not see, as on a unittest method."""
    planned: Planned | None = getattr(request, "param", None)
    gates = [planned.gate] if planned else []
    for mark in request.node.iter_markers(MARKER):
        if not planned or not any(mark is seen for seen in planned.marks):
            gates += [gate for gate, _ in gates_of(mark, loader.settings, request.path)]
    _check_parameters_are_used(request.node)
    return [GateRun(request, loader, gate) for gate in gates]


def _check_parameters_are_used(item: pytest.Function) -> None:
    """A parameter named as the marker's argument shows in the test's id, and looks as if it set that argument."""
    for name in _ARGUMENTS.intersection(getattr(getattr(item, "callspec", None), "params", ())):
        code = unwrap(item.function).__code__
        loads = (each.argval for each in get_instructions(code) if each.opname.startswith("LOAD"))
        if name not in code.co_cellvars and not any(
            name in (each if isinstance(each, tuple) else [each]) for each in loads
        ):
            raise InputError(
                f"the test's parameter {name!r} is never used, and does not reach its gate. "
                "Give vlp_robust a list of attacks or of eps, repeat the marker, or repeat --vlp-model."
            )
