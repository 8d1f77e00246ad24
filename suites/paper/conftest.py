"""The options of the paper's suite, the models and data that they name, and the closing table."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import pytest_vlprobust
from pytest_vlprobust.errors import InputError, unknown

from .comparison import TOLERANCE, closing_lines
from .published import DATA_SETS, MODELS, Row

if TYPE_CHECKING:
    from torch import nn

HERE = Path(__file__).parent.resolve()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("paper", "the tables of the Co-Attack paper")
    for flag, names, value, description in (
        ("--paper-data", DATA_SETS, "PATH", "a data set's folder, or its annotation file"),
        ("--paper-images", DATA_SETS, "DIR", "where a data set's images are, if not in its folder"),
        ("--paper-model", MODELS, "SPEC", "a checkpoint"),
    ):
        about = f"{description}. Repeatable. NAME is one of: {', '.join(names)}"
        parse = partial(_named, names)
        group.addoption(flag, action="append", default=[], type=parse, metavar=f"NAME={value}", help=about)
    group.addoption(
        "--paper-released", action="store_true", help="download the released checkpoints that are not given"
    )
    group.addoption("--paper-masked-lm", metavar="DIR", help="a local copy of bert-base-uncased")
    group.addoption(
        "--paper-tolerance", type=_points, default=TOLERANCE, metavar="POINTS", help=f"default: {TOLERANCE:g}"
    )


def _named(names: Collection[str], text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not value:
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE. NAME is one of: {', '.join(names)}.")
    if name not in names:
        raise ArgumentTypeError(str(unknown("name", name, names)))
    return name, value


def _points(text: str) -> float:
    if not 0 < float(text) < 50:
        raise ArgumentTypeError(f"{text} must be above 0, and under 50 points, beyond which it checks nothing.")
    return float(text)


def pytest_ignore_collect(config: pytest.Config) -> bool | None:
    """The tables take long, so they run only when this folder, or something in it, is named."""
    named = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in named) else True


@pytest.fixture
def given(row: Row, pytestconfig: pytest.Config) -> dict[str, Any]:
    """The row's "model" spec, and its "data" and "images" paths. It skips before anything is loaded."""
    spec = dict(pytestconfig.getoption("paper_model")).get(row.model)
    found = {"model": spec or (MODELS[row.model] if pytestconfig.getoption("paper_released") else None)}
    for name in ("data", "images"):
        path = dict(pytestconfig.getoption(f"paper_{name}")).get(row.data)
        found[name] = path and pytestconfig.invocation_params.dir / Path(path).expanduser()
    lacking = [] if found["data"] else [f"--paper-data={row.data}=DIR"]
    if not found["model"]:
        lacking.append(f"--paper-model={row.model}=SPEC" + (" (or --paper-released)" if MODELS[row.model] else ""))
    if lacking:
        pytest.skip(f"needs {' and '.join(lacking)}")
    return found


@pytest.fixture(scope="session")
def load() -> Callable[..., Any]:
    """Loads a "model" or "data". Rows that share a model follow each other, so only one is held."""
    loaders = {"model": lru_cache(1)(pytest_vlprobust.load_model), "data": lru_cache(None)(pytest_vlprobust.load_data)}

    def load(what: str, source: object, **options: Any) -> Any:
        try:
            return loaders[what](source, **options)
        except InputError as error:
            raise pytest.fail.Exception(f"--paper-{what}: {error}", pytrace=False) from None

    return load


@pytest.fixture
def vlp_data(row: Row, given: dict[str, Any], load: Callable[..., Any]) -> pytest_vlprobust.Dataset:
    path, images, files = given["data"], given["images"], DATA_SETS[row.data].files
    if path.is_dir():
        if not (present := [path / name for name in files if (path / name).is_file()]):
            pytest.fail(f"{path} holds none of {', '.join(files)}. Name the annotation file itself.", pytrace=False)
        path, images = present[0], images or path
    return load("data", path, task=row.task, images=images, split=row.split or None)


@pytest.fixture
def row_model(row: Row, given: dict[str, Any], load: Callable[..., Any], vlp_data: object) -> nn.Module:
    """It comes after the data, so that a wrong folder does not wait for a download."""
    return load("model", given["model"], task=row.task)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    if compared := [value for report in reports for name, value in report.user_properties if name == "paper"]:
        terminalreporter.section("ours beside the paper")
        for line in closing_lines(compared, config.getoption("paper_tolerance")):
            terminalreporter.line(line)
