"""Everyday corruptions as attacks: one random draw for each input, at a severity."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Self

import torch

from pytest_vlprobust.attacks.base import Attacker, Inputs, Traits
from pytest_vlprobust.attacks.task_problem import TaskProblem
from pytest_vlprobust.errors import UnsupportedTaskError
from pytest_vlprobust.families import Family
from pytest_vlprobust.perturbations.base import Context, Perturbation, check_severity
from pytest_vlprobust.perturbations.images import IMAGE_CORRUPTIONS, Typographic
from pytest_vlprobust.perturbations.language_models import MASKED_LM, NLI_MODELS
from pytest_vlprobust.perturbations.synonyms import WordSwap
from pytest_vlprobust.perturbations.typos import SLIPS, TYPING_SLIPS, TextEdit, Typo
from pytest_vlprobust.runtime.model_input_images import to_levels, to_unit_range
from pytest_vlprobust.tasks.base import Task

REVISION = 1
DRAW_BITS = 32


def _random(problem: TaskProblem, row: int, *purpose: object) -> Random:
    # The generator's seed is the same on every device, and its numbers are not.
    return Random(problem.generator(row, "corruption", *purpose).initial_seed())


def check_boxes_still_fit(perturbation: Perturbation, task: type[Task]) -> None:
    if task.has_boxes and perturbation.moves_objects:
        raise UnsupportedTaskError(
            f"a crop or a rotation moves objects out of their boxes, so {task.name} cannot judge it."
        )


@dataclass(frozen=True)
class _Corruption:
    kind: str
    severity: int = 3

    def __post_init__(self) -> None:
        check_severity("severity", self.severity)


class CorruptImages(_Corruption):
    traits = Traits(family=Family.CORRUPTION, changes_text=False, revision=REVISION)

    def _draw(self, random: Random) -> Perturbation:
        kind = IMAGE_CORRUPTIONS[self.kind]
        return kind.of(kind.severities[self.severity - 1], random.getrandbits(DRAW_BITS), random.random() < 0.5)

    def fitted(self, task: type[Task], fused: bool) -> Self:
        check_boxes_still_fit(self._draw(Random(0)), task)
        return self

    def run(self, problem: TaskProblem) -> Inputs:
        changed = [
            self._draw(_random(problem, row)).change_levels(
                levels, Context.of(problem.task, case.sample, problem.objective.clean)
            )
            for row, (case, levels) in enumerate(zip(problem.cases, to_levels(problem.images).cpu(), strict=True))
        ]
        return Inputs(to_unit_range(torch.stack(changed).to(problem.images.device)))


@dataclass(frozen=True)
class WriteOnImages(CorruptImages):
    text: str | None = None

    def _draw(self, random: Random) -> Perturbation:
        drawn = super()._draw(random)
        assert isinstance(drawn, Typographic)
        return replace(drawn, text=self.text and str(self.text))


class CorruptTexts(_Corruption):
    """Each text gets as many edits as the severity."""

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.CORRUPTION, changes_image=False, revision=REVISION)

    def _draw(self, random: Random) -> list[TextEdit]:
        """Edits to try in turn, since a kind may have nothing to do to a text."""
        kinds = TYPING_SLIPS if self.kind == "typos" else (self.kind,)
        return [Typo(kind, random.getrandbits(DRAW_BITS)) for kind in random.sample(kinds, len(kinds))]

    def _corrupt(self, text: str, random: Random, context: Context) -> str:
        history = [text]
        for _ in range(self.severity):
            versions = (version for edit in self._draw(random) for version in edit.versions(history[-1], context))
            # An edit that undid an earlier one would make a higher severity milder.
            history.append(next((version for version in versions if version not in history), history[-1]))
        return history[-1]

    def run(self, problem: TaskProblem) -> Inputs:
        context = Context(device=str(problem.images.device))
        return Inputs(
            texts=[
                [self._corrupt(text, _random(problem, row, at), context) for at, text in enumerate(texts)]
                for row, texts in enumerate(problem.texts)
            ]
        )


@dataclass(frozen=True)
class SwapWords(CorruptTexts):
    masked_lm: str = MASKED_LM
    nli_models: tuple[str, ...] = NLI_MODELS

    @property
    def traits(self) -> Traits:
        return replace(super().traits, helpers=(self.masked_lm, *self.nli_models))

    def _draw(self, random: Random) -> list[TextEdit]:
        return [WordSwap(random.getrandbits(DRAW_BITS), self.masked_lm, self.nli_models)]


_CLASSES = (
    dict.fromkeys(IMAGE_CORRUPTIONS, CorruptImages)
    | dict.fromkeys(("typos", *SLIPS), CorruptTexts)
    | {"typographic": WriteOnImages, "word-swaps": SwapWords}
)
CORRUPTIONS: dict[str, Callable[..., Attacker]] = {name: partial(each, name) for name, each in _CLASSES.items()}
