"""The one sample type that every reader yields, and the set of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, overload

from xxhash import xxh3_64_intdigest, xxh3_128

from pytest_vlprobust.data.images import ImageSource, image_digest

Box = tuple[float, float, float, float]
"""x, y, width and height, in pixels of the upright original image."""

ENTAILMENT_LABELS = ("contradiction", "neutral", "entailment")
DEFAULT_TEMPLATES = ("a photo of a {}.",)


class Hypothesis(NamedTuple):
    text: str
    label: str


class Phrase(NamedTuple):
    text: str
    box: Box


@dataclass(frozen=True, slots=True)
class Sample:
    """One image with all that is said about it."""

    id: str
    image: ImageSource
    captions: tuple[str, ...] = ()
    """For retrieval. An image with none is only a distractor."""
    label: str | None = None
    """The class name, for classification."""
    hypotheses: tuple[Hypothesis, ...] = ()
    phrases: tuple[Phrase, ...] = ()
    proposals: tuple[Box, ...] = ()
    """The boxes that grounding chooses from. With none, it uses a grid."""
    group: str | None = None
    """For retrieval: samples of one group are right answers for each other."""

    def texts(self, task: str) -> tuple[str, ...]:
        """The texts that an attack on `task` may change."""
        if task == "entailment":
            return tuple(hypothesis.text for hypothesis in self.hypotheses)
        if task == "grounding":
            return tuple(phrase.text for phrase in self.phrases)
        return self.captions if task == "retrieval" else ()

    def has_queries(self, task: str) -> bool:
        return self.label is not None if task == "classification" else bool(self.texts(task))


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Sample]):
    samples: Sequence[Sample] = field(repr=False)
    name: str = "data"
    class_names: tuple[str, ...] = ()
    """Classes to choose from beside those that label a sample."""
    templates: tuple[str, ...] = DEFAULT_TEMPLATES
    notes: tuple[str, ...] = ()
    """What the reader wants reported, such as rows that it left out and why."""

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        return self.samples[index]

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({*self.class_names, *(sample.label for sample in self if sample.label is not None)}))

    def choose(self, task: str, count: int | None = None) -> list[int]:
        """The positions of `count` samples with queries, by a hash of their ids: fewer are a subset of more."""
        positions = [position for position, sample in enumerate(self) if sample.has_queries(task)]
        return sorted(positions, key=lambda position: xxh3_64_intdigest(self[position].id.encode()))[:count]

    @cached_property
    def _image_digests(self) -> list[str]:
        return [image_digest(sample.image) for sample in self]

    def fingerprint(self, task: str) -> str:
        """A digest of the images and of the labels that `task` reads, whatever their order, path or file format."""
        labels = {
            "retrieval": lambda sample: (sample.captions, sample.group),
            "classification": lambda sample: sample.label,
            "entailment": lambda sample: sample.hypotheses,
            "grounding": lambda sample: (sample.phrases, sample.proposals),
        }[task]
        rows = [(sample.id, image, labels(sample)) for sample, image in zip(self, self._image_digests, strict=True)]
        shared = self.classes if task == "classification" else ()
        return xxh3_128(ascii((sorted(map(ascii, rows)), shared)).encode()).hexdigest()
