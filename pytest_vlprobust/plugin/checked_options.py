"""The options of one run, checked."""

import re
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import cache_home
from pytest_vlprobust.gate.baseline_file import Baseline
from pytest_vlprobust.gate.verdict import Policy
from pytest_vlprobust.plugin.options import given, is_typed, typed_values
from pytest_vlprobust.settings import Limits, Run
from pytest_vlprobust.validation import check_count, take

# What `vlp_model` and `vlp_data` are for, in a test that names no task.
FIXTURES_TASK = "retrieval"
_TASK_PREFIX = re.compile(r"([a-z][a-z0-9_-]*)=(.*)", re.DOTALL)


class Choice(NamedTuple):
    """The parameter of `vlp_model` and `vlp_data`."""

    spec: str | None
    task: str = FIXTURES_TASK


class CheckedOptions:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.samples: Any = given(config, "samples")
        if self.samples is not None:
            check_count("samples", self.samples, 1)
        self.surrogate = given(config, "surrogate") or None
        limits = Limits(**take(Limits, self._values("max_asr", "max_regression")))
        cache_dir = None if given(config, "no_cache") else self.path("cache_dir") or cache_home() / "crafted"
        run = self._values("seed", "device", "precision", "batch_size", "ray")
        self.run = Run(**take(Run, run), cache_dir=cache_dir)
        self.reading: dict[str, Any] = {"images": self.path("images"), "columns": given(config, "columns")}
        """The arguments of `load_data` for any data but the sample set."""
        self.save, self.compare = self._baseline_path("save", "compare"), self._baseline_path("compare", "save")
        self.policy = Policy(
            max_asr=limits.max_asr,
            max_regression=limits.max_regression,
            compare=self.compare,
            save=self.save,
            accepts_a_loss=is_typed(config, "save") and not self.compare,
        )
        for task in self.tasks_named:
            if len(specs := self._specs("data", task)) > 1:
                raise InputError(f"--vlp-data names {len(specs)} data sets for {task}. Give one, or use TASK=SPEC.")
            self._refuse_export_over(self.data(task))

    def _refuse_export_over(self, spec: str) -> None:
        if (export := self.path("export")) and (manifest := export.resolve() / "manifest.json").exists():
            places = {Path(each).expanduser().resolve() for each in (spec, spec.rpartition(":")[0]) if each}
            if spec != "sample" and places & {manifest, manifest.parent}:
                raise InputError(f"--vlp-export={export} would replace the export that is the data. Choose another.")

    def _values(self, *names: str) -> dict[str, Any]:
        return {name: given(self._config, name) for name in names}

    def _base(self, name: str) -> Path:
        """Paths on the command line start from the working folder, and those in the ini file from its folder."""
        config = self._config
        in_ini = config.getoption(f"vlp_{name}") is None and config.inipath
        return config.inipath.parent if in_ini and config.inipath else config.invocation_params.dir

    def path(self, name: str) -> Path | None:
        value = given(self._config, name)
        return self._base(name) / Path(str(value)).expanduser() if value else None

    def _baseline_path(self, name: str, other: str) -> Path | None:
        """Either option on the command line sets aside the other in the ini file, which cannot be unset from there."""
        set_aside = self._config.getoption(f"vlp_{name}") is None and is_typed(self._config, other)
        return None if set_aside else self.path(name)

    def check_baseline_options(self) -> None:
        if self.compare:
            Baseline.read(self.compare)
        if self.save and self.save.exists():
            Baseline.read(self.save)
        if self.save and any(len(self.models(task)) > 1 for task in self.tasks_named):
            raise InputError("a baseline holds one model, so --vlp-save takes one --vlp-model. Record each on its own.")

    @property
    def tasks_named(self) -> list[str]:
        """Retrieval, and each task that has its own model or data."""
        entries = [entry for values in self._values("model", "data").values() for entry in values or ()]
        return list(dict.fromkeys([FIXTURES_TASK, *(task for task, _ in map(split_task, entries) if task)]))

    def _specs(self, name: str, task: str) -> list[str]:
        entries, typed = self._values(name)[name] or (), typed_values(self._config, name)
        # Apart, so that an entry for one task in `addopts` cannot displace one that was typed for all.
        groups = [each for each in entries if each not in typed], [each for each in entries if each in typed]
        standing, own = (_for_task(group, task) for group in groups)
        is_narrowed = any(split_task(each)[0] == task for each in typed)
        return list(dict.fromkeys(own if is_narrowed else standing + own))

    def models(self, task: str) -> list[str]:
        return self._specs("model", task)

    def names_data(self, task: str) -> bool:
        return bool(self._specs("data", task))

    def data(self, task: str) -> str:
        spec = next(iter(self._specs("data", task)), "sample")
        beside_ini = self._base("data") / spec
        return str(beside_ini) if spec != "sample" and beside_ini.exists() else spec


def split_task(entry: str) -> tuple[str | None, str]:
    """The two parts of [TASK=]SPEC. A path such as split=test/labels.json is all spec."""
    found = _TASK_PREFIX.fullmatch(entry)
    return (found[1], found[2]) if found and not any(Path().glob(escape(entry.partition("/")[0]))) else (None, entry)


def _for_task(entries: list[str], task: str) -> list[str]:
    parts = list(map(split_task, entries))
    return [spec for own, spec in parts if own == task] or [spec for own, spec in parts if own is None]
