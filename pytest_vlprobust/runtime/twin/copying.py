"""Copies of a model's structure that share its weights."""

from copy import copy

from torch import nn


def frozen_copy[M: nn.Module](module: M) -> M:
    """A copy in eval mode whose parts can be replaced. Its weights share the original's memory and take no gradient."""
    clone = object.__new__(type(module))
    vars(clone).update(
        {name: copy(value) if isinstance(value, dict | set) else value for name, value in vars(module).items()},
        training=False,
    )
    for name, weight in module._parameters.items():
        if weight is not None:
            clone._parameters[name] = nn.Parameter(weight.detach(), requires_grad=False)
    for name, child in module._modules.items():
        if child is not None:
            clone._modules[name] = frozen_copy(child)
    return clone
