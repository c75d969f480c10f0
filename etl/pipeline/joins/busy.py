"""Join a key whose rows in a table do not fit in memory.

Both sides are sorted by time through the store, and the table's rows are cut into blocks. A window then begins in one
block and ends in another, and a summary stands in for the blocks between. So the work stays near linear, however far
a window reaches, and the results are those of `TableIndex`, bit for bit.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import BudgetError
from etl.joins.aggregates import Summary, merged, summarize
from etl.joins.index import Ranges, repeated_key, value_bytes
from etl.joins.links import KEY, TIME, Key, Link, Output, TableKey
from etl.joins.tables import kept_rows
from etl.pipeline.joins.work import JoinWork
from etl.rows.transforms import Columns
from etl.shuffle.merge import Merge
from etl.shuffle.premerge import premerge
from etl.shuffle.ranges import ALL_WORDS
from etl.shuffle.runs import BYTES, ORDER, Run, discard, staged_rows
from etl.shuffle.staged import read_staged
from etl.storage.arrays import columns_by_name, to_numpy
from etl.storage.records import table_from_bytes, table_to_bytes

# Shares of a task's memory: for sorting, for a block of every link, and for the summary of one window.
_SORT_SHARE, _BLOCKS_SHARE, _SUMMARY_SHARE = 0.3, 1 / 32, 1 / 4
_BLOCK_BYTES, _SMALL_SUMMARY_BYTES = 8 << 20, 1 << 10


def busy_keys(
    work: JoinWork,
    links: Mapping[TableKey, Sequence[Link]],
    source: Iterable[pa.RecordBatch],
    tables: Mapping[TableKey, Iterable[pa.RecordBatch]],
) -> Iterator[tuple[Iterator[pa.RecordBatch], dict[TableKey, "BusyKey"]]]:
    """For each key among these rows, which share a hash: the source's rows in order of time, and the tables'."""
    keys: dict[object, pa.Scalar] = {}
    theirs = {name: _by_time(work, batches, keys) for name, batches in tables.items()}
    ours, count = _by_time(work, source, keys), sum(map(len, links.values()))
    block_bytes = min(_BLOCK_BYTES, int(_BLOCKS_SHARE * work.context.task_bytes) // count)
    for key in keys.values():
        folder = f"blocks/{uuid.uuid4().hex}"
        blocks = {
            name: BusyKey(work, name, links[name], _rows_of(work, runs, key), folder, block_bytes)
            for name, runs in theirs.items()
        }
        yield _rows_of(work, ours, key), blocks
        work.context.staging.remove_tree(folder)
    discard(work.context, [*ours, *(run for runs in theirs.values() for run in runs)])


def _by_time(work: JoinWork, batches: Iterable[pa.RecordBatch], keys: dict[object, pa.Scalar]) -> list[Run]:
    """Stage the rows as runs that are sorted by time, and add their keys to `keys`."""
    writer, runs = work.writer(_SORT_SHARE), []
    for rows in batches:
        keys |= {key.as_py(): key for key in pc.unique(rows.column(KEY))}
        columns = {name: rows.column(name) for name in rows.schema.names if name not in (ORDER, BYTES)}
        times = to_numpy(columns[TIME], np.uint64) if TIME in columns else np.zeros(rows.num_rows, np.uint64)
        writer.add(staged_rows(columns, times ^ np.uint64(1 << 63)))
        if writer.is_full():
            runs.append(writer.flush())
    runs += [writer.flush()] if writer else []
    return runs and premerge(
        work.context, runs, lambda _, tasks: [task() for task in tasks], workers=1, share=_SORT_SHARE
    )


def _rows_of(work: JoinWork, runs: list[Run], key: pa.Scalar) -> Iterator[pa.RecordBatch]:
    for rows in Merge(work.context, runs, ALL_WORDS).pages() if runs else ():
        columns = columns_by_name(rows)
        yield kept_rows(columns, to_numpy(pc.equal(columns[KEY], key)))


class BusyKey:
    """One key's rows of a table, in the store. It answers as `TableIndex` does, for rows in order of time."""

    def __init__(
        self,
        work: JoinWork,
        table: TableKey,
        links: Sequence[Link],
        batches: Iterable[pa.RecordBatch],
        folder: str,
        block_bytes: int,
    ) -> None:
        first = empty = work.joins.tables[table.table].no_rows(table.key)
        self._blocks = {link.name: _Blocks(work, link, empty, folder, block_bytes) for link in links}
        lookup = next((link for link in links if link.kind == "lookup"), None)
        for rows in batches:
            if lookup and (first := pa.concat_batches([first, rows.select(empty.schema.names)[:2]])).num_rows > 1:
                raise repeated_key(lookup, first[:2], work.places)
            for blocks in self._blocks.values():
                blocks.add(rows)
        for blocks in self._blocks.values():
            blocks.flush()

    def find(self, keys: pa.Array, times: np.ndarray | None, ours: Key) -> dict[str, Ranges]:
        return {name: blocks.find(len(keys), times) for name, blocks in self._blocks.items()}

    def results(self, found: Mapping[str, Ranges]) -> Columns:
        parts = [blocks.results(*found[name]) for name, blocks in self._blocks.items()]
        return {name: values for part in parts for name, values in part.items()}

    def value_bytes(self, link: Link, name: str) -> int:
        return self._blocks[link.name].widths.get(name, 8)


class _Blocks:
    """The rows that meet one link's `where`."""

    def __init__(self, work: JoinWork, link: Link, empty: pa.RecordBatch, folder: str, block_bytes: int) -> None:
        self._context, self._link, self._block_bytes = work.context, link, block_bytes
        self._folder = f"{folder}/{uuid.uuid4().hex}"
        self._names = [*link.values, TIME if link.scale else KEY]
        self._empty = {name: empty.column(name) for name in self._names}
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        # Where each block starts and the last ends, and each block's latest time.
        self._starts, self._latest = [0], list[int]()
        self._loaded: dict[int, Columns] = {}
        self._small: dict[tuple[str, int], Summary] = {}
        self._spans: dict[str, tuple[range, Summary]] = {}
        self.widths: dict[str, int] = {}

    def add(self, rows: pa.RecordBatch) -> None:
        meets = to_numpy(rows.column(self._link.condition)) if self._link.condition else np.ones(len(rows), np.bool_)
        if meets.any():
            self._held.append(kept_rows({name: rows.column(name) for name in self._names}, meets))
            self._held_bytes += self._held[-1].nbytes
        if self._held_bytes >= self._block_bytes:
            self.flush()

    def flush(self) -> None:
        if self._held:
            block, self._held, self._held_bytes = pa.concat_batches(self._held), [], 0
            self._context.staging.write(f"{self._folder}/{len(self._latest)}", table_to_bytes(block), durable=False)
            self._starts.append(self._starts[-1] + block.num_rows)
            self._latest.append(int(to_numpy(block.column(TIME))[-1]) if self._link.scale else 0)
            self.widths = {name: max(self.widths.get(name, 0), value_bytes(block[name])) for name in self._names}

    def find(self, count: int, times: np.ndarray | None) -> Ranges:
        lo, hi = np.zeros(count, np.int64), np.full(count, self._starts[-1])
        if self._link.scale:
            assert times is not None
            earliest, latest = self._link.edges(times)
            lo, hi = lo if earliest is None else self._search(earliest, "left"), self._search(latest, "right")
        return Ranges(*self._link.shortened(lo, hi))

    def results(self, lo: np.ndarray, hi: np.ndarray) -> Columns:
        if not self._latest:
            return self._link.results(self._empty, lo, hi)
        starts = np.array(self._starts[:-1])
        firsts = starts.searchsorted(lo, "right") - 1
        lasts = np.maximum(firsts, starts.searchsorted(hi - 1, "right") - 1)
        parts = []
        for rows in _equal_ranges(firsts, lasts):
            first, last = int(firsts[rows.start]), int(lasts[rows.start])
            values, at = self._block(first), self._starts[first + 1] - self._starts[first]
            if last > first:
                values = {name: pa.concat_arrays([values[name], self._block(last)[name]]) for name in self._link.values}
            skipped, between = max(0, self._starts[last] - self._starts[first + 1]), range(first + 1, last)
            summaries = {
                out.field.name: self._summary(out, between) for out in self._link.outputs if out.value and skipped
            }
            ends = lo[rows] - self._starts[first], hi[rows] - self._starts[first] - skipped
            parts.append(self._link.results(values, *ends, (skipped, summaries), at))
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}

    def _search(self, times: np.ndarray, side: str) -> np.ndarray:
        blocks = np.array(self._latest, np.int64).searchsorted(times, side)  # type: ignore[call-overload]
        places = np.full(len(times), self._starts[-1])
        for rows in _equal_ranges(blocks):
            if (block := int(blocks[rows.start])) < len(self._latest):
                within = to_numpy(self._block(block)[TIME]).searchsorted(times[rows], side)  # type: ignore[call-overload]
                places[rows] = self._starts[block] + within
        return places

    def _block(self, number: int) -> Columns:
        block = self._loaded.pop(number, None) or self._read(number)
        self._loaded = dict(list(self._loaded.items())[-1:]) | {number: block}
        return block

    def _read(self, number: int) -> Columns:
        table = table_from_bytes(read_staged(self._context.staging, f"{self._folder}/{number}"))
        return {name: table[name].chunk(0) for name in self._names}

    def _summary(self, output: Output, blocks: range) -> Summary:
        """Summarise the values in `blocks`.

        A window's start often stays in one block, so the last summary is extended where it can be.
        """
        name, function = output.field.name, output.function
        known, summary = self._spans.get(name, (range(0), None))
        extends = summary and known.start == blocks.start and known.stop <= blocks.stop
        parts, due = ([summary], range(known.stop, blocks.stop)) if summary and extends else ([], blocks)
        waiting_bytes = 0
        for number in due:
            part = self._small.get((name, number)) or summarize(function, self._read(number)[output.value or ""])
            if part.values.get_total_buffer_size() <= _SMALL_SUMMARY_BYTES:
                self._small[name, number] = part
            parts.append(part)
            waiting_bytes += part.values.nbytes
            if waiting_bytes > max(self._block_bytes, parts[0].values.nbytes):
                parts, waiting_bytes = [self._merged(output, parts)], 0
        self._spans[name] = blocks, self._merged(output, parts) if parts[1:] else parts[0]
        return self._spans[name][1]

    def _merged(self, output: Output, parts: list[Summary]) -> Summary:
        summary = merged(output.function, parts)
        # Counting distinct values takes some ten words for each.
        if (
            summary.values.nbytes + 80 * len(summary.values)
            > _SUMMARY_SHARE * self._context.task_bytes + self._block_bytes * 10
        ):
            raise BudgetError(
                f"`{output.field.name}` needs over {len(summary.values):,} values of one key in memory at once. "
                "Shorten its `window`, set `last`, or raise --memory."
            )
        return summary


def _equal_ranges(*columns: np.ndarray) -> Iterator[slice]:
    """The ranges of consecutive rows within which no column changes."""
    changes = 1 + np.flatnonzero(np.logical_or.reduce([np.diff(column) != 0 for column in columns]))
    return (slice(start, stop) for start, stop in pairwise([0, *changes.tolist(), len(columns[0])]))
