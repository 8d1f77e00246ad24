"""The HTML report: one file, with no script and nothing to fetch."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import takewhile

from jinja2 import Environment, PackageLoader, StrictUndefined

from pytest_vlprobust.gate.failure_text import swaps_caveat
from pytest_vlprobust.printable_text import printable, printable_lines
from pytest_vlprobust.report import charts, figures, summary
from pytest_vlprobust.report.model_tables import model_tables
from pytest_vlprobust.report.plain_account import account
from pytest_vlprobust.report.records import Findings, comparison_of

# Matching takes time with the square of a text's length.
MOST_PIECES_MATCHED = 200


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
    environment.globals |= {"summary": summary, "figures": figures, "charts": charts, "edits": _edits}
    environment.globals |= {"account": account, "comparison_of": comparison_of, "swaps_caveat": swaps_caveat}
    return environment.get_template("page.html").render(
        findings=findings, records=summary.worst_first(findings.records), model_tables=model_tables(findings.records)
    )


def _visible(value: object) -> object:
    return printable_lines(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _edits(before: str, after: str) -> Iterator[tuple[str, str]]:
    """The stretches of a text as (was, is), which are equal where it is unchanged."""
    old, new = (re.split(r"(\W)", printable(text)) for text in (before, after))
    if len(old) <= MOST_PIECES_MATCHED:
        spans = [opcode[1:] for opcode in SequenceMatcher(None, old, new, autojunk=False).get_opcodes()]
    elif len(old) == len(new):
        spans = [(at, at + 1, at, at + 1) for at in range(len(old))]
    else:
        start = _pieces_shared(old, new)
        end = _pieces_shared(old[start:][::-1], new[start:][::-1])
        old_end, new_end = len(old) - end, len(new) - end
        spans = [(0, start, 0, start), (start, old_end, start, new_end), (old_end, len(old), new_end, len(new))]
    for old_start, old_end, new_start, new_end in spans:
        yield "".join(old[old_start:old_end]), "".join(new[new_start:new_end])


def _pieces_shared(old: list[str], new: list[str]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, old, new, strict=False)))
