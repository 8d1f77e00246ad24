"""Which column holds what, where its name does not say: as the user gave it, or as its content shows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

from pytest_vlprobust.data.images import has_image_suffix
from pytest_vlprobust.data.label_checks import ENTAILMENT_LABELS, first_few
from pytest_vlprobust.data.readers.column_names import SPLIT_NAMES, Columns, plain, recognise
from pytest_vlprobust.data.readers.labels_from_rows import FoundImage, Row
from pytest_vlprobust.errors import InputError, unknown

ROLES = (
    *("image", "caption", "label", "hypothesis", "box", "proposals", "group", "split"),
    *("question", "answer", "answers", "options", "hint"),
)
# Where the content leaves a column in doubt, it is taken for what the task reads.
ROLE_READ_BY = {"retrieval": "caption", "classification": "label", "image-search": "group", "vqa": "question"}
ROWS_LOOKED_AT = 200
ADVICE = "Say which column holds what with --vlp-columns (columns= in Python)"
MOST_WORDS_IN_A_CLASS = 2
LEAST_WITH_ONE_CLASS = 0.8
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# Roboflow's column for the images that have no class.
_NO_CLASS = "Unlabeled"
_PREFIXES = ("label_", "class_", "category_", "target_")
# Chinese, Japanese and Thai put no spaces between words, so about two of their letters count as one.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|[^\W\d]+(?:[-']\w+)*")
_SEVERAL_FIELDS = re.compile(r"\d+ ")
_NO_LANGUAGE = re.compile(r"\S*(://|[/\\@])\S*|\S*\d\S*\d\S*")


def parse_roles(given: str | Mapping[str, str]) -> dict[str, str]:
    """Column names by role, from a mapping or from `image=photo,caption=description`."""
    if isinstance(given, str):
        pairs = [part.partition("=") for part in re.split(r",(?=\s*\w+\s*=)", given)]
        if not all(name.strip() for *_, name in pairs) or len({role.strip() for role, *_ in pairs}) < len(pairs):
            raise InputError(
                f"cannot read the columns {given!r}. Name each role once: image=photo,caption=description."
            )
        given = {role.strip(): name.strip() for role, _, name in pairs}
    if stray := [role for role in given if role not in ROLES]:
        raise unknown("role of a column", stray[0], ROLES)
    return {role: str(name) for role, name in given.items()}


@dataclass(frozen=True)
class Names:
    """Gives a row's keys the names that we read."""

    renamed: Mapping[str, str | None]
    """None for a key that is left out."""
    classes: tuple[str, ...] = ()
    """The keys that each hold 0 or 1 for one class."""

    def of(self, key: str) -> str | None:
        return key if key in self.classes else self.renamed.get(key, key)

    def apply(self, row: Row) -> Row:
        if not self.renamed and not self.classes:
            return row
        named = {name: value for key, value in row.items() if key not in self.classes and (name := self.of(key))}
        return named | {"label": self._class_of(row)} if self.classes else named

    @property
    def class_names(self) -> list[str]:
        return list(self._name_of_class.values())

    @cached_property
    def _name_of_class(self) -> dict[str, str]:
        keys = [key for key in self.classes if key != _NO_CLASS]
        # pandas puts the name of the column that it spread out in front of each.
        prefix = next((each for each in _PREFIXES if all(str(key).startswith(each) for key in keys)), "")
        return {key: str(key).removeprefix(prefix) for key in keys}

    def _class_of(self, row: Row) -> str | None:
        if stray := [key for key in self.classes if _flag(row.get(key)) is None]:
            raise InputError(f"the class column {stray[0]!r} must hold 0 or 1, and holds {row.get(stray[0])!r}.")
        marked = [name for key, name in self._name_of_class.items() if _flag(row[key])]
        if len(marked) > 1:
            raise InputError(f"this image is both {marked[0]!r} and {marked[1]!r}. Classification takes one class.")
        return marked[0] if marked else None


