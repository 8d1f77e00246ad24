"""The attacks of the Co-Attack paper (Zhang, Yi and Sang 2022), and its baselines."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Self

import torch
from torch import Tensor

from pytest_vlprobust.attacks.base import Inputs, Traits
from pytest_vlprobust.attacks.gradient_loop import Optimiser
from pytest_vlprobust.attacks.optimisers import Adam, FixedSteps
from pytest_vlprobust.attacks.published.embedding_losses import EmbeddingLosses, SeenLoss
from pytest_vlprobust.attacks.task_problem import TaskProblem
from pytest_vlprobust.attacks.word_swaps import Swapping, swap_in_cases
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.units import parse_distance
from pytest_vlprobust.validation import check_choice, check_count, check_fraction

REVISION = 1
TRAVEL = 1.25
"""The paper's "step size": all the steps together cover this many times eps."""


@dataclass(frozen=True, kw_only=True)
class _Setting:
    """A column of the paper's Table 1. What is None takes the setting that the paper used for the model and task."""

    target: str | None = None
    pooling: str | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            check_choice("target", self.target, ("uni", "multi", "logit"))
        if self.pooling is not None:
            check_choice("pooling", self.pooling, ("cls", "full"))

    def fitted(self, task: type[Task], fused: bool) -> Self:
        target = self.target or ("logit" if not task.ranks else "multi" if fused else "uni")
        pooling = self.pooling or ("full" if fused and target != "uni" else "cls")
        if task.takes_both_at_once() and (target, pooling) != ("logit", "cls"):
            raise InputError(f'this model shows no embeddings, so {task.name} here takes only target="logit".')
        if not fused and (target == "multi" or pooling == "full"):
            raise InputError(
                f'target="multi" and pooling="full" need a fused model, and {task.name} here uses a dual encoder.'
            )
        return replace(self, target=target, pooling=pooling)

    def objectives(self, problem: TaskProblem) -> EmbeddingLosses:
        return EmbeddingLosses(problem, str(self.target), str(self.pooling))


@dataclass(frozen=True, kw_only=True)
class Pgd(_Setting):
    """Image@, which is also the SSAP baseline."""

    steps: int = 10
    step_size: float | str | None = None
    momentum: float = 0.0
    scale_copies: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, 1)
        check_count("scale_copies", self.scale_copies, 1)
        check_fraction("momentum", self.momentum)
        if self.step_size is not None and not parse_distance("step_size", self.step_size):
            raise InputError("step_size=0 would leave the image where it starts.")

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.PUBLISHED, changes_text=False, revision=REVISION)

    def _step_size(self, eps: float) -> float:
        return TRAVEL * eps / self.steps if self.step_size is None else parse_distance("step_size", self.step_size)

    def _optimiser(self, problem: TaskProblem) -> Optimiser:
        return FixedSteps(self._step_size(problem.eps), self.momentum, normalise=not problem.as_published)

    def perturb(self, problem: TaskProblem, loss: SeenLoss) -> Tensor:
        if not problem.eps:
            return problem.images
        rows = range(len(problem.cases))
        walk = problem.walk(rows)
        if problem.as_published:
            walk.image = walk.clean + problem.eps * problem.uniform(rows, "start")
        elif self.target != "logit":
            # At the clean image, a divergence from the clean embedding has no gradient.
            walk.scatter(problem.uniform(rows, "start"))
        views = [partial(torch.div, other=2**copy) for copy in range(1, self.scale_copies)]
        return problem.ascend(
            walk, lambda images: loss(problem.search.see(images)), self._optimiser(problem), self.steps, views=views
        )

    def run(self, problem: TaskProblem) -> Inputs:
        return Inputs(self.perturb(problem, self.objectives(problem).image_loss()))


@dataclass(frozen=True, kw_only=True)
class Fgsm(Pgd):
    steps: int = 1

    def _step_size(self, eps: float) -> float:
        # Long enough to reach the corner of the ball from any start.
        return 2 * eps if self.step_size is None else super()._step_size(eps)


@dataclass(frozen=True, kw_only=True)
class FoolingVqa(Pgd):
    def _optimiser(self, problem: TaskProblem) -> Optimiser:
        return Adam(self._step_size(problem.eps))


@dataclass(frozen=True, kw_only=True)
class BertAttack(_Setting, Swapping):
    """Text@."""

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.PUBLISHED, changes_image=False, revision=REVISION, helpers=self.helpers)

    def swap(self, problem: TaskProblem) -> list[tuple[str, ...]]:
        if not problem.words or not any(problem.texts):
            return problem.texts

        def search() -> list[tuple[str, ...]]:
            return swap_in_cases(
                problem.cases, problem.words, self.source(problem), self.objectives(problem).text_harm()
            )

        decision = (problem.task.name, problem.task.k) if self.target == "logit" else problem.task.name
        return problem.once(("swaps", self.target, self.pooling, self.helpers, problem.words, decision), search)

    def run(self, problem: TaskProblem) -> Inputs:
        return Inputs(texts=self.swap(problem))


@dataclass(frozen=True, kw_only=True)
class Vanilla(Pgd, BertAttack):
    """Bi@: the image and the text, each attacked as if the other were clean."""

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.PUBLISHED, revision=REVISION, helpers=self.helpers)

    def run(self, problem: TaskProblem) -> Inputs:
        return Inputs(texts=self.swap(problem), images=Pgd.run(self, problem).images)


@dataclass(frozen=True, kw_only=True)
class CoAttack(Vanilla):
    """The text first, then the image given that text."""

    alpha: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.alpha, Real) or not self.alpha >= 0:
            raise InputError(f"alpha={self.alpha!r} must be a number, 0 or more.")

    def fitted(self, task: type[Task], fused: bool) -> Self:
        fitted = super().fitted(task, fused)
        if fitted.target == "uni" and (fitted.pooling == "full" or not task.text_noun):
            raise InputError(
                'Co-Attack with target="uni" compares an image with a text: it needs texts, and pooling="cls".'
            )
        return fitted

    def run(self, problem: TaskProblem) -> Inputs:
        texts = self.swap(problem)
        return Inputs(self.perturb(problem, self.objectives(problem).collaborative_loss(texts, self.alpha)), texts)
