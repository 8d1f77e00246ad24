"""VQAv2, and sets in its layout such as OK-VQA, whose questions and answers are in two files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import PlacedRow
from pytest_vlprobust.data.readers.text_decoding import expecting, parse_json, read_text
from pytest_vlprobust.errors import InputError

PARTS = ("questions", "annotations")
_DIFFERS_IN_A_PAIR = re.compile("OpenEnded_|questions|annotations", re.IGNORECASE)
_COCO_PART = re.compile(r"(train|val|test)201[45]")


def joined_rows(content: dict[str, Any], path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    """The file that was named says which questions are read, so either may be cut down."""
    named, other = PARTS if "questions" in content else reversed(PARTS)
    other_path = path if other in content else _other_file(path, other)
    entries = {
        named: _by_question_id(content, named, path),
        other: _by_question_id(parse_json(read_text(other_path), other_path), other, other_path),
    }
    if missing := [id_ for id_ in entries[named] if id_ not in entries[other]]:
        raise InputError(
            f"{other_path} lacks {len(missing):,} of the questions in {path.name}, such as question_id {missing[0]}. "
            "The two files must be from one data set."
        )
    if unused := len(entries[other]) - len(entries[named]):
        builder.note(f"Left out {other} that {path.name} does not list", f"{unused:,}")
    part = _COCO_PART.search(f"{content.get('data_subtype')} {path.name}")
    prefix = f"COCO_{part[0]}_" if part else ""  # COCO's names have had none since 2017.
    for id_ in entries[named]:
        question, annotation, place = entries["questions"][id_], entries["annotations"][id_], f"question_id {id_}"
        with expecting(f"{path}, {place}", "an 'image_id' and a 'question', and 'answers' in its annotation"):
            image_id = question["image_id"]
            row = {"question": question["question"], "answers": annotation["answers"]}
        if annotation.get("image_id", image_id) != image_id:
            raise InputError(f"{path}, {place}: {other_path.name} has it on another image. Are they from one data set?")
        yield place, {"image": f"{prefix}{image_id!s:0>12}.jpg", **row}


def _other_file(path: Path, part: str) -> Path:
    """Beside this one, or in the folder for its part beside this one's."""
    home, shared_name = path.absolute().parent, _DIFFERS_IN_A_PAIR.sub("", path.name)
    for folder in (home, home.parent / part.title(), home.parent / part):
        for file in sorted(folder.glob("*.json")):
            if part in file.name.lower() and _DIFFERS_IN_A_PAIR.sub("", file.name) == shared_name:
                return file
    raise InputError(
        f"{path} is one of VQA's two files, and its {part} file is not beside it. Their names differ as "
        "v2_OpenEnded_mscoco_val2014_questions.json and v2_mscoco_val2014_annotations.json do. "
        "The test splits have no published answers."
    )


def _by_question_id(content: Any, part: str, path: Path) -> dict[object, dict[str, Any]]:
    with expecting(path, f"VQA's list of {part}, each with a 'question_id'"):
        entries = {entry["question_id"]: entry for entry in content[part]}
    if len(entries) < len(content[part]):
        repeated = next(entry["question_id"] for entry in content[part] if entries[entry["question_id"]] is not entry)
        raise InputError(f"{path} has question_id {repeated} twice. Keep one.")
    return entries
