"""Borrowing a user's model, and handing it back as it was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pytest_vlprobust.capabilities import Generates, can
from pytest_vlprobust.runtime.cpu_products import has_wide_layers, quickest_products
from pytest_vlprobust.runtime.fingerprints import digest, is_users_own, plain_tensors
from pytest_vlprobust.runtime.torch_settings import set_within, use_plain_arithmetic

_TABLES = ("_parameters", "_buffers", "_modules")
_ABSENT = object()
VALUES_WATCHED = 16
MOST_BYTES_COPIED = 2 << 30


class Isolation:
    """Inside `active()` the model is frozen, in eval mode and on the device. Float64 becomes float32.

    Stand-ins take the places of its tensors, so the originals and their gradients are never touched. What the model
    does to itself there, such as merging an adapter in `eval()`, lasts for the loan and never reaches its owner.
    A generative model may fill its devices, so one that is on them already is used as it is, frozen for the while.
    """

    def __init__(self, model: nn.Module, device: torch.device, *, widens: bool = False) -> None:
        """If it `widens`, half precision becomes float32 too."""
        self.model, self.device, self._widens = model, device, widens
        # The libraries that we know never write to a weight in eval mode, so theirs need no copy.
        self._copies = any(map(is_users_own, model.modules()))
        self._stays_put = can(model, Generates) and not all(weight.is_cpu for weight in self.model.parameters())
        if can(model, Generates):
            size = sum(weight.nbytes for weight in self.model.parameters())
            self._copies &= not self._stays_put and size <= MOST_BYTES_COPIED
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._is_prepared = False
        with torch.inference_mode(False):
            self._attributes = {module: self._attributes_for(module) for module in model.modules()}
            """By module, those that have another value during the loan."""

    def _attributes_for(self, module: nn.Module) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in vars(module).items():
            if name == "training":
                found[name] = value
            elif name in _TABLES and isinstance(value, dict):
                found[name] = {key: self._stand_in(each) for key, each in value.items()}
            elif isinstance(value, Tensor) and is_users_own(module):
                found[name] = self._stand_in(value, value.device)
        return found

    def _stand_in(self, tensor: Any, device: torch.device | None = None) -> Any:
        if self._stays_put:
            return tensor
        if isinstance(tensor, Tensor) and tensor not in self._stand_ins:
            dtype = tensor.dtype
            if dtype == torch.float64 or (self._widens and tensor.is_floating_point()):
                dtype = torch.float32
            # A tensor made in inference mode cannot take part in a gradient.
            moved = tensor.detach().to(device or self.device, dtype, copy=self._copies or tensor.is_inference())
            is_weight = isinstance(tensor, nn.Parameter)
            self._stand_ins[tensor] = nn.Parameter(moved, requires_grad=False) if is_weight else moved
        return self._stand_ins[tensor] if isinstance(tensor, Tensor) else tensor

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            use_plain_arithmetic(stack, self.device)
            if self.device.type == "cpu" and has_wide_layers(self.model):
                stack.enter_context(quickest_products())
            owners = {module: dict(vars(module)) for module in self._attributes}
            stack.callback(self._hand_back, owners)
            for module, attributes in self._attributes.items():
                _update(module, attributes)
            for weight in self.model.parameters() if self._stays_put else ():
                set_within(stack, weight, "requires_grad", False)
            if not self._is_prepared:
                try:
                    self.model.eval()
                finally:
                    self._is_prepared = True
                    self._take_over_changes(owners)
            before = self._copies and self._stamp()
            try:
                yield
            finally:
                # A flag that goes with a change to the stand-ins would be false of the originals. A counter is not.
                if self._copies and self._stamp() != before:
                    self._take_over_changes(owners)

    def _stamp(self) -> object:
        ours = (vars(module).get(name) for module, names in self._attributes.items() for name in names)
        return stamp([*self.model.parameters(), *self.model.buffers(), *filter(torch.is_tensor, ours)])

    def _take_over_changes(self, owners: Mapping[nn.Module, Mapping[str, Any]]) -> None:
        for module, theirs in owners.items():
            now = vars(module)
            changed = [
                name for name in now.keys() | theirs.keys() if now.get(name, _ABSENT) is not theirs.get(name, _ABSENT)
            ]
            self._attributes[module] |= dict.fromkeys(changed)

    def _hand_back(self, owners: Mapping[nn.Module, Mapping[str, Any]]) -> None:
        for module, theirs in owners.items():
            ours = self._attributes[module] = {
                name: vars(module).get(name, _ABSENT) for name in self._attributes[module]
            }
            _update(module, {name: theirs.get(name, _ABSENT) for name in ours})


def _update(module: nn.Module, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if value is _ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value


def stamp(tensors: Sequence[Tensor]) -> tuple[object, str]:
    """Changes when the tensors do, and is read far quicker than they are.

    Version counters miss a write through `.data`, so a few values of each tensor are watched as well.
    """
    tensors = list(plain_tensors(tensors))
    places = [(each.data_ptr(), each.is_inference() or each._version) for each in tensors]
    by_device: dict[object, list[Tensor]] = {}
    for each in tensors:
        # An odd stride does not stay in one column.
        watched = each.detach().reshape(-1)[:: each.numel() // VALUES_WATCHED | 1]
        by_device.setdefault(each.device, []).append(watched.float())
    return places, digest(*map(torch.cat, by_device.values()))
