"""Models: the protocols, and adapters for the libraries that people train with."""

from torch import nn

from pytest_vlprobust import registry

__all__ = ["load_model"]


def load_model(spec: str, task: str = "retrieval") -> nn.Module:
    """Load the model that `spec` names. A name such as `albef` gives its checkpoint for `task`."""
    model: nn.Module = registry.call("pytest_vlp_load_model", spec=spec, task=task)
    return model
