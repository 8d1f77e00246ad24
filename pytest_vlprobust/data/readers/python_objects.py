"""Data given in Python: (image, captions) pairs, rows, samples, or a table from `datasets`."""

import reprlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image

from pytest_vlprobust.data.images import StoredImage, as_source, image_digest, open_image
from pytest_vlprobust.data.readers.dataset_builder import IN_MEMORY, DatasetBuilder, Request
from pytest_vlprobust.data.readers.hugging_face import read_table
from pytest_vlprobust.data.readers.labels_from_rows import FoundImage, PlacedRow
from pytest_vlprobust.data.samples import Dataset, Sample
from pytest_vlprobust.errors import InputError

_ONE_FETCH_AT_A_TIME = Lock()  # The user's class may share a file handle.


@dataclass(frozen=True, slots=True)
class SequenceItem(StoredImage):
    """An image that a torch-style data set decodes on request, so that not all are kept in memory."""

    sequence: Any = field(repr=False, compare=False)
    index: int
    digest: str

    def __str__(self) -> str:
        return f"in item {self.index}"

    def fetch(self) -> Image.Image:
        with _ONE_FETCH_AT_A_TIME:
            image = open_image(as_source(self.sequence[self.index][0]))
        if image_digest(image) != self.digest:
            raise InputError("it differs each time that it is read. Take random transforms out of the data set.")
        return image


def read_objects(items: Any, request: Request) -> Dataset:
    builder = DatasetBuilder(None, request._replace(images=request.images or Path.cwd()))
    datasets, pandas = map(sys.modules.get, ("datasets", "pandas"))
    if datasets and isinstance(items, datasets.Dataset | datasets.DatasetDict):
        read_table(items, builder)
    elif pandas and isinstance(items, pandas.DataFrame):
        raise InputError('give a DataFrame as its rows: frame.to_dict("records").')
    elif not isinstance(items, list | tuple | dict) and hasattr(items, "__getitem__") and hasattr(items, "__len__"):
        indices = range(len(items))
        if indices and isinstance(items[0], Sample):
            return read_objects([items[index] for index in indices], request)
        builder.add(IN_MEMORY, _rows((items[index] for index in indices), sequence=items))
    elif isinstance(items, Iterable):
        items = list(items.items() if isinstance(items, dict) else items)
        if not request.split and all(isinstance(item, Sample) for item in items):
            return Dataset(items)
        builder.add(IN_MEMORY, _rows(items))
    else:
        raise InputError(f"data must be a spec, a path or a sequence of (image, captions), not {reprlib.repr(items)}.")
    return builder.dataset(IN_MEMORY)


def _rows(items: Iterable[Any], sequence: Any = None) -> Iterator[PlacedRow]:
    for index, item in enumerate(items):
        try:
            if isinstance(item, dict):
                row = {key: _image(each) if key == "image" or _is_image(each) else each for key, each in item.items()}
            elif isinstance(item, tuple | list) and len(item) == 2:
                captions = item[1].tolist() if isinstance(item[1], np.ndarray) else item[1]
                row = {"image": _image(item[0], sequence, index), "captions": captions}
            else:
                raise InputError(f"expected (image, captions), but found {reprlib.repr(item)}.")
        except InputError as error:
            raise InputError(f"{IN_MEMORY}, item {index}: {error}") from None
        yield f"item {index}", row


def _is_image(value: object) -> bool:
    return isinstance(value, PathLike | Image.Image) or getattr(value, "ndim", 0) == 3


def _image(image: Any, sequence: Any = None, index: int = 0) -> str | FoundImage:
    if isinstance(image, str | PathLike):
        return str(fspath(image))
    source = as_source(image)
    digest = image_digest(source)
    name = getattr(image, "filename", None)
    return FoundImage(
        source if sequence is None else SequenceItem(sequence, index, digest), str(name or "") or None, digest
    )
