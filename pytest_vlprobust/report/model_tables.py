"""Choosing between checkpoints: one table for each gate that ran on several models."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from pytest_vlprobust.gate.baseline_file import RADIUS, Entry
from pytest_vlprobust.gate.measurement import Measurement
from pytest_vlprobust.gate.ranking import Place, Ranking, rank, weakest
from pytest_vlprobust.gate.regression import level_text
from pytest_vlprobust.gate.verdict import Verdict
from pytest_vlprobust.report import summary
from pytest_vlprobust.report.records import CONTENDER, Record, comparison_of

FINGERPRINT_SHOWN = 8


class ModelRow(NamedTuple):
    rank: str
    model: str
    clean: str
    robustness: str
    against_the_best: str
    verdict: str


@dataclass(frozen=True)
class ModelTable:
    title: str
    headings: ModelRow
    rows: list[ModelRow]
    explanation: str


def contender(result: Measurement, verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """What a record must carry from its worker to be ranked."""
    is_conclusive = bool(verdicts) and all(verdict.is_conclusive for verdict in verdicts)
    return {"entry": asdict(Entry.of(result)), "is_conclusive": is_conclusive}


def model_tables(records: Sequence[Record]) -> list[ModelTable]:
    alike: dict[object, dict[object, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if CONTENDER in record:
            entry = _entry(record)
            alike[entry.key, entry.shape][record["model"], entry.weights].append(record)
    return [_table(list(map(_worst, models.values())), records) for models in alike.values() if len(models) > 1]


def _worst(runs: Sequence[Record]) -> Record:
    """Of one model, which several tests may have measured."""
    unusable = [run for run in runs if not _can_rank(run)]
    return unusable[0] if unusable else min(runs, key=lambda run: weakest(_entry(run)))


def _entry(record: Record) -> Entry:
    return Entry(**record[CONTENDER]["entry"])


def _can_rank(record: Record) -> bool:
    return bool(record[CONTENDER]["is_conclusive"]) and record["verdict"] != "no verdict"


def _clean(record: Record) -> float:
    return float(min(record["metrics"][name]["clean"] for name in record["gated"]))


def _table(measured: list[Record], records: Sequence[Record]) -> ModelTable:
    first, entry, names = measured[0], _entry(measured[0]), Counter(record["model"] for record in measured)

    def row(record: Record, rank: str, robustness: str, standing: str) -> ModelRow:
        fingerprint = f" ({_entry(record).weights[:FINGERPRINT_SHOWN]})" * (names[record["model"]] > 1)
        clean = f"{_clean(record):.1%}"
        return ModelRow(rank, record["model"] + fingerprint, clean, robustness, standing, record["verdict"])

    unranked = [
        row(record, "-", "", f"not ranked: {'attack in doubt' if record['doubts'] else 'inconclusive'}")
        for record in measured
        if not _can_rank(record)
    ]
    unranked += _absent(measured, records)
    rows, explanation = [], "No result can be ranked."
    if ranked := sorted(filter(_can_rank, measured), key=_clean, reverse=True):
        ranking = rank(list(map(_entry, ranked)))
        for place in ranking.places:
            figure = level_text(entry.measure, entry.unit, place.robustness)
            rows.append(row(ranked[place.position], str(place.rank), figure, _standing(place, ranking, bool(unranked))))
        explanation = " ".join(_explanation(entry.measure, ranked, ranking))
    title = f"{first['task']} on {entry.data}, attacked by {summary.attack_label(first)}"
    measure = "mean radius" if entry.measure == RADIUS else entry.measure
    headings = ModelRow("rank", "model", "clean", measure, "against the best", "verdict")
    return ModelTable(title, headings, rows + unranked, explanation)


def _absent(measured: Sequence[Record], records: Sequence[Record]) -> list[ModelRow]:
    """The other models that the same gate was asked to judge, so that the table does not hide them."""

    def is_same_gate(one: Record, other: Record) -> bool:
        same = all(one[name] == other[name] for name in ("task", "attack")) and one["eps"] in (None, other["eps"])
        return same and one["test"].partition("[")[0] == other["test"].partition("[")[0]

    listed = {None, *(record["model"] for record in measured)}
    others = {
        other["model"]: other
        for other in records
        if other["model"] not in listed and any(is_same_gate(record, other) for record in measured)
    }
    return [
        ModelRow(
            "-", model, "", "", f"not ranked: {'other settings' if each['metrics'] else 'no result'}", each["verdict"]
        )
        for model, each in others.items()
    ]


def _standing(place: Place, ranking: Ranking, some_are_unranked: bool) -> str:
    if place.p_value is not None:
        return f"{'worse' if place.is_worse else 'within chance'} (p={place.p_value:.2g})"
    if len(ranking.places) == 1:
        return "the only one ranked"
    return "tied" if ranking.places[1].rank == 1 else "best" + " of those ranked" * some_are_unranked


def _explanation(measure: str, ranked: Sequence[Record], ranking: Ranking) -> Iterator[str]:
    if measure == RADIUS:
        yield "Models are ranked by the geometric mean of the smallest change that makes each query wrong."
        if any(map(comparison_of, ranked)):
            yield "Against a baseline, small radii are rounded up to fit its scale, so the mean there may differ."
    else:
        yield "Models are ranked by the share of queries that are right both when clean and under attack."
    if len(ranked[0]["gated"]) > 1:
        yield "Each figure is that of the model's worse metric."
    if not ranking.places[0].robustness:
        yield 'Every model is at 0%, so this gate cannot tell them apart. Use attack="radius".'
    elif len(ranking.places) > 1:
        yield f"Each is tested against the best, image by image. A p over {ranking.bar:.2g} may be chance."
