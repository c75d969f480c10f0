"""Reading several runs as one sorted sequence, from any row on, in memory that does not depend on their length."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from etl.shuffle.codec import page_from_bytes
from etl.shuffle.context import TaskContext
from etl.shuffle.runs import ORDER, SPAN, Run, RunFile, page_bytes, page_cuts, read_staged
from etl.shuffle.sorting import stable_order
from etl.shuffle.take import RowBuffer
from etl.storage.ahead import fetched_ahead
from etl.storage.arrays import to_numpy

# Makes a page of a run into finished rows, as many as it had.
Finish = Callable[[Run, pa.RecordBatch], pa.RecordBatch]

_WINDOW_PAGES, _MOST_PAGES = 8, 1024
# For each row of a window: its place in the last order and in the new one, and the sort's own arrays.
_SORTING_BYTES = 32


def merging_bytes(file: RunFile) -> int:
    """What a merge holds of a run: a page, a copy of it, some of the next, and what it takes to sort its rows."""
    page_rows = file.rows * file.largest_page_bytes // file.loaded_bytes
    return 5 * file.largest_page_bytes // 2 + _SORTING_BYTES * page_rows


def read_pages(context: TaskContext, paths: Sequence[str], pages: np.ndarray) -> Iterator[pa.Buffer]:
    """The bytes of each page, from the file whose path is at the same place."""

    def read(place: int) -> pa.Buffer:
        return read_staged(context.staging, paths[place], int(pages["offset"][place]), int(pages["size_bytes"][place]))

    return fetched_ahead(read, range(len(pages)), pages["size_bytes"].tolist(), context.ahead_bytes)


def overlapping(spans: np.ndarray, start: int, count: int) -> tuple[np.ndarray, int]:
    """Of sorted stretches with `rows`, a `first` and a `last` word: those that may hold these rows of them all, by
    their first words, and how many of their rows come before."""
    by_first, by_last = (np.argsort(spans[end], kind="stable") for end in ("first", "last"))
    # Even if every stretch that starts below this word lay wholly below it, the row `start` would not.
    floor = spans["first"][by_first[np.searchsorted(np.cumsum(spans["rows"][by_first]), start, side="right")]]
    # The stretches that end by this word have enough rows between them.
    ceiling = spans["last"][by_last[np.searchsorted(np.cumsum(spans["rows"][by_last]), start + count)]]
    passed = spans["last"] < floor
    return by_first[(~passed & (spans["first"] <= ceiling))[by_first]], start - int(spans["rows"][passed].sum())


class Merge:
    """`count` rows of the runs in order, from row `start` on. Of rows with equal words, an earlier run's come first."""

    def __init__(self, context: TaskContext, runs: Sequence[Run], start: int, count: int, finish: Finish) -> None:
        self._context, self._runs, self._finish = context, runs, finish
        every = [(number, file) for number, run in enumerate(runs) for file in run.files]
        chosen, self._skip = overlapping(np.array([(f.rows, f.first, f.last) for _, f in every], SPAN), start, count)
        files = [every[place] for place in np.sort(chosen)]
        indexes = list(
            fetched_ahead(lambda own: own[1].pages(context.staging), files, [0] * len(files), context.ahead_bytes)
        )
        pages = np.concatenate(indexes)
        chosen, self._skip = overlapping(pages, self._skip, count)
        owners = [files[place] for place in np.repeat(np.arange(len(files)), list(map(len, indexes)))[chosen]]
        self._pages, self._owners = pages[chosen], [number for number, _ in owners]
        self._data = read_pages(context, [file.path for _, file in owners], self._pages)
        self._loaded = 0
        largest = page_bytes(context, max(run.total_rows for run in runs))
        self._window_bytes = max(_WINDOW_PAGES * largest, len(runs) // 4 * page_bytes(context))
        # By run: rows that were read, but that an unread page may yet precede.
        self._waiting: list[list[tuple[pa.RecordBatch, np.ndarray]]] = [[] for _ in runs]
        self._window: RowBuffer | None = None
        self._order = np.zeros(0, np.int64)

    def take(self, count: int) -> pa.RecordBatch:
        """The next rows, freshly gathered: no byte of the batch depends on how the rows were staged."""
        while len(self._order) < count:
            self._advance()
        assert self._window is not None
        indices, self._order = self._order[:count], self._order[count:]
        return self._window.take(indices)

    def pages(self, count: int) -> Iterator[pa.RecordBatch]:
        """The next rows, cut into pages for another run."""
        while count:
            while not len(self._order):
                self._advance()
            assert self._window is not None
            ready = self._order[:count]
            for size in np.diff(page_cuts(self._context, self._window, ready), prepend=0, append=len(ready)).tolist():
                yield self.take(size)
            count -= len(ready)

    def close(self) -> None:
        """No more rows can be taken."""
        self._loaded, self._order = len(self._pages), self._order[:0]

    def _advance(self) -> None:
        if self._loaded == len(self._pages):
            raise RuntimeError("the runs hold fewer rows than were counted")
        sizes = self._pages["loaded_bytes"][self._loaded : self._loaded + _MOST_PAGES]
        count = min(len(sizes), 1 + int(np.cumsum(sizes).searchsorted(self._window_bytes)))
        due = range(self._loaded, self._loaded + count)
        for number in self._owners[due.start : due.stop]:
            run = self._runs[number]
            rows = self._finish(run, page_from_bytes(next(self._data), run.schema))
            self._waiting[number].append((rows, to_numpy(rows.column(ORDER))))
        self._loaded = due.stop

        parts = [self._window.take(self._order)] if self._window is not None and len(self._order) else []
        self._window = None
        parts += self._settled(self._pages["first"][self._loaded] if self._loaded < len(self._pages) else None)
        if parts:
            self._window = RowBuffer(parts)
            order = stable_order(self._window.column(ORDER))
            self._order, self._skip = order[self._skip :], max(0, self._skip - len(order))

    def _settled(self, bound: np.uint64 | None) -> Iterator[pa.RecordBatch]:
        """The waiting rows below the bound, run by run."""
        for waiting in self._waiting:
            while waiting:
                rows, words = waiting[0]
                count = len(words) if bound is None else int(words.searchsorted(bound))
                if count:
                    yield rows.slice(0, count)
                if count < len(words):
                    waiting[0] = rows.slice(count), words[count:]
                    break
                del waiting[0]
