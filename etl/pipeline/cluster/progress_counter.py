"""The progress of a step, from the reports of its tasks."""

import threading
from collections.abc import Sequence

from etl.progress import Progress


class ProgressCounter:
    """Adds up the tasks' progress. A task's reports come on another thread, and can arrive after its result."""

    def __init__(self, weights: Sequence[int] | None, progress: Progress) -> None:
        self._weights, self._progress = weights, progress
        self._open: dict[int, int] = {}
        self.total = 0
        self._lock = threading.RLock()

    def open(self, number: int) -> None:
        self._open[number] = 0

    def set(self, number: int, done: int) -> None:
        with self._lock:
            if number in self._open:
                gain = max(0, min(done, self.weight(number)) - self._open[number])
                self._open[number] += gain
                self.total += gain
                self._progress.advance(self.total)

    def finish(self, number: int) -> None:
        with self._lock:
            self.set(number, self.weight(number))
            del self._open[number]

    def close(self) -> None:
        with self._lock:
            self._open.clear()

    def weight(self, number: int) -> int:
        return 1 if self._weights is None else self._weights[number]
