"""Attacks: objectives, optimisers, word swaps, and the named attacks that are made of them."""

from collections import ChainMap
from inspect import Parameter, signature

from pytest_vlprobust import registry
from pytest_vlprobust.attacks.base import Attack, Inputs, Traits
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.errors import InputError, unknown
from pytest_vlprobust.spec import Limits, Spec, names_of

__all__ = ["Attack", "Inputs", "Problem", "Traits", "build_attack"]


def build_attack(spec: Spec) -> Attack:
    """The attack that a spec names, with its options checked."""
    if not isinstance(spec.attack, str):
        if isinstance(spec.attack, type) or not callable(getattr(spec.attack, "run", None)):
            raise InputError(f"attack={spec.attack!r} is neither a name nor an object with a run(problem) method.")
        if spec.options:
            raise InputError(
                f"an attack object takes its options itself, not from the marker: {', '.join(spec.options)}."
            )
        return spec.attack  # type: ignore[no-any-return]
    factories = ChainMap(*registry.call("pytest_vlp_attacks"))
    if spec.attack not in factories:
        raise unknown("attack", spec.attack, factories)
    parameters = signature(factories[spec.attack]).parameters
    if not any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in spec.options:
            if name not in parameters:
                known = {*parameters, *names_of(Spec), *names_of(Limits)} - {"options"}
                raise unknown(f"option for {spec.attack}:", name, known)
    return factories[spec.attack](**spec.options)  # type: ignore[no-any-return]
