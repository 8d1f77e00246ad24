"""Files that are not on a model hub, downloaded once."""

from collections.abc import Callable
from pathlib import Path
from zipfile import BadZipFile, ZipFile, is_zipfile

import gdown
from filelock import FileLock

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.progress import progress

TIMEOUT_SECONDS = 60.0
RETRIES = 2


def download(url: str, path: Path, *, read: Callable[[Path], object], otherwise: str) -> Path:
    """Fetch `url` to `path`, unless it is there. Of several processes, one fetches and the others wait.

    A transfer that was cut off goes on from there, in this run or a later one.
    `read` raises InputError on a file that is not what was asked for, and such a file is not kept.
    `otherwise` ends the message of any failure: it says how else to get the file.
    """
    if path.exists():
        return path
    unchecked = path.with_name(f".{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                _fetch(url, unchecked, f"downloading {path.name}")
                try:
                    _check(unchecked, read)
                    unchecked.rename(path)
                finally:
                    unchecked.unlink(missing_ok=True)
    except (OSError, ValueError, gdown.DownloadError) as error:
        raise InputError(f"cannot download {url} to {path}: {error}. {otherwise}") from error
    return path


def _fetch(url: str, path: Path, label: str) -> None:
    with progress(label, None, "B") as advance:
        shown = 0

        def show(done: int, total: int | None) -> None:
            nonlocal shown
            advance(done - shown)
            shown = done

        options = {"quiet": True, "use_cookies": False, "resume": True, "retries": RETRIES, "timeout": TIMEOUT_SECONDS}
        gdown.download(url, str(path), progress=show, **options)  # type: ignore[arg-type]


def _check(path: Path, read: Callable[[Path], object]) -> None:
    try:
        read(path)
        # A checkpoint is a zip archive with a checksum for each tensor, which torch itself does not verify.
        if is_zipfile(path):
            with ZipFile(path) as archive:
                if damaged := archive.testzip():
                    raise OSError(f"it was damaged on the way: {damaged} fails its checksum")
    except (InputError, BadZipFile) as error:
        with path.open("rb") as file:
            start = file.read(40)
        raise OSError(f"the server sent something other than that file, starting {start!r}") from error
