"""The summary of a GitHub Actions job. Users' text goes in code, where GitHub makes no links, mentions or formulas."""

import re
from collections.abc import Iterable, Sequence, Sized
from html import escape

from pytest_vlprobust.printable_text import printable, printable_lines
from pytest_vlprobust.report import figures, summary
from pytest_vlprobust.report.model_tables import ModelTable, model_tables
from pytest_vlprobust.report.plain_account import account
from pytest_vlprobust.report.records import Findings, Record

# GitHub drops a summary of over 1 MiB whole. These keep ours under that, even at four bytes a character.
MOST_RECORDS = 60
MOST_DETAILS = 10
MOST_MODEL_TABLES = 10
MOST_MODELS = 20
LONGEST_NAME = 200
LONGEST_CHANGE = 500
LONGEST_PARAGRAPH = 3000


def markdown_report(findings: Findings) -> str:
    records = summary.worst_first(findings.records)
    shown = records[:MOST_RECORDS]
    columns, tables = figures.columns(shown), model_tables(findings.records)
    headings = ["verdict", "test", "attack", *columns]
    headings += ["baseline"] * any(record["baseline"] for record in shown)
    blocks = [
        f"## Robustness: {summary.tally(records)}",
        (warning := summary.warning(findings)) and f"**{warning}**",
        _table(headings, (row[: len(headings)] for record in shown for row in _rows(record, columns))),
        _left_out(records, MOST_RECORDS, "results"),
        " ".join(figures.explanations(shown)),
        *(block for table in tables[:MOST_MODEL_TABLES] for block in _model_blocks(table)),
        _left_out(tables, MOST_MODEL_TABLES, "tables of models"),
        *(_details(record) for record in records[:MOST_DETAILS] if record["verdict"] != "skipped"),
    ]
    return "\n" + "\n\n".join(filter(None, blocks)) + "\n"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _left_out(things: Sized, most: int, name: str) -> str:
    return f"{len(things) - most} more {name} are left out." * (len(things) > most)


def _model_blocks(table: ModelTable) -> list[str]:
    return [
        f"### Models, best first: {_code(table.title)}",
        _table(table.headings, (row._replace(model=_code(row.model)) for row in table.rows[:MOST_MODELS])),
        _left_out(table.rows, MOST_MODELS, "models"),
        table.explanation,
    ]


def _rows(record: Record, columns: Sequence[str]) -> Iterable[list[str]]:
    verdict = f"**{record['verdict']}**" if record["verdict"] in summary.FAILING else record["verdict"]
    attack = " ".join(_code(part) for part in (record["attack"], summary.budget(record)) if part)
    start, end = [verdict, _code(record["test"]), attack], summary.change(record)
    end = end and _code(end, LONGEST_CHANGE)
    for row in figures.cells(record, columns) or [[""] * len(columns)]:
        yield [*start, *row, end]
        start, end = ["", "", ""], ""


def _details(record: Record) -> str:
    baseline = [line for line in (record["baseline"] or {}).get("lines", ()) if line not in record["message"]]
    facts = [f"{name}: {value}" for name, value in ({"model": record["model"]} | summary.facts(record)).items()]
    opening, *rest = ("\n".join(map(printable, filter(None, lines))) for lines in (account(record), baseline, facts))
    paragraphs = [opening, record["message"], *rest]
    text = "\n\n".join(_cut(printable_lines(each), LONGEST_PARAGRAPH) for each in paragraphs if each)
    fence = _fence(text, 3)
    name = escape(_cut(printable(record["test"]), LONGEST_NAME))
    title = f"<summary>{record['verdict']}: <code>{name}</code></summary>"
    return f"<details>{title}\n\n{fence}text\n{text}\n{fence}\n\n</details>"


def _code(text: str, longest: int = LONGEST_NAME) -> str:
    text = _cut(printable(text), longest).replace("|", "\\|")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[:longest] + "..."
