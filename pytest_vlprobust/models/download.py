"""Files that are not on a model hub, downloaded once."""

from collections.abc import Callable
from glob import escape
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.request import urlopen

from filelock import FileLock

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import atomic_write
from pytest_vlprobust.progress import progress

TIMEOUT_SECONDS = 60.0
_CHUNK_BYTES = 1 << 20


def download(url: str, path: Path, *, read: Callable[[Path], object], otherwise: str) -> Path:
    """Fetch `url` to `path`, unless it is there. Of several processes, one fetches and the others wait.

    `read` raises InputError on a file that is not what was asked for, and such a file is not kept.
    `otherwise` ends the message of any failure: it says how else to get the file.
    """
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                for left_by_a_killed_run in path.parent.glob(f".{escape(path.name)}.*.part"):
                    left_by_a_killed_run.unlink()
                with atomic_write(path) as file:
                    _copy(url, file, f"downloading {path.name}")
                    _check(Path(file.name), read)
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"cannot download {url} to {path}: {error}. {otherwise}") from error
    return path


def _copy(url: str, file: BinaryIO, label: str) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        size = int(response.headers.get("Content-Length", 0))
        with progress(label, size or None, "B") as advance:
            while chunk := response.read(_CHUNK_BYTES):
                advance(file.write(chunk))
    if file.tell() < size:
        raise OSError(f"it was cut off after {file.tell():,} of {size:,} bytes")
    file.flush()


def _check(path: Path, read: Callable[[Path], object]) -> None:
    try:
        read(path)
    except InputError as error:
        with path.open("rb") as file:
            start = file.read(40)
        raise OSError(f"the server sent something other than that file, starting {start!r}") from error
