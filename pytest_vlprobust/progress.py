"""Progress of long work: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from tqdm import tqdm

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_LINES = 20.0

# The plugin points this past pytest's output capture.
stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each amount of work done. Quick work prints nothing."""
    out = stream.get() or sys.stderr
    if out.isatty():
        with tqdm(
            desc=label, total=total, unit=unit, unit_scale=unit == "B", file=out, leave=False, delay=QUIET_SECONDS
        ) as bar:
            yield bar.update
        return

    started = printed = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if now - printed >= SECONDS_BETWEEN_LINES and done != total:
            printed = now
            left = f" of {total}, {tqdm.format_interval((now - started) * (total / done - 1))} left" if total else ""
            print(f"\n{label}: {unit} {done}{left}", end=" ", file=out, flush=True)

    yield advance
