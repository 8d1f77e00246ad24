"""A result as built-in types: what crosses from a worker to the controller, and what `--vlp-json` holds."""

import json
from dataclasses import asdict
from math import isfinite
from pathlib import Path
from typing import Any

from pytest_vlprobust.files import atomic_write
from pytest_vlprobust.gate.limits import asr_limit
from pytest_vlprobust.gate.results import Result
from pytest_vlprobust.spec import Limits, Spec, format_distance

FORMAT = 1

Record = dict[str, Any]


def record(test: str, model: str, spec: Spec, limits: Limits | None, result: Result | None) -> Record:
    """`limits` is None for a run that was only measured, and `result` for one that ended with no verdict."""
    entry: Record = {"test": test, "model": model, "task": spec.task, "attack": spec.attack_name}
    entry |= {"eps": format_distance(spec.eps), "passed": False, "asr": None, "seconds": None, "metrics": {}}
    if result is not None:
        entry |= {
            "asr": result.asr,
            "seconds": result.seconds,
            "metrics": {name: asdict(metric) for name, metric in result.metrics.items()},
            "gated": list(result.gated),
            "max_asr": limits and asr_limit(result.family, limits),
            "min_radius": limits and limits.least_radius,
            **{name: getattr(result, name) for name in ("family", "radius", "curve", "stages", "broken_by")},
            **{name: getattr(result, name) for name in ("doubts", "notes", "settings", "provenance")},
        }
    return _plain(entry)  # type: ignore[no-any-return]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def write_json(path: Path, records: list[Record]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT, "results": records}, indent=1).encode())
