"""Keeping a subject from one example to the next, for as long as its model stays the same."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from hypothesis import currently_in_test_context
from torch import nn

from pytest_vlprobust.data import load_data
from pytest_vlprobust.engine.probe import digest, weights_digest
from pytest_vlprobust.models import load_model
from pytest_vlprobust.spec import Run, Spec
from pytest_vlprobust.strategies.subject import Subject

SUBJECTS_KEPT = 4
VALUES_WATCHED = 16


class Host(Protocol):
    """The pytest run, with its options."""

    @property
    def run(self) -> Run: ...

    def for_property(self, model: Any, data: Any, spec: Spec) -> tuple[Any, Any, Spec]:
        """What the options make of `assert_stable`'s arguments."""


class _Kept(NamedTuple):
    subject: Subject
    stamp: object
    given: object
    """Held so that no other object takes the ids in the key."""


hosts: list[Host] = []
_kept: dict[object, _Kept] = {}


def forget_subjects() -> None:
    _kept.clear()


def _stamp(model: nn.Module) -> object:
    """Changes when the weights do, and is read far quicker than they are.

    Version counters miss a write through `.data`, so a few values of each tensor are watched as well.
    """
    tensors = list(chain(model.parameters(), model.buffers()))
    places = [(each.data_ptr(), each.is_inference() or each._version) for each in tensors]
    by_kind: dict[object, list[torch.Tensor]] = {}
    for each in tensors:
        # An odd stride does not stay in one column.
        watched = each.detach().reshape(-1)[:: each.numel() // VALUES_WATCHED | 1]
        by_kind.setdefault((each.device, each.dtype), []).append(watched)
    return places, digest(*map(torch.cat, by_kind.values()))


def _is_current(kept: _Kept) -> bool:
    session = kept.subject.session
    if kept.stamp != _stamp(session.model):
        return False
    return currently_in_test_context() or weights_digest(session.model) == session.weights


def subject_for(model: Any, data: Any, spec: Spec, overrides: Mapping[str, Any]) -> Subject:
    run = replace(hosts[-1].run if hosts else Run(), **overrides)
    names = [each if isinstance(each, str | os.PathLike) else id(each) for each in (model, data)]
    # Each test starts anew, which reads every weight and probes the model's code. Galleries outlive that.
    key = (os.environ.get("PYTEST_CURRENT_TEST"), *names, repr(spec), run)
    kept = _kept.pop(key, None)
    if kept is None or not _is_current(kept):
        given = model, data
        if hosts:
            model, data, spec = hosts[-1].for_property(model, data, spec)
        model = load_model(model, spec.task) if isinstance(model, str) else model
        subject = Subject(model, load_data(data, task=spec.task), spec, run)
        kept = _Kept(subject, _stamp(model), given)
    _kept[key] = kept
    if len(_kept) > SUBJECTS_KEPT:
        del _kept[next(iter(_kept))]
    return kept.subject
