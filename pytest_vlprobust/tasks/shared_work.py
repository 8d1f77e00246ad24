"""What evaluations of one model on one data set share: within a process, and among the workers of one run."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from pytest_vlprobust.files import atomic_write


@dataclass(frozen=True)
class Exchange:
    """A folder that lasts for one run. It holds tensors and built-in types."""

    folder: Path
    identity: str
    device: torch.device

    def divide[K: Hashable, T](self, jobs: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """Every job's result. A job that another worker is busy with is left until last, and then read."""
        queue = deque((key, False) for key in jobs)
        while queue:
            key, wait = queue.popleft()
            path = self.folder / xxh3_128_hexdigest(ascii((self.identity, key)).encode())
            try:
                claim: AbstractContextManager[object] = FileLock(path.with_suffix(".lock")).acquire(blocking=wait)
            except Timeout:
                queue.append((key, True))
                continue
            except OSError:  # With no room for a lock, each worker does its own work.
                claim = nullcontext()
            with claim:
                result = self._read_or_do(path, jobs[key])
            yield key, result

    def _read_or_do[T](self, path: Path, job: Callable[[], T]) -> T:
        if path.exists():
            return torch.load(path, map_location=self.device, weights_only=True)  # type: ignore[no-any-return]
        result = job()
        # On a full disk, each worker does its own work. Torch reports that as a RuntimeError.
        with suppress(OSError, RuntimeError), atomic_write(path) as file:
            torch.save(result, file)
        return result


@dataclass
class SharedWork:
    """It holds no reference to the model."""

    embeddings: dict[int, Tensor] = field(default_factory=dict)
    tokens: dict[int, Tensor] = field(default_factory=dict)
    tables: dict[Any, Any] = field(default_factory=dict)
    exchange: Exchange | None = None

    def divide[K: Hashable, T](self, jobs: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """Every job's result, in any order. A key must say all that its result depends on."""
        return self.exchange.divide(jobs) if self.exchange else ((key, job()) for key, job in jobs.items())

    def each_once[K: Hashable, T](self, jobs: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, T]]:
        """`divide`, with the results kept."""
        yield from [(key, self.tables[key]) for key in jobs if key in self.tables]
        for key, result in self.divide({key: job for key, job in jobs.items() if key not in self.tables}):
            self.tables[key] = result
            yield key, result

    def once[T](self, key: Hashable, job: Callable[[], T]) -> T:
        return dict(self.each_once({key: job}))[key]
