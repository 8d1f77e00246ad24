"""A test's records, made where the test ran."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import pytest

from pytest_vlprobust.errors import InconclusiveError, RobustnessError
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.plugin import options, run_state
from pytest_vlprobust.plugin.checked_options import Choice
from pytest_vlprobust.plugin.collection import MARKER, is_ours
from pytest_vlprobust.plugin.fixtures import GATE_RUNS
from pytest_vlprobust.plugin.parametrizing import GATE_FIXTURE
from pytest_vlprobust.plugin.run_state import FAILURE
from pytest_vlprobust.printable_text import for_terminal
from pytest_vlprobust.report import junit
from pytest_vlprobust.report.model_tables import contender
from pytest_vlprobust.report.records import CASES, CONTENDER, EXPORT, Record, record, to_json

if TYPE_CHECKING:
    from pytest_vlprobust.engine.evaluation import Evaluation


# Hypothesis prints every argument of a failing example, and a model or a data set runs to hundreds of lines.
_FIXTURE_DUMP = re.compile(r"^    vlp_(?:model|data)=.*?(?=^    \w+=|^\)$)", re.MULTILINE | re.DOTALL)


class _Reported(NamedTuple):
    record: Record
    result: Result | None = None
    evaluation: Evaluation | None = None


def describe(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> str:
    """Finish the test's report. Returns its records and the problems in making them, as JSON for any process."""
    if hasattr(report, "wasxfail") and error and not _is_expected(item, error):
        del report.wasxfail
        report.outcome = "failed"
        report.sections.append(("xfail", "xfail covers a model that is too weak, and this test reached no verdict."))
    if isinstance(error, RobustnessError) and report.failed:
        _show_message_alone(report, _message(error))
    subjects, problems = list(_subjects(item, report, error)), []
    if report.failed and report.when == "call":
        item.stash[FAILURE] = report, error
    # A subtest's failure is reported before its test's own call, which then looks like a pass.
    ending = item.stash.get(FAILURE, (report, error)) if report.passed else (report, error)
    records = [{"test": item.nodeid} | each.record | _ending(*ending, each.record) for each in subjects]
    for subject, entry in zip(subjects, records, strict=True):
        try:
            entry |= _attachments(item.config, subject)
        except Exception as problem:  # Raised from a hook, a full disk or GPU would end the whole run.
            problems.append(f"the images of {item.nodeid} could not be made: {_message(problem)}")
    theirs = [pair for pair in item.user_properties if not str(pair[0]).startswith(junit.PREFIX)]
    ours = [] if options.forbids_properties(item.config) else junit.properties(json.loads(to_json(records)))
    item.user_properties[:] = report.user_properties = [*theirs, *ours]
    gate_runs = item.stash.get(GATE_RUNS, [])
    applied, measured = run_state.applied_options(item.config), [gate_run for gate_run in gate_runs if gate_run.result]
    # An expected failure that came before any attack is a skip by another name.
    skipped = report.skipped and not (hasattr(report, "wasxfail") and applied.judged)
    facts = {
        "is_ours": is_ours(item),
        "is_gate": item.get_closest_marker(MARKER) is not None,
        "skipped": skipped,
        "judged": [] if skipped else sorted(applied.judged),
        "handed": None if skipped else applied.handed,
        "applied": [] if skipped else applied.applied,
        "only_measured": bool(measured) and not applied.verdicts,
    }
    return to_json({"records": records, "problems": problems, "facts": facts})


