"""The models that a run has loaded, kept only while they are still what their specs name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os.path import exists, expanduser
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models import depends_on_task, load_model
from pytest_vlprobust.runtime.isolation import stamp

MODELS_HELD = 3


def files_behind(spec: str) -> object:
    """Changes when a file that the spec names does, or one directly inside a folder that it names."""
    # Unlike Path's methods, these raise for no text: most parts of a spec are no paths.
    parts = map(expanduser, (spec, *spec.split(":")[1:]))
    paths = [Path(part).resolve() for part in filter(exists, parts)]
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()]
    return tuple(paths), tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)


def _stamp(model: nn.Module) -> tuple[object, str]:
    """Of what a checkpoint would hold. Any other buffer is a cache."""
    return stamp(list(filter(torch.is_tensor, model.state_dict(keep_vars=True).values())))


@dataclass
class _Loaded:
    model: nn.Module
    values: str
    """Of its weights, as they were loaded."""
    left_changed: tuple[str, object] | None = None
    """By which test, and in what state."""


class LoadedModels:
    def __init__(self) -> None:
        self._held: dict[object, _Loaded] = {}

    def get(self, spec: str, task: str) -> nn.Module:
        key = (spec, depends_on_task(spec) and task, files_behind(spec))
        if (loaded := self._held.pop(key, None)) is None:
            try:
                model = load_model(spec, task)
            except pytest.skip.Exception as skip:
                raise InputError(f"the model {spec!r} cannot be loaded: {skip}") from None
            # A factory may hand out one object again, with other weights.
            self._held = {other: each for other, each in self._held.items() if each.model is not model}
            loaded = _Loaded(model, _stamp(model)[1])
        self._held = dict([*self._held.items(), (key, loaded)][-MODELS_HELD:])
        return loaded.model

    def is_changed(self, model: nn.Module) -> bool:
        return any(each.model is model and each.values != _stamp(model)[1] for each in self._held.values())

    @contextmanager
    def accepting_changes(self) -> Iterator[None]:
        """For a fixture that is meant for every test."""
        untouched = [each for each in self._held.values() if not self.is_changed(each.model)]
        yield
        for each in untouched:
            each.values = _stamp(each.model)[1]

    def end_test(self, name: str) -> None:
        for each in self._held.values():
            now = _stamp(each.model)
            if now[1] == each.values:
                each.left_changed = None
            elif not each.left_changed or each.left_changed[1] != now:
                each.left_changed = name, now

    def check_not_left_changed(self, model: nn.Module) -> None:
        for each in self._held.values():
            if each.left_changed and each.model in model.modules() and each.left_changed[1] == _stamp(each.model):
                raise InputError(
                    f"{each.left_changed[0]} changed the model's weights and left them so. "
                    "This test would judge those, and not the model that was named. "
                    "Work on a copy.deepcopy of the model there, or restore its weights."
                )
