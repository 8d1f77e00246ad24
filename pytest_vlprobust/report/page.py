"""The HTML report: one file, with no script and nothing to fetch."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from jinja2 import Environment, PackageLoader, StrictUndefined

from pytest_vlprobust.report import charts, summary
from pytest_vlprobust.report.records import Findings
from pytest_vlprobust.report.text import printable, printable_lines


def html_report(findings: Findings) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["one_line"] = printable
    return environment.get_template("page.html").render(
        findings=findings, records=summary.worst_first(findings.records), summary=summary, charts=charts, edits=_edits
    )


def _visible(value: object) -> object:
    return printable_lines(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _edits(before: str, after: str) -> Iterator[tuple[str, str]]:
    """The stretches of a text as (was, is), which are equal where it is unchanged."""
    old, new = (re.split(r"(\W)", printable(text)) for text in (before, after))
    for _, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
