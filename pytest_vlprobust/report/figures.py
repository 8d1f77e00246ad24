"""A record's figures as the rows of a table, the same in the terminal, on the page and in Markdown."""

from collections.abc import Iterator, Sequence
from math import isclose

from pytest_vlprobust.gate.baseline_file import RADIUS
from pytest_vlprobust.gate.failure_text import RADIUS_MEANING, percent
from pytest_vlprobust.gate.regression import loss_text
from pytest_vlprobust.report.records import Record, comparison_of, family_of
from pytest_vlprobust.units import Unit

ASR = "ASR (95% interval)"
HEADINGS = ("metric", "clean", "attacked", ASR, "radius", "limit")
MEDIAN_MEANING = "The median is over the queries that are right when clean: half of them break at a smaller change."
MEAN_MEANING = (
    "The mean is geometric, over all queries. One that is wrong when clean counts as very small, "
    "and the smallest radii are rounded up."
)

Row = dict[str, str]
"""By heading."""


def columns(records: Sequence[Record]) -> list[str]:
    """The headings under which these records have anything."""
    rows = [row for record in records for row in _rows(record)]
    return [heading for heading in HEADINGS if any(row.get(heading) for row in rows)]


def cells(record: Record, headings: Sequence[str]) -> list[list[str]]:
    return [[row.get(heading, "") for heading in headings] for row in _rows(record)]


def explanations(records: Sequence[Record]) -> list[str]:
    """What the radii in these records' rows are."""
    kinds = [MEDIAN_MEANING] * any(map(shows_median, records)) + [MEAN_MEANING] * any(map(_shows_mean, records))
    has_blanks = any(family_of(record).measures_radius and len(record["gated"]) > 1 for record in records)
    return [RADIUS_MEANING, *kinds, *["It is shown for the metric that fared worse."] * has_blanks] if kinds else []


def shows_median(record: Record) -> bool:
    """A gate shows the radius that it is judged on, so both only if it has both kinds of limit."""
    return record["radius"] is not None and (record["min_radius"] is not None or not _shows_mean(record))


def median_text(record: Record) -> str:
    """No radius is sought beyond eps."""
    unit, radius = Unit.of(record["settings"]), record["radius"]
    is_ceiling = isclose(radius, unit.parse("eps", record["settings"]["eps"]), rel_tol=1e-5)
    return unit.write(radius) + " or more" * is_ceiling


def _shows_mean(record: Record) -> bool:
    return (baseline := comparison_of(record)) is not None and baseline["measure"] == RADIUS


def _rows(record: Record) -> Iterator[Row]:
    for name in record["gated"]:
        start = {"metric": name, "clean": percent(record["metrics"][name]["clean"])}
        ends = list(_radii(record, name)) if family_of(record).measures_radius else [_rates(record, name)]
        yield from (start | end for end in ends or [{}])


def _rates(record: Record, name: str) -> Row:
    metric, limit = record["metrics"][name], ""
    low, high = map(percent, metric["interval"])
    if record["max_asr"] is not None:
        limit = percent(record["max_asr"]) + (f" at {percent(record['confidence'])}" if record["confidence"] else "")
    elif (baseline := comparison_of(record)) and baseline["metric"] in record["gated"]:
        limit = f"{loss_text(baseline['measure'], baseline['max_regression'])} lost"
    asr = "n/a" if metric["asr"] is None else f"{percent(metric['asr'])} ({low} to {high})"
    return {"attacked": percent(metric["adversarial"]), ASR: asr, "limit": limit}


def _radii(record: Record, name: str) -> Iterator[Row]:
    unit, baseline = Unit.of(record["settings"]), comparison_of(record)
    if baseline and baseline["metric"] == name:
        radius = f"mean {unit.write(baseline['after'])}, was {unit.write(baseline['before'])}"
        yield {"radius": radius, "limit": f"{loss_text(RADIUS, baseline['max_regression'])} lost"}
    if shows_median(record) and record["radius_metric"] == name:
        limit = f"min {unit.write(record['min_radius'])}" if record["min_radius"] else ""
        yield {"radius": f"median {median_text(record)}", "limit": limit}
