"""Checks that a checkpoint and a model are the same model."""

from collections.abc import Collection

from pytest_vlprobust.errors import InputError

_KEYS_SHOWN = 3


def check_keys(
    source: object, *, missing: Collection[str] = (), unused: Collection[str] = (), misshapen: Collection[str] = ()
) -> None:
    """Refuse a checkpoint that would leave weights random, or that holds weights the model would ignore."""
    kinds = {"missing": missing, "not used": unused, "of another shape": misshapen}
    faults = [f"{len(keys)} {kind} ({_some(keys)})" for kind, keys in kinds.items() if keys]
    if not faults:
        return
    lora = any("lora_" in key for key in unused)
    fix = "Merge the LoRA weights, or give the PEFT folder." if lora else "Check the architecture and the file."
    raise InputError(
        f"the weights of {source} do not fit the model, so the gate would judge another one: {'; '.join(faults)}. {fix}"
    )


def _some(keys: Collection[str]) -> str:
    return ", ".join(sorted(keys)[:_KEYS_SHOWN]) + (", ..." if len(keys) > _KEYS_SHOWN else "")
