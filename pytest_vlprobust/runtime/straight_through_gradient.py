"""A gradient for a model that hides its own, made by intercepting the torch functions that it calls."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Where pixels are first mixed with each other, and so where the input path ends.
_MIXING = {"conv2d", "linear", "matmul", "mm", "unfold", "avg_pool2d", "adaptive_avg_pool2d"}
_FLATTENING = {"round", "floor", "ceil", "trunc", "sign", "tanh", "sigmoid", "hardtanh", "detach"}


class StraightThrough(TorchFunctionMode):
    """Gives a gradient to a model that hides its own, and leaves its outputs as they are.

    The model is handed pixels with no gradient. Whatever it does to them before it first mixes them counts as the
    identity, and so does any later step that rounds, saturates or detaches.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pixels: Tensor | None = None
        self._linked = False

    def hand_over(self, pixels: Tensor) -> Tensor:
        self._pixels = pixels
        return pixels.detach()

    def around(self, pixels: Tensor | None) -> Any:
        self._linked = pixels is None
        return self if torch.is_grad_enabled() else nullcontext()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        first = args[0] if args and isinstance(args[0], Tensor) and args[0].is_floating_point() else None
        if not self._linked and name in _MIXING and first is not None and self._pixels is not None:
            pixels = self._pixels
            with torch.enable_grad():
                if first.dim() == 4 and first.shape[:2] == pixels.shape[:2]:
                    pixels = functional.interpolate(pixels, first.shape[2:], mode="bilinear")
                if first.shape in (pixels.shape, pixels.flatten(1).shape):
                    self._linked = True
                    args = (first + (pixels - pixels.detach()).view_as(first), *args[1:])
        if not self._linked or name == "set_grad_enabled":
            return func(*args, **kwargs)
        # The model may have switched gradients off.
        with torch.enable_grad():
            result = func(*args, **kwargs)
            if name in _FLATTENING and first is not None and first.requires_grad and result is not first:
                return result.detach() + (first - first.detach())
            return result
