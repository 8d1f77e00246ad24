"""One test for each model, attack and eps."""

from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.plugin import run_state
from pytest_vlprobust.plugin.checked_options import FIXTURES_TASK, Choice

if TYPE_CHECKING:
    from pytest_vlprobust.plugin.marker_parsing import Gate

GATE_FIXTURE = "_vlp_gate"


class Planned(NamedTuple):
    """The parameter of the gate fixture."""

    gate: Gate
    marks: list[pytest.Mark]
    """The markers that were made into tests. Any other on the item came with a `pytest.param`."""


def parametrize(metafunc: pytest.Metafunc, marks: list[pytest.Mark]) -> None:
    settings, own_model = run_state.checked_options(metafunc.config), _is_replaced(metafunc, "vlp_model")
    if not marks:
        if not own_model and (specs := settings.models(FIXTURES_TASK)):
            _add_cases(metafunc, [({"vlp_model": Choice(spec)}, [spec]) for spec in specs])
        return
    from pytest_vlprobust.gate.baseline_file import Baseline
    from pytest_vlprobust.plugin.marker_parsing import gates_of, name_part

    try:
        gates = [found for mark in reversed(marks) for found in gates_of(mark, settings, metafunc.definition.path)]
        # `vlprobust prefetch` blocks baselines, since it comes before the first one is recorded.
        for gate, _ in () if metafunc.config.pluginmanager.is_blocked(f"{__package__}.baselines") else gates:
            if path := gate.rules(settings, metafunc.definition.path).baseline:
                Baseline.read(path)
    except InputError as error:
        raise pytest.fail.Exception(f"{metafunc.definition.name}: {error}", pytrace=False) from None
    rows = []
    for gate, words in gates:
        words = [name_part(gate, name) for name in ("attack", "eps")] if len(marks) > 1 else words
        task = gate.spec.task.name
        models: list[str | None] = [] if gate.model or own_model else [*settings.models(task)]
        for spec in models or [gate.model]:
            values: dict[str, Any] = {GATE_FIXTURE: Planned(gate, marks)}
            if not own_model:
                values["vlp_model"] = Choice(spec, task)
            if not _is_replaced(metafunc, "vlp_data"):
                values["vlp_data"] = Choice(gate.data, task)
            rows.append((values, [spec, *words] if spec else words))
    _add_cases(metafunc, rows)


def _add_cases(metafunc: pytest.Metafunc, rows: list[tuple[dict[str, Any], list[str]]]) -> None:
    names = list(rows[0][0])
    # pytest drops these names again unless the test asks for them, but keeps their parameters for getfixturevalue.
    metafunc.fixturenames.extend(name for name in names if name not in metafunc.fixturenames)
    hidden = pytest.HIDDEN_PARAM if len(rows) == 1 else "vlp"
    # Hypothesis tells the cases of one function apart only if they have this mark.
    marks = [pytest.mark.parametrize(names, [])] * (len(rows) > 1)
    cases = [pytest.param(*values.values(), id="-".join(words) or hidden, marks=marks) for values, words in rows]
    metafunc.parametrize(names, cases, indirect=True)


def _is_replaced(metafunc: pytest.Metafunc, fixture: str) -> bool:
    """Whether the user's fixture or parameter stands in place of ours, and does not just wrap it."""
    node = metafunc.definition
    overrides = (node.session._fixturemanager.getfixturedefs(fixture, node) or ())[1:]
    named = [
        str(mark.args[0] if mark.args else mark.kwargs.get("argnames")) for mark in node.iter_markers("parametrize")
    ]
    return any(fixture in each for each in named) or any(
        each.params or fixture not in each.argnames for each in overrides
    )
