"""A real attack, in the place of a perturbation in a property."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.gate.verdict import check_has_budget
from pytest_vlprobust.perturbations.base import Printable
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.strategies.clean_survey import Survey

_NOT_THE_ATTACKS = ("task", "samples", "k", "direction", "gallery", "protocol", "pipeline", "labels")


class Attack(Printable):
    """A real attack in the place of a perturbation. It takes `eps`, `words`, `seed` and the attack's own options."""

    def __init__(self, name: str, **arguments: Any) -> None:
        if name == "radius":
            raise InputError('a property cannot use "radius". Use "margin": shrinking finds the least eps that fails.')
        if misplaced := [key for key in _NOT_THE_ATTACKS if key in arguments]:
            raise InputError(
                f"an attack in a property cannot set {', '.join(misplaced)}. "
                "Give task, samples, k, direction, pipeline and labels to assert_stable. "
                "Its gallery is always clean."
            )
        self.name, self.arguments = name, arguments

    def _arguments(self) -> list[str]:
        return [repr(self.name), *(f"{key}={value!r}" for key, value in sorted(self.arguments.items()))]

    def result(self, survey: Survey, positions: Sequence[int]) -> Result:
        """The queries of the samples at these positions."""
        arguments: dict[str, Any] = {
            "task": survey.spec.task.name,
            "k": survey.spec.k,
            "direction": survey.spec.direction,
            "surrogate": None if "source" in self.arguments else survey.surrogate,
            "pipeline": survey.spec.pipeline,
        } | self.arguments
        # A cluster costs more to start than an example does, and examples would crowd the gates out of the cache.
        run = replace(survey.run, seed=arguments.pop("seed", survey.run.seed), ray=None, cache_dir=None)
        spec = Spec.parse(arguments | {"attack": self.name, "samples": len(positions)})
        evaluation = Evaluation(survey.model, survey.data, spec, run)
        check_has_budget(self.name, evaluation.settings, evaluation.traits.family)
        return evaluation.result(survey.board.prepared.narrowed(spec, run, positions))
