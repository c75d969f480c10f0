"""The exchange by key: bring the rows that share a key into one partition, through the external sort.

1. Each map task calls `stage_by_key`, which writes its rows as runs sorted by the hash of their key.
2. The driver hands all runs to `partition`, which cuts the range of hashes into partitions.
3. Each reduce task streams one partition with `Partition.batches`.

A partition's rows come ordered by hash, and rows with equal hashes in input order, whatever the workers and memory.
Different keys can share a hash, so a reader must still compare the keys.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from etl.shuffle.context import RunTasks, TaskContext
from etl.shuffle.keys import KEY_BITS, derived_keys
from etl.shuffle.merge import Merge, WordRange
from etl.shuffle.premerge import premerge
from etl.shuffle.runs import BYTES, ORDER, Run, staged_rows, write_runs
from etl.shuffle.sizes import fixed_bytes
from etl.vocabulary.table import hashes_of
from etl.vocabulary.values import canonical_text

PARTITION_BYTES = 64 << 20
# A partition reads at least a page of every run, which with more runs would far exceed its own size.
_MAX_RUNS = 32
# The part of a task's memory that the exchange takes. The rest is for the step that feeds or reads it.
_MEMORY_SHARE = 0.4


@dataclass(frozen=True)
class Partition:
    """The rows of one input whose key hashes lie in `words`. It holds references only, so it can be sent to a task."""

    runs: Sequence[Run]
    words: WordRange

    def batches(self, context: TaskContext) -> Iterator[pa.RecordBatch]:
        """Stream the rows in bounded memory. Where batches are cut depends on the memory, and may be within a key."""
        for page in Merge(context, self.runs, self.words).pages():
            yield page.select(_data_columns(page.schema))


def key_words(keys: Sequence[pa.Array]) -> np.ndarray:
    """The sort word of each row's key. It decides the order of stored rows, so it must never change.

    Values are hashed as canonical text: 1 meets 1.0 and "1", and all missing values (null or NaN) meet.
    """
    hashes = np.zeros(len(keys[0]), np.uint64)
    for column in keys:
        hashes = derived_keys(hashes, hashes_of(canonical_text(_decoded(column))))
    # The top bits of a word are its group, for each of which a run keeps counts. All rows here are in group 0.
    return hashes >> np.uint64(64 - KEY_BITS)


def stage_by_key(context: TaskContext, batches: Iterable[pa.RecordBatch], keys: Sequence[str]) -> list[Run]:
    """Called in a map task: stage `batches` as sorted runs, spilling as the task's memory requires.

    All batches of an input must have the same columns, with the types that sources give: no `large_` or view types.
    Dictionary columns are decoded. The columns `keys` must hold single values, not lists or structs.
    """

    def with_words(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(zip(batch.schema.names, map(_decoded, batch.columns), strict=True))
        return staged_rows(columns, key_words([columns[name] for name in keys]))

    return write_runs(context, (with_words(batch) for batch in batches if batch.num_rows), _MEMORY_SHARE)


def partition(
    context: TaskContext,
    inputs: Sequence[list[Run]],
    run_tasks: RunTasks,
    *,
    workers: int = 1,
    partition_bytes: int = PARTITION_BYTES,
) -> list[tuple[Partition, ...]]:
    """Called on the driver: for each range of hashes, a `Partition` of each input. A task can stream those together.

    Each input lists its map tasks' runs in input order. They may be merged and discarded, so pass them only once.
    The ranges are equally wide, and hold `partition_bytes` of all inputs on average. There is always at least one.
    `workers` only spreads the merging.
    """
    size_bytes = sum(_data_bytes(run) for runs in inputs for run in runs)
    count = max(1, -(-size_bytes // partition_bytes))
    bounds = [(number << KEY_BITS) // count for number in range(count + 1)]
    share = _MEMORY_SHARE / len(inputs)
    merged = [premerge(context, runs, run_tasks, workers=workers, share=share, max_runs=_MAX_RUNS) for runs in inputs]
    return [tuple(Partition(runs, WordRange(low, high - 1)) for runs in merged) for low, high in pairwise(bounds)]


def _data_bytes(run: Run) -> int:
    """The size of a run's rows by their values alone. The size of its files would depend on the memory."""
    row_bytes = fixed_bytes(run.schema.field(name).type for name in _data_columns(run.schema))
    return run.total_rows * row_bytes + run.variable_bytes.total()


def _data_columns(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name not in (ORDER, BYTES)]


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
