"""Baselines in a run: their files are checked at the start, and written once at the end, by the controller."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.plugin import options
from pytest_vlprobust.plugin.fixtures import TRIALS

if TYPE_CHECKING:
    from pytest_vlprobust.gate.baseline_file import Baseline

# An attribute of test reports, which xdist carries to the controller: JSON for each gate, or None if not recordable.
ENTRIES = "vlp_baseline_entries"


def pytest_configure(config: pytest.Config) -> None:
    settings = options.settings(config)
    try:
        settings.check_baseline_options()
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if settings.save:
        config.pluginmanager.register(Recorder(config, settings.save), "vlprobust-recorder")


class Recorder:
    def __init__(self, config: pytest.Config, path: Path) -> None:
        self.config, self.path = config, path
        self.by_test: dict[str, list[str | None]] = {}
        self.lines: list[str] = []
        self.failure = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when != "teardown":
            entries = [trial.entry for trial in item.stash.get(TRIALS, []) if trial.gated]
            setattr(report, ENTRIES, [entry and json.dumps(asdict(entry)) for entry in entries])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entries := getattr(report, ENTRIES, None):
            self.by_test[report.nodeid] = entries

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self.config
        asked_for = config.getoption("vlp_save") and not config.getoption("collectonly")
        if hasattr(config, "workerinput") or not (self.by_test or asked_for):
            return
        try:
            self._save()
        except InputError as error:
            self.failure = f"NOT RECORDED: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _save(self) -> None:
        from pytest_vlprobust.gate.baseline_file import Entry, save

        tests = sorted(self.by_test.items())
        self.lines += [f"not recorded: {test}" for test, found in tests if None in found]
        entries = [Entry(**json.loads(each)) for _, found in tests for each in found if each]
        if not entries:
            raise InputError(f"no test marked vlp_robust gave a result that can be saved in {self.path}.")
        saved = save(self.path, entries)
        recorded = len({entry.key for entry in entries})
        self.lines += [f"{self.path}: {recorded} recorded, {len(saved.entries) - recorded} kept", *_crowded_out(saved)]

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines or self.failure:
            terminalreporter.section("baseline")
            for line in self.lines:
                terminalreporter.line(line)
        if self.failure:
            terminalreporter.line(self.failure, red=True, bold=True)


def _crowded_out(baseline: Baseline) -> Iterator[str]:
    """The entries that could be a gate alone, but not with their share of the false alarms in this file."""
    from pytest_vlprobust.gate.regression import Reference

    for entry in baseline.entries:
        if not Reference(entry, 1).flaw() and (flaw := Reference(entry, len(baseline.entries)).flaw()):
            yield flaw
