"""Rows in, one data set out: the split, the merging of rows and the ids are the same for every format."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from pytest_vlprobust.data.images import has_image_suffix
from pytest_vlprobust.data.label_checks import first_few
from pytest_vlprobust.data.readers import side_files
from pytest_vlprobust.data.readers.column_names import Columns, recognise
from pytest_vlprobust.data.readers.column_roles import ADVICE, ROLE_READ_BY, ROWS_LOOKED_AT, Names, name_columns
from pytest_vlprobust.data.readers.image_paths import is_file, locate, shared_folders
from pytest_vlprobust.data.readers.labels_from_rows import FoundImage, Labels, PlacedRow, Row, image_name, image_path
from pytest_vlprobust.data.samples import DEFAULT_TEMPLATES, Dataset, Sample
from pytest_vlprobust.errors import InputError

DEFAULT_SPLIT = "test"
IN_MEMORY = "data"
# Flickr8k's caption file describes this image, which its archive of photos does not hold.
_NEVER_PUBLISHED = "2258277193_586949ec62.jpg.1"


class Request(NamedTuple):
    """How the user asked for the data to be read."""

    task: str | None
    images: Path | None
    split: str | None
    columns: Mapping[str, str]


class DatasetBuilder:
    """Gathers what a reader finds at `origin`, which is None for data in memory."""

    def __init__(self, origin: Path | None, request: Request) -> None:
        self.origin = origin or Path(IN_MEMORY)
        task, self.images, self.split, self._roles = request
        self.wanted_role = ROLE_READ_BY.get(str(task))
        self.folders = [origin if origin.is_dir() else origin.parent] if origin and origin.exists() else []
        """Those that were read, innermost first. Files that describe the data are in them or just above."""
        self.split_is_chosen = False
        """Whether the reader has picked the split's own files, so that rows need not name it."""
        self.reads_by_content = True
        """Whether a column with an unknown name may be read for what it holds."""
        self.class_names: Sequence[str] = ()
        self.templates: Sequence[str] | None = None
        self._labels: defaultdict[object, Labels] = defaultdict(Labels)
        self._found: dict[object, FoundImage] = {}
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

    def are_images(self, names: Sequence[str]) -> bool:
        """Whether most of these are the names of image files, where those are looked for."""
        paths = [image_path(name) for name in names if name.strip() and "://" not in name]
        paths = [path for path in paths if has_image_suffix(path)]
        return 2 * sum(map(is_file, locate(paths, self.origin, self.images))) > len(names)

    def names_for(self, rows: Sequence[object], class_columns: Sequence[str] = ()) -> Names:
        """How to read the keys of a table that starts with these rows."""
        dicts = [row for row in rows if isinstance(row, dict)]
        if not dicts or not (self.reads_by_content or self._roles):
            return Names({})
        names = name_columns(dicts, self._roles, self.wanted_role, self.are_images, class_columns)
        for key in names.classes:
            self.note("Took each column of 0 and 1 for a class", str(key))
        for key, role in names.renamed.items():
            if role and role not in self._roles:
                self.note("Told from their content which columns hold what", f"{role}={key}")
        return names

    def add(self, file: object, rows: Iterable[PlacedRow], names: Names | None = None) -> None:
        rows, all_columns = iter(rows), dict[tuple[str, ...], Columns]()
        first = list(islice(rows, ROWS_LOOKED_AT))
        try:
            names = names or self.names_for([row for _, row in first])
        except InputError as error:
            raise InputError(f"{file}, {first[0][0]}: {error}") from None
        self.class_names = names.class_names or self.class_names
        half_questions = []
        for self._place, row in chain(first, rows):
            try:
                if not isinstance(row, dict):
                    raise InputError('expected a row such as {"image": "a.jpg", "caption": "A dog."}.')
                row = names.apply(row)
                if (columns := all_columns.get(keys := tuple(row))) is None:
                    columns = all_columns[keys] = recognise(keys)
                    if bool(columns.question) != bool(columns.answer):
                        half_questions.append(self._place)
                    for key in columns.passed_over:
                        self.note(f"Took the text from {columns.texts[0]!r} and left out other columns", repr(key))
                if not columns.split or self._is_wanted(row[columns.split]):
                    self._labels[self._key(row, columns)].add(row, columns, self.note)
            except InputError as error:
                raise InputError(f"{file}, {self._place}: {error}") from None
        if half_questions and any(columns.asks for columns in all_columns.values()):
            raise InputError(f"{file}, {half_questions[0]}: this row needs a question and an answer, as others have.")

    def dataset(self, name: str) -> Dataset:
        self._keep_listed_images()
        self._account_for_splits()
        if not any(self._labels.values()):
            raise InputError(
                f"{self.origin} holds no captions, class labels, groups, hypotheses, phrases with boxes or questions "
                f"with answers. {' '.join([*self._written_notes(), ADVICE])}."
            )
        self._follow_side_files()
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
            samples.append(
                Sample(id_, image.source, *texts, tuple(labels.proposals), labels.group, tuple(labels.questions))
            )
        if ids:
            samples.sort(key=lambda sample: sample.id)  # A folder has no order of its own.
        try:
            return Dataset(
                samples,
                name,
                tuple(self.class_names),
                tuple(DEFAULT_TEMPLATES if self.templates is None else self.templates),
                self._written_notes(),
            )
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None

    def _written_notes(self) -> tuple[str, ...]:
        return tuple(f"{what}: {first_few(places)}." for what, places in self._notes.items())

    def _follow_side_files(self) -> None:
        labels = {*self.class_names, *(each.label for each in self._labels.values() if each.label)}
        if not labels:
            return
        if self.templates is None and (found := side_files.templates(self.folders)):
            self.templates = found.content
            self.note("Took the prompts from a file", found.source)
        if self.reads_by_content and (named := side_files.class_names(labels, self.folders)):
            self.class_names = [named.content.get(label, label) for label in self.class_names]
            for each in self._labels.values():
                each.label = each.label and named.content.get(each.label, each.label)
            self.note("Took the names of the classes from elsewhere", named.source)
            for name in [name for name, count in Counter(named.content.values()).items() if count > 1]:
                self.note("Joined classes that have the same name", name)

    def _keep_listed_images(self) -> None:
        if not self.split or self._rows_by_split or self.split_is_chosen:
            return
        file = side_files.split_list(self.split, self.folders)
        if file and file != self.origin.absolute():
            name_of = {key: str(self._found[key].name if key in self._found else key) for key in self._labels}
            kept, absent = side_files.listed_in(file, name_of.values())
            self.note(
                f"Read only the images that {file.name} lists", f"{len(kept):,} of {len(set(name_of.values())):,}"
            )
            for line in absent:
                self.note(f"Lines of {file.name} that name no image of the data", line)
            for key in [key for key, name in name_of.items() if name not in kept]:
                del self._labels[key]
            self.split_is_chosen = True

    def _key(self, row: Row, columns: Columns) -> object:
        image = row[columns.image] if columns.image else None
        if not isinstance(image, FoundImage):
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
                self._found[name] = FoundImage(path, path.as_posix(), name)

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
