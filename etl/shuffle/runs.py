"""Runs: sorted rows staged in the store. The shuffle is an external merge sort of them.

A run file is a sequence of pages, each of a few megabytes at most, and then an index of them.
"""

import uuid
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import PlainSerializer, PlainValidator

from etl.shuffle.codec import page_to_bytes
from etl.shuffle.context import TaskContext
from etl.shuffle.keys import groups_of
from etl.shuffle.sizes import fixed_bytes, variable_bytes
from etl.shuffle.staged import read_staged
from etl.shuffle.take import RowBuffer
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.draft import Draft
from etl.storage.order import stable_order
from etl.storage.records import FileRef, schema_from_text, schema_to_text
from etl.storage.store import Store

T = TypeVar("T")

# Columns staged beside the data: a row's sort word, its place in the source, and its variable bytes.
ORDER, ORIGIN, BYTES = "__order", "__origin", "__bytes"
# How many of those bytes are not in the run, but in a file of large values.
LARGE_BYTES = "__large_bytes"

# Raise this whenever the format of staged files changes, so that no build resumes from another release's files.
STAGING_FORMAT = 6

SPAN = np.dtype([("rows", "<i8"), ("first", "<u8"), ("last", "<u8")])
PAGE = np.dtype([("offset", "<i8"), ("size_bytes", "<i8"), ("loaded_bytes", "<i8"), *SPAN.descr])
# A request to a bucket takes long and is paid for, so pages are larger there.
_PAGE_BYTES, _REMOTE_PAGE_BYTES = 2 << 20, 8 << 20
# Beyond this, a longer run saves little and sorts more slowly.
_RUN_BYTES = 256 << 20
# Touching fresh memory costs more than merging this many runs does, so a small sort has shorter ones.
_FEW_RUNS, _SHORT_RUN_BYTES = 20, 48 << 20
_REMOVED_AT_ONCE = 1 << 12

Schema = Annotated[pa.Schema, PlainValidator(schema_from_text), PlainSerializer(schema_to_text)]


class RunFile(FileRef):
    index_offset: int
    # The size of the file's pages in memory.
    loaded_bytes: int
    largest_page_bytes: int
    rows: int
    # The sort words of the first and last rows.
    first: int
    last: int

    def pages(self, staging: Store) -> np.ndarray:
        return np.frombuffer(
            read_staged(staging, self.path, self.index_offset, self.size_bytes - self.index_offset), PAGE
        )


class IdMaps(NamedTuple):
    """For each vocabulary: the file that maps a run's local ids to final ones, and the entry where the map starts."""

    paths: tuple[str, ...]
    starts: tuple[int, ...]
    has_refused: bool
    """Whether the run holds a value whose rows must be rejected."""


@dataclass(frozen=True)
class Run:
    files: tuple[RunFile, ...]
    """Each file continues where the one before ends."""
    schema: Schema
    rows: Counter[int]
    """The number of rows in each group. `variable_bytes` is by group too."""
    variable_bytes: Counter[int]
    dictionaries: tuple[tuple[int, int, int], ...] = ()
    """The offset, size and entries of each vocabulary's values and counts, which are in the run's one file."""
    maps: IdMaps | None = None
    """Set while the run's rows still hold local ids."""
    values: tuple[FileRef, ...] = ()
    """The files of large values that were written with the run. Runs made from this one point into them too."""

    @property
    def map_sizes(self) -> np.ndarray:
        return np.array([entries + 1 for _, _, entries in self.dictionaries], np.int64)

    @property
    def total_rows(self) -> int:
        return sum(self.rows.values())

    @classmethod
    def joined(cls, runs: Sequence["Run"]) -> "Run":
        """Join runs without id maps, of which each continues where the one before ends."""
        files = tuple(file for run in runs for file in run.files)
        return cls(files, runs[0].schema, total(run.rows for run in runs), total(run.variable_bytes for run in runs))


def within(runs: Iterable[Run], first: int, last: int) -> list[Run]:
    """The runs with only the files that may hold these sort words, to send to a task. Their counts stay."""
    narrowed = []
    for run in runs:
        low = bisect_left(run.files, first, key=lambda file: file.last)
        if files := run.files[low : bisect_right(run.files, last, low, key=lambda file: file.first)]:
            narrowed.append(run if len(files) == len(run.files) else replace(run, files=files))
    return narrowed


def total(counters: Iterable[Counter[T]]) -> Counter[T]:
    summed = Counter[T]()
    for counter in counters:
        summed.update(counter)
    return summed


def discard(context: TaskContext, runs: Iterable[Run]) -> None:
    """Delete intermediate runs. Runs with id maps are kept until their segment is finished, for a rerun to use."""
    paths = [file.path for run in runs if run.maps is None for file in run.files]
    # Each removal that waits its turn takes memory.
    for first in range(0, len(paths), _REMOVED_AT_ONCE):
        context.staging.remove_all(paths[first : first + _REMOVED_AT_ONCE])


