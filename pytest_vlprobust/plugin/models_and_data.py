"""The models and data sets of one pytest run, each loaded once."""

import sys
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import pytest
from torch import nn

from pytest_vlprobust.data import Dataset, load_data
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.plugin import options, xdist_workers
from pytest_vlprobust.plugin.checked_options import FIXTURES_TASK, CheckedOptions, Choice
from pytest_vlprobust.plugin.loaded_models import LoadedModels, files_behind
from pytest_vlprobust.runtime.devices import choose_device
from pytest_vlprobust.runtime.fingerprints import is_made_from
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.tasks import task_named


class ModelsAndData:
    def __init__(self, config: pytest.Config, settings: CheckedOptions) -> None:
        self.config, self.settings = config, settings
        for task in settings.tasks_named:
            task_named(task)  # A misspelt one would leave its model or data unused.
        self.loaded = LoadedModels()
        self._data: dict[object, Dataset] = {}
        self.origins: WeakKeyDictionary[object, Choice] = WeakKeyDictionary()
        """Of what was loaded here. Anything else came from the user's own fixture."""
        # Collection is over, so a run with properties has imported this, and any other is spared Hypothesis.
        if "pytest_vlprobust.strategies" in sys.modules:
            from pytest_vlprobust.strategies import reuse_between_examples

            reuse_between_examples.hosts.append(self)
            config.add_cleanup(lambda: reuse_between_examples.hosts.remove(self))
            config.add_cleanup(reuse_between_examples.forget_scored_models)

    @cached_property
    def run(self) -> Run:
        run = xdist_workers.take_share(self.settings.run)
        choose_device(run.device)
        return run

    def model(self, choice: Choice | None) -> nn.Module:
        choice = _as_choice(choice)
        spec = choice.spec or self._only_model(choice.task)
        self.run  # noqa: B018  # A GPU that is not there should not wait for a download.
        model = self.loaded.get(spec, task_named(choice.task).checkpoint)
        self.origins[model] = Choice(spec, choice.task)
        return model

    def _only_model(self, task: str) -> str:
        specs = self.settings.models(task)
        if not specs:
            raise InputError(
                f"there is no model to test on {task}. Pass --vlp-model=SPEC (such as siglip, or hf:DIR), "
                "set vlp_model in the ini file, or override the vlp_model fixture."
            )
        if len(specs) > 1:
            raise InputError("this test cannot be repeated for each --vlp-model. Name one with model= on its marker.")
        return specs[0]

    def data(self, choice: Choice | None) -> Dataset:
        choice = _as_choice(choice)
        spec = choice.spec or self.settings.data(choice.task)
        how: dict[str, Any] = {} if spec == "sample" else {"task": choice.task, **self.settings.reading}
        if (key := (spec, *how.values(), files_behind(spec))) not in self._data:
            self._data[key] = load_data(spec, **how)
        data = self._data[key]
        self.origins[data] = Choice(spec, choice.task)
        return data

    def option_behind(self, fixture: str, value: Any, task: str) -> str | None:
        """The spec that a fixture's value is, or was made from. Refuses one that displaces what the options name."""
        name, is_model = fixture.removeprefix("vlp_"), fixture == "vlp_model"
        named = self.settings.models(task) if is_model else [self.settings.data(task)] * self.settings.names_data(task)
        holds = is_made_from if is_model else _holds_data
        for ours, origin in sorted(self.origins.items(), key=lambda each: each[0] is not value):
            if origin.spec in named and holds(value, ours):
                return origin.spec
        if not named:
            return None
        source = options.flag(name) if self.config.getoption(fixture) else f"{fixture} in the ini file"
        raise InputError(
            f"{source} names {' and '.join(named)}, but a {fixture} fixture of yours takes its place, so that would "
            f"not be judged. Remove one of them, or have your fixture ask for {fixture} and wrap what it is given."
        )

    def for_property(self, model: Any, data: Any, spec: Spec) -> tuple[Any, Any, Spec]:
        """A property's fixtures are for retrieval. Another task gets its own checkpoint and data, as a gate does."""
        if (task := spec.task.name) != FIXTURES_TASK and isinstance(model, nn.Module) and model in self.origins:
            name, specs = self.origins[model].spec, self.settings.models(task)
            model = self.model(Choice(name if name in specs or not specs else specs[0], task))
        if task != FIXTURES_TASK and isinstance(data, Dataset) and data in self.origins:
            data = self.data(Choice(None, task))
        return (
            model,
            data,
            replace(
                spec,
                samples=spec.samples or self.settings.samples,
                surrogate=self.settings.surrogate if spec.surrogate is None else spec.surrogate,
            ),
        )


def _as_choice(parameter: object) -> Choice:
    if not isinstance(parameter, Choice | None):
        raise InputError("vlp_model and vlp_data take no parameter. Repeat --vlp-model, or use model= on the marker.")
    return parameter or Choice(None)


def _holds_data(value: Dataset, ours: object) -> bool:
    images = {id(sample.image) for sample in ours} if isinstance(ours, Dataset) else set()
    return any(id(sample.image) in images for sample in value)
