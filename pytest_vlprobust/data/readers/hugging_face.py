"""Hugging Face data sets and Parquet files, through `datasets`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from pytest_vlprobust.data.images import StoredImage
from pytest_vlprobust.data.readers.archives import cache_folder_for, unpacked
from pytest_vlprobust.data.readers.column_names import Columns, recognise
from pytest_vlprobust.data.readers.column_roles import ROWS_LOOKED_AT, Names
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import NO_AGREED_LABEL, FoundImage, PlacedRow
from pytest_vlprobust.data.readers.text_decoding import refuse_lfs_pointer
from pytest_vlprobust.errors import InputError

SAVED_MARKERS = ("dataset_dict.json", "state.json")
"""One of these is in a folder that `save_to_disk` wrote."""


@dataclass(frozen=True, slots=True)
class TableCell(StoredImage):
    """An image in a memory-mapped table, which is pickled as its path."""

    table: Any = field(repr=False)
    column: str
    index: int
    origin: str

    def __str__(self) -> str:
        return f"in row {self.index + 1} of {self.origin}"

    def fetch(self) -> bytes:
        content: bytes = self.table[self.index][self.column]["bytes"]
        return content


@contextmanager
def _datasets(origin: object) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(f"reading {origin} needs `datasets`. Run: pip install 'pytest-vlprobust[datasets]'") from None
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # The Hub, Arrow and `datasets` share no base class.
        raise InputError(f"{origin} cannot be loaded: {error.__cause__ or error}") from error


def read_parquet(files: Sequence[Path], builder: DatasetBuilder) -> None:
    for file in files:
        refuse_lfs_pointer(file)
    with _datasets(builder.origin) as datasets:
        table = datasets.Dataset.from_parquet([str(file.absolute()) for file in files])
    read_table(table, builder)


def read_hugging_face(name: str, builder: DatasetBuilder, config: str | None = None) -> None:
    """Read a data set on the Hub or in a folder."""
    with _datasets(name) as datasets:
        if any(Path(name, marker).is_file() for marker in SAVED_MARKERS):
            table = datasets.load_from_disk(str(Path(name).absolute()))
        elif (folder := Path(name)).is_dir():
            # Its own cache knows a folder with a card by the folder's name and the card alone.
            with cache_folder_for(folder, filter(Path.is_file, folder.absolute().rglob("*"))) as cache:
                table = datasets.load_dataset(name, config, cache_dir=str(cache))
        else:
            # Naming one split's files would fetch less, but `datasets` could not find that copy again offline.
            table = datasets.load_dataset(name, config)
    read_table(table, builder)


def _choose(splits: list[str], builder: DatasetBuilder) -> str:
    # A set stored as one split may name the real ones in a column.
    if len(splits) == 1 and builder.split != splits[0]:
        return str(splits[0])
    return builder.choose_split(map(str, splits))


def read_table(table: Any, builder: DatasetBuilder) -> None:
    """Read a `datasets.Dataset` or `DatasetDict`."""
    if isinstance(table, dict):
        table = table[_choose(list(table), builder)]
    with _datasets(builder.origin) as datasets:
        table = table.with_format(None)
        for name, feature in table.features.items():
            if isinstance(feature, datasets.Image) or _is_stored_image(feature):
                table = table.cast_column(name, datasets.Image(decode=False))
        names = builder.names_for(list(islice(table, ROWS_LOOKED_AT)), _class_columns(table))
        table = table.select_columns([key for key in table.column_names if names.of(key)])
        table = table.rename_columns({key: names.of(key) for key in table.column_names if names.of(key) != key})
        columns = recognise(tuple(table.column_names))
        if not columns.image:
            raise InputError(f"{builder.origin} has no 'image' column. Its columns are {table.column_names}.")
        table = table.select_columns([*columns.read, *columns.passed_over, *names.classes])
        if columns.split and builder.split_is_chosen and len(table.unique(columns.split)) == 1:
            table = table.remove_columns(columns.split)  # The split "validation" may call its rows "val".
        if "string" not in getattr(table.features[columns.image], "dtype", ""):
            table = table.cast_column(columns.image, datasets.Image(decode=False))
        builder.add(builder.origin, _rows(table, columns, builder), Names({}, names.classes))


def _is_stored_image(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.keys() == {"bytes", "path"}


def _class_columns(table: Any) -> list[str]:
    return [name for name, feature in table.features.items() if hasattr(feature, "names")]


def _local_path(path: str) -> str:
    """`datasets` names a file in an archive as zip://MEMBER::ARCHIVE."""
    member, is_inside, archive = path.removeprefix("zip://").partition("::")
    return str(unpacked(Path(archive)) / member) if is_inside and "://" not in archive else path


def _rows(table: Any, columns: Columns, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    assert columns.image
    class_names = getattr(table.features.get(columns.label), "names", ())
    if not columns.is_entailment:
        builder.class_names = class_names
    images = table.select_columns(columns.image)
    for index, row in enumerate(table):
        if class_names and (number := row[columns.label]) is not None:
            unlabelled = NO_AGREED_LABEL if columns.is_entailment else None
            row[columns.label] = class_names[number] if number >= 0 else unlabelled
        if isinstance(image := row[columns.image], dict):
            row[columns.image] = image["path"] and _local_path(image["path"])
            if image["bytes"] is not None:
                cell = TableCell(images, columns.image, index, str(builder.origin))
                row[columns.image] = FoundImage(cell, image["path"], xxh3_128_hexdigest(image["bytes"]))
        yield f"row {index + 1}", row
