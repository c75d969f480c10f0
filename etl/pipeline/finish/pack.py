"""Packing: one more pass over the staged rows, which joins them into rows of up to a given number of items.

Rows are packed in windows: ranges of a split in key order, and so random samples of it. A window's bounds follow
from the rows alone, never from workers or memory. Its packs get new keys, and are shuffled with all others.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.features.protocols import Packs
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.encode import FinalEncoder
from etl.pipeline.fit.fit import Fit
from etl.progress import Progress
from etl.shuffle.grouping import group_by_size
from etl.shuffle.keys import derived_keys, order_words, split_and_bucket
from etl.shuffle.merge import Merge, RowRange
from etl.shuffle.runs import BYTES, ORDER, Run, discard, staged_rows, total, write_runs
from etl.shuffle.take import RowBuffer
from etl.spec.model import Pack
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.storage.columns import Column, describe

# A window has at least this many items and packs, so that its one part-filled pack hardly counts.
_WINDOW_ITEMS, _WINDOW_PACKS = 1 << 22, 256
# The shares of a task's memory for merging the rows and for staging the packs. The rest is for a window.
MERGING_SHARE, _STAGING_SHARE = 0.4, 0.4
_SAMPLE_BYTES = 256 << 10
_ITEMS_AT_ONCE = 1 << 19
_TASKS_PER_WORKER, _MAX_TASK_WINDOWS = 2, 64


class PackLayout(NamedTuple):
    """Documents in the order in which they are packed."""

    rows: np.ndarray
    """The row that each document comes from."""
    lengths: np.ndarray
    bounds: np.ndarray
    """Pack i holds the documents from `bounds[i]` up to `bounds[i + 1]`."""


class _Window(NamedTuple):
    group: int
    start: int
    rows: int


def best_fit(lengths: np.ndarray, capacity: int) -> PackLayout:
    """Best-fit decreasing: the longest row first, each into the pack where it leaves the least room."""
    packs = np.empty(len(lengths), np.int64)
    order = np.argsort(-lengths, kind="stable")
    # The packs that have room, ascending: each as its room in the high bits and its number in the low.
    rooms: list[int] = []
    chosen, count = [], 0
    for needed in (lengths[order].astype(np.int64) << 32).tolist():
        place = bisect_left(rooms, needed)
        if place < len(rooms):
            entry = rooms.pop(place)
        else:
            entry, count = capacity << 32 | count, count + 1
        chosen.append(entry & 0xFFFFFFFF)
        if (entry - needed) >> 32:
            insort(rooms, entry - needed)
    packs[order] = chosen
    rows = np.argsort(packs, kind="stable")
    return PackLayout(rows, lengths[rows], packs[rows].searchsorted(np.arange(count + 1)))


def concatenated(lengths: np.ndarray, capacity: int) -> PackLayout:
    """Lay rows end to end, and cut wherever a pack is full. Each part of a cut row counts as a document."""
    ends = np.cumsum(lengths)
    cuts = np.append(np.arange(0, ends[-1], capacity), ends[-1])
    edges = np.union1d(ends, cuts)
    return PackLayout(ends.searchsorted(edges[:-1], side="right"), np.diff(edges), edges.searchsorted(cuts))


def packed_columns(
    context: BuildContext, name: str, schema: pa.Schema, columns: Sequence[Column]
) -> tuple[pa.Schema, tuple[Column, ...]]:
    """The lists of the packed feature `name` are joined. Every other column becomes a list, one entry a document."""
    encoder = next(encoder for encoder in context.encoders if encoder.name == name)
    fields, described = [], []
    for field, column in zip(schema, columns, strict=True):
        if column.feature != name:
            field = pa.field(field.name, pa.list_(field.type))
            column = describe(field.name, column.feature, field.type).model_copy(update={"ids": column.ids})
        elif column.name == name:
            column = encoder.describe_packed(column) if isinstance(encoder, Packs) else column
            column = column.model_copy(update={"documents": documents_column(name)})
        fields.append(field)
        described.append(column)
    fields.append(pa.field(documents_column(name), pa.list_(pa.int32())))
    return pa.schema(fields), (*described, describe(fields[-1].name, name, fields[-1].type))


def documents_column(feature: str) -> str:
    return f"{feature}_documents"


def pack(
    context: BuildContext, fit: Fit, runs: list[Run], columns: Sequence[Column], executor: Executor, progress: Progress
) -> list[Run]:
    """Turn runs that one task can merge into runs of packs. `columns` describes the rows before packing."""
    options = context.spec.pack
    assert options is not None
    [windows] = executor.run("finish: windows", [partial(_windows, context, fit, runs, options)], Progress())
    count = max(_TASKS_PER_WORKER * executor.budget.workers, -(-len(windows) // _MAX_TASK_WINDOWS))
    groups = group_by_size(windows, [1] * len(windows), count=count)
    tasks = [partial(_pack_windows, context, fit, runs, options, columns, group) for group in groups]
    weights = [sum(window.rows for window in group) for group in groups]
    results = executor.run("finish: pack", tasks, progress, weights, "rows")
    discard(context, runs)
    return [run for result in results for run in result]


def _windows(context: BuildContext, fit: Fit, runs: list[Run], options: Pack) -> list[_Window]:
    """Cut each split into windows. Only its bytes are known, so its first rows are read to estimate its items."""
    final_encoder = FinalEncoder(context, fit, runs)
    sizes, windows, start = total(run.variable_bytes for run in runs), [], 0
    for group, rows in sorted(total(run.rows for run in runs).items()):
        sampled = min(rows, 1 + _SAMPLE_BYTES * rows // sizes[group])
        sample = Merge(context, runs, RowRange(start, sampled), final_encoder).take(sampled)
        items = sizes[group] * len(sample[options.feature].flatten()) // int(to_numpy(sample[BYTES]).sum())
        count = max(1, min(rows, items // max(_WINDOW_ITEMS, _WINDOW_PACKS * options.length)))
        bounds = [start + rows * i // count for i in range(count + 1)]
        windows += [_Window(group, first, stop - first) for first, stop in pairwise(bounds)]
        start += rows
    return windows


def _pack_windows(
    context: BuildContext, fit: Fit, runs: list[Run], options: Pack, columns: Sequence[Column], windows: list[_Window]
) -> list[Run]:
    wanted = RowRange(windows[0].start, sum(window.rows for window in windows))
    merge = Merge(context, runs, wanted, FinalEncoder(context, fit, runs))

    def packs() -> Iterator[pa.RecordBatch]:
        for window in windows:
            yield from _packs(options, pa.concat_batches(list(merge.pages(window.rows))), columns, window.group)
            report(window.rows)

    return write_runs(context, packs(), _STAGING_SHARE)


def _packs(options: Pack, rows: pa.RecordBatch, columns: Sequence[Column], group: int) -> Iterator[pa.RecordBatch]:
    """A window's packs, a few at a time."""
    lengths = np.diff(offsets_of(rows[options.feature])).astype(np.int64)
    whole = options.strategy == "best_fit"
    if whole and lengths.max() > options.length:
        raise RuntimeError(f"feature `{options.feature}` gave a row longer than a pack")
    layout = (best_fit if whole else concatenated)(lengths, options.length)
    count, ends = len(layout.bounds) - 1, np.append(0, np.cumsum(layout.lengths))
    if ends[-1] != lengths.sum():
        raise RuntimeError("the packs do not hold the items of their rows")
    keys = derived_keys(to_numpy(rows[ORDER])[0], np.arange(count))
    words = order_words(np.full(count, split_and_bucket(group)[0]), keys)
    step = max(1, _ITEMS_AT_ONCE // options.length)
    # A row that is cut may be far longer than these packs, so only whole ones are taken.
    taken = [column.name for column in columns if whole or column.feature != options.feature]
    buffer = RowBuffer([rows.select([ORDER, *taken])])
    for first in range(0, count, step):
        bounds = layout.bounds[first : first + step + 1]
        documents = slice(bounds[0], bounds[-1])
        picked = buffer.take(layout.rows[documents])
        arrays = {}
        for column in columns:
            if column.feature != options.feature:
                arrays[column.name] = _lists(picked[column.name], bounds)
            elif whole:
                arrays[column.name] = _lists(picked[column.name].flatten(), ends[bounds])
            else:
                # Copied, so that the window can be freed while its packs are buffered.
                items = pa.concat_arrays([rows[column.name].flatten()[ends[bounds[0]] : ends[bounds[-1]]]])
                arrays[column.name] = _lists(items, ends[bounds])
        arrays[documents_column(options.feature)] = _lists(to_arrow(layout.lengths[documents].astype(np.int32)), bounds)
        yield staged_rows(arrays, words[first : first + step])


def _lists(items: pa.Array, bounds: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(to_arrow((bounds - bounds[0]).astype(np.int32)), items)
