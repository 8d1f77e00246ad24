"""Borrowing a user's model, and handing it back as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError


class Loan:
    """Inside `active()` the model is frozen, in float32, in eval mode and on the device.

    Stand-ins take the places of its parameters and buffers, so the originals and their gradients are never touched.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, and is a {type(model).__name__}.")
        self.model, self.device = model, device
        self._swaps: list[tuple[nn.Module, str, Tensor]] = []
        stand_ins: dict[Tensor, Tensor] = {}
        with torch.inference_mode(False):
            for module in model.modules():
                own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
                for name, tensor in [*module.named_parameters(**own), *module.named_buffers(**own)]:
                    if tensor not in stand_ins:
                        stand_ins[tensor] = self._stand_in(tensor)
                    self._swaps.append((module, name, stand_ins[tensor]))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        # A tensor made in inference mode cannot take part in a gradient.
        moved = tensor.detach().to(self.device, dtype, copy=tensor.is_inference())
        return nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
            self.model.eval()
            for module, name, stand_in in self._swaps:
                _set_within(stack, module, name, stand_in)
            _use_plain_arithmetic(stack, self.device)
            yield


def _set_within(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _use_plain_arithmetic(stack: ExitStack, device: torch.device) -> None:
    """True float32, whatever the caller has switched on, and with the caller's random generators put back after."""
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
    backends: Any = torch.backends
    if device.type == "cuda":
        stack.enter_context(torch.cuda.device(device))
        for operation in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            _set_within(stack, operation, "fp32_precision", "ieee")
        _set_within(stack, backends.cudnn, "benchmark", False)
        _set_within(stack, backends.cudnn, "deterministic", True)
    else:
        _set_within(stack, backends.mkldnn.matmul, "fp32_precision", "ieee")
