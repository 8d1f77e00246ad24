"""Zip archives, unpacked once into the cache folder and then read as folders."""

import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from pytest_vlprobust.data.readers.text_decoding import refuse_lfs_pointer
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import cache_home

# RuntimeError is for a password or a rare compression.
_DAMAGE = (BadZipFile, RuntimeError, EOFError, UnicodeDecodeError, zlib.error)


def unpacked(archive: Path) -> Path:
    """The folder with what the archive holds now."""
    refuse_lfs_pointer(archive)
    with cache_folder_for(archive, [archive]) as folder:
        if not (folder / "whole").is_dir():
            shutil.rmtree(folder / "part", ignore_errors=True)
            (folder / "part").mkdir()
            _extract(archive, folder / "part")
            (folder / "part").rename(folder / "whole")
    return folder / "whole"


@contextmanager
def cache_folder_for(source: Path, files: Iterable[Path]) -> Iterator[Path]:
    """A folder that is this process's for the while, and stays until the files change."""
    stamps = [(str(file), (each := file.stat()).st_size, each.st_mtime_ns, each.st_ctime_ns) for file in sorted(files)]
    home = cache_home() / "unpacked" / xxh3_64_hexdigest(bytes(source.resolve()))
    folder = home / xxh3_64_hexdigest(ascii(stamps).encode())
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not folder.is_dir():
            shutil.rmtree(home, ignore_errors=True)
            folder.mkdir(parents=True)
        yield folder


def folders_holding(name: str, archive: Path) -> list[Path]:
    """Where a relative path may start, in an archive that is unpacked only if it holds that."""
    members = []
    with suppress(*_DAMAGE), _opened(archive) as content:
        members = [member for member in content.namelist() if f"/{member}".endswith(f"/{name}")]
    return [unpacked(archive) / member.removesuffix(name) for member in members]


def _opened(archive: Path) -> ZipFile:
    return ZipFile(archive, metadata_encoding="utf-8")  # As macOS writes names, without saying so.


def _extract(archive: Path, folder: Path) -> None:
    try:
        with _opened(archive) as content:
            size, room = sum(member.file_size for member in content.infolist()), shutil.disk_usage(folder).free
            if size > room:
                raise InputError(f"{archive} unpacks to {size:,} bytes, and {cache_home()} has {room:,} free.")
            content.extractall(folder)
    except _DAMAGE as error:
        raise InputError(f"{archive} cannot be unpacked: {error}. Restore it, or unpack it yourself.") from None
