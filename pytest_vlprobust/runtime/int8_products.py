"""Matrix products in 8-bit integers, which a CPU with no bfloat16 does twice as fast as those in float32.

Rounding an image's forward pass changes its gradient by a third, so that pass stays in float32. The backward pass is
linear, and rounding it costs half a percent.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from math import pi, sqrt
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pytest_vlprobust.runtime.cpu_products import LEAST_WIDTH

# With fewer rows, rounding the operands takes longer than the product saves.
LEAST_ROWS = 32
# AVX2 adds each two products in 16 bits, which 2 x 255 x 64 just fits.
WEIGHT_LEVELS = 64
INPUT_LEVELS = 127
_ZERO = INPUT_LEVELS + 1
_GELU_SLOPE, _GELU_CUBIC = 2 * sqrt(2 / pi), 0.044715


def has_integer_products(device: torch.device) -> bool:
    return device.type == "cpu" and torch.cpu._is_avx2_supported() and hasattr(torch.ops.onednn, "qlinear_pointwise")


def _step_of_each_row(rows: Tensor, levels: int) -> Tensor:
    return torch.maximum(rows.amax(1), -rows.amin(1)).clamp(min=1e-30)[:, None] / levels


class RoundedMatrix:
    """`functional.linear` by one weight, with each row of either operand rounded on its own scale."""

    def __init__(self, weight: Tensor) -> None:
        steps = _step_of_each_row(weight, WEIGHT_LEVELS)
        levels = (weight / steps).round_().to(torch.int8).contiguous()
        zeros = torch.zeros(len(weight), dtype=torch.long)
        self._weight = torch.ops.onednn.qlinear_prepack(levels, None), steps.flatten(), zeros

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        steps = _step_of_each_row(rows, INPUT_LEVELS)
        # Adding 2 ** 23 leaves the rounded level in a float's lowest byte. Torch's own cast takes twice as long.
        offsets = rows.new_full(rows.shape[1:], 2**23 + _ZERO)
        levels = torch.addcmul(offsets, rows, 1 / steps).view(torch.int32).to(torch.uint8).contiguous()
        # A row that holds a NaN has a NaN step, so a broken gradient still shows.
        return self.of_levels(levels).mul_(steps).view(*inputs.shape[:-1], -1)

    def of_levels(self, levels: Tensor) -> Tensor:
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, _ZERO, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, owner: IntegerProducts) -> Tensor:
        context.weight, context.owner = weight, owner
        return functional.linear(inputs, weight, bias).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, owner = context.weight, context.owner
        return gradient @ weight if owner.inside_model else owner.rounded(weight.T)(gradient), None, None, None


class _TanhGelu(torch.autograd.Function):
    """Torch's kernels for this take a tenth of SigLIP's step."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, owner: IntegerProducts) -> Tensor:
        context.save_for_backward(inputs)
        context.owner = owner
        if owner.same_bits:
            return functional.gelu(inputs, approximate="tanh")
        slopes = torch.addcmul(inputs.new_tensor(_GELU_SLOPE), inputs, inputs, value=_GELU_SLOPE * _GELU_CUBIC)
        return slopes.mul_(inputs).sigmoid_().mul_(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The two forms' slopes differ by under 0.001, which is less than the rounding that follows.
        form = "tanh" if context.owner.inside_model else "none"
        return torch.ops.aten.gelu_backward(gradient, *context.saved_tensors, approximate=form), None


class IntegerProducts(TorchFunctionMode):
    """Intercepts the wide linear layers of any frozen model."""

    def __init__(self, model: nn.Module, *, same_bits: bool) -> None:
        """With `same_bits`, the model's outputs are exactly its own."""
        super().__init__()
        self.same_bits = same_bits
        self.rounds_texts = False
        """Whether passes with no image are rounded too, which is close enough to choose among word swaps."""
        self.inside_model = False
        """A gradient that the model takes itself, as Grad-CAM does, is part of its output and is not rounded."""
        self._reading = False
        # A weight that is computed in each call would have to be rounded in each.
        self._storages = {
            tensor.untyped_storage().data_ptr()
            for tensor in chain(model.parameters(), model.buffers())
            if tensor.dim() == 2 and min(tensor.shape) >= LEAST_WIDTH
        }
        self._matrices: dict[object, RoundedMatrix] = {}

    @property
    def applies(self) -> bool:
        return bool(self._storages)

    @property
    def used(self) -> bool:
        return bool(self._matrices)

    def rounded(self, weight: Tensor) -> RoundedMatrix:
        key = weight.data_ptr(), weight.shape, weight.stride()
        if key not in self._matrices:
            self._matrices[key] = RoundedMatrix(weight)
        return self._matrices[key]

    @contextmanager
    def around(self, pixels: Tensor | None) -> Iterator[None]:
        self.inside_model, self._reading = True, pixels is None and self.rounds_texts
        try:
            with self:
                yield
        finally:
            self.inside_model = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and self._repays(args[0], args[1], args[2]):
            if args[0].requires_grad:
                return _Linear.apply(*args, self)
            if self._reading:
                product = self.rounded(args[1])(args[0])
                return product if args[2] is None else product.add_(args[2])
        if func is functional.gelu and kwargs == {"approximate": "tanh"}:
            return _TanhGelu.apply(*args, self)
        return func(*args, **kwargs or {})

    def _repays(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        # A head has one row for each input, and its small differences need float32.
        return (
            inputs.dim() > 2
            and inputs.numel() >= LEAST_ROWS * inputs.shape[-1]
            and inputs.dtype == torch.float32
            and weight.dim() == 2
            and weight.untyped_storage().data_ptr() in self._storages
            and not (bias is not None and bias.requires_grad)
        )
