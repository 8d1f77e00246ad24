"""RefCOCO, RefCOCO+ and RefCOCOg, whose phrases, boxes and proposals are in three files."""

import pickle
import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, NoReturn

from pytest_vlprobust.data.readers.column_names import BOX
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import PlacedRow
from pytest_vlprobust.data.readers.text_decoding import expecting, parse_json, read_bytes, read_text
from pytest_vlprobust.errors import InputError

REFS_PATTERN = "refs(*).p"


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain data is loaded")


def only_refs_file(folder: Path) -> Path | None:
    files = sorted(folder.glob(REFS_PATTERN))
    if len(files) > 1:
        names = " and ".join(file.name for file in files)
        raise InputError(f"{folder} holds {names}, which split the data differently. Give one of them as the data.")
    return files[0] if files else None


def refs_rows(path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    """The rows of a file such as refs(unc).p."""
    for ref_id, row in _rows_by_ref_id(path, builder).items():
        yield f"ref_id {ref_id}", row


def lacks_boxes(rows: list[Any]) -> bool:
    """Whether these are ALBEF's rows, which point into the refs file."""
    return bool(rows) and isinstance(rows[0], dict) and "ref_id" in rows[0] and not rows[0].keys() & BOX


def with_boxes(rows: Iterable[PlacedRow], path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    # ALBEF keeps data/refcoco+_test.json beside data/refcoco+/.
    folder = path.parent / (match[0] if (match := re.search(r"refcoco[+g]?", path.name)) else "refcoco+")
    refs_file = only_refs_file(folder) or only_refs_file(path.parent)
    if not refs_file:
        raise InputError(
            f"{path} holds no boxes: they are looked up by ref_id. "
            f"Put RefCOCO's refs(unc).p and instances.json in {folder} or beside the file."
        )
    refs = _rows_by_ref_id(refs_file, builder)
    for place, row in rows:
        with expecting(f"{path}, {place}", f"an 'image', a 'text' and a 'ref_id' that is in {refs_file}"):
            ref = refs[row["ref_id"]]
            if not row["image"].endswith(ref["image"]):
                raise InputError(
                    f"{path}, {place}: ref_id {row['ref_id']} is on {ref['image']} in {refs_file}, not on "
                    f"{row['image']}. The two files are from different data sets."
                )
            joined = {**ref, "image": row["image"], "text": row["text"]}
        if not builder.split:
            del joined["split"]  # The file is already a choice: ALBEF's test file holds testA and testB.
        yield place, joined


def _unpickle(path: Path) -> Any:
    content = read_bytes(path)
    try:
        return _PlainDataUnpickler(BytesIO(content), encoding="utf-8").load()  # Python 2 wrote the published files.
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path} cannot be read as RefCOCO's refs: {error}.") from None


def _rows_by_ref_id(path: Path, builder: DatasetBuilder) -> dict[int, dict[str, Any]]:
    refs = _unpickle(path)
    instances_file, dets_file = path.with_name("instances.json"), path.with_name("dets.json")
    if not instances_file.is_file():
        raise InputError(f"{path} holds no boxes. Put RefCOCO's instances.json beside it.")
    with expecting(instances_file, "COCO's images and annotations"):
        instances = parse_json(read_text(instances_file), instances_file)
        names = {image["id"]: image["file_name"] for image in instances["images"]}
        boxes = {annotation["id"]: annotation["bbox"] for annotation in instances["annotations"]}
    with expecting(path, f"a list of refs, each with an 'image_id' and an 'ann_id' that are in {instances_file}"):
        rows = {
            ref["ref_id"]: {
                "image": names[ref["image_id"]],
                "text": [sentence["sent"] for sentence in ref["sentences"]],
                "box": boxes[ref["ann_id"]],
                "split": ref["split"],
            }
            for ref in refs
        }
    if not dets_file.is_file():
        builder.note("Grounding chooses from a grid, since there is no file of proposals", str(dets_file))
        return rows
    with expecting(dets_file, "a list of boxes for each image id"):
        dets = parse_json(read_text(dets_file), dets_file)
        for ref in refs:
            rows[ref["ref_id"]]["proposals"] = dets.get(str(ref["image_id"]))
    return rows
