"""Computing a layer again to save memory, and not computing it again to save time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from torch.utils.checkpoint import checkpoint

# A frozen transformer layer keeps about this many times its input for the backward pass.
KEPT_PER_INPUT = 16


@contextmanager
def recomputing(layers: Iterable[nn.Module], most_bytes: float) -> Iterator[None]:
    kept = 0

    def run(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal kept
        inputs = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor) and each.requires_grad]
        kept += KEPT_PER_INPUT * sum(each.nbytes for each in inputs)
        if not inputs or kept <= most_bytes:
            return forward(*arguments, **options)
        return checkpoint(forward, *arguments, use_reentrant=False, **options)

    with _wrapping(layers, run):
        yield


@contextmanager
def remembering_last_call(layer: nn.Module) -> Iterator[None]:
    """For passes with no gradient. Callers may change what they give and get, so copies are kept."""
    last: list[Any] = []

    def run(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Some models pass their decoder's option on to every part.
        call = tree_flatten((arguments, {name: options[name] for name in sorted(options.keys() - {"use_cache"})}))
        if not (last and call[1] == last[0][1] and all(map(_is_same, call[0], last[0][0], strict=False))):
            last[:] = (deepcopy(call[0]), call[1]), forward(*arguments, **options)
        return deepcopy(last[1])

    with _wrapping([layer], run), torch.no_grad():
        yield


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype == other.dtype and one.equal(other)
    return one is other


@contextmanager
def _wrapping(layers: Iterable[nn.Module], run: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            own = vars(layer)
            if "forward" in own:  # accelerate gives a layer one that moves its inputs.
                stack.callback(own.update, forward=own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = partial(run, layer.forward)
        yield
