"""The Set-level Guidance Attack (Lu et al. 2023), which is made to transfer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_vlprobust.attacks.base import Inputs, Traits
from pytest_vlprobust.attacks.gradient_loop import View
from pytest_vlprobust.attacks.optimisers import FixedSteps
from pytest_vlprobust.attacks.published.embedding_losses import EmbeddingLosses, mean_by_case
from pytest_vlprobust.attacks.task_problem import TaskProblem
from pytest_vlprobust.attacks.word_swaps import Swapping, swap_in_cases
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.runtime.model_input_images import resize
from pytest_vlprobust.runtime.runner import Seen
from pytest_vlprobust.units import parse_distance
from pytest_vlprobust.validation import check_count

NOISE = 0.05


@dataclass(frozen=True, kw_only=True)
class Sga(Swapping):
    steps: int = 10
    step_size: float | str = "0.5/255"
    scales: tuple[float, ...] = (0.5, 0.75, 1.25, 1.5)

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)
        if not parse_distance("step_size", self.step_size) or not all(0.1 <= scale <= 4 for scale in self.scales):
            raise InputError("sga needs a step_size above 0, and scales from 0.1 to 4.")

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.PUBLISHED, revision=1, helpers=self.helpers)

    def run(self, problem: TaskProblem) -> Inputs:
        if not problem.search.aligned or not any(problem.texts):
            raise InputError("sga needs texts to attack, and a model with image and text embeddings in one space.")
        task, search, rows = problem.task, problem.search, range(len(problem.cases))
        source, owners = self.source(problem), search.tensor([row for row in rows for _ in problem.texts[row]])

        def swap(seen: Seen) -> list[tuple[str, ...]]:
            if not problem.words:
                return problem.texts
            images = seen.embedding[owners]
            return swap_in_cases(
                problem.cases,
                problem.words,
                source,
                lambda which, variants: -(task.embed_texts(search, variants) * images[search.tensor(which)]).sum(1),
                importance=EmbeddingLosses(problem, "uni", "cls").text_harm(),
            )

        guides = task.embed_texts(search, [text for texts in swap(problem.clean) for text in texts])
        centres = mean_by_case(problem, list(map(len, problem.texts))) @ guides
        walk = problem.walk(rows).scatter(problem.uniform(rows, "start"))
        images = problem.ascend(
            walk,
            lambda images: -(search.see(images).embedding * centres).sum(1),
            FixedSteps(parse_distance("step_size", self.step_size)),
            self.steps,
            views=[_rescaled(problem, scale) for scale in self.scales],
        )
        return Inputs(images, swap(search.see(walk.as_stored(images))) if problem.words else None)


def _rescaled(problem: TaskProblem, scale: float) -> View:
    generators = [problem.generator(row, "view", scale) for row in range(len(problem.cases))]
    shape, device = problem.images.shape[1:], problem.images.device
    _, height, width = shape

    def view(images: Tensor) -> Tensor:
        noise = torch.stack([torch.randn(shape, generator=each, device=device) for each in generators])
        return resize(resize(images + NOISE * noise, (int(scale * height), int(scale * width))), (height, width))

    return view
