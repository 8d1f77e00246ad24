"""The fixtures, and the verdict at the end of a test's call."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import pytest

from pytest_vlprobust.errors import InconclusiveError, InputError
from pytest_vlprobust.plugin import run_state
from pytest_vlprobust.plugin.collection import MARKER, is_ours
from pytest_vlprobust.plugin.run_state import MODELS_AND_DATA
from pytest_vlprobust.printable_text import for_terminal

if TYPE_CHECKING:
    from torch import nn

    from pytest_vlprobust.data import Dataset
    from pytest_vlprobust.gate.result import Result
    from pytest_vlprobust.plugin.gate_runs import GateRun

GATE_RUNS = pytest.StashKey["list[GateRun]"]()
_MARKERS_SEEN = pytest.StashKey[int]()


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise pytest.fail.Exception(for_terminal(str(error)), pytrace=False) from None


@pytest.fixture(scope="session")
def vlp_model(request: pytest.FixtureRequest) -> nn.Module:
    """The model under test, from --vlp-model. A conftest may override it."""
    with _without_traceback():
        return run_state.models_and_data(request.config).model(getattr(request, "param", None))


@pytest.fixture(scope="session")
def vlp_data(request: pytest.FixtureRequest) -> Dataset:
    """The data, from --vlp-data, else the sample set. A conftest may override it."""
    with _without_traceback():
        return run_state.models_and_data(request.config).data(getattr(request, "param", None))


@pytest.fixture(autouse=True)
def _vlp_gate(request: pytest.FixtureRequest) -> None:
    """Loads what a marked test needs, so that a problem there is an error and a weak model is a failure."""
    if is_ours(request.node):
        with _without_traceback():
            run_state.models_and_data(request.config)  # Properties read the run's options from it.
    if request.node.get_closest_marker(MARKER):
        from pytest_vlprobust.plugin.gate_runs import plan_gate_runs

        with _without_traceback():
            request.node.stash[GATE_RUNS] = plan_gate_runs(request, run_state.models_and_data(request.config))
            for gate_run in request.node.stash[GATE_RUNS]:
                gate_run.prepare()
        request.node.stash[_MARKERS_SEEN] = len(list(request.node.iter_markers(MARKER)))


class _LazyResult:
    """Runs the attack on first use, so that it happens in the test's call and not in its setup."""

    def __init__(self, gate_run: GateRun) -> None:
        self._gate_run = gate_run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._gate_run.run(), name)


@pytest.fixture
def vlp_result(request: pytest.FixtureRequest, _vlp_gate: None) -> Result:
    """The result of this test's @vlp_robust attack."""
    gate_runs = request.node.stash.get(GATE_RUNS, [])
    if len(gate_runs) != 1:
        pytest.fail(
            f"vlp_result needs one @vlp_robust gate on its test, and there are {len(gate_runs)}.", pytrace=False
        )
    return cast("Result", _LazyResult(gate_runs[0]))


@pytest.fixture
def vlp_evaluate(request: pytest.FixtureRequest) -> Callable[..., Result]:
    """Takes the marker's arguments and returns a result. It applies no limit: call `check()` on the result."""
    from pytest_vlprobust.plugin.gate_runs import GateRun

    def evaluate(**arguments: Any) -> Result:
        gate_run = GateRun.ungated(request, run_state.models_and_data(request.config), arguments)
        request.node.stash.setdefault(GATE_RUNS, []).append(gate_run)
        gate_run.prepare()
        return gate_run.run()

    return evaluate


def _check_fixtures(item: pytest.Item) -> None:
    """A test with no marker that takes the model or the data, as a property does, must get what the options name."""
    from pytest_vlprobust.data import load_data
    from pytest_vlprobust.models.not_torch import as_module
    from pytest_vlprobust.plugin.checked_options import FIXTURES_TASK

    given, loader = getattr(item, "funcargs", {}), run_state.models_and_data(item.config)
    if "vlp_model" in given and loader.settings.models(FIXTURES_TASK):
        run_state.applied_options(item.config).handed = loader.option_behind(
            "vlp_model", as_module(given["vlp_model"]), FIXTURES_TASK
        )
    if "vlp_data" in given and loader.settings.names_data(FIXTURES_TASK):
        loader.option_behind("vlp_data", load_data(given["vlp_data"]), FIXTURES_TASK)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, Any, Any]:
    if MODELS_AND_DATA not in request.config.stash or not (
        fixturedef.argname == "vlp_model" or fixturedef.scope == "session"
    ):
        return (yield)
    with run_state.models_and_data(request.config).loaded.accepting_changes():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    try:
        yield
    finally:
        if MODELS_AND_DATA in item.config.stash and is_ours(item):
            run_state.models_and_data(item.config).loaded.end_test(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    with _without_traceback():
        if is_ours(item) and not item.get_closest_marker(MARKER):
            _check_fixtures(item)
        try:
            yield
        except pytest.skip.Exception, pytest.xfail.Exception:
            # A skip cannot take back what has been measured.
            for gate_run in item.stash.get(GATE_RUNS, []):
                if gate_run.result:
                    gate_run.judge()
            raise
        if len(list(item.iter_markers(MARKER))) > item.stash.get(_MARKERS_SEEN, 0):
            raise InconclusiveError("inconclusive: this test is marked vlp_robust, but its attack never ran.")
        for gate_run in item.stash.get(GATE_RUNS, []):
            gate_run.judge()
