"""The interface through which a build reports progress. The terminal and Prefect each implement it."""

import time
from collections.abc import Callable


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
