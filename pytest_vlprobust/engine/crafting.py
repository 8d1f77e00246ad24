"""Running an attack on one chunk of cases. Local and Ray runs both go through here."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pytest_vlprobust.attacks import Attacker, Inputs, Problem
from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.attacks.problem import Candidate
from pytest_vlprobust.attacks.task_problem import TaskProblem
from pytest_vlprobust.capabilities import Compiles, can
from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.engine.surrogate_checks import judges_noise
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.runtime.devices import DTYPES, BatchSize, repeatable_kernels
from pytest_vlprobust.runtime.model_input_images import as_pixels, to_levels
from pytest_vlprobust.runtime.runner import Runner, batched
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import Case, Outcome, QueryId
from pytest_vlprobust.tasks.surrogate_objective import SurrogateObjective
from pytest_vlprobust.tasks.task_objective import TaskObjective
from pytest_vlprobust.units import LEVELS

NOT_REPEATABLE = "the model uses a GPU kernel with no deterministic form, so two runs may differ a little"
RANDOM_DRAWS = 8
# Compiling takes 7 s and saves 3%, so it repays itself once the gradients have this many bytes of activations in all.
WORTH_COMPILING_BYTES = 1.2e14


@dataclass(frozen=True)
class Crafted:
    case: Case
    image: NDArray[Any]
    distance: float
    stage: str
    queries: tuple[QueryId, ...]
    """The queries that this is the witness of."""
    outcomes: Mapping[QueryId, Outcome] | None = None
    """Set only where this process's own judge has scored it."""


@dataclass
class Chunk:
    crafted: list[Crafted] = field(default_factory=list)
    doubts: dict[Case, str] = field(default_factory=dict)


