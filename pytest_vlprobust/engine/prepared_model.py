"""One model with one data set: the judge, the gallery and the task that evaluations of them share."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import ref

import torch
from torch import Tensor, nn

from pytest_vlprobust.capabilities import has_gradient
from pytest_vlprobust.data import Dataset, Sample
from pytest_vlprobust.engine.gradient_probe import Probe
from pytest_vlprobust.engine.input_checks import check_images
from pytest_vlprobust.engine.search_models import SearchModels
from pytest_vlprobust.errors import UnsupportedTaskError, unknown
from pytest_vlprobust.files import EXCHANGE_VARIABLE
from pytest_vlprobust.models.albef.text import caption_words
from pytest_vlprobust.progress import progress
from pytest_vlprobust.runtime.devices import DTYPES, BatchSize, choose_device, choose_precision, device_kind
from pytest_vlprobust.runtime.fingerprints import digest, loaded_from, setup_digest, weights_digest
from pytest_vlprobust.runtime.half_precision import PRECISION_OF, Feeding, feeding_that_works, half_type
from pytest_vlprobust.runtime.isolation import Isolation
from pytest_vlprobust.runtime.model_input_images import Pixels, input_size, resize
from pytest_vlprobust.runtime.runner import Runner, batched
from pytest_vlprobust.runtime.twin.copying import frozen_copy
from pytest_vlprobust.runtime.uploads import pixels_for
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import Outcome, QueryId
from pytest_vlprobust.tasks.gallery import Gallery
from pytest_vlprobust.tasks.shared_work import Exchange, SharedWork

MEMORIES_KEPT = 3
IMAGES_FINGERPRINTED = 8
CHARACTERS_PROBED = 60
PAPER_CAPTION_WORDS = 30

_memories: OrderedDict[tuple[ref[nn.Module], str], SharedWork] = OrderedDict()


def forget_galleries() -> None:
    """Drop the embeddings and word swaps that evaluations in this process share."""
    _memories.clear()


def arrange(data: Dataset, spec: Spec) -> tuple[Dataset, int]:
    """The data with the samples to attack in front, in an order that the file's does not affect, and their count."""
    if spec.paper:
        data = replace(data, samples=[_as_in_paper(sample) for sample in data])
    chosen = spec.task.choose(data)
    if not chosen:
        raise UnsupportedTaskError(f"the data {data.name!r} has no labels for {spec.task.name}.")
    if spec.labels:
        chosen = _with_labels(data, chosen, spec.labels)
    distractors = sorted(set(range(len(data))) - set(chosen), key=lambda position: data[position].id)
    return replace(data, samples=[data[position] for position in chosen + distractors]), len(chosen[: spec.samples])


def _with_labels(data: Dataset, positions: Sequence[int], labels: Sequence[str]) -> list[int]:
    in_use = {str(data[position].label) for position in positions}
    for label in labels:
        if label not in in_use:
            raise unknown(f"label among the images of {data.name!r}:", label, in_use)
    return [position for position in positions if data[position].label in labels]


def _as_in_paper(sample: Sample) -> Sample:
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


def _alphabet(data: Dataset, task: type[Task]) -> str:
    """The data's rarer characters, on which two tokenizers are likeliest to differ."""
    texts = [text for sample in data for text in task.texts(sample)] or data.classes
    return "".join(sorted(set("".join(texts)), reverse=True)[:CHARACTERS_PROBED]).strip() + "?"


