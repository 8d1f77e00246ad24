"""ASR against eps, laid out for SVG."""

import json
from collections import defaultdict
from dataclasses import dataclass
from math import sqrt

from pytest_vlprobust.report.records import Record, comparison_of, family_of
from pytest_vlprobust.units import Unit, parse_number

LEFT, RIGHT, TOP, BOTTOM = 44, 384, 12, 212
LEAST_TICK_GAP = 34
SERIES_IN_A_CHART = 6


@dataclass(frozen=True)
class Series:
    label: str
    points: list[tuple[float, float]]
    """(eps, ASR), joined by straight lines."""
    intervals: list[tuple[float, float]]
    """Of each point, where the points are gates. Empty for a radius curve, and for a baseline."""


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    unit: Unit

    @property
    def widest(self) -> float:
        return max(series.points[-1][0] for series in self.series)

    def x(self, eps: float) -> float:
        # An undefended model breaks far below the largest eps, and a logarithm has no place for 0.
        return round(LEFT + (RIGHT - LEFT) * sqrt(eps / self.widest), 1)

    def y(self, asr: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * asr, 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        ticks: list[tuple[float, str]] = []
        for levels in (
            self.widest * self.unit.scale,
            *(2.0**power for power in range(7, -3 if self.unit.in_levels else -9, -1)),
        ):
            x = self.x(levels / self.unit.scale)
            if not ticks or LEFT + LEAST_TICK_GAP <= x <= ticks[-1][0] - LEAST_TICK_GAP:
                ticks.append((x, f"{levels:.3g}"))
        return [*ticks, (LEFT, "0")]


def charts(records: list[Record]) -> list[Chart]:
    """One for each task and data set that has a radius result, or gates that differ in nothing but eps."""
    sweeps: dict[str, dict[float, Record]] = defaultdict(dict)
    for record in records:
        if record["settings"].get("eps") and record["asr"] is not None:
            settings, made = dict(record["settings"]), record["provenance"]
            eps = parse_number("eps", settings["eps"] if family_of(record).measures_radius else settings.pop("eps"))
            key = json.dumps([record["model"], made.get("weights"), made.get("seed"), settings], sort_keys=True)
            rival = sweeps[key].setdefault(eps, record)
            sweeps[key][eps] = max(rival, record, key=lambda each: each["asr"])
    by_title: dict[tuple[str, Unit], list[Series]] = defaultdict(list)
    for sweep in sweeps.values():
        first = next(iter(sweep.values()))
        if len(sweep) > 1 or (first["radius"] is not None and max(sweep)):
            title = f"{first['task']} on {first['provenance'].get('data_name')}"
            drawn = by_title[title, Unit.of(first["settings"])]
            # Several models may be compared with one baseline.
            drawn += [_series(sweep), *(series for series in _baseline_series(sweep) if series not in drawn)]
    return [
        Chart(title, series[start : start + SERIES_IN_A_CHART], unit)
        for (title, unit), series in by_title.items()
        for start in range(0, len(series), SERIES_IN_A_CHART)
    ]


def _series(sweep: dict[float, Record]) -> Series:
    by_eps = sorted(sweep.items())
    ceiling, last = by_eps[-1]
    label = _label(last["model"], last)
    if not family_of(last).measures_radius:
        return Series(label, [(eps, record["asr"]) for eps, record in by_eps], [_interval(each) for _, each in by_eps])
    return Series(label, _staircase(last["curve"], ceiling), [])


def _baseline_series(sweep: dict[float, Record]) -> list[Series]:
    """The line of the baseline's model, if every gate was compared with the same one."""
    by_eps = [(eps, baseline) for eps, record in sorted(sweep.items()) if (baseline := comparison_of(record))]
    if len(by_eps) < len(sweep) or len({baseline["weights"] for _, baseline in by_eps}) > 1:
        return []
    ceiling, baseline = by_eps[-1]
    label = _label(f"baseline {baseline['model'] or baseline['weights']}", sweep[ceiling])
    if family_of(sweep[ceiling]).measures_radius:
        return [Series(label, _staircase(baseline["curve"], ceiling), [])]
    return [Series(label, [(eps, each["asr"]) for eps, each in by_eps], [])]


def _label(model: str, record: Record) -> str:
    return f"{model} ({record['attack']}, {'worse of ' * (len(record['gated']) > 1)}{' and '.join(record['gated'])})"


def _staircase(curve: list[tuple[float, float]], ceiling: float) -> list[tuple[float, float]]:
    points = [(0.0, 0.0)]
    for eps, asr in curve:
        points += [(eps, points[-1][1]), (eps, asr)]
    return [*points, (ceiling, points[-1][1])]


def _interval(record: Record) -> tuple[float, float]:
    low, high = max((record["metrics"][name] for name in record["gated"]), key=lambda each: each["asr"])["interval"]
    return low, high