class Crafter:
    def __init__(
        self, target: PreparedModel, helper: nn.Module | None, attack: Attacker, kinds: tuple[str, ...]
    ) -> None:
        """`helper` is the source or the surrogate of the model under test."""
        self.target, self.attack, self.traits, self.kinds = target, attack, traits_of(attack), kinds
        self.prepared = target if helper is None else target.helper(helper)
        """The model to craft on."""
        self.models = list(dict.fromkeys((target, self.prepared)))
        self.blind = target.spec.gallery == "attacked" or target.spec.source is not None
        self.has_surrogate = helper is not None and target.spec.source is None
        self.judge_guides_the_search = self.has_surrogate or self.traits.family is Family.SCORES_ONLY
        self.needs_gradient = target.spec.needs_gradient(self.traits)
        self.clean_outcomes: Mapping[QueryId, Outcome] = {}
        """By the judge that the attack asks."""

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self.models:
                stack.enter_context(each.active())
            yield

    def start(self, clean: Mapping[QueryId, Outcome]) -> None:
        """Given how the model under test finds the clean queries. A source does not know that, and has its own."""
        prepared = self.prepared
        prepared.batch.halving(partial(self.task.encode_gallery, prepared.positions))
        self.clean_outcomes = clean if prepared.spec.source is None else prepared.clean_outcomes(self.task)

    @cached_property
    def task(self) -> Task:
        return self.prepared.task(self.kinds)

    @cached_property
    def task_under_test(self) -> Task:
        return self.task if self.prepared is self.target else self.target.task(self.kinds)

    @cached_property
    def _judge(self) -> Runner:
        """The one that the attack asks."""
        asked = self.target if self.has_surrogate else self.prepared
        if self.judge_guides_the_search and asked.device.type == "cpu" and not asked.probe.is_random:
            asked.judge.last_seen = {}
        return asked.judge

    @cached_property
    def _judges_noise(self) -> float:
        # It would be added to a radius.
        if self.traits.family.measures_radius:
            return 0.0
        return judges_noise(self.task_under_test, self.task) if self.has_surrogate else self.task.judges_noise

    @cached_property
    def search(self) -> Runner:
        prepared = self.prepared
        if not (self.traits.family.follows_gradients and prepared.probe.takes_gradients):
            return prepared.judge
        if (
            self.traits.family.stops_early
            and prepared.device.type == "cpu"
            and DTYPES[prepared.precision] == torch.float32
            and not (self.has_surrogate or prepared.judge.generates)
        ):
            return prepared.searches.judging
        swaps = self.traits.changes_text and prepared.spec.words and prepared.spec.task.text_noun
        search = prepared.searches.fast_for_swaps if swaps else prepared.searches.fast
        work = len(prepared.positions) * getattr(self.attack, "steps", 10) * prepared.probe.bytes_per_image
        if prepared.device.type == "cuda" and work > WORTH_COMPILING_BYTES and can(search.model, Compiles):
            search.model.compile_blocks()
        return search

    def chunks(self) -> list[Sequence[Case]]:
        prepared = self.prepared
        size = prepared.batch.images
        if (
            self.traits.family.stops_early
            and prepared.device.type == "cpu"
            and size <= 8
            and not prepared.run.batch_size
        ):
            # A large model gains little from a batch on a CPU, and a batch goes on until its last image breaks.
            size = max(size // 4, 1)
        groups: dict[Hashable, list[Case]] = {}
        for sample in prepared.positions:
            groups.setdefault(prepared.pixels.batch_key(sample), []).extend(self.task.cases(sample))
        return [some for key, cases in groups.items() for some in batched(cases, 1 if key is None else size)]

    def _clean_images(self, cases: Sequence[Case]) -> Tensor:
        pixels, samples = self.prepared.pixels, [case.sample for case in cases]
        if self.traits.family.has_budget:
            return pixels.on_device(pixels.to_search(samples, self.prepared.spec.threat.bounds_each_value))
        return pixels.on_device(pixels.to_change(samples))

    def _problem(self, cases: Sequence[Case], search: Runner) -> TaskProblem:
        prepared, spec, images = self.prepared, self.prepared.spec, self._clean_images(cases)
        draws = RANDOM_DRAWS if self.needs_gradient and prepared.probe.is_random else 1
        float32_search = search if search.precision == "fp32" else prepared.searches.plain
        runners = (prepared.pixels.in_front_of(each, cases[0].sample) for each in (search, float32_search, self._judge))
        most_images = BatchSize.fitted(prepared.device, 0, images[0].nbytes).images
        make: Callable[..., TaskObjective] = TaskObjective
        if self.has_surrogate:
            make = partial(SurrogateObjective, under_test=self.task_under_test)
        return TaskProblem(
            make(
                self.task,
                cases,
                self.clean_outcomes,
                *runners,
                most_images if prepared.pixels.vary_in_size else None,
                draws,
                self._judges_noise,
            ),
            images,
            spec.threat,
            words=spec.words,
            seed=prepared.run.seed,
            gated_kinds=spec.gated_kinds,
            bounded=self.traits.family.has_budget,
            blind=self.blind,
            as_published=spec.paper,
        )

    def craft(self, cases: Sequence[Case]) -> Chunk:
        def in_batches() -> Chunk:
            parts = [self._craft_repeatably(some) for some in batched(cases, self.prepared.batch.images)]
            doubts = {case: reason for part in parts for case, reason in part.doubts.items()}
            return Chunk([crafted for part in parts for crafted in part.crafted], doubts)

        return self.prepared.batch.halving(in_batches)

    def _craft_repeatably(self, cases: Sequence[Case]) -> Chunk:
        if self.prepared.device.type == "cuda" and NOT_REPEATABLE not in self.prepared.notes:
            try:
                with repeatable_kernels():
                    return self._craft(cases)
            except RuntimeError as error:
                if "deterministic" not in str(error):
                    raise
                self.prepared.notes.append(NOT_REPEATABLE)
        return self._craft(cases)

    def _craft(self, cases: Sequence[Case]) -> Chunk:
        chunk = self._run(problem := self._problem(cases, self.search))
        if problem.lost_gradients and self.search.precision != "fp32":
            # Half precision may be what lost the gradient.
            chunk = self._run(self._problem(cases, self.prepared.searches.plain))
        return chunk

    def _run(self, problem: TaskProblem) -> Chunk:
        # Nothing carries over between chunks, so a chunk gives the same result wherever and whenever it is run.
        self.prepared.seed_model(problem.cases)
        problem.search.forget()
        self.task.judge.forget()
        self._judge.forget()
        with torch.set_grad_enabled(self.traits.family.is_users_own):
            inputs = self.attack.run(problem)
            can_go_on = inputs is None and self.needs_gradient
            while can_go_on and self.prepared.pixels.switch_gradient(problem.cases[0].sample) and problem.standing():
                self.attack.run(problem)
        if not isinstance(inputs, Inputs | None):
            raise InputError(f"an attack returns Inputs(images, texts), and this one gave a {type(inputs).__name__}.")
        rows, doubts = range(len(problem.cases)), {problem.cases[row]: why for row, why in problem.doubts.items()}
        doubts |= {case: why for case in problem.cases if (why := self.prepared.pixels.doubt(case.sample))}
        if inputs is not None:
            # The attack had the clean images in its hands, so the budget is measured from a fresh copy.
            problem.images = self._clean_images(problem.cases)
            images, texts = problem.images if inputs.images is None else inputs.images, inputs.texts or problem.texts
            if self.traits.family.is_users_own and images.shape == problem.images.shape:
                _check_scale(images.detach().to(problem.images), problem)
            if self.blind or not problem.attempts:
                queries = [tuple(self.task.queries(case)) for case in problem.cases]
                return Chunk(self._package(problem.admit(rows, images, texts, "attack"), queries), doubts)
            problem.submit(rows, images, texts, "attack")  # What it submitted on the way counts too.
        served: dict[Candidate, dict[QueryId, Outcome]] = {}
        for query, (candidate, outcome) in problem.attempts.items():
            served.setdefault(candidate, {})[query] = outcome
        crafted = self._package(list(served), [tuple(outcomes) for outcomes in served.values()])
        if not self.blind:
            crafted = [replace(each, outcomes=found) for each, found in zip(crafted, served.values(), strict=True)]
        return Chunk(crafted, doubts)

    def readmit(self, cases: Sequence[Case], chunk: Chunk) -> Chunk:
        """Hold inputs from a cache or another process to the budget, and drop any score that came with them."""
        row_of = {(case.sample, case.slots): row for row, case in enumerate(cases)}
        problem, crafted = self._problem(cases, self.task.judge), []
        for some in batched(chunk.crafted, self.prepared.batch.images):
            rows = [row_of[each.case.sample, each.case.slots] for each in some]
            images = as_pixels([each.image for each in some], self.prepared.device)
            candidates = problem.admit(rows, images, [each.case.texts for each in some], "")
            staged = [replace(candidate, stage=each.stage) for candidate, each in zip(candidates, some, strict=True)]
            crafted += self._package(staged, [each.queries for each in some])
        return Chunk(crafted, chunk.doubts)

    def _package(self, candidates: Sequence[Candidate], queries: Sequence[tuple[QueryId, ...]]) -> list[Crafted]:
        if not candidates:
            return []
        images = torch.stack([candidate.image for candidate in candidates])
        arrays = (to_levels(images) if self.prepared.spec.threat.quantize else images).cpu().numpy()
        rows = zip(candidates, arrays, queries, strict=True)
        return [Crafted(each.case, array, each.distance, each.stage, theirs) for each, array, theirs in rows]


def _check_scale(images: Tensor, problem: Problem) -> None:
    """Clipped to the budget, either of these slips would only brighten or darken the image, and look like an attack."""
    reach = 2 * problem.eps / problem.widest + 1 / LEVELS
    if problem.images.max() > 2 * reach:
        if images.abs().max() <= reach:
            raise InputError("an attack returns the attacked images, and this one gave only the change to them.")
        if (images / LEVELS - problem.images).abs().max() <= reach:
            raise InputError("an attack returns pixels in [0, 1], and this one gave them from 0 to 255.")