def name_columns(
    rows: Sequence[Row],
    given: Mapping[str, str],
    wanted: str | None,
    are_images: Callable[[Sequence[str]], bool],
    class_columns: Sequence[str] = (),
) -> Names:
    """From a table's first rows, and the role that is `wanted` most.

    `are_images` says whether names with no extension are those of image files.
    """
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = {key: [row[key] for row in rows if _is_filled(row.get(key))] for key in keys}
    renamed = _as_given(keys, given)
    if "image" not in given and (image := _image_column(cells, renamed, are_images)):
        renamed = _as_given(keys, {**given, "image": image})
    known = recognise(tuple(name for key in keys if (name := renamed.get(key, key))))
    # Another task may have a column of this name for something else, such as a count.
    if known.questions and wanted != "question" and not any(map(_lists_objects, cells.get(known.questions, ()))):
        renamed[known.questions], known = None, replace(known, questions=None)
    if known.has_questions or (wanted == "group" and known.group):
        return Names(renamed)
    if asked := _question_columns({key: cells[key] for key in keys if key not in renamed}, known, wanted):
        return Names(renamed | asked)
    if wanted == "question" and (known.question or known.answer):
        lacking = "answer" if known.question else "question"
        raise InputError(f"the table has no {lacking!r} among its columns {keys}. {ADVICE}, as in {lacking}=NAME.")
    unread = {key: values for key, values in cells.items() if values and key not in renamed and key not in known.read}
    has_labels = known.label or known.hypotheses or known.phrases
    flags = tuple(
        key for key in cells if key != known.image and not renamed.get(key) and _is_flag_column(key, cells[key])
    )
    if len(flags) > 1 and not given.keys() & {"caption", "label", "hypothesis"}:
        others = {key: values for key, values in unread.items() if key not in flags}
        texts, labels = _texts_and_labels(others, "label", class_columns)
        has_texts = bool(texts or set(known.texts) - set(flags))
        # A class may be called "label" or "text", but a label of 0 or 1 beside one other flag is a label.
        is_labelled = (
            labels
            or known.hypotheses
            or known.phrases
            or (known.label and (known.label not in flags or len(flags) == 2))
        )
        if not is_labelled and (not has_texts or wanted == "label"):
            return _one_column_for_each_class(rows, flags, keys, renamed)
    wants_text = not known.texts and (wanted == "caption" or not has_labels)
    wants_label = not has_labels and (wanted == "label" or not known.texts)
    if wants_text or wants_label:
        texts, labels = _texts_and_labels(unread, wanted, class_columns)
        if wants_text and (wanted != "label" or not labels):
            renamed |= _the_one(texts, "caption")
        if wants_label and (wanted == "label" or not texts):
            renamed |= _the_one(labels, "label")
    elif known.label and not known.texts and {*map(str, cells.get(known.label, [""]))} <= {*ENTAILMENT_LABELS, "-"}:
        renamed |= _the_one(_texts_and_labels(unread, "caption", ())[0], "hypothesis")
    return Names(renamed)


def _question_columns(cells: Mapping[str, list[Any]], known: Columns, wanted: str | None) -> dict[str, str | None]:
    """POPE calls its questions `text` and its answers `label`, which elsewhere are a caption and a class."""
    has_ids = "questionid" in map(plain, cells)
    if wanted != "question" and not has_ids:
        return {}
    text = next((key for key in known.texts if plain(key) == "text" and key in cells), None)
    label = known.label if known.label in cells else None
    is_yes_or_no = label and {str(each).strip().casefold() for each in cells[label]} <= {"yes", "no"}
    if text and label and (has_ids or is_yes_or_no) and not (known.question or known.answer):
        return {text: "question", label: "answer"}
    if known.question and label:
        return {label: "answer"}
    return {text: "question"} if text and known.answer else {}


def _one_column_for_each_class(
    rows: Sequence[Row], flags: tuple[str, ...], keys: Sequence[str], renamed: Mapping[str, str | None]
) -> Names:
    if sum(sum(bool(_flag(row.get(key))) for key in flags) == 1 for row in rows) < LEAST_WITH_ONE_CLASS * len(rows):
        raise InputError(
            f"the columns {first_few(flags)} hold 0 and 1, but many rows mark none of them or several, and "
            f"classification takes one class. {ADVICE}."
        )
    if nameless := [key for key in flags if key == str(keys.index(key) + 1)]:
        raise InputError(f"column {nameless[0]} marks a class, and needs a name of its own in a header.")
    return Names(renamed, flags)


