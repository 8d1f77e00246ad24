"""Attacks. Each is given a problem: an objective, the clean images and a threat."""

from annotationlib import Format
from collections.abc import Iterable, Mapping
from inspect import Parameter, signature
from typing import Any

from pytest_vlprobust import registry
from pytest_vlprobust.attacks import named
from pytest_vlprobust.attacks.base import Attacker, Inputs, Traits
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.errors import InputError, unknown

__all__ = ["Attacker", "Inputs", "Problem", "Traits", "build_attack"]


def build_attack(attack: Any, options: Mapping[str, Any], other_arguments: Iterable[str] = ()) -> Attacker:
    """From a name or an object. A misspelt option may be a slip for one of the `other_arguments`."""
    if not isinstance(attack, str):
        if isinstance(attack, type) or not callable(getattr(attack, "run", None)):
            raise InputError(f"attack={attack!r} is neither a name nor an object with a run(problem) method.")
        if options:
            raise InputError(f"an attack object takes its options itself, not from the marker: {', '.join(options)}.")
        return attack  # type: ignore[no-any-return]
    factory = registry.named("attack", attack, "pytest_vlp_attacks", named)
    parameters = signature(factory, annotation_format=Format.STRING).parameters
    if not any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in options:
            if name not in parameters:
                raise unknown(f"option for {attack}:", name, {*parameters, *other_arguments})
    return factory(**options)  # type: ignore[no-any-return]
