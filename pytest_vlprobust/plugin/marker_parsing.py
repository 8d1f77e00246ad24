"""A marker's arguments, turned into checked gates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import pytest

from pytest_vlprobust.attacks.base import Traits, traits_of
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.verdict import Rules, check_has_budget
from pytest_vlprobust.plugin.checked_options import CheckedOptions
from pytest_vlprobust.settings import Limits
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.validation import take

ANY_MODEL = "*"


@dataclass(frozen=True, eq=False)
class Gate:
    """One evaluation with its limits. The marker beats the command line, which beats the ini file."""

    spec: Spec
    limits: Limits
    """Its own."""
    traits: Traits
    model: str | None
    data: str | None
    samples: int | None
    skip_unsupported: bool
    baseline: object
    limits_by_model: Mapping[str, Limits] | None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], settings: CheckedOptions) -> Gate:
        rest: dict[str, Any] = {"samples": settings.samples}
        if arguments.get("source") is None:
            rest["surrogate"] = settings.surrogate
        rest |= {name: value for name, value in arguments.items() if value is not None}
        table = rest.pop("max_asr") if isinstance(rest.get("max_asr"), Mapping) else None
        limits = Limits(**take(Limits, rest))
        model, data, skip = rest.pop("model", None), rest.pop("data", None), rest.pop("skip_unsupported", False)
        if not (model is None or (model and isinstance(model, str))) or data == "":
            raise InputError('model= and data= each take a spec, such as model="siglip" or data="labels.json".')
        baseline = rest.pop("baseline", None)
        spec = Spec.parse(rest)
        by_model = None if table is None else {name: replace(limits, max_asr=limit) for name, limit in table.items()}
        traits, samples = traits_of(spec.build_attack()), arguments.get("samples")
        return cls(spec, limits, traits, model, data and str(data), samples, skip, baseline, by_model)

    def for_model(self, name: str) -> Gate:
        if (table := self.limits_by_model) is None:
            return self
        if name not in table and ANY_MODEL not in table:
            raise InputError(
                f"max_asr has no entry for the model {name!r}. Its keys are: {', '.join(map(repr, table))}. "
                f'Add one, or "{ANY_MODEL}" for any other model.'
            )
        return replace(self, limits=table.get(name) or table[ANY_MODEL], limits_by_model=None)

    def rules(self, settings: CheckedOptions, test_file: Path) -> Rules:
        policy = settings.policy
        return policy.rules(self.limits, self.traits.family, policy.baseline(self.baseline, test_file.parent))


def gates_of(mark: pytest.Mark, settings: CheckedOptions, test_file: Path) -> Iterator[tuple[Gate, list[str]]]:
    """Each gate of a marker, with the words that tell it from the others."""
    if mark.args:
        raise InputError(f"vlp_robust takes keyword arguments only: write attack={mark.args[0]!r}.")
    lists = {
        name: mark.kwargs[name]
        for name in ("attack", "eps", "patch")
        if isinstance(mark.kwargs.get(name), list | tuple)
    }
    if not all(lists.values()):
        raise InputError("vlp_robust was given an empty list, so it would test nothing.")
    for values in product(*lists.values()):
        gate = Gate.parse(dict(mark.kwargs) | dict(zip(lists, values, strict=True)), settings)
        check_has_budget(gate.spec.attack_name, gate.spec.budget(gate.traits), gate.traits.family)
        for each in [gate.for_model(name) for name in gate.limits_by_model or ()] or [gate]:
            each.rules(settings, test_file).check_can_fail(gate.spec)
        yield gate, [name_part(gate, name) for name in lists]


def name_part(gate: Gate, argument: str) -> str:
    return gate.spec.attack_name if argument == "attack" else gate.spec.unit.write(gate.spec.eps)
