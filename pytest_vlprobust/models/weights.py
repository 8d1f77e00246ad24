"""Reading weights without running code, and checking that they are all of the model's and no others."""

import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError

# What DistributedDataParallel puts before the keys, and torch.compile before those of any part that it wraps.
WRAPPER_PREFIXES = r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\."
_KEYS_SHOWN = 3


def read_weights(file: Path) -> dict[str, Tensor]:
    """The model's weights in a safetensors file, a saved state dict, or a training checkpoint that holds one."""
    content: object
    try:
        if file.suffix == ".safetensors":
            content = load_file(file)
        else:
            # Training scripts often save their arguments. Mapping the file leaves the optimiser's state unread.
            with torch.serialization.safe_globals([Namespace]):
                content = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
    except Exception as error:  # A damaged file raises any of several types.
        if isinstance(error, UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{file} holds a Python object ({found[1]}), and loading it could run code. Save only the state_dict."
            ) from error
        raise InputError(
            f"{file} cannot be read as weights. It may be cut short, a Git LFS pointer or a TorchScript archive."
        ) from error
    if isinstance(content, dict):
        content = next((content[key] for key in ("state_dict", "model_state_dict", "model") if key in content), content)
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise InputError(
            f"{file} holds no state dict, on its own or under 'state_dict', 'model_state_dict' or 'model'."
        )
    return {re.sub(WRAPPER_PREFIXES, "", str(key)): value for key, value in content.items()}


def load_exactly(model: nn.Module, weights: dict[str, Tensor], source: object, ignored: Collection[str] = ()) -> None:
    """Copy the weights in, whatever their precision. Keys in `ignored` may be missing, spare or of any shape."""
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    misshapen = {key for key, value in weights.items() if shapes.get(key, value.shape) != value.shape}
    report = model.load_state_dict({key: weights[key] for key in weights.keys() - misshapen}, strict=False)
    check_keys(
        source,
        missing=set(report.missing_keys).difference(misshapen, ignored),
        unused=set(report.unexpected_keys).difference(ignored),
        misshapen=misshapen.difference(ignored),
    )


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
