"""Annotation files as text and as JSON, with errors that name the file and the line."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_vlprobust.data import size_limits
from pytest_vlprobust.data.images import LFS_ADVICE, LFS_POINTER
from pytest_vlprobust.errors import InputError


def check_size(file: object, size: int) -> None:
    if size > size_limits.MAX_ANNOTATION_BYTES:
        raise InputError(
            f"{file} has {size:,} bytes, over the limit of {size_limits.MAX_ANNOTATION_BYTES:,} for annotations. "
            "Keep only the rows to test on."
        )


def read_bytes(path: Path) -> bytes:
    check_size(path, path.stat().st_size)
    refuse_lfs_pointer(path)
    return path.read_bytes()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
            raise InputError(f"{path} {LFS_ADVICE}")


def decode(content: bytes, file: object) -> str:
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_text(path: Path) -> str:
    return decode(read_bytes(path), path)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. `splitlines` would also break at characters that a caption may hold."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def parse_json(text: str, file: object, first_line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{file}, {place}: this is not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}, in the JSON from line {first_line}: {error}") from None


@contextmanager
def expecting(place: object, layout: str) -> Iterator[None]:
    """For reading parsed content that should have this layout."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{place}: expected {layout} ({type(error).__name__}: {error}).") from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        values = [value for name, value in pairs if name == key]
        raise ValueError(f"an object has the key {key!r} twice, with {values!r:.200}. Keep one, or make a list.")
    return content


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
