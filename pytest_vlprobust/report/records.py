"""A result as built-in types: what crosses from a worker to the controller, and what `--vlp-json` holds."""

import json
from dataclasses import asdict, dataclass
from math import isfinite
from typing import TYPE_CHECKING, Any

from pytest_vlprobust.families import Family
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.regression import Reference
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.gate.verdict import Verdict
from pytest_vlprobust.report.run_stamp import RunStamp

if TYPE_CHECKING:
    from pytest_vlprobust.spec import Spec

FORMAT = 1
# What a worker adds to a record for the page, the export and the table of models. The JSON report leaves them out.
CASES, EXPORT, CONTENDER = "cases", "export", "contender"
WORST_CASES = 3
_OF_QUERY = ("sample", "kind", "index", "right_clean", "expected", "clean_answer", "answer", "clean_texts", "texts")

Record = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """All that the reports of one run are made from."""

    records: list[Record]
    exit_status: int | None = None
    """pytest's. None until the run ends."""
    stamp: RunStamp | None = None
    """Taken only for the page."""


def record(
    model: str | None,
    spec: Spec | None,
    result: Result | None = None,
    verdict: Verdict | None = None,
) -> Record:
    """Every record has the same keys. `verdict` is None for a run that was only measured."""
    entry: Record = {
        "model": model,
        "task": spec and spec.task.name,
        "attack": spec and spec.attack_name,
        "eps": spec and spec.unit.write(spec.eps),
        **dict.fromkeys(("asr", "seconds", "family", "radius", "radius_metric", "max_asr", "min_radius", "confidence")),
        **{name: {} for name in ("metrics", "stages", "broken_by", "settings", "provenance")},
        **{name: [] for name in ("gated", "curve", "doubts", "notes", "worst")},
        "baseline": verdict and baseline_record(verdict),
    }
    if result is not None:
        entry |= {name: getattr(result, name) for name in ("attack", "asr", "seconds", "family", "radius", "curve")}
        entry |= {name: getattr(result, name) for name in ("radius_metric", "stages", "broken_by", "doubts", "notes")}
        entry |= {
            "eps": entry["eps"] if result.family.has_budget else None,
            "metrics": {name: asdict(metric) for name, metric in result.metrics.items()},
            "gated": list(result.gated),
            "settings": result.settings,
            "provenance": result.provenance,
            "worst": [
                {name: getattr(query, name) for name in _OF_QUERY} | {"new": is_new}
                for query, is_new in _worst_queries(result, verdict)
            ],
        }
    if verdict is not None:
        limits = verdict.rules.limits
        entry |= {"max_asr": verdict.rules.max_asr, "min_radius": limits.least_radius, "confidence": limits.confidence}
    return entry


def _worst_queries(result: Result, verdict: Verdict | None) -> list[tuple[Query, bool]]:
    """One a sample, each with whether it fared better in the baseline. Those that did come first."""
    new = result.named(verdict.comparison.newly_broken) if verdict and verdict.comparison else []
    chosen: dict[str, tuple[Query, bool]] = {}
    for queries, is_new in ((new, True), (result.worst(WORST_CASES), False)):
        for query in queries:
            chosen.setdefault(query.sample, (query, is_new))
    return [*chosen.values()][:WORST_CASES]


def comparison_of(entry: Record) -> dict[str, Any] | None:
    baseline: dict[str, Any] | None = entry["baseline"]
    return baseline if baseline and baseline["mode"] == "compared" else None


def family_of(entry: Record) -> Family:
    return Family(entry["family"] or Family.CUSTOM)


def baseline_record(verdict: Verdict) -> dict[str, Any] | None:
    """How the result compares with a baseline, or that it is recorded."""
    if verdict.comparison:
        return {"mode": "compared", **asdict(verdict.comparison)}
    if not verdict.entry:
        return None
    limits = verdict.rules.limits
    reference = Reference(verdict.entry, 1, limits.max_regression)
    given = limits.max_asr is not None or limits.min_radius is not None
    lines = ["recorded, not gated" + " except by the limit that you gave" * given]
    lines += [flaw] if (flaw := reference.flaw()) else reference.blind_spots()
    return {"mode": "recorded", "measure": verdict.entry.measure, "lines": lines}


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON in ASCII, which carries any string. NaN and the infinities become null."""
    return json.dumps(_finite(value), indent=indent, default=float)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def without_attachments(entry: Record) -> Record:
    return {name: value for name, value in entry.items() if name not in (CASES, EXPORT, CONTENDER)}


def json_report(findings: Findings) -> str:
    results = list(map(without_attachments, findings.records))
    return to_json({"format": FORMAT, "exit_status": findings.exit_status, "results": results}, indent=1) + "\n"
