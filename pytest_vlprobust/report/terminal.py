"""The table that closes a run."""

from collections.abc import Iterator
from typing import Any

from pytest_vlprobust.gate.explain import percent
from pytest_vlprobust.spec import format_distance

Record = dict[str, Any]
HEADINGS = ("test", "attack", "eps", "metric", "clean", "attacked", "ASR (95% interval)", "limit", "seconds", "")


def summary_lines(records: list[Record]) -> Iterator[str]:
    if not records:
        return
    rows = [HEADINGS, *(row for record in records for row in _rows(record))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield from dict.fromkeys(f"note: {ascii(note)[1:-1]}" for record in records for note in record.get("notes", ()))
    if any(record["passed"] and record["family"] == "paper" for record in records if "family" in record):
        yield 'A published attack says little when it fails. For a release gate use attack="auto", which is much stronger.'


def _rows(record: Record) -> Iterator[tuple[str, ...]]:
    name, verdict = record["test"].rpartition("::")[2], record["outcome"]
    if not record["metrics"]:
        yield name, record["attack"], record["eps"], *[""] * 6, verdict if verdict == "skipped" else "no verdict"
        return
    limit = "" if record["max_asr"] is None else percent(record["max_asr"])
    start = name, record["attack"], record["settings"]["eps"] or ""
    end = limit, f"{record['seconds']:.1f}", verdict
    for metric_name in record["gated"]:
        metric = record["metrics"][metric_name]
        low, high = map(percent, metric["interval"])
        asr = "" if metric["asr"] is None else f"{percent(metric['asr'])} ({low} to {high})"
        yield *start, metric_name, percent(metric["clean"]), percent(metric["adversarial"]), asr, *end
        start = end = ("",) * 3
    if record["radius"] is not None:
        least = format_distance(record["min_radius"]) if record["min_radius"] else ""
        yield *start, "radius", "", "", f"median {format_distance(record['radius'])}", least, "", ""
