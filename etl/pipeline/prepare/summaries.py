"""Summaries of the training rows: taken by chunk, and merged in an order that does not depend on the workers."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from etl.features.base import Summary
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare.lengths import bucket_lengths
from etl.progress import Progress
from etl.storage.ahead import prefetched
from etl.storage.arrays import safe_to_take, to_arrow, to_numpy
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes

# A summary for each feature, and the length histograms of the bucketed features.
Summaries = dict[str, Summary]
# The summaries that count the training rows by the first bucketed length, and by the pair of both.
LENGTHS, PAIRS = "__lengths", "__length_pairs"
# Nearly every clip has a pair of its own. Rounded up to so many bits, by under 1%, the pairs stay few.
_PAIR_BITS = 8

# Floating-point sums depend on their order, so the tree depends on the number of units alone.
_FAN_IN = 16


def count_lengths(lengths: Sequence[np.ndarray]) -> dict[str, Summary]:
    """The histograms of some rows, from their lengths in each bucketed feature."""
    values = {LENGTHS: lengths[0].astype(np.int64)}
    if len(lengths) > 1:
        values[PAIRS] = _rounded_up(lengths[0]) << 32 | _rounded_up(lengths[1])
    return {name: histogram(found, np.ones_like(found)) for name, found in values.items()}


def _merge_histograms(first: Summary, second: Summary) -> Summary:
    return histogram(*(np.concatenate([first[key], second[key]]) for key in ("length", "count")))


def histogram(lengths: np.ndarray, counts: np.ndarray) -> Summary:
    distinct, places = np.unique(lengths, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, places, counts)
    return {"length": distinct, "count": totals}


def _rounded_up(lengths: np.ndarray) -> np.ndarray:
    shifts = np.maximum(np.frexp(lengths.astype(np.float64))[1] - _PAIR_BITS, 0)
    return -(-lengths.astype(np.int64) >> shifts) << shifts


def summarize(context: BuildContext, prepared: Mapping[str, pa.Array], training: np.ndarray) -> Summaries:
    mask = None if training.all() else to_arrow(training)
    summaries = {}
    for encoder in context.encoders:
        rows = prepared[encoder.name]
        if encoder.needs.statistics:
            summaries[encoder.name] = encoder.summarize(rows if mask is None else safe_to_take(rows).filter(mask))
    if context.spec.bucket:
        summaries |= count_lengths([lengths[training] for lengths in bucket_lengths(context, prepared)])
    return summaries


def merge(context: BuildContext, first: Summaries, second: Summaries) -> Summaries:
    merges = {encoder.name: encoder.merge for encoder in context.encoders} | dict.fromkeys(
        (LENGTHS, PAIRS), _merge_histograms
    )
    return {name: merges[name](summary, second[name]) for name, summary in first.items()}


def to_bytes(summaries: Summaries) -> pa.Buffer:
    """Serialise as one Arrow row, with a list for each array, in a column named `feature/key`."""
    columns = {
        f"{name}/{key}": pa.ListArray.from_arrays(to_arrow(np.array([0, len(values)], np.int32)), to_arrow(values))
        for name, summary in summaries.items()
        for key, values in summary.items()
    }
    return table_to_bytes(pa.RecordBatch.from_arrays(list(columns.values()), list(columns)))


def from_bytes(data: bytes) -> Summaries:
    table = table_from_bytes(data)
    summaries: Summaries = {}
    for column, values in zip(table.column_names, table.columns, strict=True):
        name, _, key = column.rpartition("/")
        summaries.setdefault(name, {})[key] = to_numpy(values.chunk(0).flatten())
    return summaries


def stage(context: BuildContext, summaries: Summaries) -> FileRef:
    return put(context.staging, "summaries/part", ".arrow", to_bytes(summaries), durable=False)


def merged(context: BuildContext, refs: Sequence[FileRef]) -> Summaries:
    sizes = [ref.size_bytes for ref in refs]
    files = prefetched(lambda ref: get(context.store_for(ref.path), ref), refs, sizes, context.ahead_bytes)
    return reduce(partial(merge, context), map(from_bytes, files))


def premerge(context: BuildContext, refs: list[FileRef], executor: Executor, progress: Progress) -> list[FileRef]:
    """Merge the files `refs` until one task can merge those that are left."""
    while len(refs) > _FAN_IN:
        groups = [refs[start : start + _FAN_IN] for start in range(0, len(refs), _FAN_IN)]
        refs = executor.run(
            "fit: merge summaries", [partial(_merge_files, context, group) for group in groups], progress
        )
    return refs


def _merge_files(context: BuildContext, refs: list[FileRef]) -> FileRef:
    return stage(context, merged(context, refs))
