"""A model that is no torch module, wrapped so that the rest of the package need not know."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.fingerprints import digest, setup_digest
from pytest_vlprobust.runtime.model_input_images import input_size
from pytest_vlprobust.runtime.runner import as_tensor

_TAKE_PIXELS = ("encode_image", "classify")


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not hasattr(model, "image_size") or not any(hasattr(model, name) for name in _TAKE_PIXELS):
        raise InputError(
            f"the model is a {type(model).__name__}. It must be a torch.nn.Module, "
            "or have image_size and either encode_image or classify."
        )
    return NotTorch(model)


class NotTorch(nn.Module):
    """Has all the members of the model. Pixels reach that on the CPU, with no gradient."""

    has_gradient = False

    def __init__(self, wrapped: Any) -> None:
        super().__init__()
        vars(self)["wrapped"] = wrapped
        # We cannot see its weights, so it is known by its code, its attributes and what it makes of a fixed image.
        image = torch.rand(1, 3, *input_size(wrapped), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            outputs = [getattr(wrapped, name)(image.clone()) for name in _TAKE_PIXELS if hasattr(wrapped, name)]
        self.fingerprint = digest(setup_digest(wrapped), *map(as_tensor, outputs))

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self.wrapped, name)
        return partial(_on_the_cpu, member) if name in _TAKE_PIXELS else member


def _on_the_cpu(method: Callable[[Tensor], Any], pixels: Tensor) -> Any:
    return method(pixels.detach().cpu().contiguous())
