"""Runs: sorted rows staged in the store. The shuffle is an external merge sort of them.

A run file is a sequence of pieces, each an Arrow IPC message of about a megabyte, and then an index of them.
"""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from etl.errors import StoreError
from etl.pipeline.gather import take_rows
from etl.pipeline.job import Job
from etl.pipeline.keys import groups_of
from etl.pipeline.sizes import fixed_bytes, variable_bytes
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.store import Draft, Store

# Columns staged beside the features: the word that orders a row, where it came from, and its variable bytes.
ORDER, ORIGIN, BYTES = "__order", "__origin", "__bytes"

PIECE = np.dtype([("offset", "<i8"), ("size_bytes", "<i8"), ("rows", "<i8"), ("first", "<u8"), ("last", "<u8")])
_PIECE_BYTES = 1 << 20
# Beyond this, a longer run saves little and sorts more slowly.
_RUN_BYTES = 256 << 20


@dataclass(frozen=True)
class RunFile:
    path: str
    index_offset: int
    largest_piece_bytes: int

    def pieces(self, staging: Store) -> np.ndarray:
        return np.frombuffer(read_staged(staging, self.path, self.index_offset), PIECE)


@dataclass(frozen=True)
class Run:
    files: tuple[RunFile, ...]
    """In order: each continues where the one before ends."""
    schema: pa.Schema
    rows: Counter[int]
    """By group."""
    variable_bytes: Counter[int]
    number: int | None = None
    """Its place among the prepared runs, by which its id maps are found. None once its rows are finished."""
    dictionaries: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    """The offset, size and entries of each vocabulary's values and counts, which are in the run's one file."""

    @property
    def total_rows(self) -> int:
        return sum(self.rows.values())

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        """Finished runs that follow one another in order, as one."""
        files = tuple(file for run in runs for file in run.files)
        return cls(files, runs[0].schema, total(run.rows for run in runs), total(run.variable_bytes for run in runs))


def total(counters: Iterable[Counter[int]]) -> Counter[int]:
    summed = Counter[int]()
    for counter in counters:
        summed.update(counter)
    return summed


def piece_bytes(job: Job) -> int:
    return min(_PIECE_BYTES, job.task_bytes // 256)


def read_staged(staging: Store, path: str, start: int = 0, size_bytes: int | None = None) -> pa.Buffer:
    try:
        data = staging.read(path, start, None if size_bytes is None else start + size_bytes)
    except FileNotFoundError:
        raise StoreError(
            f"{staging.place(path)}: a staged file is gone. Every worker must reach the same output folder, "
            "and nothing may clear it during a build."
        ) from None
    if size_bytes is not None and len(data) != size_bytes:
        raise StoreError(f"{staging.place(path)}: a staged file is cut off.")
    return pa.py_buffer(data)


def staged_rows(arrays: Mapping[str, pa.Array], order: np.ndarray, origins: np.ndarray | None = None) -> pa.RecordBatch:
    columns = {**arrays, ORDER: to_arrow(order)}
    if origins is not None:
        columns[ORIGIN] = to_arrow(origins)
    if (sizes := variable_bytes(arrays.values())) is not None:
        columns[BYTES] = to_arrow(sizes)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def stable_order(words: np.ndarray) -> np.ndarray:
    """A stable argsort. NumPy's unstable one is several times faster, and as good unless two words are equal."""
    order = np.argsort(words)
    ordered = words[order]
    return np.argsort(words, kind="stable") if (ordered[1:] == ordered[:-1]).any() else order


class Stager:
    """Holds rows until they fill their share of memory, then writes them as a sorted run."""

    def __init__(self, job: Job, *, share: float = 1.0) -> None:
        self._job = job
        self._budget_bytes = int(job.task_bytes * share)
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, rows: pa.RecordBatch) -> None:
        if rows.num_rows:
            self._held.append(rows)
            # The sort takes three words a row.
            self._held_bytes += rows.get_total_buffer_size() + 12 * rows.num_rows

    def is_full(self, other_bytes: int = 0) -> bool:
        # Joining the rows doubles them for a moment, and freed memory is never reused perfectly.
        return self._held_bytes >= _RUN_BYTES or 2.5 * (self._held_bytes + other_bytes) >= self._budget_bytes

    def flush(self, dictionaries: Iterable[pa.RecordBatch] = ()) -> Run:
        with self._job.staging.draft("runs") as draft:
            spans = [(*_append(draft, dictionary), dictionary.num_rows) for dictionary in dictionaries]
            rows = self._take_rows()
            order = stable_order(to_numpy(rows.column(ORDER)))
            run = _write(draft, (take_rows(rows, part) for part in np.split(order, piece_cuts(self._job, rows, order))))
        return replace(run, dictionaries=np.array(spans, np.int64).reshape(-1, 3))

    def _take_rows(self) -> pa.RecordBatch:
        """All rows as one batch, joined a column at a time so that each is freed as it is copied."""
        schema = self._held[0].schema
        columns = [[rows.column(i) for rows in self._held] for i in range(len(schema))]
        self._held, self._held_bytes = [], 0
        return pa.RecordBatch.from_arrays([pa.concat_arrays(columns.pop(0)) for _ in schema], schema=schema)


def piece_cuts(job: Job, rows: pa.RecordBatch, order: np.ndarray) -> np.ndarray:
    """Where to cut the rows, taken in this order, into pieces."""
    width, target = fixed_bytes(rows.schema.types), piece_bytes(job)
    if BYTES not in rows.schema.names:
        count = -(-len(order) // max(1, target // width))
        return np.arange(1, count) * len(order) // count
    ends = np.cumsum(to_numpy(rows.column(BYTES))[order] + width)
    return 1 + np.flatnonzero(np.diff(ends // target))


def write_sorted(job: Job, pieces: Iterator[pa.RecordBatch]) -> Run:
    """A run of pieces that are in order already."""
    with job.staging.draft("runs") as draft:
        return _write(draft, pieces)


def _write(draft: Draft, pieces: Iterator[pa.RecordBatch]) -> Run:
    index = []
    rows, sizes = Counter[int](), Counter[int]()
    for piece in pieces:
        words = to_numpy(piece.column(ORDER))
        index.append((*_append(draft, piece), piece.num_rows, words[0], words[-1]))
        groups = groups_of(words)
        starts = np.concatenate([[0], 1 + np.flatnonzero(groups[1:] != groups[:-1])])
        present = groups[starts].tolist()
        rows.update(dict(zip(present, np.diff(starts, append=len(words)).tolist(), strict=True)))
        if BYTES in piece.schema.names:
            sizes.update(
                dict(zip(present, np.add.reduceat(to_numpy(piece.column(BYTES)), starts).tolist(), strict=True))
            )
    table = np.array(index, PIECE)
    # A name of its own for every attempt: a retried task cannot disturb a file that is being read.
    file = RunFile(f"runs/{uuid.uuid4().hex}", draft.size_bytes, int(table["size_bytes"].max()))
    draft.write(table.tobytes())
    draft.publish(file.path, durable=False)
    return Run((file,), piece.schema, rows, sizes)


def _append(draft: Draft, batch: pa.RecordBatch) -> tuple[int, int]:
    offset = draft.size_bytes
    draft.write(batch.serialize())
    return offset, draft.size_bytes - offset
