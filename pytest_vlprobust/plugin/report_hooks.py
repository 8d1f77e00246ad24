"""Carrying results from tests to the reports, the same with or without xdist."""

import os
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_vlprobust.errors import RobustnessError
from pytest_vlprobust.plugin import options
from pytest_vlprobust.plugin.collection import holds_gates, is_ours
from pytest_vlprobust.plugin.fixtures import GATE_RUNS
from pytest_vlprobust.plugin.options import REPORTS
from pytest_vlprobust.plugin.run_state import APPLIED, FAILURE, RECORDS

if TYPE_CHECKING:
    from pytest_vlprobust.plugin.report_writer import ReportWriter

# Typed on the command line, each of these asks for a gate.
DEMANDS = ("model", "compare", "max_asr", "max_regression")
# With these options pytest runs no test, so the last run's reports stay. Editors collect in the background.
_ONLY_LOOKING = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput") and not any(config.getoption(name, None) for name in _ONLY_LOOKING):
        config.pluginmanager.register(lookout := _Lookout(config))
        if any(options.given(config, name) for name in REPORTS) or any(map(partial(options.is_typed, config), DEMANDS)):
            lookout.hand_over()


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(is_ours, session.items)):
        from pytest_vlprobust import progress

        # Capture is off just now, so this is the real standard error.
        stream = os.fdopen(os.dup(2), "w")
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
    error = call.excinfo.value if call.excinfo else None
    if call.when == "teardown":
        # These hold the model and the witnesses.
        if GATE_RUNS in item.stash:
            del item.stash[GATE_RUNS]
        if FAILURE in item.stash:
            del item.stash[FAILURE]
        if APPLIED in item.config.stash:
            item.config.stash[APPLIED].clear()
    elif is_ours(item) or (isinstance(error, RobustnessError) and error.result) or _has_checked(item.config):
        from pytest_vlprobust.plugin.record_making import describe

        setattr(report, RECORDS, describe(item, report, error))
    return report


def _has_checked(config: pytest.Config) -> bool:
    """Whether a test that is not ours has evaluated a model, or checked a result, under our options."""
    applied = config.stash.get(APPLIED, None)
    return applied is not None and bool(applied.verdicts or applied.judged) and options.any_given(config)


class _Lookout:
    """Starts the writer once there is anything to report. A controller learns that only from its workers."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def hand_over(self) -> ReportWriter:
        from pytest_vlprobust.plugin.report_writer import ReportWriter

        writer = ReportWriter(self.config)
        self.config.pluginmanager.unregister(self)
        self.config.pluginmanager.register(writer, "vlprobust-writer")
        return writer

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and holds_gates(self.config, report):
            self.hand_over().pytest_collectreport(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, RECORDS):
            self.hand_over().pytest_runtest_logreport(report)
