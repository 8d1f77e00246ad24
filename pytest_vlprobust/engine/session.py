"""One model with one data set: the judge, the gallery and the task that evaluations of them share."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_vlprobust.data import Dataset, Sample
from pytest_vlprobust.engine.probe import Probe, digest, weights_digest
from pytest_vlprobust.errors import UnsupportedTaskError
from pytest_vlprobust.models.hardware import DTYPES, BatchSize, choose_device, choose_precision
from pytest_vlprobust.models.interception import StraightThrough, mixed_precision
from pytest_vlprobust.models.lending import Loan
from pytest_vlprobust.models.pixels import Pixels, input_size, resize
from pytest_vlprobust.models.runner import Runner, batched, check_can_do
from pytest_vlprobust.progress import progress
from pytest_vlprobust.spec import Run, Spec
from pytest_vlprobust.tasks import task_class
from pytest_vlprobust.tasks.base import Outcome, QueryId, Task
from pytest_vlprobust.tasks.gallery import Gallery, Memory

MEMORIES_KEPT = 3
IMAGES_FINGERPRINTED = 8
PAPER_CAPTION_WORDS = 30

_memories: OrderedDict[str, Memory] = OrderedDict()


def forget_galleries() -> None:
    """Drop the embeddings and word swaps that evaluations in this process share."""
    _memories.clear()


def arrange(data: Dataset, spec: Spec) -> tuple[Dataset, int]:
    """The data with the samples to attack in front, in an order that the file's does not affect, and their count."""
    if spec.paper:
        data = replace(data, samples=[_as_in_paper(sample) for sample in data])
    chosen = data.choose(spec.task)
    if not chosen:
        raise UnsupportedTaskError(f"the data {data.name!r} has no labels for {spec.task}.")
    distractors = sorted(set(range(len(data))) - set(chosen), key=lambda position: data[position].id)
    return replace(data, samples=[data[position] for position in chosen + distractors]), len(chosen[: spec.samples])


def _as_in_paper(sample: Sample) -> Sample:
    from pytest_vlprobust.models.albef.text import caption_words

    def clean(text: str) -> str:
        return " ".join(caption_words(text, PAPER_CAPTION_WORDS))

    return replace(
        sample,
        captions=tuple(map(clean, sample.captions)),
        hypotheses=tuple(
            each._replace(text=clean(each.text)) for each in sample.hypotheses if each.label == "entailment"
        ),
        phrases=tuple(each._replace(text=clean(each.text)) for each in sample.phrases),
    )


class Session:
    """Use what it holds only inside `active()`."""

    def __init__(self, model: nn.Module, data: Dataset, spec: Spec, run: Run, target: "Session | None" = None) -> None:
        """With a `target`, this model is the source of a transfer attack, and is shown the target's input."""
        self.model, self.spec, self.run = model, spec, run
        self.device = choose_device(run.device)
        self._loan = Loan(model, self.device)
        check_can_do(model, spec.task)
        self.data, self.count = arrange(data, spec)
        # Half precision blurs a fraction of a level, and makes radii larger than they are.
        exact = spec.paper or (spec.attack == "radius" and run.precision == "auto")
        self.precision = "fp32" if exact else choose_precision(run.precision, self.device)
        self.pixels: Pixels = target.pixels if target else Pixels(model, self.data, self.device)
        self._prepare: Callable[[Tensor], Tensor] = lambda pixels: pixels
        if target and input_size(model) != input_size(target.model):
            self._prepare = partial(resize, size=input_size(model), antialias=True)
        self.notes: list[str] = []
        self.weights, self.data_digest = weights_digest(model), data.fingerprint(spec.task)
        with self.active():
            one_at_a_time = BatchSize(1, 1)
            runner = self._runner(model, one_at_a_time)
            self.probe = one_at_a_time.halving(lambda: Probe(runner, spec.task, self.pixels([0])))
            preprocessed = digest(self.pixels.levels(range(min(IMAGES_FINGERPRINTED, len(self.data)))))
            seen_as = (
                self.probe.behaviour,
                preprocessed,
                target and target.identity,
                self.data.templates,
                spec.task,
                spec.paper,
            )
        self.identity: str = digest(self.weights, self.data_digest, seen_as, str(self.device), run.batch_size)
        """Changes with anything that could change what the model makes of the data."""
        bytes_per_image = self.probe.bytes_per_image or 500 * self.probe.point.numel()
        size = run.batch_size
        self.batch = (
            BatchSize(size, size)
            if size
            else BatchSize.fitted(self.device, bytes_per_image * DTYPES[self.precision].itemsize / 4)
        )
        self.judge = self._runner(model, self.batch)
        self.gallery = Gallery(self.judge, self.pixels, self._memory())

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._loan.active():
            self.seed_model()
            yield

    def seed_model(self, *purpose: object) -> None:
        """For a model that draws random numbers. The loan puts the caller's generators back."""
        seed = int(digest(self.run.seed, purpose)[:15], 16)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _memory(self) -> Memory:
        key = digest(self.identity, self.batch)
        memory = _memories[key] = _memories.pop(key, Memory())
        while len(_memories) > MEMORIES_KEPT:
            _memories.popitem(last=False)
        return memory

    def _runner(self, model: Any, batch: BatchSize, **options: Any) -> Runner:
        options.setdefault("prepare", self._prepare)
        return Runner(model, self.spec.task, self.device, batch, **options)

    def task(self, kinds: tuple[str, ...]) -> Task:
        return task_class(self.spec.task, self.judge.fused)(self.data, self.gallery, self.spec.k, kinds)

    @cached_property
    def plain_search(self) -> Runner:
        """The model itself in float32, with a gradient made for it if it hides its own."""
        if self.probe.masking and not self.probe.is_random:
            bridge = StraightThrough()
            options = {"prepare": lambda pixels: bridge.hand_over(self._prepare(pixels)), "around": bridge.around}
            bridged = self._runner(self.model, self.batch, **options)
            if self.probe.gradients_of(bridged):
                return bridged
            return self._runner(self.model, self.batch, prepare=lambda pixels: self._prepare(pixels.detach()))
        return self._runner(self.model, self.batch, padded=True) if self.spec.paper else self.judge

    @cached_property
    def fast_search(self) -> Runner:
        """The quickest way to run the model whose gradient agrees with its own."""
        dtype, label = DTYPES[self.precision], self.precision
        if self.probe.masking or self.spec.paper or (dtype == torch.float32 and not hasattr(self.model, "for_search")):
            return self.plain_search
        model: Any = self.model
        if hasattr(model, "for_search"):
            runner = self._runner(model.for_search(dtype), self.batch, label=f"{label} twin")
        else:
            runner = self._runner(model, self.batch, around=partial(mixed_precision, self.device, dtype), label=label)
        if self.probe.agrees_with(runner):
            return runner
        self.notes.append(f"searched in plain float32, since the faster {self.precision} path changed the gradient")
        return self.plain_search

    def clean_outcomes(self, task: Task) -> dict[QueryId, Outcome]:
        """How the samples to attack fare in the task's gallery."""
        found: dict[QueryId, Outcome] = {}

        def judge(samples: list[int]) -> None:
            for some in batched(samples, task.judged_at_once):
                for outcomes in task.outcomes([task.whole(sample) for sample in some], task.gallery.seen(some)):
                    found.update(outcomes)

        with progress("scoring", self.count, "image") as advance:
            for block in batched(range(self.count), task.judged_at_once):
                self.batch.halving(partial(judge, list(block)))
                advance(len(block))
        return found
