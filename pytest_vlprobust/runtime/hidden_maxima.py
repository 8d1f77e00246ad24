"""Finding where a model keeps only the highest of a few scores. The others get no gradient, however weak they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIGNS = {"max": 1, "amax": 1, "maximum": 1, "min": -1, "amin": -1, "minimum": -1}


def hidden_maxima(scores: Callable[[Tensor], Tensor], image: Tensor) -> list[list[float]]:
    """For each such step: how far each of the C scores would rise, were a hidden value to take over and go on."""
    with torch.enable_grad():
        with _Watcher() as watcher:
            outputs = scores(image.clone().requires_grad_())
        found = []
        for sign, kept in watcher.kept:
            slopes = [torch.autograd.grad(each, kept, retain_graph=True, materialize_grads=True) for each in outputs]
            found.append([sign * float(slope.sum()) for (slope,) in slopes])
        return found


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.kept: list[tuple[int, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if sign := _SIGNS.get(func.__name__):
            kept = result[0] if isinstance(result, tuple) else result
            choices = sum(each.numel() for each in args if isinstance(each, Tensor) and each.requires_grad)
            # Larger inputs are maps of features, as in pooling, where many places share the gradient.
            if args[0].dim() <= 2 and choices > kept.numel():
                self.kept.append((sign, kept))
        return result
