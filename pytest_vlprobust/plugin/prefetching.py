"""What `vlprobust prefetch` adds to a pytest run: it loads all that the collected tests name, which downloads it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat

import pytest
import torch

from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.data import load_data
from pytest_vlprobust.errors import InputError, UnsupportedTaskError
from pytest_vlprobust.models import load_model
from pytest_vlprobust.perturbations import language_models
from pytest_vlprobust.plugin import run_state
from pytest_vlprobust.plugin.checked_options import CheckedOptions
from pytest_vlprobust.plugin.collection import MARKER, is_ours
from pytest_vlprobust.plugin.marker_parsing import Gate, gates_of


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if session.testsfailed:
        return
    settings, say = run_state.checked_options(session.config), session.config.get_terminal_writer().line
    try:
        needs = dict(need for gate in _gates(session.items, settings) for need in _needs(gate, settings))
        for name, fetch in needs.items():
            try:
                fetch()
                say(f"ready: {name}")
            except UnsupportedTaskError as error:
                say(f"left out: {name}: {error}")
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    session.items.clear()  # Or pytest would list them.


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


def _gates(items: list[pytest.Item], settings: CheckedOptions) -> Iterator[Gate]:
    marks = [[(mark, item.path) for mark in item.iter_markers(MARKER)] for item in items if is_ours(item)]
    yield from (gate for found in marks for mark, path in found for gate, _ in gates_of(mark, settings, path))
    if not marks or not all(marks):
        # What a test's body will ask for cannot be known, so this stands for it: the options, and the default attack.
        for task in settings.tasks_named:
            yield Gate.parse({"task": task}, settings)


def _needs(gate: Gate, settings: CheckedOptions) -> Iterator[tuple[str, Callable[[], object]]]:
    spec = gate.spec
    task = spec.task.checkpoint
    for model in [*([gate.model] if gate.model else settings.models(spec.task.name)), spec.source, spec.surrogate]:
        if isinstance(model, str):
            yield f"model {model} for {task}", partial(load_model, model, task)
    if (data := gate.data or settings.data(spec.task.name)) != "sample":
        yield f"data {data} for {spec.task.name}", partial(load_data, data, task=spec.task.name, **settings.reading)
    if spec.words and spec.task.text_noun:
        loaders = chain([language_models.MaskedLanguageModel], repeat(language_models.InferenceModel))
        for name, loader in zip(traits_of(spec.build_attack()).helpers, loaders, strict=False):
            yield f"language model {name}", partial(loader, name, torch.device("cpu"))
