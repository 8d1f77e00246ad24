"""The tables that close a run. A test's name has a line to itself, so that the figures fit in 100 columns."""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from pytest_vlprobust.printable_text import printable
from pytest_vlprobust.report import figures, summary
from pytest_vlprobust.report.model_tables import ModelTable, model_tables
from pytest_vlprobust.report.records import Record, family_of

LONGEST_LABEL = 25
INDENT = "  "
_STYLES = {"failed": "red", "no verdict": "red", "passed": "green"}

Line = tuple[str, dict[str, bool]]
"""Text, with its colours."""


def summary_lines(records: list[Record], width: int) -> Iterator[Line]:
    # Radii have other columns than rates, and one table of both would be too wide.
    for of_radii in (False, True):
        yield from _result_lines([each for each in records if family_of(each).measures_radius == of_radii], width)
    explained = ""
    for table in model_tables(records):
        yield from _model_lines(table, width)
        if table.explanation != explained:
            yield from _wrapped(explained := table.explanation, width, INDENT)
    for note in dict.fromkeys(note for record in records for note in record["notes"]):
        yield from _wrapped(f"note: {note}", width)
    if any(record["verdict"] == "passed" and family_of(record).is_fixed_recipe for record in records):
        yield from _wrapped(summary.WEAK_PASS, width)


def _result_lines(records: list[Record], width: int) -> Iterator[Line]:
    columns = figures.columns(records)
    headings, tables = ["attack", *columns, "seconds"], [_table(record, columns) for record in records]
    widths = _widths([headings, *(row for table in tables for row in table)])
    if columns:
        yield _aligned(headings, widths), {"bold": True}
    for record, table in zip(records, tables, strict=True):
        yield printable(_title(record)), {_STYLES.get(record["verdict"], "yellow"): True}
        if table and len(_label(record)) > LONGEST_LABEL:
            yield from _wrapped(_label(record), width, INDENT)
        yield from ((_aligned(row, widths), {}) for row in table)
        if (record["verdict"] == "no verdict" or not table) and not summary.change_is_headline(record):
            yield from _wrapped(summary.headline(record), width, INDENT)
        for line in record["baseline"]["lines"] if record["baseline"] else ():
            yield from _wrapped(line, width, INDENT)
    yield from _wrapped(" ".join(figures.explanations(records)), width)


def _model_lines(table: ModelTable, width: int) -> Iterator[Line]:
    # A model's name may be long, so it goes last.
    rows = [[rank, *rest, printable(model)] for rank, model, *rest in (table.headings, *table.rows)]
    widths = _widths(rows)
    yield "", {}
    yield from _wrapped(f"models, best first: {table.title}", width)
    yield from ((_aligned(row, widths), {"bold": row is rows[0]}) for row in rows)


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _aligned(row: Sequence[str], widths: Sequence[int]) -> str:
    return INDENT + "  ".join(map(str.ljust, row, widths, strict=False)).rstrip()


def _wrapped(text: str, width: int, indent: str = "") -> list[Line]:
    lines = wrap(printable(text), width, initial_indent=indent, subsequent_indent=indent + INDENT)
    return [(line, {}) for line in lines]


def _title(record: Record) -> str:
    model = record["model"]
    return f"{record['verdict']}: {record['test']}" + (f" on {model}" if model and model not in record["test"] else "")


def _label(record: Record) -> str:
    return printable(summary.attack_label(record))


def _table(record: Record, columns: Sequence[str]) -> list[list[str]]:
    if not (rows := figures.cells(record, columns)):
        return []
    label = _label(record) if len(_label(record)) <= LONGEST_LABEL else ""
    return [[label, *rows[0], f"{record['seconds']:.1f}"], *(["", *row, ""] for row in rows[1:])]