def _as_given(keys: Sequence[str], given: Mapping[str, str]) -> dict[str, str | None]:
    """Other columns that would be read in a given role are left out."""
    renamed: dict[str, str | None] = {}
    for role, name in given.items():
        matches = [key for key in keys if key == name] or [key for key in keys if plain(key) == plain(name)]
        if not matches:
            raise unknown(f"{role} column", name, map(str, keys))
        if renamed.get(matches[0]):
            raise InputError(f"the column {name!r} is given two roles.")
        rivals = [key for key in keys if not renamed.get(key) and _role(key) == _role(role)]
        renamed |= {**dict.fromkeys(rivals), matches[0]: role}
    return renamed


def _role(key: str) -> str | None:
    columns = recognise((key,))
    return "caption" if columns.texts else next((role for role in ROLES if getattr(columns, role, None)), None)


def _image_column(
    cells: Mapping[str, list[Any]], renamed: Mapping[str, object], are_images: Callable[[Sequence[str]], bool]
) -> str | None:
    """None where the column's name already says so."""
    cells = {key: values for key, values in cells.items() if values and key not in renamed}
    named = recognise(tuple(cells)).image
    found = [key for key, values in cells.items() if all(map(_is_an_image, values))]
    if named and (named in found or not found or are_images(_names(cells[named]))):
        return None
    found = found or [key for key, values in cells.items() if are_images(_names(values))]
    return next(iter(_the_one(found, "image")), None)


def _names(values: Sequence[object]) -> list[str]:
    return [str(each) for each in values if isinstance(each, str | int)]


def _is_an_image(value: object) -> bool:
    if isinstance(value, str):
        return has_image_suffix(value.strip()) and "://" not in value
    return isinstance(value, FoundImage) or (isinstance(value, dict) and value.keys() == {"bytes", "path"})


def _texts_and_labels(
    cells: Mapping[str, list[Any]], wanted: str | None, class_columns: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Captions are sentences, and classes are short names that recur. The wanted role settles what lies between."""
    texts, labels, unsure = [], [key for key in cells if key in class_columns], []
    cells = {key: values for key, values in cells.items() if not {*map(str, values)} <= SPLIT_NAMES}
    for key, values in cells.items():
        strings = [str(text) for each in values for text in (each if isinstance(each, list) else [each])]
        recurs = 2 * len(set(strings)) <= len(strings)
        words = sum(len(_WORD.findall(text)) for text in strings if not _NO_LANGUAGE.fullmatch(text))
        if key in class_columns or any(isinstance(each, dict | FoundImage) for each in values):
            continue
        # One value throughout is a licence or a source, unless the table is sorted by its only other column.
        if len(strings) > 2 and len(set(strings)) == 1 and len(cells) > 1:
            continue
        if words > (MOST_WORDS_IN_A_CLASS + recurs) * len(strings):
            texts.append(key)
        elif recurs and (2 * words > len(strings) or len(cells) == 1) and not all(map(_SEVERAL_FIELDS.match, strings)):
            labels.append(key)
        elif 2 * words > len(strings):
            unsure.append(key)
    if unsure and not texts and not labels and wanted not in ("caption", "label"):
        raise InputError(f"the column {unsure[0]!r} may hold captions or classes. {ADVICE}, as in label={unsure[0]}.")
    return texts or unsure * (wanted == "caption"), labels or unsure * (wanted == "label")


def _the_one(keys: Sequence[str], role: str) -> dict[str, str | None]:
    if len(keys) > 1:
        raise InputError(f"the {role} may be in {' or '.join(map(repr, keys))}. {ADVICE}, as in {role}={keys[0]}.")
    return dict.fromkeys(keys, role)


def _lists_objects(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(each, dict) for each in value)


def _is_filled(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and not value.strip())


def _is_flag_column(key: str, values: Sequence[object]) -> bool:
    """A stray value does not hide the column, and is an error at its row."""
    flags = sum(_flag(each) is not None for each in values)
    return bool(values) and flags >= 0.75 * len(values) and not re.search(r"(\b|_)id$|^$", str(key))


def _flag(value: object) -> bool | None:
    return _FLAGS.get(str(value).strip().casefold()) if isinstance(value, str | Real) else None
