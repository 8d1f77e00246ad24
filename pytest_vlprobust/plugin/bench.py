"""The models and data sets of one pytest run, each loaded once."""

import sys
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import pytest
from torch import nn

from pytest_vlprobust.data import Dataset, load_data
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models import load_model
from pytest_vlprobust.models.hardware import choose_device
from pytest_vlprobust.plugin import options, workers
from pytest_vlprobust.plugin.parametrizing import Choice
from pytest_vlprobust.spec import Run, Spec

MODELS_HELD = 3


class Bench:
    def __init__(self, config: pytest.Config) -> None:
        self.settings = options.settings(config)
        self._load_model = lru_cache(MODELS_HELD)(load_model)
        self._load_data = lru_cache(None)(load_data)
        self.origins: WeakKeyDictionary[object, Choice] = WeakKeyDictionary()
        """Of what was loaded here. Anything else came from the user's own fixture."""
        # Collection is over, so a run with properties has imported this, and any other is spared Hypothesis.
        if "pytest_vlprobust.strategies" in sys.modules:
            from pytest_vlprobust.strategies import keeping

            keeping.hosts.append(self)
            config.add_cleanup(lambda: keeping.hosts.remove(self))
            config.add_cleanup(keeping.forget_subjects)

    @cached_property
    def run(self) -> Run:
        run = workers.take_share(self.settings.run)
        choose_device(run.device)
        return run

    def model(self, choice: Choice | None) -> nn.Module:
        choice = choice or Choice(None)
        spec = choice.spec or self._only_model(choice.task)
        self.run  # noqa: B018  # A GPU that is not there should not wait for a download.
        # Zero-shot classification uses the retrieval checkpoint.
        model = self._load_model(spec, "retrieval" if choice.task == "classification" else choice.task)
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
        choice = choice or Choice(None)
        spec = choice.spec or self.settings.data(choice.task)
        if spec == "sample":
            data = self._load_data(spec)
        else:
            data = self._load_data(spec, task=choice.task, images=self.settings.images)
        self.origins[data] = Choice(spec, choice.task)
        return data

    def for_property(self, model: Any, data: Any, spec: Spec) -> tuple[Any, Any, Spec]:
        """A property's fixtures are for retrieval. Another task gets its own checkpoint and data, as a gate does."""
        if spec.task != "retrieval" and isinstance(model, nn.Module) and model in self.origins:
            name, specs = self.origins[model].spec, self.settings.models(spec.task)
            model = self.model(Choice(name if name in specs or not specs else specs[0], spec.task))
        if spec.task != "retrieval" and isinstance(data, Dataset) and data in self.origins:
            data = self.data(Choice(None, spec.task))
        return model, data, replace(spec, samples=spec.samples or self.settings.samples)
