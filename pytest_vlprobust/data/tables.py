"""Text with a row on each line: CSV, TSV and Flickr's two layouts."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path

from pytest_vlprobust.data.collector import Collector
from pytest_vlprobust.data.columns import BOX, IMAGE, plain, recognise
from pytest_vlprobust.data.rows import PlacedRow
from pytest_vlprobust.data.text_files import numbered_lines
from pytest_vlprobust.errors import InputError

_DELIMITERS = ",\t;|"
_LINES_TO_FIND_A_HEADER = 30
_TOKEN_ROW = re.compile(r"\s*(?P<image>[^\t#]+\.\w+)#\d+(?:\s(?P<caption>.*))?")
_RESULTS_HEADER = ["imagename", "commentnumber", "comment"]
# Flickr30K's results.csv quotes nothing, and one of its rows lacks the second pipe.
_RESULTS_ROW = re.compile(r"(?P<image>[^|]+)\|\s*\d+\s*[|\s](?P<caption>.*)")
# A spreadsheet that saves that file again does quote, straight after the pipe.
_QUOTED_THIRD_CELL = re.compile(r'^[^|\n]*\|[^|\n]*\|"', re.MULTILINE)
_LIST_OF_TEXTS = re.compile(r"""\[\s*(['"].*['"]\s*)?]""", re.DOTALL)


def table_rows(text: str, path: Path, collector: Collector) -> Iterator[PlacedRow]:
    titles: list[int] = []
    for number, line in islice(numbered_lines(text), _LINES_TO_FIND_A_HEADER):
        if rows := _rows_from(number, line, text, path):
            for title in titles:
                collector.note("Left out lines above the table", f"line {title}")
            return rows
        titles.append(number)
    raise InputError(
        f"{path} is in no format that can be read. A table needs a header with an image column (such as image, "
        f"file_name or filepath) and a text or label column (such as caption, text or title). It starts {text[:80]!r}."
    )


def _rows_from(number: int, line: str, text: str, path: Path) -> Iterator[PlacedRow] | None:
    """The rows, if the table starts at this line."""
    if _TOKEN_ROW.fullmatch(line):
        return _matched_rows(text, path, number, _TOKEN_ROW, "IMAGE#NUMBER, a tab and a caption")
    if [plain(name) for name in line.split("|")] == _RESULTS_HEADER and not _QUOTED_THIRD_CELL.search(text):
        return _matched_rows(text, path, number + 1, _RESULTS_ROW, "IMAGE| NUMBER| CAPTION")
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            header = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if _is_header(header, f"{path}, line {number}"):
                return _delimited_rows(text, path, number, header, delimiter)
    return None


def _is_header(names: list[str], place: str) -> bool:
    if not any(plain(name) in IMAGE for name in names):
        return False
    try:
        columns = recognise(tuple(names))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return bool(columns.texts or columns.label)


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
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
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
                row = dict(zip(header, cells, strict=False))
                yield f"line {number}", {key: _cell(key, cell) for key, cell in row.items()} if "[" in joined else row
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. Put a cell that holds {delimiter!r} or a quote in quotes, "
            "and double the quotes inside it."
        ) from None


def _cell(column: str, cell: str) -> object:
    """pandas saves a list of captions, or a box, in one cell as Python prints it. Other tools save JSON."""
    if plain(column) in (*BOX, "proposals") or _LIST_OF_TEXTS.fullmatch(cell.strip()):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell
