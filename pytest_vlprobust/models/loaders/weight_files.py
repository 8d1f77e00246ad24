"""Reading weights without running code, and checking that they are all of the model's and no others."""

import re
from argparse import Namespace
from collections.abc import Collection, Mapping
from hashlib import file_digest
from pathlib import Path, PosixPath
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError

# What DistributedDataParallel puts before the keys, and torch.compile before those of any part that it wraps.
WRAPPER_PREFIXES = r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\."
# The last is where TeCoA keeps its image tower, beside an empty state_dict.
_HOLDERS = ("state_dict", "model_state_dict", "model", "vision_encoder_state_dict")
_KEYS_SHOWN = 3


def read_weights(file: Path) -> dict[str, Tensor]:
    """The model's weights in a safetensors file, a saved state dict, or a training checkpoint that holds one."""
    content: object
    try:
        if file.suffix == ".safetensors":
            content = load_file(file)
        else:
            # Mapping the file leaves the optimiser's state unread.
            with torch.serialization.safe_globals(_plain_data_types()):
                content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged file raises any of several types.
        if isinstance(error, UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{file} holds a Python object ({found[1]}), and loading it could run code. Save only the state_dict."
            ) from error
        cause = (
            "It may be cut short, a web page, a Git LFS pointer, a TorchScript archive, or in the format from before "
            "PyTorch 1.6. If you trust such an old file, torch.load it with weights_only=False and torch.save it again"
        )
        raise InputError(
            f"{file} cannot be read as weights. {error.strerror if isinstance(error, PermissionError) else cause}."
        ) from error
    if isinstance(content, Mapping):
        inner = [content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping) and content[key]]
        if len(inner) > 1 and inner[-1] is content.get(_HOLDERS[-1]):
            raise InputError(f"{file} holds both a state dict and an image tower. Save the one that is meant alone.")
        content = inner[0] if inner else content
    named = content.items() if isinstance(content, Mapping) else ()
    weights = {re.sub(WRAPPER_PREFIXES, "", str(key)): value for key, value in named if isinstance(value, Tensor)}
    if not weights:
        raise InputError(f"{file} holds no state dict, on its own or under one of {', '.join(_HOLDERS)}.")
    return weights


def _plain_data_types() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and NumPy's numbers and arrays."""
    builders: list[Any] = [np.float32().__reduce__()[0], np.empty(0).__reduce__()[0]]
    # NumPy 1 and 2 keep these in different modules, and a file may come from either.
    named = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
    numbers = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    wanted = [Namespace, PosixPath, np.ndarray, np.dtype, *numbers, *named]
    # On leaving, torch would also take away those that the user had allowed.
    return [each for each in wanted if each not in torch.serialization.get_safe_globals()]


def file_digests(*files: Path) -> dict[str, str]:
    """By name, as `sha256sum` gives them."""
    found = {}
    for path in files:
        with path.open("rb") as file:
            found[path.name] = f"sha256:{file_digest(file, 'sha256').hexdigest()}"
    return found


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
