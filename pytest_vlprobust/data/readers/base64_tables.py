"""VLMEvalKit's TSV: a table that holds its images as base64, or names the row that does."""

import re
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from pytest_vlprobust.data.images import StoredImage, image_stamp
from pytest_vlprobust.data.question_checks import without_point_zero
from pytest_vlprobust.data.readers.column_names import plain, recognise
from pytest_vlprobust.data.readers.csv_tables import table_rows
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import FoundImage, PlacedRow
from pytest_vlprobust.data.readers.text_decoding import check_size, decode
from pytest_vlprobust.errors import InputError

_BYTES_LOOKED_AT = 1 << 20
# How JPEG, PNG, GIF, WebP, BMP and TIFF files start.
_IMAGE = re.compile(
    rb"(?<![\w+/])(?:data:image/\w+;base64,)?((?:/9j/|iVBORw0K|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A)[A-Za-z0-9+/]{60,}+=*)"
)
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")
_STAND_IN = re.compile(r"<base64 (\d+)>\.png")


@dataclass(frozen=True, slots=True)
class Base64Cell(StoredImage):
    file: Path
    line: int
    offset: int
    size: int

    def __str__(self) -> str:
        return f"in line {self.line} of {self.file}"

    def fetch(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return b64decode(file.read(self.size) + b"==")  # Padding may have been left off, and more does no harm.

    def stamp(self) -> object:
        return image_stamp(self.file)


def holds_images(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_BYTES_LOOKED_AT)
    return not _JSON_START.match(start) and bool(_IMAGE.search(start))


def rows_with_images(path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    text, images = _without_images(path)
    rows = list(table_rows(text, path, builder))
    column = next((key for _, row in rows for key, cell in row.items() if _STAND_IN.search(cell or "")), None)
    if column is None or (columns := recognise(tuple(rows[0][1]))).image not in (None, column):
        yield from rows  # Thumbnails, beside the column that names the real images.
        return
    index = next((key for key in rows[0][1] if plain(key) == "index"), None)
    holders = _rows_by_index(rows, index, path) if index else {}
    is_one_split = columns.split and not builder.split and len({row[columns.split] for _, row in rows}) == 1
    lone_split = columns.split if is_one_split else None  # The file is already a choice, as MMBench's "dev" is.
    for place, row in rows:
        holder: Any = holders.get(_as_index(row[column]), row)
        numbers, around = _STAND_IN.findall(holder[column]), _STAND_IN.sub("", holder[column]).strip("[]'\", ")
        if around:
            raise InputError(
                f"{path}, {place}: the image is neither base64 on one line nor the index of a row that holds one. "
                f"The cell has {around[:40]!r}."
            )
        if len(numbers) != 1:
            builder.note(f"Left out rows with {'several images' if numbers else 'no image'}", place)
            continue
        image = images[int(numbers[0])]._replace(name=index and f"{_as_index(holder[index])}.png")
        yield place, {key: cell for key, cell in row.items() if key != lone_split} | {column: image}


def _without_images(path: Path) -> tuple[str, list[FoundImage]]:
    """The text with a short stand-in for each image. The images stay on disk, since they may take gigabytes."""
    kept, images, offset, absolute = bytearray(), list[FoundImage](), 0, path.absolute()
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            end = 0
            for match in _IMAGE.finditer(line):
                kept += line[end : match.start()] + f"<base64 {len(images)}>.png".encode()
                cell = Base64Cell(absolute, number, offset + match.start(1), len(match[1]))
                images.append(FoundImage(cell, None, xxh3_128_hexdigest(match[1])))
                end = match.end()
            kept += line[end:]
            offset += len(line)
            check_size(path, len(kept))
    return decode(bytes(kept), path), images


def _as_index(cell: str) -> str:
    return without_point_zero(cell.strip())


def _rows_by_index(rows: list[PlacedRow], index: str, path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for place, row in rows:
        if not (name := _as_index(row[index])) or found.setdefault(name, row) is not row:
            raise InputError(f"{path}, {place}: each row needs an index of its own, and this has {name!r}.")
    return found