def _is_expected(item: pytest.Item, error: BaseException) -> bool:
    """Whether `xfail` may cover an error. One that says nothing of the model's robustness must be named in `raises`."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_expected(item, each) for each in error.exceptions)
    if isinstance(error, InconclusiveError):
        raises = [mark.kwargs.get("raises") for mark in item.iter_markers("xfail")]
        return any(
            each is InconclusiveError or (isinstance(each, tuple) and InconclusiveError in each) for each in raises
        )
    return isinstance(error, AssertionError | pytest.xfail.Exception)


def _subjects(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> Iterator[_Reported]:
    gate_runs, counterexamples = item.stash.get(GATE_RUNS, []), list(_counterexamples(error))
    applied = run_state.applied_options(item.config)
    for gate_run in gate_runs:
        checks = [verdict for verdict in applied.verdicts if verdict.result is gate_run.result]
        entry = record(gate_run.model_name, gate_run.gate.spec, gate_run.result, checks[-1] if checks else None)
        overrides = [*gate_run.notes, *(note for verdict in checks for note in applied.notes[verdict])]
        entry["notes"] = [*entry["notes"], *(f"in {item.nodeid}, {note}" for note in dict.fromkeys(overrides))]
        if gate_run.result and (gate_run.gated or checks):
            entry[CONTENDER] = contender(gate_run.result, checks)
        yield _Reported(entry, gate_run.result, gate_run.evaluation)
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    model = choice.spec if isinstance(choice := parameters.get("vlp_model"), Choice) else None
    for result in counterexamples:
        if all(result is not gate_run.result for gate_run in gate_runs):
            yield _Reported(record(result.model, result.spec, result), result)
    if not gate_runs and not counterexamples and (report.failed or item.get_closest_marker(MARKER)):
        planned = parameters.get(GATE_FIXTURE)
        yield _Reported(record(model, planned and planned.gate.spec))


def _counterexamples(error: BaseException | None) -> Iterator[Result]:
    if isinstance(error, BaseExceptionGroup):  # Hypothesis found several.
        for each in error.exceptions:
            yield from _counterexamples(each)
    elif isinstance(error, RobustnessError) and error.result is not None:
        yield error.result


def _ending(report: pytest.TestReport, error: BaseException | None, entry: Record) -> Record:
    if report.passed and report.when == "setup":
        # This stands if the call never reports, as when a worker crashes.
        return {"passed": False, "verdict": "no verdict", "outcome": "unfinished", "message": "the test did not finish"}
    if report.skipped:
        verdict = "xfailed" if hasattr(report, "wasxfail") else "skipped"
    elif report.failed:
        measured = entry["metrics"] or (entry["attack"] is None and isinstance(error, AssertionError))
        verdict = "failed" if measured and not isinstance(error, InconclusiveError) else "no verdict"
    else:
        recorded = entry["baseline"] and entry["baseline"]["mode"] == "recorded"
        verdict = "recorded" if recorded and entry["max_asr"] is None and entry["min_radius"] is None else "passed"
    message = _message(error) if error else str(report.longrepr or "")
    return {"passed": report.passed, "verdict": verdict, "outcome": report.outcome, "message": message}


def _message(error: BaseException) -> str:
    """With its notes, where Hypothesis puts the falsifying example."""
    speaks_for_itself = isinstance(error, AssertionError | pytest.fail.Exception | pytest.skip.Exception)
    text = str(error) if speaks_for_itself and str(error) else f"{type(error).__name__}: {error}"
    return "\n\n".join([text, *(_FIXTURE_DUMP.sub("", note) for note in getattr(error, "__notes__", ()))])


def _show_message_alone(report: pytest.TestReport, message: str) -> None:
    """A weak model is no fault in the code, so a traceback would only be in the way."""
    message = for_terminal(message)
    try:
        pytest.fail(message, pytrace=False)
    except pytest.fail.Exception:
        shown = pytest.ExceptionInfo.from_current().getrepr(style="value", chain=False)
    assert shown.reprcrash is not None
    # In CI, pytest's short summary would repeat the whole of a longer message.
    shown.reprcrash.message = message.partition("\n")[0]
    report.longrepr = shown


def _attachments(config: pytest.Config, subject: _Reported) -> Record:
    entry, result, evaluation = subject
    attachments: Record = {}
    if result is not None and (folder := run_state.checked_options(config).path("export")):
        from pytest_vlprobust.report.export import export

        attachments[EXPORT] = export(folder, result, evaluation)
    if result is not None and options.given(config, "html"):
        from pytest_vlprobust.report.pictures import worst_cases

        attachments[CASES] = worst_cases(result, entry["worst"])
    return attachments
