"""A record in words, the same in the terminal, on the page and in Markdown."""

from collections import Counter
from typing import NamedTuple

from pytest_vlprobust.gate.failure_text import percent
from pytest_vlprobust.report.records import Findings, Record
from pytest_vlprobust.units import Unit

VERDICTS = ("failed", "no verdict", "xfailed", "recorded", "passed", "skipped")
"""Worst first."""
FAILING = VERDICTS[:2]
_ENDINGS = {
    None: "This run has not finished.",
    1: "The pytest run failed for a reason that is not listed here: see its output.",
    2: "The run was interrupted, so tests may be missing.",
}


class Row(NamedTuple):
    metric: str
    clean: str
    attacked: str
    measured: str
    limit: str


HEADINGS = Row("metric", "clean", "attacked", "ASR (95% interval)", "limit")


def rows(record: Record) -> list[Row]:
    limit = "" if record["max_asr"] is None else percent(record["max_asr"])
    if limit and record["confidence"]:
        limit += f" at {percent(record['confidence'])}"
    found = []
    for name in record["gated"]:
        metric = record["metrics"][name]
        low, high = map(percent, metric["interval"])
        asr = "n/a" if metric["asr"] is None else f"{percent(metric['asr'])} ({low} to {high})"
        found.append(Row(name, percent(metric["clean"]), percent(metric["adversarial"]), asr, limit))
    if record["radius"] is not None:
        least = f"min {Unit.of(record['settings']).write(record['min_radius'])}" if record["min_radius"] else ""
        found.append(Row("radius", "", "", f"median {Unit.of(record['settings']).write(record['radius'])}", least))
    return found


def budget(record: Record) -> str:
    """What the attack was allowed, such as "2/255, 1 word"."""
    settings = record["settings"]
    if not settings:
        return record["eps"] or ""
    words, severity = settings.get("words"), settings.get("options", {}).get("severity")
    parts = [
        settings.get("eps") and record["eps"],
        settings.get("norm"),
        words and f"{words} word{'s' * (words > 1)}",
        severity and f"severity {severity}",
        settings.get("pipeline") and f"through {settings['pipeline']}",
        settings.get("labels") and f"on {' and '.join(settings['labels'])}",
    ]
    return ", ".join(filter(None, parts))


def headline(record: Record) -> str:
    return str(record["message"]).partition("\n")[0]


def change(record: Record) -> str:
    """How the result stands to its baseline, in a sentence or two."""
    if not (baseline := record["baseline"]):
        return ""
    own = ". These are the baseline's own weights" if baseline.get("same_weights") else ""
    return f"{baseline['lines'][0]}{own}"


def change_is_headline(record: Record) -> bool:
    return bool(record["baseline"]) and headline(record).endswith(change(record))


def worst_first(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda record: VERDICTS.index(record["verdict"]))


def tally(records: list[Record]) -> str:
    counts = Counter(record["verdict"] for record in worst_first(records))
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no results"


def warning(findings: Findings) -> str:
    """What a list of passes would hide."""
    verdicts = {record["verdict"] for record in findings.records}
    if findings.exit_status in (0, 1, 5) and verdicts <= {"skipped"}:
        return "No robustness gate ran, so nothing was checked."
    if findings.exit_status == 0 or (findings.exit_status == 1 and verdicts.intersection(FAILING)):
        return ""
    return _ENDINGS.get(findings.exit_status, f"pytest stopped with exit status {findings.exit_status}.")


def facts(record: Record) -> dict[str, str]:
    """How a result was made: device, precision, seed, fingerprints and versions."""
    provenance = dict(record["provenance"])
    versions, files = provenance.pop("versions", {}), provenance.pop("files", {})
    return {name: str(value) for name, value in (provenance | files | versions).items()}
