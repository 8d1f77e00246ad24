"""Progress of long work: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Lock, Thread
from typing import TextIO

from tqdm import tqdm

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_LINES = 20.0
TICK_SECONDS = 1.0

# The plugin points this past pytest's output capture.
stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)


class _Steps:
    """Those that searches have taken since work was last reported done."""

    count = 0

    def __str__(self) -> str:
        return f"step {self.count} of this batch" if self.count else ""


_steps: ContextVar[_Steps | None] = ContextVar("steps", default=None)


def count_step() -> None:
    """A search does not know how many steps it needs, so they are only counted. Another thread shows the count."""
    if steps := _steps.get():
        steps.count += 1


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function to call with each amount of work done. Quick work prints nothing."""
    out = stream.get() or sys.stderr
    if total == 0:
        yield lambda amount: None
    elif out.isatty():
        options = {"unit": unit, "unit_scale": unit == "B", "leave": False, "delay": QUIET_SECONDS, "miniters": 0}
        with tqdm(desc=label, total=total, file=out, smoothing=0, **options) as bar:

            def draw(amount: int, steps: str) -> None:
                bar.set_postfix_str(steps, refresh=False)
                bar.update(amount)

            with _ticking(draw) as advance:
                yield advance
    else:
        with _ticking(_Lines(label, total, unit, out).advance) as advance:
            yield advance


@contextmanager
def _ticking(update: Callable[[int, str], None]) -> Iterator[Callable[[int], object]]:
    """Also reports no work once a second, since one batch can take minutes."""
    turn, finished, steps = Lock(), Event(), _Steps()

    def advance(amount: int) -> None:
        with turn:
            if amount:
                steps.count = 0
            update(amount, str(steps))

    def tick() -> None:
        while not finished.wait(TICK_SECONDS):
            advance(0)

    ticker = Thread(target=tick, daemon=True)
    ticker.start()
    token = _steps.set(steps)
    try:
        yield advance
    finally:
        _steps.reset(token)
        finished.set()
        ticker.join()


class _Lines:
    def __init__(self, label: str, total: int | None, unit: str, out: TextIO) -> None:
        self.label, self.total, self.unit, self.out = label, total, unit, out
        self.started = self.printed = self.advanced = time.monotonic()
        self.done = 0
        # Under pytest, a line interrupts its row of dots, which then goes on.
        self.start, self.end = ("\n", " ") if stream.get() else ("", "\n")

    def advance(self, amount: int, steps: str) -> None:
        now = time.monotonic()
        if amount:
            self.done, self.advanced = self.done + amount, now
        if now - self.printed < SECONDS_BETWEEN_LINES or self.done == self.total:
            return
        self.printed, line = now, f"{self.label}: {self.unit} {self.done}" + (f" of {self.total}" if self.total else "")
        line += steps and f", {steps}"
        expected = (self.advanced - self.started) * self.total / self.done if self.total and self.done else 0
        if (left := self.started + expected - now) > 0:
            line += f", {tqdm.format_interval(left)} left"
        else:
            line += f", {tqdm.format_interval(now - self.started)} so far"
        print(self.start + line, end=self.end, file=self.out, flush=True)