class PreparedModel:
    """Use what it holds only inside `active()`."""

    def __init__(
        self, model: nn.Module, data: Dataset, spec: Spec, run: Run, target: PreparedModel | None = None
    ) -> None:
        """With a `target`, this is its source or its surrogate, and runs in float32 on its data and its input."""
        spec.task.check_model(model)
        self.task_type = spec.task.for_model(model)
        widens = target is not None and not self.task_type.generates()
        # Its modules may be the target's own, which must stay narrow.
        model = frozen_copy(model) if widens and half_type(model) else model
        self.model, self.spec, self.run = model, spec, run
        self.device = choose_device(run.device)
        self._isolation = Isolation(model, self.device, widens=widens)
        self.half = None if widens else half_type(model)
        is_searched_in_half = self.half and self.task_type.generates()
        self._label = PRECISION_OF[self.half] if self.half and is_searched_in_half else "fp32"
        self.data, count = (data, 0) if target else arrange(data, spec)
        self.positions: Sequence[int] = target.positions if target else range(count)
        """Of the samples to attack."""
        self.precision = "fp32" if spec.paper else choose_precision(run.precision, self.device)
        self.precision = self._label if is_searched_in_half else self.precision
        self.pixels: Pixels = target.pixels if target else self._pixels()
        self._feeding = Feeding()
        self._prepare: Callable[[Tensor], Tensor] = lambda pixels: pixels
        if target and widens and input_size(model) != input_size(target.model):
            self._prepare = partial(resize, size=input_size(model), antialias=True)
        self.notes: list[str] = []
        self.masking_by_eps: dict[float, str | None] = {}
        self._helpers: dict[nn.Module, PreparedModel] = {}
        self.weights = weights_digest(model)
        self.data_digest: str = target.data_digest if target else spec.task.fingerprint(data)
        with self.active():
            first_images = self.pixels.overview(range(min(IMAGES_FINGERPRINTED, len(self.data))))
            check_images(first_images, self.data)
            one_at_a_time, image = BatchSize(1, 1), self.pixels([0])
            if self.half and not is_searched_in_half:

                def trial(feeding: Feeding) -> Probe:
                    return Probe(self._runner(one_at_a_time, feeding), self.task_type, image, takes_gradients=False)

                self._feeding = feeding_that_works(trial, self.half)
            runner = self._runner(one_at_a_time)
            has_helper = (
                (self.half and not is_searched_in_half) or spec.surrogate is not None or spec.source is not None
            )
            is_searched = target is not None or (has_gradient(model) and not has_helper)
            self.probe = one_at_a_time.halving(
                lambda: Probe(runner, self.task_type, image, takes_gradients=is_searched)
            )
            # Alone, an input gets one answer, which anyone can repeat.
            goes_alone = (
                not is_searched and run.batch_size != 1 and self.probe.depends_on_batch(self._runner(BatchSize(2, 2)))
            )
            seen_as = (
                self.probe.behaviour,
                digest(first_images),
                digest(self.probe.read(runner, [_alphabet(self.data, spec.task)])),
                setup_digest(model),
                target and target.identity,
                self.data.templates,
                spec.task.name,
                setup_digest(self.task_type),
                spec.paper,
                spec.say,
                spec.pipeline and setup_digest(spec.pipeline),
            )
        self.identity: str = digest(self.weights, self.data_digest, seen_as, device_kind(self.device), run.batch_size)
        """Changes with anything that could change what the model makes of the data."""
        bytes_per_image = self.probe.bytes_per_image or 500 * self.probe.point.numel()
        fitted = BatchSize.fitted(
            self.device, bytes_per_image * DTYPES[self.precision].itemsize / 4, self.probe.point.nbytes
        )
        size = 1 if goes_alone else run.batch_size
        self.batch = BatchSize(size, size) if size else fitted
        self.judge = self._runner(self.batch)
        self.gallery = Gallery(self.judge, self.pixels, self._memory())
        self.searches = SearchModels(model, self.judge, self.probe, self.precision, spec.paper, self.notes)

    def _pixels(self) -> Pixels:
        pixels = pixels_for(self.model, self.data, self.device, self.spec.pipeline, self.task_type.generates())
        for position in self.positions:
            pixels.batch_key(position)  # So that an image that is too large is refused now.
        return pixels

    def narrowed(self, spec: Spec, run: Run, positions: Sequence[int]) -> Self:
        """For another attack, budget or seed on a few samples, with no new look at the model."""
        prepared = copy(self)
        prepared.spec, prepared.run, prepared.positions = spec, run, positions
        return prepared

    def helper(self, model: nn.Module) -> PreparedModel:
        """A source or a surrogate for this model. The examples of a property share it."""
        if model not in self._helpers:
            self._helpers[model] = PreparedModel(model, self.data, self.spec, self.run, self)
        return self._helpers[model].narrowed(self.spec, self.run, self.positions)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._isolation.active():
            self.seed_model()
            yield

    def seed_model(self, *purpose: object) -> None:
        """For a model that draws random numbers. The loan puts the caller's generators back."""
        seed = int(digest(self.run.seed, purpose)[:15], 16)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _memory(self) -> SharedWork:
        identity, folder = digest(self.identity, self.batch), os.environ.get(EXCHANGE_VARIABLE)
        hooks = [(*each._forward_pre_hooks, *each._forward_hooks) for each in self.model.modules()]
        # No fingerprint sees all of a model's code, so only the very same object, or the same spec, shares work.
        key, spec = (ref(self.model), f"{identity} {self.device} {hooks}"), loaded_from.get(self.model)
        memory = _memories[key] = _memories.pop(key, SharedWork())
        shares = folder and spec and not self.probe.is_random
        memory.exchange = Exchange(Path(str(folder)), digest(identity, spec), self.device) if shares else None
        while len(_memories) > MEMORIES_KEPT:
            _memories.popitem(last=False)
        return memory

    def _runner(self, batch: BatchSize, feeding: Feeding | None = None) -> Runner:
        # Not through `self`. A cycle would keep the decoding threads alive, and their OpenMP teams slow later runs.
        fed, prepare = feeding or self._feeding, self._prepare
        return Runner(
            self.model,
            self.spec.task.name,
            self.task_type.needs,
            self.device,
            batch,
            label=self._label,
            around=fed.around,
            prepare=lambda pixels: prepare(pixels).to(fed.pixel_type),
        )

    def task(self, kinds: tuple[str, ...]) -> Task:
        task = self.task_type(self.data, self.gallery, self.spec.k, kinds)
        task.say = self.spec.say or ""
        return task

    def clean_outcomes(self, task: Task, positions: Sequence[int] | None = None) -> dict[QueryId, Outcome]:
        """How some samples, by default those to attack, fare in the task's gallery."""
        positions = self.positions if positions is None else positions

        def judge(samples: Sequence[int]) -> list[tuple[Any, ...]]:
            return [
                (tuple(query), tuple(outcome))
                for some in batched(samples, task.judged_at_once)
                for outcomes in task.outcomes([task.whole(sample) for sample in some], task.gallery.seen(some))
                for query, outcome in outcomes.items()
            ]

        # First, so that workers divide this between them, and none waits while another does it all.
        self.batch.halving(partial(task.encode_gallery, positions))
        jobs = {
            ("outcomes", task.k, tuple(task.kinds), tuple(block)): partial(self.batch.halving, partial(judge, block))
            for block in batched(positions, task.judged_at_once)
        }
        memory, found = task.gallery.memory if task.slow_to_judge else SharedWork(), {}
        with progress("scoring", len(positions), "image") as advance:
            for key, rows in memory.each_once(jobs):
                found[key] = rows
                advance(len(key[-1]))
        return {QueryId(*query): Outcome(*outcome) for key in jobs for query, outcome in found[key]}
