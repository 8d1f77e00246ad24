"""The device, the precision of the search, and how much goes through the model at once."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.int8_products import has_integer_products
from pytest_vlprobust.validation import check_choice

# Of the activations.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
# Larger batches are no faster on a CPU, and their activations fall out of its caches.
CPU_BATCH_BYTES = 640 << 20
# A step makes a dozen copies of the pixels, and the system hands out larger blocks as fresh pages each time.
CPU_PIXEL_BYTES = 16 << 20
GPU_SHARE_FOR_A_BATCH = 0.3
CPU_PRECISION_VARIABLE = "VLPROBUST_CPU_PRECISION"
# Only CUDA has an exception type for it. These are the words of the CPU's allocators and of MPS.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "Invalid buffer size")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        present = device.type == "cpu" or (device.index or 0) < torch.get_device_module(device).device_count()
    except RuntimeError:
        raise InputError(f"unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.") from None
    if not present:
        raise InputError(f"device {name!r} is not available on this machine. Use --vlp-device=auto or cpu.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def device_kind(device: torch.device) -> str:
    """The same for all the devices that give the same bits."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def choose_precision(name: str, device: torch.device) -> str:
    """Half precision only where the hardware has it: emulated, it is many times slower than float32."""
    if name == "auto" and device.type == "cpu" and (named := os.environ.get(CPU_PRECISION_VARIABLE)):
        check_choice(CPU_PRECISION_VARIABLE, named, DTYPES)
        name = named
    if name == "int8" and not has_integer_products(device):
        raise InputError(f"precision int8 needs a CPU with AVX2, and this device is {device_kind(device)}. Use auto.")
    if name != "auto":
        return name
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "int8" if has_integer_products(device) else "fp32"


def total_memory(device: torch.device) -> int:
    """Bytes to plan with. Never what is free just now: batch sizes, and so results, must not depend on other jobs."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return 4 << 30


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """A GPU's attention gradient is otherwise summed in no fixed order, and an attack magnifies the last bit."""
    settings: Any = torch.utils.deterministic
    was, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    filled, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was, warn_only=warned)
        settings.fill_uninitialized_memory = filled


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in _NO_MEMORY)


def tensor_on(device: torch.device, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """A GPU need not finish its work first."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


@dataclass
class BatchSize:
    """The most images, and the most texts, that the model is given in one call."""

    images: int
    texts: int

    @classmethod
    def fitted(cls, device: torch.device, bytes_per_image: float, pixel_bytes: int) -> Self:
        """From the activations that one image's gradient needs, and the size of the image itself."""
        on_gpu = device.type == "cuda"
        budget = GPU_SHARE_FOR_A_BATCH * total_memory(device) if on_gpu else CPU_BATCH_BYTES
        most = 1024 if on_gpu else min(CPU_PIXEL_BYTES // pixel_bytes, 256)
        fit = max(min(int(budget / max(bytes_per_image, 1)), most), 1)
        images = 1 << fit.bit_length() - 1
        return cls(images, min(max(images * 16, 64), 2048) if on_gpu else max(images * 4, 64))

    def halving[T](self, work: Callable[[], T]) -> T:
        """Do `work`, which must read this batch size, again at half the size each time that memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.images == self.texts == 1:
                raise InputError("the device ran out of memory at a batch size of 1. Free it, or use another device.")
            self.images, self.texts = max(self.images // 2, 1), max(self.texts // 2, 1)
            torch.cuda.empty_cache()
