"""Text with a row on each line: CSV, TSV and Flickr's two layouts."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from pytest_vlprobust.data.images import has_image_suffix
from pytest_vlprobust.data.readers.column_names import IMAGE, plain, recognise
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import PlacedRow
from pytest_vlprobust.data.readers.text_decoding import numbered_lines
from pytest_vlprobust.errors import InputError

_DELIMITERS = ",\t;|"
_LINES_TO_FIND_A_HEADER = 30
_TOKEN_ROW = re.compile(r"\s*(?P<image>[^\t#]+\.\w+)#\d+(?:\s(?P<caption>.*))?")
_RESULTS_HEADER = ["imagename", "commentnumber", "comment"]
# Flickr30K's results.csv quotes nothing, and one of its rows lacks the second pipe.
_RESULTS_ROW = re.compile(r"(?P<image>[^|]+)\|\s*\d+\s*[|\s](?P<caption>.*)")
# A spreadsheet that saves that file again does quote, straight after the pipe.
_QUOTED_THIRD_CELL = re.compile(r'^[^|\n]*\|[^|\n]*\|"', re.MULTILINE)
# A quotation that is followed by more text, which no writer that quotes its cells would leave.
_QUOTATION_IN_A_CELL = re.compile(r'\t *"[^"\n]*"[^"\t\n]')
_NAME_AND_TEXT = re.compile(r"\s*(?P<image>\S+\.\w+) +(?P<text>.*)")


def table_rows(text: str, path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    lines = list(islice(numbered_lines(text), _LINES_TO_FIND_A_HEADER))
    by_header = ((number, _rows_from(number, line, text, path)) for number, line in lines)
    for start, rows in chain(by_header, _by_content(lines, text, path, builder)):
        if rows:
            for number, _ in takewhile(lambda line: line[0] < start, lines):  # noqa: B023
                builder.note("Left out lines above the table", f"line {number}")
            return rows
    raise InputError(
        f"{path} is in no format that can be read. A table needs a column that names each image's file, and one with "
        f"a text or a label. If the images are elsewhere, give --vlp-images. It starts {text[:80]!r}."
    )


def _by_content(
    lines: list[tuple[int, str]], text: str, path: Path, builder: DatasetBuilder
) -> Iterator[tuple[int, Iterator[PlacedRow]]]:
    """For a header with other names, or none: the first row is the first line that names an image."""
    for at, (_, line) in enumerate(lines):
        # A caption holds a tab less often than a comma.
        for delimiter in sorted(_DELIMITERS, key=lambda each: each == ","):
            cells = _cells(line, delimiter)
            images = (has_image_suffix(cell) or builder.are_images([cell]) for cell in cells if len(cells) > 1)
            if (column := next((place for place, is_image in enumerate(images) if is_image), None)) is None:
                continue
            # Rows above it may name missing images by their ids, and a header has no such number.
            above = [(number, _cells(each, delimiter)) for number, each in reversed(lines[:at])]
            start = lines[at][0]
            for number, names in takewhile(lambda each: len(each[1]) == len(cells), above):  # noqa: B023
                if not _is_like_an_id(names[column], cells[column]):
                    yield number, _delimited_rows(text, path, number, _distinct(names), delimiter)
                start = number
            numbers = [str(place) for place in range(1, len(cells) + 1)]
            yield start, _delimited_rows(text, path, start - 1, numbers, delimiter)
        if (match := _NAME_AND_TEXT.fullmatch(line)) and has_image_suffix(match["image"]):
            rows = _matched_rows(text, path, lines[at][0], _NAME_AND_TEXT, "an image, a space and a text")
            yield lines[at][0], ((place, {"1": row["image"], "2": row["text"]}) for place, row in rows)


def _is_like_an_id(name: str, known: str) -> bool:
    """Whether it is a known id but for its numbers, or a file's name."""
    return (
        has_image_suffix(name)
        or re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", known)
        or bool(re.search(r"\d{5}", name))
    )


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _distinct(names: list[str]) -> list[str]:
    """A column whose name is blank, or taken, goes by its number."""
    return [name if name and name not in names[:at] else str(at + 1) for at, name in enumerate(names)]


def _rows_from(number: int, line: str, text: str, path: Path) -> Iterator[PlacedRow] | None:
    """The rows, if the table starts at this line."""
    if _TOKEN_ROW.fullmatch(line):
        return _matched_rows(text, path, number, _TOKEN_ROW, "IMAGE#NUMBER, a tab and a caption")
    if [plain(name) for name in line.split("|")] == _RESULTS_HEADER and not _QUOTED_THIRD_CELL.search(text):
        return _matched_rows(text, path, number + 1, _RESULTS_ROW, "IMAGE| NUMBER| CAPTION")
    for delimiter in _DELIMITERS:
        if _is_header(header := _cells(line, delimiter), f"{path}, line {number}"):
            return _delimited_rows(text, path, number, header, delimiter)
    return None


def _is_header(names: list[str], place: str) -> bool:
    if not any(plain(name) in IMAGE for name in names):
        return False
    try:
        columns = recognise(tuple(names))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return bool(columns.texts or columns.label or columns.has_questions)


def _matched_rows(text: str, path: Path, first: int, pattern: re.Pattern[str], layout: str) -> Iterator[PlacedRow]:
    for number, line in numbered_lines(text):
        if number < first:
            continue
        if match := pattern.fullmatch(line):
            yield f"line {number}", match.groupdict()
        elif line.strip("| \t"):
            raise InputError(f"{path}, line {number}: expected {layout}, but found {line[:80]!r}.")


def _delimited_rows(text: str, path: Path, header_line: int, header: list[str], delimiter: str) -> Iterator[PlacedRow]:
    lines = islice(StringIO(text), header_line, None)
    is_unquoted = delimiter == "\t" and _QUOTATION_IN_A_CELL.search(text)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    swallowed_row = re.compile(rf"\n.*\.(jpe?g|png|webp){re.escape(delimiter)}", re.IGNORECASE)
    while not header[-1]:
        header.pop()
    width, number = len(header), header_line + 1
    try:
        for cells in reader:
            joined = "".join(cells)
            if "\n" in joined and any(map(swallowed_row.search, cells)):
                raise csv.Error("a quoted cell runs into the next row")
            if joined.strip() and cells != header:  # Joined files repeat the header.
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise csv.Error(f"the row has {len(cells)} cells and the header names {width}")
                yield f"line {number}", dict(zip(header, cells, strict=False))
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. Put a cell that holds {delimiter!r} or a quote in quotes, "
            "and double the quotes inside it."
        ) from None