def page_bytes(context: TaskContext, run_rows: int = 0) -> int:
    """A run's page size. Larger pages cost fewer calls, but a page of every run must fit in a tenth of a task."""
    least = min(_PAGE_BYTES if context.staging.is_local else _REMOTE_PAGE_BYTES, context.task_bytes // 256)
    return max(least, min(3 * least, context.task_bytes * run_rows // (10 * context.rows))) if context.rows else least


def staged_rows(arrays: Mapping[str, pa.Array], order: np.ndarray, origins: np.ndarray | None = None) -> pa.RecordBatch:
    columns = {**arrays, ORDER: to_arrow(order)}
    if origins is not None:
        columns[ORIGIN] = to_arrow(origins)
    if (sizes := variable_bytes(arrays.values())) is not None:
        columns[BYTES] = to_arrow(sizes)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


class RunWriter:
    """Buffers rows until they fill `share` of the task's memory. `flush` writes them as a sorted run."""

    def __init__(self, context: TaskContext, *, share: float = 1.0, page_size: int | None = None) -> None:
        self._context, self._page_size = context, page_size
        self._budget_bytes = int(context.task_bytes * share)
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._held_rows = 0

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, rows: pa.RecordBatch) -> None:
        if rows.num_rows:
            self._held.append(rows)
            self._held_rows += rows.num_rows
            # The sort takes three words a row.
            self._held_bytes += rows.get_total_buffer_size() + 12 * rows.num_rows

    def is_full(self, table_bytes: int = 0) -> bool:
        # Concatenating the rows doubles them for a moment, but by then the caller's tables are freed.
        peak_bytes = self._held_bytes + max(self._held_bytes, table_bytes)
        is_enough = 0 < self._context.rows <= _FEW_RUNS * self._held_rows and self._held_bytes >= _SHORT_RUN_BYTES
        # Freed memory is never reused perfectly.
        return is_enough or self._held_bytes >= _RUN_BYTES or 1.25 * peak_bytes >= self._budget_bytes

    def flush(self, dictionaries: Iterable[tuple[list[np.ndarray], int]] = (), page_size: int | None = None) -> Run:
        """Each of `dictionaries` is a vocabulary's serialised values and counts, and how many values those are."""
        with self._context.staging.draft("runs") as draft:
            spans = [(*append(draft, parts), entries) for parts, entries in dictionaries]
            rows, self._held_bytes, self._held_rows = RowBuffer(self._held), 0, 0
            order = stable_order(rows.column(ORDER))
            cuts = page_cuts(self._context, rows, order, page_size or self._page_size)
            run = _write(draft, map(rows.take, np.split(order, cuts)))
        return replace(run, dictionaries=tuple(spans))


def write_runs(context: TaskContext, batches: Iterable[pa.RecordBatch], share: float) -> list[Run]:
    """Write `staged_rows` as sorted runs, each as long as `share` of the task's memory allows."""
    writer, runs = RunWriter(context, share=share), []
    for batch in batches:
        writer.add(batch)
        if writer.is_full():
            runs.append(writer.flush())
    return [*runs, writer.flush()] if writer else runs


def page_cuts(context: TaskContext, rows: RowBuffer, order: np.ndarray, size_bytes: int | None = None) -> np.ndarray:
    """Where to cut the rows, taken in this order, into pages."""
    width, target = fixed_bytes(rows.schema.types), size_bytes or page_bytes(context, len(order))
    if BYTES not in rows.schema.names:
        count = -(-len(order) // max(1, target // width))
        return np.arange(1, count) * len(order) // count
    elsewhere = rows.column(LARGE_BYTES)[order] if LARGE_BYTES in rows.schema.names else 0
    ends = np.cumsum(rows.column(BYTES)[order] + (width - elsewhere))
    return 1 + np.flatnonzero(np.diff(ends // target))


def write_sorted(context: TaskContext, pages: Iterator[pa.RecordBatch]) -> Run:
    """Write pages that are already in order as a run."""
    with context.staging.draft("runs") as draft:
        return _write(draft, pages)


def _write(draft: Draft, pages: Iterator[pa.RecordBatch]) -> Run:
    index = []
    rows, sizes = Counter[int](), Counter[int]()
    for page in pages:
        words = to_numpy(page.column(ORDER))
        offset, size_bytes = append(draft, page_to_bytes(page))
        loaded_bytes = max(size_bytes, page.get_total_buffer_size())
        index.append((offset, size_bytes, loaded_bytes, page.num_rows, words[0], words[-1]))
        groups = groups_of(words)
        starts = np.concatenate([[0], 1 + np.flatnonzero(groups[1:] != groups[:-1])])
        present = groups[starts].tolist()
        rows.update(dict(zip(present, np.diff(starts, append=len(words)).tolist(), strict=True)))
        if BYTES in page.schema.names:
            group_bytes = np.add.reduceat(to_numpy(page.column(BYTES)), starts)
            sizes.update(dict(zip(present, group_bytes.tolist(), strict=True)))
    table = np.array(index, PAGE)
    index_offset = draft.size_bytes
    draft.write(table.tobytes())
    file = RunFile(
        # A new name for every attempt, so that a retried task cannot disturb a file that is being read.
        path=f"runs/{uuid.uuid4().hex}",
        size_bytes=draft.size_bytes,
        checksum=draft.checksum,
        index_offset=index_offset,
        loaded_bytes=int(table["loaded_bytes"].sum()),
        largest_page_bytes=int(table["loaded_bytes"].max()),
        rows=int(table["rows"].sum()),
        first=int(table["first"][0]),
        last=int(table["last"][-1]),
    )
    draft.publish(file.path, durable=False)
    return Run((file,), page.schema, rows, sizes)


def append(draft: Draft, parts: Iterable[np.ndarray | pa.Buffer | bytes]) -> tuple[int, int]:
    """Write the parts, and return their offset and their size."""
    offset = draft.size_bytes
    for part in parts:
        draft.write(part)
    return offset, draft.size_bytes - offset
