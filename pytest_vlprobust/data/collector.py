"""Rows in, one data set out: the split, the merging of rows and the ids are the same for every format."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

from pytest_vlprobust.data.columns import Columns, recognise
from pytest_vlprobust.data.locate import locate, shared_folders
from pytest_vlprobust.data.rows import Found, Labels, PlacedRow, Row, image_name
from pytest_vlprobust.data.samples import DEFAULT_TEMPLATES, Dataset, Sample
from pytest_vlprobust.data.values import first_few
from pytest_vlprobust.errors import InputError

DEFAULT_SPLIT = "test"
# Flickr8k's caption file describes this image, which its archive of photos does not hold.
_NEVER_PUBLISHED = "2258277193_586949ec62.jpg.1"


class Collector:
    """Gathers what a reader finds at `origin`."""

    def __init__(self, origin: Path, images: Path | None, split: str | None) -> None:
        self.origin, self.images, self.split = origin, images, split
        self.split_is_chosen = False
        """Whether the reader has picked the split's own files, so that rows need not name it."""
        self.class_names: Sequence[str] = ()
        self.templates: Sequence[str] = DEFAULT_TEMPLATES
        self._labels: defaultdict[object, Labels] = defaultdict(Labels)
        self._found: dict[object, Found] = {}
        self._rows_by_split: Counter[str] = Counter()
        self._notes: defaultdict[str, list[str]] = defaultdict(list)
        self._place = ""

    def note(self, what: str, where: str | None = None) -> None:
        """Report something that was left out, by default at the row being read."""
        self._notes[what].append(where or self._place)

    def choose_split(self, names: Iterable[str]) -> str:
        """Pick among splits that are stored apart."""
        names = sorted(names)
        wanted = self.split or (names[0] if len(names) == 1 else DEFAULT_SPLIT)
        if wanted not in names:
            raise self._no_such_split(names)
        self.split_is_chosen = True
        if len(names) > 1:
            self.note(f"Read the split {wanted!r} and left out the others", ", ".join(sorted({*names} - {wanted})))
        return wanted

    def add(self, file: object, rows: Iterable[PlacedRow]) -> None:
        all_columns: dict[tuple[str, ...], Columns] = {}
        for self._place, row in rows:
            try:
                if not isinstance(row, dict):
                    raise InputError('expected a row such as {"image": "a.jpg", "caption": "A dog."}.')
                if (columns := all_columns.get(keys := tuple(row))) is None:
                    columns = all_columns[keys] = recognise(keys)
                    for key in columns.passed_over:
                        self.note(f"Took the text from {columns.texts[0]!r} and left out other columns", repr(key))
                if not columns.split or self._is_wanted(row[columns.split]):
                    self._labels[self._key(row, columns)].add(row, columns, self.note)
            except InputError as error:
                raise InputError(f"{file}, {self._place}: {error}") from None

    def dataset(self, name: str) -> Dataset:
        self._account_for_splits()
        if not any(self._labels.values()):
            raise InputError(f"{self.origin} holds no captions, class labels, hypotheses or phrases with boxes.")
        self._find_named_images()
        found = [self._found[key] for key in self._labels]
        ids = _ids_from_names([image.name for image in found])
        has_proposals = any(labels.proposals for labels in self._labels.values())
        samples = []
        for position, (image, labels) in enumerate(zip(found, self._labels.values(), strict=True)):
            id_ = ids[position] if ids else str(position)
            if not labels:
                self.note("Images with no text or label, which are only distractors", id_)
            if has_proposals and labels.phrases and not labels.proposals:
                self.note("Images with no proposals, for which grounding chooses from a grid", id_)
            texts = tuple(labels.captions), labels.label, tuple(labels.hypotheses), tuple(labels.phrases)
            samples.append(Sample(id_, image.source, *texts, tuple(labels.proposals), labels.group))
        if ids:
            samples.sort(key=lambda sample: sample.id)  # A folder has no order of its own.
        notes = tuple(f"{what}: {first_few(places)}." for what, places in self._notes.items())
        try:
            return Dataset(samples, name, tuple(self.class_names), tuple(self.templates), notes)
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None

    def _key(self, row: Row, columns: Columns) -> object:
        image = row[columns.image] if columns.image else None
        if not isinstance(image, Found):
            return image_name(row, columns)
        # Published sets hold the same photo in two classes, and each copy counts.
        key = image.key, repr(row[columns.label]) if columns.label and not columns.is_entailment else None
        first = self._found.setdefault(key, image)
        if first.name != image.name:
            self.note("Joined images to an earlier one with the same content", image.name)
        return key

    def _find_named_images(self) -> None:
        names = [key for key in self._labels if isinstance(key, str)]
        for name, path in zip(names, locate(names, self.origin, self.images), strict=True):
            if name == _NEVER_PUBLISHED and not path.is_file():
                del self._labels[name]
                self.note("Left out the captions of an image that Flickr8k lists but does not include", name)
            else:
                self._found[name] = Found(path, path.as_posix(), name)

    @property
    def _wanted_split(self) -> str:
        return self.split or DEFAULT_SPLIT

    def _is_wanted(self, value: object) -> bool:
        split = str(value).strip()
        self._rows_by_split[split] += 1
        return split.casefold() == self._wanted_split.casefold()

    def _account_for_splits(self) -> None:
        if self._rows_by_split and not self._labels:
            raise self._no_such_split(sorted(self._rows_by_split))
        if self.split and not self._rows_by_split and not self.split_is_chosen:
            raise InputError(f"{self.origin} has no splits, so {self.split!r} cannot be chosen. Leave the split out.")
        for split, count in self._rows_by_split.items():
            if split.casefold() != self._wanted_split.casefold():
                self.note(f"Read the split {self._wanted_split!r} and left out other rows", f"{count:,} in {split!r}")

    def _no_such_split(self, names: Sequence[str]) -> InputError:
        return InputError(
            f"{self.origin} has no split {self._wanted_split!r}. Its splits are: {first_few(names, 20)}. "
            f"Choose one by ending the data spec with, for example, ':{names[0]}'."
        )


def _ids_from_names(names: Sequence[str | None]) -> list[str] | None:
    """The file stems if they tell the images apart, else the paths below the folder that holds them all."""
    paths = [normalize("NFC", name) for name in names if name]  # macOS stores accents decomposed.
    stems = [posixpath.splitext(path.rpartition("/")[2])[0] for path in paths]
    if len(set(stems)) == len(names):
        return stems
    depth = shared_folders(paths)
    relative = [path.split("/", depth)[-1] for path in paths]
    return relative if len(set(relative)) == len(names) else None
