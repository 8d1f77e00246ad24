"""What tells one model from another: its name, its weights, and the code and settings around them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dis import get_instructions
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_128

from pytest_vlprobust.capabilities import has_gradient

_LIBRARIES = {"builtins", "open_clip", "peft", "pytest_vlprobust", "timm", "torch", "torchvision", "transformers"}
_PLAIN = (bool, int, float, str, bytes, Path, type(None))
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
DEEPEST = 4

loaded_from: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
"""The spec of each model that `load_model` gave."""


def _unwrapped(model: nn.Module) -> object:
    """The user's own object, for a model that is not torch."""
    return None if is_users_own(model) else vars(model).get("wrapped")


def name_of(model: nn.Module) -> str:
    return loaded_from.get(model) or type(_unwrapped(model) or model).__name__


def is_written_by_user(model: nn.Module) -> bool:
    return is_users_own(_unwrapped(model) or model)


def function_name(function: object) -> str:
    """It stays the same when a named function is edited, and tells apart those that share a name or have none."""
    if isinstance(function, partial):
        return f"{function_name(function.func)}{_plain_values([*function.args, function.keywords])}"
    if not isinstance(function, FunctionType):
        owner = getattr(function, "__self__", function)
        name = getattr(function, "__qualname__", type(function).__name__)
        return name + _plain_values(value for key, value in getattr(owner, "__dict__", {}).items() if key[0] != "_")
    values = [*(cell.cell_contents for cell in function.__closure__ or ()), *(function.__defaults__ or ())]
    code = function.__code__
    name = f"lambda {digest(code.co_names, _literals(code))[:6]}" if code.co_name == "<lambda>" else None
    return (name or function.__name__) + _plain_values(values)


def _literals(code: CodeType) -> str:
    """Small integers are in the instructions, and not among the code's constants."""
    loaded = (each.argval for each in get_instructions(code) if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    return _plain_values(repr(each) if isinstance(each, slice) else each for each in loaded)


def _plain_values(values: Iterable[object]) -> str:
    flat = (each for value in values for each in (value.values() if isinstance(value, dict) else [value]))
    plain = [repr(value) for value in flat if isinstance(value, bool | int | float | str | tuple)]
    return f"({', '.join(plain)})" if plain else ""


def files_of(model: nn.Module) -> dict[str, str]:
    """The digests of the checkpoint files behind the model's parts."""
    ours = (part for part in model.modules() if type(part).__module__.startswith("pytest_vlprobust."))
    return {name: each for part in ours for name, each in getattr(part, "files", {}).items()}


def is_made_from(model: object, other: object) -> bool:
    """Whether a model is the other, or is made with some of its very weights."""
    if not (isinstance(model, nn.Module) and isinstance(other, nn.Module)):
        return False
    if any(is_made_from(part, other) for part in getattr(_unwrapped(model), "__dict__", {}).values()):
        return True
    return other in model.modules() or not set(other.parameters()).isdisjoint(model.parameters())


def specs_behind(model: nn.Module) -> list[str]:
    return [spec for other, spec in list(loaded_from.items()) if is_made_from(model, other)]


def is_users_own(thing: object) -> bool:
    """Whether an object's class, or a function, comes from outside the libraries that we know."""
    owner = thing if isinstance(thing, type | FunctionType) else type(thing)
    return (owner.__module__ or "").partition(".")[0] not in _LIBRARIES


def digest(*parts: object) -> str:
    hasher = xxh3_128()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(ascii((part.dtype, part.shape)).encode())
            hasher.update(_bytes_of(part))
        else:
            hasher.update(ascii(part).encode())
    return hasher.hexdigest()


def plain_tensors(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """A quantised weight of torchao's is a wrapper round its integers and their scales."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            yield from plain_tensors(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        else:
            yield tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().flatten()
    # A tensor of one value counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def weights_digest(model: nn.Module) -> str:
    named = (*model.named_parameters(), *model.named_buffers())
    tensors = [part for name, tensor in named for part in (name, *plain_tensors([tensor]))]
    # Torch's quantised layers keep their weights packed, and show them only in their state.
    packed = [part for part in model.modules() if type(part).__module__.startswith("torch.ao.")]
    states = (value for part in packed for value in tree_leaves(dict(part.state_dict())) if torch.is_tensor(value))
    outside_torch = [
        vars(part).get("fingerprint") or files_of(part)
        for part in model.modules()
        if not is_users_own(part) and not has_gradient(part)
    ]
    return digest(*tensors, *(value.dequantize() for value in states), *outside_torch)


def setup_digest(thing: object) -> str:
    """A digest of the code and the settings of a model, an attack, a task or a function, which no weights show."""
    if isinstance(thing, type):
        return digest(_describe_class(thing))
    if isinstance(thing, FunctionType | MethodType | partial):
        return digest(*_describe(thing, DEEPEST))
    parts = thing.modules() if isinstance(thing, nn.Module) else [thing]
    return digest(*(value for part in parts for value in _describe_object(part, DEEPEST)))


def _describe_class(kind: type) -> object:
    return [(each.__qualname__, _source_digest(each)) for each in kind.__mro__]


def _describe_object(thing: object, depth: int) -> Iterator[object]:
    yield _describe_class(type(thing))
    for name, value in sorted(getattr(thing, "__dict__", {}).items()):
        # A library's containers and inner objects are its caches and its bookkeeping.
        matters = isinstance(value, (*_PLAIN, FunctionType, MethodType, partial))
        if name not in _TORCHS_OWN and (matters or is_users_own(thing)):
            yield name
            yield from _describe(value, depth - 1)


def _describe(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, (*_PLAIN, Tensor)):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.shape, digest(value.tobytes())
    elif isinstance(value, nn.Module) or not depth:
        yield type(value).__qualname__
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in sorted(value, key=ascii) if isinstance(value, set | frozenset) else _items(value):
            yield from _describe(item, depth - 1)
    elif isinstance(value, MethodType):
        yield from _describe([value.__func__, value.__self__], depth)
    elif isinstance(value, partial):
        yield from _describe([value.func, *value.args, *value.keywords.items()], depth)
    elif isinstance(value, FunctionType):
        yield value.__qualname__, _source_digest(value)
        if is_users_own(value):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
            yield _describe_code(value.__code__)
            yield from _describe([*cells, *(value.__defaults__ or ())], depth)
    elif callable(value) and hasattr(value, "__qualname__"):
        yield value.__qualname__
    else:
        yield from _describe_object(value, depth)


def _items(container: Mapping[object, object] | list[object] | tuple[object, ...]) -> list[object]:
    if not isinstance(container, Mapping):
        return list(container)
    return [each for pair in container.items() for each in pair]


def _describe_code(code: CodeType) -> object:
    constants = [_describe_code(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, constants


def _source_digest(owner: type | FunctionType) -> str | None:
    """Of the whole file, since its constants and helpers matter too."""
    file = getattr(sys.modules.get(owner.__module__), "__file__", None)
    return _file_digest(file) if file and is_users_own(owner) else None


@cache
def _file_digest(file: str) -> str | None:
    """Read once, as the module was."""
    return xxh3_128(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else None


@cache
def package_digest() -> str:
    """Of our own source, so that no change to an attack can meet inputs that were crafted before it."""
    return digest(*(_file_digest(str(file)) for file in sorted(Path(__file__).parents[1].rglob("*.py"))))
