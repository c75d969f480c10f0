"""Reading several runs as one sorted sequence, from any row on, in memory that does not depend on their length."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from etl.pipeline.gather import take_rows
from etl.pipeline.job import Job
from etl.pipeline.runs import ORDER, Run, piece_bytes, piece_cuts, read_staged, stable_order
from etl.storage.arrays import to_numpy

# Makes a piece of a run into finished rows, as many as it had.
Finish = Callable[[Run, pa.RecordBatch], pa.RecordBatch]

_WINDOW_PIECES = 8


def read_piece(job: Job, run: Run, path: str, piece: np.void) -> pa.RecordBatch:
    data = read_staged(job.staging, path, int(piece["offset"]), int(piece["size_bytes"]))
    return pa.ipc.read_record_batch(data, run.schema)


class Merge:
    """The rows of the runs in order, from row `start` on. Of rows with equal words, an earlier run's come first."""

    def __init__(self, job: Job, runs: Sequence[Run], start: int, finish: Finish) -> None:
        self._job, self._runs, self._finish = job, runs, finish
        files = [(number, file) for number, run in enumerate(runs) for file in run.files]
        indexes = [file.pieces(job.staging) for _, file in files]
        pieces = np.concatenate(indexes)
        owners = np.repeat(np.arange(len(files)), list(map(len, indexes)))
        order = np.argsort(pieces["first"], kind="stable")
        pieces, owners = pieces[order], owners[order]

        # Even if every piece that starts below this word lay wholly below it, the row `start` would not.
        floor = pieces["first"][np.searchsorted(np.cumsum(pieces["rows"]), start, side="right")]
        needed = pieces["last"] >= floor
        self._skip = start - int(pieces["rows"][~needed].sum())
        self._pieces, self._owners, self._files = pieces[needed], owners[needed], files
        self._loaded = 0
        # By run: rows that were read, but that an unread piece may yet precede.
        self._waiting: list[list[tuple[pa.RecordBatch, np.ndarray]]] = [[] for _ in runs]
        self._window: pa.RecordBatch | None = None
        self._order = np.zeros(0, np.int64)

    def take(self, count: int) -> pa.RecordBatch:
        """The next rows, freshly gathered: no byte of the batch depends on how the rows were staged."""
        while len(self._order) < count:
            self._advance()
        assert self._window is not None
        indices, self._order = self._order[:count], self._order[count:]
        return take_rows(self._window, indices)

    def pieces(self, count: int) -> Iterator[pa.RecordBatch]:
        """The next rows, cut into pieces for another run."""
        while count:
            while not len(self._order):
                self._advance()
            assert self._window is not None
            ready = self._order[:count]
            for size in np.diff(piece_cuts(self._job, self._window, ready), prepend=0, append=len(ready)).tolist():
                yield self.take(size)
            count -= len(ready)

    def _advance(self) -> None:
        if self._loaded == len(self._pieces):
            raise RuntimeError("the runs hold fewer rows than were counted")
        wanted_bytes = piece_bytes(self._job) * max(_WINDOW_PIECES, len(self._runs) // 4)
        while self._loaded < len(self._pieces) and wanted_bytes > 0:
            number, file = self._files[self._owners[self._loaded]]
            piece, run = self._pieces[self._loaded], self._runs[number]
            rows = self._finish(run, read_piece(self._job, run, file.path, piece))
            self._waiting[number].append((rows, to_numpy(rows.column(ORDER))))
            wanted_bytes -= int(piece["size_bytes"])
            self._loaded += 1

        parts = [take_rows(self._window, self._order)] if self._window is not None and len(self._order) else []
        self._window = None
        parts += self._settled(self._pieces["first"][self._loaded] if self._loaded < len(self._pieces) else None)
        if parts:
            self._window = pa.concat_batches(parts)
            order = stable_order(to_numpy(self._window.column(ORDER)))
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
