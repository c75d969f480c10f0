"""The interface through which a build reports progress. The terminal and Prefect each implement it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

FIRST_NOTE_S, _LONGEST_PAUSE_S = 3.0, 30.0

_files_found: ContextVar[list[int] | None] = ContextVar("files_found", default=None)


class Progress:
    """Shows nothing. Subclasses override what they can show."""

    def begin(self, step: str, total: int, unit: str) -> None:
        """A step starts, with `total` of `unit` to do."""

    def advance(self, done: int) -> None:
        """`done` units of the current step are finished in all. `advance` may be called from another thread."""

    def end(self) -> None:
        """The current step is over."""

    def note(self, text: str) -> None:
        """Show a message to the user now."""


class LineProgress(Progress):
    """Plain lines for logs: one when a step starts, and one every few seconds while it lasts."""

    def __init__(self, write: Callable[[str], object], interval_s: float = 5.0) -> None:
        self._write = write
        self.interval_s = interval_s

    def note(self, text: str) -> None:
        self._write(text)

    def begin(self, step: str, total: int, unit: str) -> None:
        self._step, self._total, self._unit, self._shown_at = step, total, unit, time.monotonic()
        self.note(f"{step}: {total:,} {unit.removesuffix('s') if total == 1 else unit}")

    def advance(self, done: int) -> None:
        if time.monotonic() - self._shown_at >= self.interval_s:
            self._shown_at = time.monotonic()
            self.note(f"{self._step}: {done:,} of {self._total:,} {self._unit} ({done / max(self._total, 1):.0%})")


@contextmanager
def ongoing(progress: Progress, work: str, after_s: float = 0) -> Iterator[None]:
    """For work of unknown length in this process: if it lasts, say now and then that it goes on."""
    started, ended, files = time.monotonic(), threading.Event(), [0]

    def keep_noting() -> None:
        pause_s = max(FIRST_NOTE_S, after_s)
        while not ended.wait(pause_s):
            found = f", {files[0]:,} files so far" if files[0] > 1 else ""
            progress.note(f"{work} ({time.monotonic() - started:.0f} s{found})")
            pause_s = max(min(2 * pause_s, _LONGEST_PAUSE_S), after_s)

    token, thread = _files_found.set(files), threading.Thread(target=keep_noting, name="etl-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        _files_found.reset(token)
        ended.set()
        thread.join()


def count_files(count: int) -> None:
    """Add to the files that `ongoing` says have been found."""
    if files := _files_found.get():
        files[0] += count
