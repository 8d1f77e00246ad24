"""What one row says about its image. Every format is turned into rows, so this is the one place that reads labels."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from pytest_vlprobust.data.images import ImageSource
from pytest_vlprobust.data.label_checks import (
    Box,
    as_box,
    as_entailment_label,
    as_group,
    as_name,
    as_text,
    as_tuple,
    on_one_line,
)
from pytest_vlprobust.data.readers.column_names import Columns, plain, recognise
from pytest_vlprobust.data.readers.printed_lists import printed_numbers, printed_texts
from pytest_vlprobust.data.readers.questions_from_rows import Note, question_in
from pytest_vlprobust.data.samples import Claim, Phrase, Question
from pytest_vlprobust.errors import InputError

Row = Mapping[str, Any]
PlacedRow = tuple[str, Any]
"""Where a row is, such as "line 7", and the row."""

NO_AGREED_LABEL = "-"
_NOT_PART_OF_THE_NAME = {
    "captionid": re.compile(r"#\d+$"),  # SNLI adds the number of the caption.
    "imgid": re.compile(r"(?<=_\d{12})_\d+$"),  # MiniGPT's RefCOCO adds the number of the object.
}


class FoundImage(NamedTuple):
    """An image that its reader has already found. Rows with one key show the same image."""

    source: ImageSource
    name: str | None
    key: object


def image_name(row: Row, columns: Columns) -> str:
    """The path that the row gives, with forward slashes."""
    value = row[columns.image] if columns.image else None
    name = value if isinstance(value, str) else as_text(str(value) if isinstance(value, int) else value or "")
    if not name.strip():
        raise InputError(
            f"the row names no image. It needs an 'image' or 'file_name', and has {list(row)}. "
            "If it is in another column, name that with --vlp-columns=image=NAME."
        )
    return image_path(name, as_text(row[columns.folder] or "") if columns.folder else "", columns.image)


@lru_cache(maxsize=1024)  # Most rows repeat the image of a row just before.
def image_path(name: str, folder: str = "", column: str | None = None) -> str:
    name, folder = as_text(name).strip().replace("\\", "/"), folder.strip().replace("\\", "/")
    if "://" in name:
        raise InputError(f"image {name!r} is an address. Download the images, and give their paths.")
    if extra := _NOT_PART_OF_THE_NAME.get(plain(column)):
        name = extra.sub("", name)
    if folder:
        name = folder if folder.endswith(name) else f"{folder}/{name}"
    name = posixpath.normpath(name)
    return name if "." in name.rpartition("/")[2] else f"{name}.jpg"  # Flickr30K's ids stand for JPEG files.


@dataclass(slots=True)
class Labels:
    """All that the rows so far have said about one image."""

    captions: list[str] = field(default_factory=list)
    hypotheses: list[Claim] = field(default_factory=list)
    phrases: list[Phrase] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    proposals: dict[Box, None] = field(default_factory=dict)
    label: str | None = None
    group: str | None = None

    def __bool__(self) -> bool:
        return bool(self.captions or self.hypotheses or self.phrases or self.questions or self.label or self.group)

    def add(self, row: Row, columns: Columns, note: Note) -> None:
        has_labels = columns.label or columns.hypotheses or columns.phrases or columns.group or columns.has_questions
        if columns.is_entailment:
            self._add_hypothesis(row, columns, note)
        elif columns.box:
            self._add_phrase(row, columns, note)
        elif columns.texts:
            self.captions += _texts(row, columns, note)
        elif not has_labels and len(row) > len(columns.read):
            note("Rows in which no key names a text or a label")
        if columns.label and not columns.is_entailment:
            self.label = _only(self.label, _one_class(row[columns.label]), "label")
        if columns.group:
            self.group = _only(self.group, as_group(row[columns.group]), "group")
        if columns.hypotheses:
            for inner in _inner_rows(row[columns.hypotheses], "hypotheses"):
                self._add_hypothesis(inner, recognise(tuple(inner)), note)
        if columns.phrases:
            for inner in _inner_rows(row[columns.phrases], "phrases"):
                self._add_phrase(inner, recognise(tuple(inner)), note)
        if columns.asks and (question := question_in(row, columns, note)):
            self.questions.append(question)
        if columns.questions:
            for inner in _inner_rows(row[columns.questions], "questions"):
                self._add_listed_question(inner, note)
        if columns.proposals:
            proposals = _numbers(row[columns.proposals])
            self.proposals |= dict.fromkeys(map(as_box, as_tuple(proposals or (), "proposals")))

    def _add_hypothesis(self, row: Row, columns: Columns, note: Note) -> None:
        if not columns.label or not columns.texts:
            raise InputError(f"a hypothesis needs a text and a 'label', and this one has {list(row)}.")
        label = str(row[columns.label]).strip().casefold()
        if label == NO_AGREED_LABEL:
            note("Left out hypotheses with no agreed label ('-')")
            return
        label = as_entailment_label(label)
        self.hypotheses += [Claim(text, label) for text in _texts(row, columns, note)]

    def _add_phrase(self, row: Row, columns: Columns, note: Note) -> None:
        if not columns.box or not columns.texts:
            raise InputError(f"a phrase needs a 'text' and a 'box', and this one has {list(row)}.")
        box = as_box(_numbers(row[columns.box]))
        self.phrases += [Phrase(text, box) for text in _texts(row, columns, note)]

    def _add_listed_question(self, listed: Row, note: Note) -> None:
        row = {"question" if plain(key) == "text" else key: value for key, value in listed.items()}
        if not (columns := recognise(tuple(row))).asks:
            raise InputError(f"a question needs a 'text' and 'answers', and this one has {list(listed)}.")
        for key in sorted(row.keys() - columns.read):
            note(f"Left out the unknown key {key!r} of a question")
        if question := question_in(row, columns, note):
            self.questions.append(question)


def _one_class(value: object) -> str | None:
    names = printed_texts(value) if isinstance(value, str) else value
    if isinstance(names, list) and len(names) > 1:
        raise InputError(f"this image is both {names[0]!r} and {names[1]!r}. Classification takes one class.")
    return as_name(next(iter(names), None) if isinstance(names, list) else value)


def _numbers(value: object) -> object:
    return printed_numbers(value) if isinstance(value, str) else value


def _inner_rows(value: object, what: str) -> tuple[Row, ...]:
    rows = as_tuple(value or (), what)
    if not all(isinstance(row, dict) for row in rows):
        raise InputError(f'{what} must be a list of objects, each with a "text".')
    return rows


def _only(known: str | None, new: str | None, what: str) -> str | None:
    if known and new and new != known:
        raise InputError(f"this image has the {what} {new!r} here, and {known!r} in an earlier row. Keep one.")
    return known or new


def _texts(row: Row, columns: Columns, note: Note) -> list[str]:
    texts = []
    for key in columns.texts:
        value = row[key]
        value = (
            printed_texts(value) if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
        )
        if key == "txt" and isinstance(value, str):  # The content of a .txt file, with a caption on each line.
            value = [line for line in value.split("\n") if line.strip()]
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, dict):  # Karpathy's sentences hold the text beside its tokens.
                inner = recognise(tuple(item))
                if not inner.texts:
                    raise InputError(f"a caption needs a 'raw' or a 'text', and this one has {list(item)}.")
                texts += _texts(item, inner, note)
            elif item is not None and (text := on_one_line(item)):
                texts.append(text)
            else:
                note("Left out blank texts")
    return texts
