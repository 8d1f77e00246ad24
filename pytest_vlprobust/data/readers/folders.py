"""A folder, recognised by what it holds."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_vlprobust.data.images import IMAGE_SUFFIXES
from pytest_vlprobust.data.label_checks import first_few
from pytest_vlprobust.data.readers import exports, refcoco
from pytest_vlprobust.data.readers.column_names import SPLIT_NAMES
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.hugging_face import SAVED_MARKERS, read_hugging_face
from pytest_vlprobust.data.readers.json_and_table_files import annotation_rows
from pytest_vlprobust.data.readers.labels_from_rows import FoundImage, PlacedRow
from pytest_vlprobust.data.readers.text_decoding import read_text
from pytest_vlprobust.data.readers.webdataset_shards import read_shards
from pytest_vlprobust.errors import InputError

_ANNOTATION_FILES = ("labels.json", "metadata.jsonl", "metadata.csv", "captions.txt", "_classes.csv")
_FILES_FOR_DATASETS = (*SAVED_MARKERS, "metadata.parquet")
# A data set card's front matter may say which files make each split.
_CARD_WITH_SPLITS = re.compile(r"---\n(?:(?!---).*\n)*?\s*data_files:")


def read_folder(folder: Path, builder: DatasetBuilder) -> None:
    builder.folders.insert(0, folder)
    subfolders = _subfolders(folder)
    annotations = [folder / name for name in _ANNOTATION_FILES if (folder / name).is_file()]
    if len(annotations) > 1:
        raise InputError(f"{folder} holds {' and '.join(file.name for file in annotations)}. Give one as the data.")
    if _is_for_datasets(folder) or (not annotations and _is_zipped(folder)):
        read_hugging_face(str(folder), builder)
    elif annotations:
        builder.origin = annotations[0]
        builder.add(annotations[0], annotation_rows(annotations[0], builder))
    elif refs := refcoco.only_refs_file(folder):
        builder.add(refs, refcoco.refs_rows(refs, builder))
    elif not builder.split_is_chosen and _are_splits(subfolders, builder.split):
        read_folder(folder / builder.choose_split(subfolders), builder)
    elif inner := _lone_subfolder(folder):
        read_folder(inner, builder)
    else:
        _read_files(folder, subfolders, builder)


def manifest_in(folder: Path) -> Path | None:
    """Where an export's manifest would be. A folder with annotations of its own is read by those."""
    while inner := _lone_subfolder(folder):
        folder = inner
    return None if any((folder / name).is_file() for name in _ANNOTATION_FILES) else folder / exports.MANIFEST


def _subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))


def _lone_subfolder(folder: Path) -> Path | None:
    """As an archive of one folder unpacks."""
    if any(map(_may_be_data, folder.iterdir())):
        return None
    subfolders = _subfolders(folder)
    return folder / subfolders[0] if len(subfolders) == 1 else None


def _is_for_datasets(folder: Path) -> bool:
    """Whether the folder holds something that only Hugging Face's own reader follows."""
    if any((folder / name).is_file() for name in _FILES_FOR_DATASETS):
        return not (folder / "labels.json").is_file()
    card = folder / "README.md"
    if not (card.is_file() and _CARD_WITH_SPLITS.match(card.read_text(encoding="utf-8-sig", errors="replace"))):
        return False
    # It reads neither a caption beside each image, nor a table at the top that leaves the splits nothing to choose.
    has_table = any((folder / name).is_file() for name in _ANNOTATION_FILES)
    return not has_table and not any(file.suffix == ".txt" for file in _walk(folder))


def _is_zipped(folder: Path) -> bool:
    return any(folder.glob("*.zip")) and not any(file.suffix.lower() in IMAGE_SUFFIXES for file in _walk(folder))


def _may_be_data(path: Path) -> bool:
    return path.is_file() and _is_visible(path.name) and path.stem.upper() not in ("README", "LICENSE")


def _are_splits(subfolders: list[str], split: str | None) -> bool:
    # "train" alone may be a class, beside "bus" and "car".
    known = SPLIT_NAMES.intersection(subfolders)
    return split in subfolders or len(known) > 1 or len(known) == len(subfolders) == 1


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, subfolders, names in os.walk(folder, onerror=fail, followlinks=True):
        subfolders[:] = filter(_is_visible, subfolders)
        yield from (Path(parent, name) for name in names if _is_visible(name))


def _read_files(folder: Path, subfolders: list[str], builder: DatasetBuilder) -> None:
    files = sorted(_walk(folder))
    if manifest := next(filter(exports.is_manifest, files), None):
        raise InputError(
            f"{folder} has an export in {manifest.parent}, whose images would be taken for part of the data. "
            "Give that folder as the data, or move it out."
        )
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    caption_files = {image: text for image in images if (text := texts.get(image.with_suffix("")))}
    if shards := [file for file in files if file.suffix == ".tar"]:
        if not caption_files and len(shards) >= len(images):
            return read_shards(shards, builder)
    elif not caption_files and any(file.suffix == ".parquet" for file in files):
        return read_hugging_face(str(folder), builder)
    classes = {image.relative_to(folder).parts[0] for image in images}.intersection(subfolders)
    has_classes = len(classes) > 1 and (not caption_files or builder.wanted_role in ("label", "group"))
    if not images or not (caption_files or has_classes):
        others = [str(file.relative_to(folder)) for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
        raise InputError(
            f"{folder} holds no data set. Expected one of {', '.join(_ANNOTATION_FILES)}, a .txt beside each image, "
            f"a folder of images for each class, or .tar or .parquet files. It has {len(images):,} images"
            + (f", and {first_few(others)}: if one is an annotation file, give it as the data." if others else ".")
        )
    if has_classes:
        builder.class_names = [name for name in subfolders if name in classes or not any(_walk(folder / name))]
    for file in sorted({*files} - {*images, *caption_files.values()}):
        builder.note("Left out files that are neither an image nor an image's .txt", str(file.relative_to(folder)))
    return builder.add(folder, (_row(image, folder, caption_files.get(image), has_classes) for image in images))


def _row(image: Path, folder: Path, caption_file: Path | None, has_classes: bool) -> PlacedRow:
    relative = image.relative_to(folder)
    label = relative.parts[0] if has_classes and len(relative.parts) > 1 else None
    found = FoundImage(image.absolute(), relative.as_posix(), relative)
    return str(relative), {"image": found, "txt": read_text(caption_file) if caption_file else "", "label": label}
