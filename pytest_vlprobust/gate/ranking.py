"""Several models' outcomes on the same queries, put in order, with each one tested against the best."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_vlprobust.gate.baseline_file import UNATTACKED, Entry
from pytest_vlprobust.gate.regression import Reference


@dataclass(frozen=True)
class Place:
    position: int
    """Among the entries that were given."""
    rank: int
    """From 1. Equal figures share one."""
    robustness: float
    p_value: float | None
    """Of its loss against the best, on its own worst metric. None for those that rank first."""
    is_worse: bool
    """Whether that loss is beyond chance."""


@dataclass(frozen=True)
class Ranking:
    places: list[Place]
    """Best first. Equals stay in the order in which they were given."""
    bar: float
    """The largest p-value that is beyond chance."""


def weakest(entry: Entry) -> tuple[float, str]:
    """The lowest robust accuracy or radius among the attacked metrics, as a baseline would hold it, and that metric."""
    tests = Reference(entry, 1).tests
    return min((test.level(test.before), metric) for metric, test in tests.items() if metric != UNATTACKED)


def rank(entries: Sequence[Entry]) -> Ranking:
    """The entries must have the same settings and shape."""
    figures = list(map(weakest, entries))
    order = sorted(range(len(entries)), key=lambda position: -figures[position][0])
    # The best is chosen after the fact, so the false alarms are shared among all the pairs that might have been tested.
    best = Reference(entries[order[0]], max(1, len(entries) * (len(entries) - 1)))
    places = []
    for position in order:
        robustness, metric = figures[position]
        ahead = sum(other > robustness for other, _ in figures)
        p_value = best.tests[metric].p_value(entries[position].radii(metric)) if ahead else None
        places.append(Place(position, ahead + 1, robustness, p_value, p_value is not None and p_value <= best.alpha))
    return Ranking(places, best.alpha)
