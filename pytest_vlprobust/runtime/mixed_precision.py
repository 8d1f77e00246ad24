"""Half precision for a model that has no twin."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype, pixels: Tensor | None) -> Iterator[None]:
    with torch.autocast(device.type, dtype), _Float32Ends():
        yield


def plain_autocast(device: torch.device, dtype: torch.dtype, pixels: Tensor | None) -> torch.autocast:
    return torch.autocast(device.type, dtype)


class _Float32Ends(TorchFunctionMode):
    """Half precision is too coarse for a fraction of an 8-bit level, and for the head's small differences."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_pixels = func is functional.conv2d and args[0].shape[1] == 3
        if reads_pixels or (func is functional.linear and args[0].dim() == 2):
            with torch.autocast(args[0].device.type, enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})
