"""Baselines in a run: their files are checked at the start, and written once at the end, by the controller."""

import json
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.plugin import options, run_state
from pytest_vlprobust.plugin.fixtures import GATE_RUNS
from pytest_vlprobust.printable_text import for_terminal

if TYPE_CHECKING:
    from pytest_vlprobust.gate.baseline_file import Baseline, Entry

# An attribute of test reports, which xdist carries to the controller: for each gate, its entry and the one that it
# was compared with, as JSON.
ENTRIES = "vlp_baseline_entries"
_TO_ACCEPT = "To accept the loss, run with --vlp-save=FILE alone."


def pytest_configure(config: pytest.Config) -> None:
    settings = run_state.checked_options(config)
    try:
        settings.check_baseline_options()
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if settings.save:
        config.pluginmanager.register(Recorder(config, settings.save), "vlprobust-recorder")


class _WouldLower(Exception):
    pass


class Recorder:
    def __init__(self, config: pytest.Config, path: Path) -> None:
        self.config, self.path = config, path
        self.by_test: dict[str, list[list[dict[str, Any] | None]]] = {}
        self.lines: list[str] = []
        self.failure = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when != "teardown":
            pairs = [
                (each.entry, each.reference and each.reference.entry)
                for each in run_state.applied_options(self.config).verdicts
            ]
            pairs += [
                (None, None) for gate_run in item.stash.get(GATE_RUNS, []) if gate_run.gated and not gate_run.verdict
            ]
            setattr(report, ENTRIES, json.dumps(pairs, default=asdict))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if pairs := json.loads(getattr(report, ENTRIES, "[]")):
            self.by_test[report.nodeid] = pairs

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self.config
        asked_for = options.is_typed(config, "save") and not config.getoption("collectonly")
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
        self.lines += [f"not recorded: {test}" for test, pairs in tests if not all(new for new, _ in pairs)]
        entries = [Entry(**new) for _, pairs in tests for new, _ in pairs if new]
        compared_with = [Entry(**old) for _, pairs in tests for _, old in pairs if old]
        if not entries:
            raise InputError(f"no test marked vlp_robust gave a result that can be saved in {self.path}.")
        if run_state.checked_options(self.config).policy.accepts_a_loss:
            saved = save(self.path, entries)
        else:
            # A file holds one model, so one loss keeps all of the earlier model's entries.
            if _lowers(entries, compared_with) or not all(new for _, pairs in tests for new, old in pairs if old):
                self.lines.append(f"the model is weaker than its baseline, which stays. {_TO_ACCEPT}")
                if self.path.exists():
                    return
                entries = compared_with
            try:
                saved = save(self.path, entries, partial(_refuse_to_lower, entries))
            except _WouldLower:
                self.lines.append(f"the model is weaker than the one in {self.path}, which stays. {_TO_ACCEPT}")
                return
        recorded = len({entry.key for entry in entries})
        self.lines += [f"{self.path}: {recorded} recorded, {len(saved.entries) - recorded} kept", *_crowded_out(saved)]

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines or self.failure:
            terminalreporter.section("baseline")
            for line in self.lines:
                terminalreporter.line(for_terminal(line))
        if self.failure:
            terminalreporter.line(self.failure, red=True, bold=True)


def _lowers(new: Sequence[Entry], old: Sequence[Entry]) -> bool:
    from pytest_vlprobust.gate.regression import Reference

    return any(Reference(was, 1).is_lowered_by(now) for was in old for now in new if was.key == now.key)


def _refuse_to_lower(new: Sequence[Entry], old: Sequence[Entry]) -> None:
    if _lowers(new, old):
        raise _WouldLower


def _crowded_out(baseline: Baseline) -> Iterator[str]:
    """The entries that could be a gate alone, but not with their share of the false alarms in this file."""
    from pytest_vlprobust.gate.regression import Reference

    for entry in baseline.entries:
        if not Reference(entry, 1).flaw() and (flaw := Reference(entry, len(baseline.entries)).flaw()):
            yield flaw
