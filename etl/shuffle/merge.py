"""Read a range of several runs as one sorted sequence, in memory that does not depend on their length."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.shuffle.codec import page_from_bytes
from etl.shuffle.context import TaskContext
from etl.shuffle.runs import ORDER, PAGE, SPAN, Run, RunFile, page_bytes, page_cuts
from etl.shuffle.staged import read_staged, read_staged_soon
from etl.shuffle.take import RowBuffer
from etl.storage.ahead import prefetched
from etl.storage.arrays import to_numpy
from etl.storage.order import stable_order

# Transforms a page of a run as it is read. It must keep the rows and their sort words.
Finish = Callable[[Run, pa.RecordBatch], pa.RecordBatch]

_WINDOW_PAGES, _MAX_PAGES, _PAGES_AHEAD = 8, 1024, 32
# For each row of a window: its place in the last order and in the new one, and the sort's own arrays.
_SORTING_BYTES = 32


def merging_bytes(file: RunFile) -> int:
    """The memory that a merge needs for a run: a page, a copy of it, some of the next, and the arrays to sort it."""
    page_rows = file.rows * file.largest_page_bytes // file.loaded_bytes
    return 5 * file.largest_page_bytes // 2 + _SORTING_BYTES * page_rows


def read_pages(context: TaskContext, paths: Sequence[str], pages: np.ndarray) -> Iterator[pa.Buffer]:
    """Read each of the `pages` from the file at the same index of `paths`."""

    def span(place: int) -> tuple[str, int, int]:
        return paths[place], int(pages["offset"][place]), int(pages["size_bytes"][place])

    def read(place: int) -> pa.Buffer:
        # Pages come from one run after another, which the system cannot foresee.
        if place + _PAGES_AHEAD < len(pages):
            read_staged_soon(context.staging, *span(place + _PAGES_AHEAD))
        return read_staged(context.staging, *span(place))

    return prefetched(read, range(len(pages)), pages["size_bytes"].tolist(), context.ahead_bytes)


class RowRange(NamedTuple):
    """`rows` rows of the merged sequence, from row `start` on."""

    start: int
    rows: int

    def select(self, spans: np.ndarray) -> tuple[np.ndarray, "RowRange"]:
        """The files or pages that may hold the rows, ordered by first word, and the same range counted among those."""
        by_first, by_last = (np.argsort(spans[end], kind="stable") for end in ("first", "last"))
        # Even if every span that starts before `floor` ended before it too, row `start` would not be among them.
        floor = by_first[np.searchsorted(np.cumsum(spans["rows"][by_first]), self.start, side="right")]
        # The spans that end no later than `ceiling` have enough rows between them.
        ceiling = by_last[np.searchsorted(np.cumsum(spans["rows"][by_last]), self.start + self.rows)]
        # Equal words are ordered by span, so a range within a very common word reads only its own pages.
        index, low, high = np.arange(len(spans)), spans["first"][floor], spans["last"][ceiling]
        before = np.where(index < floor, spans["last"] <= low, spans["last"] < low)
        after = np.where(index > ceiling, spans["first"] >= high, spans["first"] > high)
        return by_first[~(before | after)[by_first]], RowRange(self.start - int(spans["rows"][before].sum()), self.rows)


class WordRange(NamedTuple):
    """The rows whose sort words are from `first` to `last`, inclusive."""

    first: int
    last: int

    def select(self, spans: np.ndarray) -> tuple[np.ndarray, "WordRange"]:
        """As `RowRange.select`."""
        by_first = np.argsort(spans["first"], kind="stable")
        overlaps = (spans["last"] >= np.uint64(self.first)) & (spans["first"] <= np.uint64(self.last))
        return by_first[overlaps[by_first]], self

    def trim(self, page: pa.RecordBatch) -> pa.RecordBatch:
        words = to_numpy(page.column(ORDER))
        return page[words.searchsorted(np.uint64(self.first)) : words.searchsorted(np.uint64(self.last), "right")]


class Merge:
    """The `wanted` rows of the runs, in order. Among rows with equal words, an earlier run's come first."""

    def __init__(
        self, context: TaskContext, runs: Sequence[Run], wanted: RowRange | WordRange, finish: Finish | None = None
    ) -> None:
        self._context, self._runs, self._finish = context, runs, finish
        files = [(number, file) for number, run in enumerate(runs) for file in run.files]
        chosen, wanted = wanted.select(np.array([(file.rows, file.first, file.last) for _, file in files], SPAN))
        files = [files[place] for place in np.sort(chosen)]
        indexes = list(
            prefetched(lambda pair: pair[1].pages(context.staging), files, [0] * len(files), context.ahead_bytes)
        )
        pages = np.concatenate([np.zeros(0, PAGE), *indexes])
        chosen, wanted = wanted.select(pages)
        self._skip = wanted.start if isinstance(wanted, RowRange) else 0
        self._words = wanted if isinstance(wanted, WordRange) else None
        owners = [files[place] for place in np.repeat(np.arange(len(files)), list(map(len, indexes)))[chosen]]
        self._pages, self._owners = pages[chosen], [number for number, _ in owners]
        self._data = read_pages(context, [file.path for _, file in owners], self._pages)
        self._loaded = 0
        largest = page_bytes(context, max((run.total_rows for run in runs), default=0))
        self._window_bytes = max(_WINDOW_PAGES * largest, len(runs) // 4 * page_bytes(context))
        # For each run: the rows that were read, but that rows of an unread page may still precede.
        self._waiting: list[list[tuple[pa.RecordBatch, np.ndarray]]] = [[] for _ in runs]
        self._window: RowBuffer | None = None
        self._order = np.zeros(0, np.int64)

    def take(self, count: int) -> pa.RecordBatch:
        """Copy out the next `count` rows, so that no byte of the batch depends on how the rows were staged."""
        while len(self._order) < count:
            self._advance()
        assert self._window is not None
        indices, self._order = self._order[:count], self._order[count:]
        return self._window.take(indices)

    def pages(self, count: int | None = None) -> Iterator[pa.RecordBatch]:
        """The next `count` rows, in batches the size of a page. Without a `count`, all the rest of a `WordRange`."""
        left = sys.maxsize if count is None else count
        while left:
            while not len(self._order):
                if count is None and self._loaded == len(self._pages):
                    return
                self._advance()
            assert self._window is not None
            ready = self._order[:left]
            for size in np.diff(page_cuts(self._context, self._window, ready), prepend=0, append=len(ready)).tolist():
                yield self.take(size)
            left -= len(ready)

    def close(self) -> None:
        """Make every later `take` fail."""
        self._loaded, self._order = len(self._pages), self._order[:0]

    def _advance(self) -> None:
        if self._loaded == len(self._pages):
            raise RuntimeError("the runs hold fewer rows than were counted")
        sizes = self._pages["loaded_bytes"][self._loaded : self._loaded + _MAX_PAGES]
        count = min(len(sizes), 1 + int(np.cumsum(sizes).searchsorted(self._window_bytes)))
        for number in self._owners[self._loaded : self._loaded + count]:
            run = self._runs[number]
            rows = page_from_bytes(next(self._data), run.schema)
            if self._words:
                rows = self._words.trim(rows)
            if self._finish:
                rows = self._finish(run, rows)
            self._waiting[number].append((rows, to_numpy(rows.column(ORDER))))
        self._loaded += count

        parts = [self._window.take(self._order)] if self._window is not None and len(self._order) else []
        self._window = None
        parts += self._ready_rows()
        if parts:
            self._window = RowBuffer(parts)
            order = stable_order(self._window.column(ORDER))
            self._order, self._skip = order[self._skip :], max(0, self._skip - len(order))

    def _ready_rows(self) -> Iterator[pa.RecordBatch]:
        """Remove and yield, run by run, the waiting rows that precede every unread page."""
        for number, waiting in enumerate(self._waiting):
            while waiting:
                rows, words = waiting[0]
                count = len(words)
                if self._loaded < len(self._pages):
                    # Ties go by run. If all of them waited, a very common word would fill the memory.
                    ties_first = number <= self._owners[self._loaded]
                    count = int(
                        words.searchsorted(self._pages["first"][self._loaded], "right" if ties_first else "left")
                    )
                if count:
                    yield rows.slice(0, count)
                if count < len(words):
                    waiting[0] = rows.slice(count), words[count:]
                    break
                del waiting[0]
