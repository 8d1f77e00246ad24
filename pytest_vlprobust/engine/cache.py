"""Crafted inputs on disk, for resume and reuse. An entry holds witnesses and never a score."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from pytest_vlprobust.engine.crafting import Chunk, Crafted
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.files import atomic_write
from pytest_vlprobust.tasks.contest import Case, QueryId

SUFFIX = ".crafted.npz"
DEFAULT_GIGABYTES = 5


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder, self.failure = Path(folder), ""
        limit = os.environ.get("VLPROBUST_CACHE_GB", DEFAULT_GIGABYTES)
        try:
            self._most_bytes = float(limit) * 1e9
        except ValueError:
            raise InputError(f"VLPROBUST_CACHE_GB={limit} is not a number.") from None
        self._bytes_held: float | None = None

    @contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Keep other processes from crafting the same chunk at the same time."""
        with ExitStack() as stack:
            with suppress(OSError):  # A folder that cannot be written is reported by `put`.
                stack.enter_context(FileLock(self.folder / "locks" / key[:3]))
            yield

    def get(self, key: str) -> Chunk | None:
        """None if the entry is missing or damaged, which the archive's checksums show."""
        path = self.folder / (key + SUFFIX)
        try:
            with np.load(io.BytesIO(path.read_bytes())) as entry:
                about, images = json.loads(entry["about"].item()), entry["images"]
            cases = [Case(sample, tuple(texts), tuple(slots)) for sample, texts, slots in about["cases"]]
            crafted = [
                Crafted(cases[case], image, 0.0, stage, tuple(QueryId(*each) for each in queries))
                for (case, stage, queries), image in zip(about["crafted"], images, strict=True)
            ]
        except OSError, EOFError, BadZipFile, KeyError, NotImplementedError, RuntimeError, ValueError:
            return None
        with suppress(OSError):
            path.touch()
        return Chunk(crafted) if about["key"] == key else None

    def put(self, key: str, chunk: Chunk) -> None:
        # An image with many captions has as many witnesses, nearly all with the same texts.
        cases: dict[Case, int] = {}
        rows = [(cases.setdefault(each.case, len(cases)), each.stage, each.queries) for each in chunk.crafted]
        about = {"key": key, "cases": list(cases), "crafted": rows}
        try:
            with atomic_write(self.folder / (key + SUFFIX)) as file:
                np.savez(file, about=json.dumps(about), images=np.array([each.image for each in chunk.crafted]))
                size = file.tell()
            self._trim(size)
        except OSError as error:
            self.failure = f"crafted inputs were not cached in {self.folder}: {error.strerror}"

    def _trim(self, added: int) -> None:
        """Drop the entries that were used longest ago. The folder is listed only when it may be too full."""
        if self._bytes_held is not None and self._bytes_held + added <= self._most_bytes:
            self._bytes_held += added
            return
        entries = []
        for path in self.folder.glob(f"*{SUFFIX}*"):
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        self._bytes_held = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if self._bytes_held > self._most_bytes:
                path.unlink(missing_ok=True)
                self._bytes_held -= size
