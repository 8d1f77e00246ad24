"""An annotation file, recognised by its content."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_vlprobust.data.label_checks import as_name, as_tuple
from pytest_vlprobust.data.readers import base64_tables, llava, refcoco, vqa_v2
from pytest_vlprobust.data.readers.column_names import IMAGE, plain, recognise
from pytest_vlprobust.data.readers.csv_tables import table_rows
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import PlacedRow
from pytest_vlprobust.data.readers.text_decoding import numbered_lines, parse_json, read_text
from pytest_vlprobust.errors import InputError, unknown

_JSON_START = re.compile(r"\s*(\{|\[\s*[{\]])")
_OBJECT_ON_EACH_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\S")
_LABELS_KEYS = ("about", "samples", "templates", "class_names")


def annotation_rows(path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    if base64_tables.holds_images(path):
        return base64_tables.rows_with_images(path, builder)
    text = read_text(path)
    if _OBJECT_ON_EACH_LINE.match(text):
        lines = ((f"line {number}", parse_json(line, path, number)) for number, line in numbered_lines(text))
        return llava.with_questions(lines, path, builder)
    if not _JSON_START.match(text) and path.suffix.lower() not in (".json", ".jsonl"):
        return table_rows(text, path, builder)
    content = parse_json(text, path)
    if isinstance(content, list):
        rows = _numbered(content, "row", path)
        return (refcoco.with_boxes if refcoco.lacks_boxes(content) else llava.with_questions)(rows, path, builder)
    if isinstance(content, dict):
        if "samples" in content:
            return _labels_rows(content, path, builder)
        if "images" in content and "annotations" in content:
            return _coco_rows(content, path)
        if "images" in content:  # Karpathy's splits.
            return _numbered(content["images"], "image", path)
        if any(plain(key) in IMAGE for key in content):  # JSON Lines with one line.
            return llava.with_questions([("line 1", content)], path, builder)
        if content.keys() & vqa_v2.PARTS:
            return vqa_v2.joined_rows(content, path, builder)
    keys = f" Its keys start {list(islice(content, 5))}." if isinstance(content, dict) else ""
    raise InputError(
        f"{path} is JSON in no known layout.{keys} Expected a list of rows that each name an image, or an object with "
        '"samples" or "images". A dets.json of proposals is read when it is beside RefCOCO\'s refs file.'
    )


def _numbered(rows: object, what: str, path: Path) -> Iterator[PlacedRow]:
    if not isinstance(rows, list):
        raise InputError(f"{path}: expected a list with each {what}, but found {type(rows).__name__}.")
    return ((f"{what} {number}", row) for number, row in enumerate(rows, 1))


def _labels_rows(content: dict[str, Any], path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    """Our own layout, in which a key that is not read is likely to be misspelt."""
    builder.reads_by_content = False
    try:
        if stray := [key for key in content if key not in _LABELS_KEYS]:
            raise unknown("key", stray[0], _LABELS_KEYS)
        class_names = as_tuple(content.get("class_names", ()), "class_names")
        builder.class_names = [name for name in map(as_name, class_names) if name]
        if "templates" in content:
            builder.templates = as_tuple(content["templates"], "templates")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for place, row in _numbered(content["samples"], "sample", path):
        yield place, row
        # Where its keys are in error, reading the row says so.
        with suppress(InputError, TypeError, AttributeError):
            for key in sorted(row.keys() - recognise(tuple(row)).read):
                builder.note(f"Left out the unknown key {key!r}", place)


def _coco_rows(content: dict[str, Any], path: Path) -> Iterator[PlacedRow]:
    rows: dict[str, dict[str, Any]] = {}
    place = "its start"
    try:
        for place, image in _numbered(content["images"], "image", path):
            row = rows.setdefault(str(image["id"]), {"image": image["file_name"], "captions": []})
            if row["image"] != image["file_name"]:
                raise InputError(f"{path}, {place}: an earlier image also has the id {image['id']!r}.")
        for place, annotation in _numbered(content["annotations"], "annotation", path):
            if (image_id := str(annotation["image_id"])) not in rows:
                raise InputError(f"{path}, {place}: no image has the id {image_id}.")
            rows[image_id]["captions"].append(annotation["caption"])
    except KeyError, TypeError:
        raise InputError(
            f"{path}, {place}: in a COCO captions file, an image has an 'id' and a 'file_name', "
            "and an annotation has an 'image_id' and a 'caption'."
        ) from None
    return ((f"image id {image_id}", row) for image_id, row in rows.items())
