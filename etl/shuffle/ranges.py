"""Read runs one range of sort words after another, holding at most a page of each run between two ranges."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from etl.shuffle.codec import page_from_bytes
from etl.shuffle.context import TaskContext
from etl.shuffle.merge import WordRange, read_pages
from etl.shuffle.runs import ORDER, PAGE, Run
from etl.shuffle.take import RowBuffer
from etl.storage.ahead import prefetched
from etl.storage.arrays import to_numpy
from etl.storage.order import stable_order

ALL_WORDS = WordRange(0, (1 << 64) - 1)


class RangeReader:
    """The rows of the runs that lie in `words`. Unlike `Merge`, it leaves the sorting to the caller."""

    def __init__(self, context: TaskContext, runs: Sequence[Run], words: WordRange = ALL_WORDS) -> None:
        self._context, self._runs, self._words = context, runs, words
        files = [(number, file) for number, run in enumerate(runs) for file in run.files]
        self._files = [
            (number, file) for number, file in files if file.last >= words.first and file.first <= words.last
        ]
        sizes = [0] * len(self._files)
        indexes = list(prefetched(lambda pair: pair[1].pages(context.staging), self._files, sizes, context.ahead_bytes))
        pages = np.concatenate([np.zeros(0, PAGE), *indexes])
        wanted = np.sort(words.select(pages)[0])
        self.pages = pages[wanted]
        """The index of the pages that overlap `words`, run by run."""
        self._owners = np.repeat(np.arange(len(indexes)), [len(index) for index in indexes])[wanted]
        self._unread = np.ones(len(wanted), np.bool_)
        self._held: dict[int, tuple[pa.RecordBatch, np.ndarray]] = {}

    def through(self, word: int) -> Iterator[pa.RecordBatch]:
        """Stream the rows up to `word` that no earlier call gave: run by run, and so in input order for each word.

        The stream must be read to its end before the next call.
        """
        if word < 0:
            return
        last = np.uint64(word)
        due = np.flatnonzero(self._unread & (self.pages["first"] <= last))
        self._unread[due] = False
        data = read_pages(self._context, [self._files[owner][1].path for owner in self._owners[due]], self.pages[due])
        for page in sorted([*self._held, *due.tolist()]):
            if page not in self._held:
                run = self._runs[self._files[self._owners[page]][0]]
                rows = self._words.trim(page_from_bytes(next(data), run.schema))
                self._held[page] = rows, to_numpy(rows.column(ORDER))
            rows, words = self._held.pop(page)
            if (count := int(words.searchsorted(last, "right"))) < len(words):
                self._held[page] = rows.slice(count), words[count:]
            if count:
                yield rows.slice(0, count)


def in_word_order(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Sort what `RangeReader.through` gave. The list is emptied, so that each batch is freed once it is copied."""
    rows = RowBuffer(batches)
    return rows.take(stable_order(rows.column(ORDER)))
