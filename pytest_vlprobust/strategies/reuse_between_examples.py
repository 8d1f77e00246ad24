"""Keeping a scored model from one example to the next, for as long as its model stays the same."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from hypothesis import currently_in_test_context
from torch import nn

from pytest_vlprobust.data import load_data
from pytest_vlprobust.models import model_from
from pytest_vlprobust.runtime.fingerprints import weights_digest
from pytest_vlprobust.runtime.isolation import stamp
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.strategies.scored_model import ScoredModel

MODELS_KEPT = 4


class PytestRun(Protocol):
    """The pytest run, with its options."""

    @property
    def run(self) -> Run: ...

    def for_property(self, model: Any, data: Any, spec: Spec) -> tuple[Any, Any, Spec]:
        """What the options make of `assert_stable`'s arguments."""


class _Kept(NamedTuple):
    scored: ScoredModel
    stamp: object
    given: object
    """Held so that no other object takes the ids in the key."""


hosts: list[PytestRun] = []
_kept: dict[object, _Kept] = {}


def forget_scored_models() -> None:
    _kept.clear()


def _stamp(model: nn.Module) -> object:
    return stamp([*model.parameters(), *model.buffers()])


def _is_current(kept: _Kept) -> bool:
    prepared = kept.scored.prepared
    if kept.stamp != _stamp(prepared.model):
        return False
    return currently_in_test_context() or weights_digest(prepared.model) == prepared.weights


def scored_model_for(model: Any, data: Any, spec: Spec, overrides: Mapping[str, Any]) -> ScoredModel:
    run = replace(hosts[-1].run if hosts else Run(), **overrides)
    names = [each if isinstance(each, str | os.PathLike) else id(each) for each in (model, data, spec.surrogate)]
    # Each test starts anew, which reads every weight and probes the model's code. Galleries outlive that.
    key = (os.environ.get("PYTEST_CURRENT_TEST"), *names, repr(replace(spec, surrogate=None)), run)
    kept = _kept.pop(key, None)
    if kept is None or not _is_current(kept):
        given = model, data, spec
        if hosts:
            model, data, spec = hosts[-1].for_property(model, data, spec)
        model = model_from(model, spec.task.checkpoint)
        scored = ScoredModel(model, load_data(data, task=spec.task.name), spec, run)
        kept = _Kept(scored, _stamp(model), given)
    _kept[key] = kept
    if len(_kept) > MODELS_KEPT:
        del _kept[next(iter(_kept))]
    return kept.scored
