"""Running an evaluation: batching, precision, the cache, and local or Ray execution."""

from typing import Any

from pytest_vlprobust.data import load_data
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.models import model_from
from pytest_vlprobust.settings import Limits, Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.validation import take

__all__ = ["evaluate"]


def evaluate(model: Any, data: Any = "sample", **arguments: Any) -> Result:
    """Attack a model and measure what breaks. No limit is applied: `Result.check` does that.

    The arguments are the marker's, and `seed`, `device`, `precision`, `batch_size`, `cache_dir` and `ray`.
    """
    if limits := take(Limits, arguments):
        raise InputError(f"evaluate() applies no limit. Give {', '.join(limits)} to the result's check().")
    run = Run(**take(Run, arguments))
    spec = Spec.parse(arguments)
    dataset = load_data(data, task=spec.task.name)
    return Evaluation(model_from(model, spec.task.checkpoint), dataset, spec, run).result()
