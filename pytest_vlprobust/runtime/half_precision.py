"""A model that was handed over in half precision, and is judged so."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_vlprobust.errors import InputError, first_line
from pytest_vlprobust.runtime.devices import is_out_of_memory

NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
PRECISION_OF = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def half_type(model: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in model.parameters() if weight.dtype in NAMES), None)


@dataclass(frozen=True)
class Feeding:
    """How float32 values get into a model."""

    pixel_type: torch.dtype = torch.float32
    narrows_to: torch.dtype | None = None
    """For any later value that an operation refuses, as when a fused model gets its own tokens back."""

    def around(self, pixels: Tensor | None) -> AbstractContextManager[object]:
        return _Narrowing(self.narrows_to) if self.narrows_to else nullcontext()


def feeding_that_works(trial: Callable[[Feeding], object], half: torch.dtype) -> Feeding:
    """Float32 pixels come first, since a model that narrows them itself may normalise them before."""
    for feeding in (Feeding(), Feeding(pixel_type=half), Feeding(narrows_to=half)):
        try:
            trial(feeding)
            return feeding
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = first_line(error)
    raise InputError(
        f"the model has {NAMES[half]} weights and is judged so, but it does not run: {reason}. "
        "Cast or autocast inside it as you do when you serve it, or call float() on it."
    )


class _Narrowing(TorchFunctionMode):
    def __init__(self, half: torch.dtype) -> None:
        super().__init__()
        self.half = half

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            narrow = [each.to(self.half) if getattr(each, "dtype", None) == torch.float32 else each for each in args]
            return func(*narrow, **kwargs or {})
