"""A marker's arguments, turned into checked gates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from os import PathLike
from typing import Any

import pytest

from pytest_vlprobust.attacks import build_attack
from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.limits import check_can_fail
from pytest_vlprobust.plugin.settings import Settings
from pytest_vlprobust.spec import Limits, Spec, format_distance, take


@dataclass(frozen=True, eq=False)
class Gate:
    """One evaluation with its limits. The marker beats the command line, which beats the ini file."""

    spec: Spec
    limits: Limits
    family: str
    model: str | None
    data: str | None
    skip_unsupported: bool
    baseline: str | PathLike[str] | None
    limits_by_model: Mapping[str, Limits]

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], settings: Settings) -> "Gate":
        rest: dict[str, Any] = {"samples": settings.samples}
        rest |= {name: value for name, value in arguments.items() if value is not None}
        by_model = rest.pop("max_asr") if isinstance(rest.get("max_asr"), Mapping) else {}
        given = take(Limits, rest)
        model, data, skip = rest.pop("model", None), rest.pop("data", None), rest.pop("skip_unsupported", False)
        baseline = rest.pop("baseline", None)
        spec = Spec.parse(rest)
        family = traits_of(build_attack(spec)).family
        shared = {"max_regression": settings.limits.max_regression}
        if family != "radius":
            shared["max_asr"] = settings.limits.max_asr
        limits = Limits(**shared | given)
        limits_by_model = {name: replace(limits, max_asr=limit) for name, limit in by_model.items()}
        return cls(spec, limits, family, model, data and str(data), skip, baseline, limits_by_model)

    def for_model(self, name: str) -> "Gate":
        return replace(self, limits=self.limits_by_model.get(name, self.limits))


def gates_of(mark: pytest.Mark, settings: Settings) -> Iterator[tuple[Gate, list[str]]]:
    """Each gate of a marker, with the words that tell it from the others."""
    if mark.args:
        raise InputError(f"vlp_robust takes keyword arguments only: write attack={mark.args[0]!r}.")
    lists = {name: mark.kwargs[name] for name in ("attack", "eps") if isinstance(mark.kwargs.get(name), list | tuple)}
    if not all(lists.values()):
        raise InputError("vlp_robust was given an empty list, so it would test nothing.")
    for values in product(*lists.values()):
        gate = Gate.parse(dict(mark.kwargs) | dict(zip(lists, values, strict=True)), settings)
        has_baseline = bool(settings.save or settings.compare or gate.baseline)
        check_can_fail(gate.spec, gate.family, gate.limits, has_baseline=has_baseline)
        yield gate, [name_part(gate, name) for name in lists]


def name_part(gate: Gate, argument: str) -> str:
    return gate.spec.attack_name if argument == "attack" else format_distance(gate.spec.eps)
