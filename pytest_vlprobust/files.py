"""Where we keep files, and how we write them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from platformdirs import user_cache_path

# Names the temporary folder through which the workers of one run share their work.
EXCHANGE_VARIABLE = "VLPROBUST_EXCHANGE"


def cache_home() -> Path:
    """The folder for downloaded checkpoints and crafted inputs."""
    return Path(os.environ.get("VLPROBUST_HOME") or user_cache_path("pytest-vlprobust"))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash or a full disk leaves the old content or the new, never a part."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex}.part")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
