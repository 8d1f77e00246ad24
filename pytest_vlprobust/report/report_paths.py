"""The files that a run was asked to write."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import atomic_write
from pytest_vlprobust.report import export_folder_upkeep
from pytest_vlprobust.report.html_page import html_report
from pytest_vlprobust.report.records import Findings, json_report

RENDERERS = {"json": json_report, "html": html_report, "export": export_folder_upkeep.manifest}
_REPORT_STARTS = {
    "json": re.compile(rb'\A\s*{\s*"format":\s*\d+,\s*"(exit_status|results)"'),
    "html": re.compile(rb"<title>Robustness: "),
}
_START_BYTES = 4096


def check(paths: Mapping[str, Path]) -> None:
    """`paths` has the options that were given, by name. Those that are no report must not be written over."""
    names_of_file: dict[Path, str] = {}
    for name, path in paths.items():
        other = names_of_file.setdefault(_file(name, path).resolve(), name)
        if other != name and RENDERERS.keys() & {name, other}:
            raise InputError(f"--vlp-{other} and --vlp-{name} name the same file, {path}. Give each its own.")
    for name in ("json", "html"):
        if name in paths:
            with _writing(name, paths[name]):
                _check_replaceable(name, paths[name])
    if "export" in paths:
        with _writing("export", paths["export"]):
            export_folder_upkeep.check(paths["export"])


def _check_replaceable(name: str, path: Path) -> None:
    """A slip of the option or the path must not cost a baseline, labels or code."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        if not _REPORT_STARTS[name].search(start):
            raise InputError(f"the file there is not our {name.upper()} report, and would be lost")


def write(name: str, path: Path, findings: Findings) -> None:
    target, content = _file(name, path), RENDERERS[name](findings).encode()
    with _writing(name, path):
        if target.exists() and not target.is_file():
            raise InputError("it is not a regular file")
        with atomic_write(target) as file:
            file.write(content)
        if name == "export" and findings.exit_status is None:
            export_folder_upkeep.prepare(path)
        elif name == "export":
            export_folder_upkeep.prune(path, findings)


def _file(name: str, path: Path) -> Path:
    return path / export_folder_upkeep.MANIFEST if name == "export" else path


@contextmanager
def _writing(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"--vlp-{name}={path} cannot be written: {cause}. Choose another path.") from None
