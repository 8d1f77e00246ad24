"""Keeping a gradient's memory within a budget, by computing the layers past it again in the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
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

    with ExitStack() as stack:
        for layer in layers:
            own = vars(layer)
            if "forward" in own:  # accelerate gives a layer one that moves its inputs.
                stack.callback(own.update, forward=own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = partial(run, layer.forward)
        yield
