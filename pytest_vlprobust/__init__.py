"""Adversarial robustness gates for vision-language models.

Every pytest run in the environment imports this module, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_vlprobust.attacks.adversarial_training import craft as craft
    from pytest_vlprobust.data import Dataset as Dataset
    from pytest_vlprobust.data import Question as Question
    from pytest_vlprobust.data import Sample as Sample
    from pytest_vlprobust.data import load_data as load_data
    from pytest_vlprobust.engine import evaluate as evaluate
    from pytest_vlprobust.errors import InconclusiveError as InconclusiveError
    from pytest_vlprobust.errors import InputError as InputError
    from pytest_vlprobust.errors import RobustnessError as RobustnessError
    from pytest_vlprobust.gate.result import Result as Result
    from pytest_vlprobust.models import load_model as load_model
    from pytest_vlprobust.plugin.marker import vlp_robust as vlp_robust

_HOMES = {
    "craft": "attacks.adversarial_training",
    "Dataset": "data",
    "Question": "data",
    "Sample": "data",
    "load_data": "data",
    "evaluate": "engine",
    "InconclusiveError": "errors",
    "InputError": "errors",
    "RobustnessError": "errors",
    "Result": "gate.result",
    "load_model": "models",
    "vlp_robust": "plugin.marker",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
