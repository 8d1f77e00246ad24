"""Carrying results from tests to the reports, the same with or without xdist."""

import os
from collections.abc import Generator
from typing import Any

import pytest

from pytest_vlprobust.errors import RobustnessError
from pytest_vlprobust.plugin import options
from pytest_vlprobust.plugin.collection import is_ours
from pytest_vlprobust.plugin.fixtures import TRIALS

# An attribute of test reports, which xdist carries to the controller. It holds built-in types only.
RECORDS = "vlp_records"


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Collector(config), "vlprobust-collector")


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(is_ours, session.items)):
        from pytest_vlprobust import progress

        # Capture is off just now, so this is the real standard error.
        stream = open(os.dup(2), "w")  # noqa: SIM115
        if hasattr(session.config, "workerinput"):
            stream.isatty = lambda: False  # type: ignore[method-assign]  # Workers would draw over each other.
        token = progress.stream.set(stream)
        session.config.add_cleanup(stream.close)
        session.config.add_cleanup(lambda: progress.stream.reset(token))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "teardown":
        if TRIALS in item.stash:
            del item.stash[TRIALS]  # They hold the model and the witnesses.
    elif is_ours(item):
        from pytest_vlprobust.report.records import record

        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, RobustnessError) and report.failed:
            _show_message_alone(report, error)
        # The setup's records stand if the call never reports, as when a worker crashes.
        outcome = {"passed": call.when == "call" and report.passed and not error, "message": str(error or "")}
        outcome["outcome"] = report.outcome if error or call.when == "call" else "unfinished"
        trials = item.stash.get(TRIALS, [])
        records = [
            record(item.nodeid, each.model_name, each.gate.spec, each.gate.limits if each.gated else None, each.result)
            for each in trials
        ]
        setattr(report, RECORDS, [each | outcome for each in records])
    return report


def _show_message_alone(report: pytest.TestReport, error: RobustnessError) -> None:
    """A weak model is no fault in the code, so a traceback would only be in the way."""
    try:
        pytest.fail(str(error), pytrace=False)
    except pytest.fail.Exception:
        shown: Any = pytest.ExceptionInfo.from_current().getrepr(style="value", chain=False)
    shown.reprcrash.message = str(error)
    report.longrepr = shown


class Collector:
    """Gathers the records of all workers, and writes the reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.by_test: dict[str, list[dict[str, Any]]] = {}
        self.skipped: set[str] = set()

    @property
    def records(self) -> list[dict[str, Any]]:
        return [record for _, records in sorted(self.by_test.items()) for record in records]

    @property
    def all_skipped(self) -> bool:
        return bool(self.by_test) and self.skipped == self.by_test.keys()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (records := getattr(report, RECORDS, None)) is not None:
            self.by_test[report.nodeid] = records
            if report.skipped and not hasattr(report, "wasxfail"):
                self.skipped.add(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.all_skipped and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if options.given(self.config, "json") and (path := options.settings(self.config).path("json")):
            from pytest_vlprobust.report.records import write_json

            write_json(path, self.records)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.records and not self.all_skipped:
            return
        from pytest_vlprobust.report.terminal import summary_lines

        terminalreporter.section("robustness")
        for line in summary_lines(self.records):
            terminalreporter.line(line)
        if self.all_skipped:
            terminalreporter.line(
                "Every robustness test was skipped, so nothing was checked and the run fails.", red=True
            )
