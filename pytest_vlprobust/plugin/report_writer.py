"""Gathering the records of all workers, and writing the reports."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.plugin import options, run_state
from pytest_vlprobust.plugin.collection import holds_gates
from pytest_vlprobust.plugin.missing_gates import MissingGates
from pytest_vlprobust.plugin.options import REPORTS
from pytest_vlprobust.plugin.run_state import RECORDS
from pytest_vlprobust.printable_text import for_terminal, printable
from pytest_vlprobust.report import report_paths
from pytest_vlprobust.report.markdown import markdown_report
from pytest_vlprobust.report.records import Findings, Record
from pytest_vlprobust.report.run_stamp import RunStamp
from pytest_vlprobust.report.terminal import summary_lines


class ReportWriter:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.by_test: dict[str, list[Record]] = {}
        self.missing_gates = MissingGates(config)
        self.unchecked: list[str] = []
        self.waiting: dict[str, Path] = {}
        """The reports that only a settings file names. A run with none of our tests leaves them alone."""
        self.paths: dict[str, Path] = {}
        self.written: list[str] = []
        self.problems: list[str] = []
        self.stamp: RunStamp | None = None

    @property
    def records(self) -> list[Record]:
        return [record for _, records in sorted(self.by_test.items()) for record in records]

    def pytest_sessionstart(self) -> None:
        if any(options.given(self.config, name) for name in REPORTS):
            settings = run_state.checked_options(self.config)
            given = {name: path for name in (*REPORTS, "save", "compare") if (path := settings.path(name))}
            self.waiting = {name: given[name] for name in REPORTS if name in given}
            with _as_usage_error():
                report_paths.check(given)
            self._begin([name for name in self.waiting if options.is_typed(self.config, name)])

    def _begin(self, names: list[str]) -> None:
        """Put empty reports in place of the last run's, which also proves that they can be written."""
        if "html" in names:
            # Now, since the run may write a baseline or a report over a tracked file.
            self.stamp = RunStamp.take(self.config.rootpath)
        for name in names:
            self.paths[name] = self.waiting.pop(name)
            with _as_usage_error():
                report_paths.write(name, self.paths[name], Findings([]))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and holds_gates(self.config, report):
            self._begin(list(self.waiting))
            self.missing_gates.skipped_modules += [report.nodeid] * report.skipped

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, RECORDS):
            carried = json.loads(getattr(report, RECORDS))
            self._begin(list(self.waiting) * carried["facts"]["is_ours"])
            self.by_test[report.nodeid] = carried["records"]
            self.problems += carried["problems"]
            self.missing_gates.facts[report.nodeid] = carried["facts"]

    @pytest.hookimpl(trylast=True)  # Other hooks may still change the exit status.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            self.unchecked = list(self.missing_gates.reasons())
        self._settle_exit_status(session)
        if not self.paths and not self.records:
            return
        findings = Findings(self.records, int(session.exitstatus), self.stamp)
        for name, path in self.paths.items():
            try:
                report_paths.write(name, path, findings)
                self.written.append(f"--vlp-{name} wrote {path}")
            except InputError as error:
                self.problems.append(str(error))
        self._settle_exit_status(session)
        if self.records and (job_summary := os.environ.get("GITHUB_STEP_SUMMARY")):
            try:
                with Path(job_summary).open("a", encoding="utf-8") as file:
                    file.write(markdown_report(findings))
            except OSError as error:  # Nobody asked for it, and a container may have the variable without the file.
                self.written.append(f"GITHUB_STEP_SUMMARY was not written: {error}")

    def _settle_exit_status(self, session: pytest.Session) -> None:
        if self.unchecked or (self.problems and session.exitstatus == pytest.ExitCode.OK):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (self.records or self.unchecked or self.problems):
            return

        terminalreporter.section("robustness")
        for line, style in summary_lines(self.records, self.config.get_terminal_writer().fullwidth):
            terminalreporter.line(for_terminal(line), **style)
        for line in self.written:
            terminalreporter.line(printable(line))
        for problem in self.problems:
            terminalreporter.line(printable(f"A report is incomplete, so the run fails: {problem}"), red=True)
        for reason in self.unchecked:
            terminalreporter.line(printable(f"{reason}, so nothing was checked and the run fails."), red=True)


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
