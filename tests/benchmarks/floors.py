"""The least time that a run's arithmetic could take: its operations over the measured matrix rates."""

from collections import Counter
from contextlib import nullcontext
from functools import cache
from math import prod

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from pytest_vlprobust.runtime.cpu_products import quickest_products
from pytest_vlprobust.runtime.int8_products import RoundedMatrix
from tests.benchmarks.full_size import DEVICE, ON_GPU, seconds

aten = torch.ops.aten
_COUNTS = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda *inputs: sdpa_flop_count(*(x.shape for x in inputs[:3])),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *inputs: sdpa_backward_flop_count(
        *(each.shape for each in inputs[:4])
    ),
    aten._native_multi_head_attention: lambda x, *_: 2 * x.numel() * (4 * x.shape[2] + 2 * x.shape[1]),
    torch.ops.onednn.qlinear_pointwise: lambda levels, _, __, weight, *___: 2 * len(levels) * prod(weight.shape),
}


@cache
def matrix_rate(dtype):
    """Operations a second in a large matrix product: the hardware's limit."""
    size, repeats = (8192, 10) if ON_GPU else (2048, 1)
    one, other = torch.randn(2, size, size, device=DEVICE)
    if dtype == torch.uint8:
        product, levels = RoundedMatrix(other), (one * 10 + 128).to(dtype)
        multiply = lambda: product.of_levels(levels)  # noqa: E731
    else:
        one, other = one.to(dtype), other.to(dtype)
        multiply = lambda: one @ other  # noqa: E731
    rates = []
    for kernels in (nullcontext(), quickest_products()):
        with kernels:
            rates += [repeats * 2 * size**3 / seconds(lambda: [multiply() for _ in range(repeats)]) for _ in range(6)]
    return max(rates)


class Operations(TorchDispatchMode):
    """Counts the operations of matrix products, convolutions and attention, by their type."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind, result = func.overloadpacket, func(*args, **kwargs or {})
        if kind in _COUNTS:
            self.counts[args[0].dtype] += _COUNTS[kind](*args)
        elif kind in flop_registry:
            self.counts[args[0].dtype] += flop_registry[kind](*args, **kwargs or {}, out_val=result)
        return result

    @property
    def floor(self):
        return sum(count / matrix_rate(dtype) for dtype, count in self.counts.items())


def beside_floor(work, taken=None):
    """Unless `taken` gives the time of the same work, it includes the counting, which slows each call into torch."""
    with Operations() as operations:
        counting = seconds(work)
    taken = taken or counting
    floor = operations.floor
    return {"seconds": round(taken, 2), "floor": round(floor, 2), "ratio": round(taken / floor, 2)}
