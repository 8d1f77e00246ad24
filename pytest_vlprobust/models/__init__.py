"""Models: adapters for the libraries that people train with, and the loaders of their checkpoints."""

from torch import nn

from pytest_vlprobust import registry
from pytest_vlprobust.models.loaders import specs
from pytest_vlprobust.models.not_torch import as_module
from pytest_vlprobust.runtime.fingerprints import loaded_from
from pytest_vlprobust.runtime.torch_settings import float32_by_default

__all__ = ["load_model", "model_from"]


def load_model(spec: str, task: str = "retrieval") -> nn.Module:
    """Load the model that `spec` names. A name such as `albef` gives its checkpoint for `task`."""
    with float32_by_default():
        model = as_module(registry.call("pytest_vlp_load_model", specs, spec=spec, task=task))
    loaded_from[model] = spec
    return model


def depends_on_task(spec: str) -> bool:
    """Whether a spec may name other weights for another task."""
    return spec.startswith(("albef", "tcl")) or registry.is_extended("pytest_vlp_load_model", specs)


def model_from(given: object, task: str) -> nn.Module:
    """From a spec, a module or any other model."""
    return load_model(given, task) if isinstance(given, str) else as_module(given)
