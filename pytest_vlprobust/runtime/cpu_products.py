"""The quickest matrix kernel that an x86 CPU has, for the wide layers of any model, forward and backward.

Torch gives float32 products to MKL, which on AMD processors runs at half the rate of oneDNN. Where the hardware has no
half precision, it emulates such products up to a hundred times slower than float32. Only the order of a sum changes.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# Below these sizes, the call into Python or the copy of the weights takes longer than the kernel saves.
LEAST_WIDTH = 384
LEAST_ROWS = 16

_in_force: list[torch.library.Library] = []


def has_wide_layers(model: nn.Module) -> bool:
    return any(weight.dim() == 2 and min(weight.shape) >= LEAST_WIDTH for weight in model.parameters())


def _is_emulated(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not (torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def _suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    return (
        rows.dtype == matrix.dtype in (torch.float32, torch.bfloat16)
        and rows.dim() == matrix.dim() == 2
        and rows.shape[1] == len(matrix)
        and len(rows) >= LEAST_ROWS
        and min(matrix.shape) >= LEAST_WIDTH
        and (matrix.is_contiguous() or matrix.T.is_contiguous())
    )


def _onednn(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, bias, "none", [], "")
    return product


def _mm(usual: Callable[..., Tensor], rows: Tensor, matrix: Tensor) -> Tensor:
    return _onednn(rows, matrix) if _suits_onednn(rows, matrix) else usual(rows, matrix)


def _addmm(usual: Callable[..., Tensor], bias: Tensor, rows: Tensor, matrix: Tensor, **factors: Any) -> Tensor:
    is_a_layer = not factors and bias.shape == matrix.shape[1:] and bias.dtype == rows.dtype
    if is_a_layer and _suits_onednn(rows, matrix):
        return _onednn(rows, matrix, bias.contiguous())
    return usual(bias, rows, matrix, **factors)


def _gelu_backward(usual: Callable[..., Tensor], gradient: Tensor, inputs: Tensor, approximate: str = "none") -> Tensor:
    """The tanh form's kernel takes three times as long, and the slopes differ by less than bfloat16's rounding."""
    return usual(gradient, inputs, approximate="none" if inputs.dtype == torch.bfloat16 else approximate)


def _as_usual(usual: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return usual(*arguments, **options)


def _kernel(choose: Callable[..., Any], torchs_own: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    usual, dtype = partial(torchs_own.call_boxed, keys), arguments[0].dtype
    if not _is_emulated(dtype) or _is_one_row(choose, arguments):
        return choose(usual, *arguments, **options)
    # As hardware does: sum in float32, and round once.
    arguments, options = tree_map_only(
        Tensor, lambda each: each.float() if each.dtype == dtype else each, (arguments, options)
    )
    return tree_map_only(Tensor, lambda each: each.to(dtype), choose(usual, *arguments, **options))


def _is_one_row(choose: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """As in decoding. Widening the weights would take longer than that product."""
    return choose in (_mm, _addmm) and len(arguments[-2]) == 1


_ONLY_WIDENED = ("bmm", "convolution", "convolution_backward", "_scaled_dot_product_flash_attention_for_cpu_backward")
_KERNELS: dict[str, Callable[..., Any]] = {"mm": _mm, "addmm": _addmm, "gelu_backward": _gelu_backward}
_KERNELS |= dict.fromkeys(_ONLY_WIDENED, _as_usual)


@contextmanager
def quickest_products() -> Iterator[None]:
    if _in_force or not (torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()):
        yield
        return
    _in_force.append(library := torch.library.Library("aten", "IMPL"))
    try:
        with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
            for name, choose in _KERNELS.items():
                kernel = partial(_kernel, choose, torch.library.get_kernel(f"aten::{name}", "CPU"))
                library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield
    finally:
        _in_force.pop()._destroy()
