"""The one sample type that every reader yields, and the set of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, overload

from xxhash import xxh3_128

from pytest_vlprobust.data.images import ImageSource, as_source, image_digest, image_stamp
from pytest_vlprobust.data.label_checks import ENTAILMENT_LABELS as ENTAILMENT_LABELS
from pytest_vlprobust.data.label_checks import Box as Box
from pytest_vlprobust.data.label_checks import (
    as_box,
    as_entailment_label,
    as_group,
    as_template,
    as_text,
    as_tuple,
    first_few,
)
from pytest_vlprobust.data.question_checks import question_fields
from pytest_vlprobust.errors import InputError

DEFAULT_TEMPLATES = ("a photo of a {}.",)


class Claim(NamedTuple):
    """A hypothesis about an image, with its entailment label."""

    text: str
    label: str


class Phrase(NamedTuple):
    text: str
    box: Box


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]
    """Each is right. Repeats count as votes, as with VQA's ten annotators. With options, an option's own text."""
    options: tuple[str, ...] = ()
    """For multiple choice."""


def _pairs(values: object, what: str) -> tuple[Any, ...]:
    pairs = as_tuple(values, what)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError(f"{what} must be a list of (text, label) or (text, box) pairs.")
    return pairs


@dataclass(frozen=True, slots=True)
class Sample:
    """One image with all that is said about it."""

    id: str
    image: ImageSource
    captions: tuple[str, ...] = ()
    """For retrieval. An image with none is only a distractor."""
    label: str | None = None
    """The class name, for classification."""
    hypotheses: tuple[Claim, ...] = ()
    phrases: tuple[Phrase, ...] = ()
    proposals: tuple[Box, ...] = ()
    """The boxes that grounding chooses from. With none, it uses a grid."""
    group: str | None = None
    """For retrieval and image search: samples of one group are right answers for each other."""
    questions: tuple[Question, ...] = ()
    """For vqa. Each may also be given as a tuple or a dict, and a lone answer needs no brackets."""

    def __post_init__(self) -> None:
        try:
            hypotheses, phrases = _pairs(self.hypotheses, "hypotheses"), _pairs(self.phrases, "phrases")
            checked = {
                "id": as_text(self.id),
                "image": as_source(self.image),
                "captions": tuple(map(as_text, as_tuple(self.captions, "captions"))),
                "label": None if self.label is None else as_text(self.label),
                "hypotheses": tuple(Claim(as_text(text), as_entailment_label(label)) for text, label in hypotheses),
                "phrases": tuple(Phrase(as_text(text), as_box(box)) for text, box in phrases),
                "proposals": tuple(map(as_box, as_tuple(self.proposals, "proposals"))),
                "group": as_group(self.group),
                "questions": tuple(Question(*question_fields(each)) for each in as_tuple(self.questions, "questions")),
            }
        except InputError as error:
            raise InputError(f"sample {self.id!r}: {error}") from None
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Sample]):
    samples: Sequence[Sample]
    name: str = "data"
    class_names: tuple[str, ...] = ()
    """Classes to choose from beside those that label a sample."""
    templates: tuple[str, ...] = DEFAULT_TEMPLATES
    notes: tuple[str, ...] = ()
    """What the reader wants reported, such as rows that it left out and why."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", list(self.samples))
        object.__setattr__(self, "class_names", tuple(map(as_text, as_tuple(self.class_names, "class_names"))))
        object.__setattr__(self, "templates", tuple(map(as_template, as_tuple(self.templates, "templates"))))
        if not self.templates:
            raise InputError(f"templates is empty. Give at least one, such as {DEFAULT_TEMPLATES[0]!r}.")
        if not all(isinstance(sample, Sample) for sample in self):
            raise InputError("a Dataset holds Sample objects. Give (image, captions) pairs to load_data.")
        repeated = [repr(id_) for id_, count in Counter(sample.id for sample in self).items() if count > 1]
        if repeated:
            raise InputError(
                f"sample ids must be unique, since seeds and baselines follow them. Repeated: {first_few(repeated)}."
            )

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} of {len(self)} samples>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Hypothesis prints a failing test's arguments, and would list every sample.
        printer.text(repr(self))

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

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted({*self.class_names, *(sample.label for sample in self if sample.label is not None)}))

    @cached_property
    def position_of(self) -> dict[str, int]:
        """By sample id."""
        return {sample.id: position for position, sample in enumerate(self)}

    @cached_property
    def _known_digests(self) -> dict[object, str]:
        return {}

    def _image_digests(self) -> list[str]:
        """Of the images as they are now. Only those that may have changed are read again."""
        known, stamps = self._known_digests, [image_stamp(sample.image) for sample in self]
        unknown = [at for at, stamp in enumerate(stamps) if stamp not in known]
        with ThreadPoolExecutor() as pool:
            digests = pool.map(image_digest, (self[at].image for at in unknown))
            known.update(zip((stamps[at] for at in unknown), digests, strict=True))
        return [known[stamp] for stamp in stamps]

    def fingerprint(self, labels: Callable[[Sample], object], shared: object) -> str:
        """A digest of the images and of these labels, whatever their order, path or file format."""
        rows = [(sample.id, image, labels(sample)) for sample, image in zip(self, self._image_digests(), strict=True)]
        return xxh3_128(ascii((sorted(map(ascii, rows)), shared)).encode()).hexdigest()
