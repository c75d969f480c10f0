"""Adding up the counts of values exactly, in bounded memory.

A task adds up one range of the values' hashes. Where that would have it read many inputs, or each input be read many
times, a round of tasks first merges the inputs in lots and cuts them by range.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.progress import Progress
from etl.shuffle.runs import append, read_staged
from etl.storage.ahead import fetched_ahead
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef, get, table_from_bytes
from etl.vocabulary.ids import widened
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.table import ValueTable, dictionary_of, hashes_of, table_bytes

T = TypeVar("T")
Slices = Iterator[tuple[pa.Array, np.ndarray]]

MOST_INPUTS = 128
_MOST_READINGS, _MOST_CUTS = 3, 64
_SLICE_VALUES = 1 << 16
# A sample is one of so many parts of a range.
_SAMPLE_PARTS = 32


class Entries(NamedTuple):
    """Values with their counts: a message in a staged file, or with a `file`, that Arrow file of the dataset."""

    path: str
    offset: int
    size_bytes: int
    entries: int
    file: FileRef | None = None

    @classmethod
    def of_file(cls, file: FileRef, entries: int) -> "Entries":
        return cls(file.path, 0, file.size_bytes, entries, file)

    @property
    def table_bytes(self) -> int:
        return table_bytes(self.entries, max(0, self.size_bytes - 8 * self.entries))


@dataclass(frozen=True)
class HashRange:
    """The values of one vocabulary whose hashes are from `low` and below `high`, and where their counts are."""

    slot: int
    inputs: list[Entries]
    low: int = 0
    high: int = 1 << 32
    density: tuple[float, float] | None = None
    """If a sample was taken: the distinct values for each hash of the range, and their bytes."""

    @property
    def size_bytes(self) -> int:
        return sum(own.size_bytes for own in self.inputs)

    @property
    def estimate(self) -> tuple[int, int] | None:
        """The distinct values and their bytes, with a tenth to spare."""
        span = 1.1 * (self.high - self.low)
        return self.density and (int(self.density[0] * span), int(self.density[1] * span))

    def holds(self, values: pa.Array) -> np.ndarray:
        if self.high - self.low == 1 << 32:
            return np.ones(len(values), np.bool_)
        hashes = _range_hashes(values)
        return (hashes >= self.low) & (hashes < self.high)

    def cut(self, count: int) -> list["HashRange"]:
        bounds = [self.low + (self.high - self.low) * n // count for n in range(count + 1)]
        return [replace(self, low=low, high=high) for low, high in pairwise(bounds)]


def read_each(context: BuildContext, rule: VocabularyRule, inputs: Sequence[Entries | FileRef]) -> Iterator[Slices]:
    """For each input: its values and their counts, a slice at a time."""
    sizes = [own.size_bytes for own in inputs]
    for batches in fetched_ahead(partial(_batches, context, rule), inputs, sizes, context.ahead_bytes):
        parts = (
            batch.slice(first, _SLICE_VALUES) for batch in batches for first in range(0, len(batch), _SLICE_VALUES)
        )
        yield ((widened(part.column("value"), rule), to_numpy(part.column("count"))) for part in parts)


def read_entries(context: BuildContext, rule: VocabularyRule, inputs: Sequence[Entries | FileRef]) -> Slices:
    """The slices of all inputs, in turn."""
    return chain.from_iterable(read_each(context, rule, inputs))


def _batches(context: BuildContext, rule: VocabularyRule, own: Entries | FileRef) -> list[pa.RecordBatch]:
    if isinstance(own, Entries) and own.file is None:
        data = read_staged(context.staging, own.path, own.offset, own.size_bytes)
        return [pa.ipc.read_record_batch(data, pa.schema({"value": rule.value_type, "count": pa.int64()}))]
    file = own if isinstance(own, FileRef) else own.file
    assert file is not None
    return table_from_bytes(get(context.store_for(file.path), file)).to_batches()


def add_up(
    context: BuildContext,
    shares: list[HashRange],
    then: Callable[[BuildContext, HashRange], T],
    step: str,
    executor: Executor,
    progress: Progress,
) -> dict[int, list[T]]:
    """By slot, what `then` gives for each of the shares into which these are cut so that `summed` fits in memory."""
    ready: list[HashRange] = []
    while shares:
        wide = []
        for share in _sampled(context, shares, f"{step} in a sample", executor, progress):
            count = _parts(context, share)
            if count <= _MOST_READINGS and len(share.inputs) <= MOST_INPUTS:
                ready += share.cut(count)
            else:
                wide.append((share, min(count, _MOST_CUTS), _lots(context, share.inputs)))
        tasks = [
            partial(_scatter, context, replace(own, inputs=lot, density=None), count)
            for own, count, lots in wide
            for lot in lots
        ]
        pieces, shares = iter(executor.run(f"{step} by range", tasks, progress)), []
        for share, count, lots in wide:
            by_cut = zip(*[next(pieces) for _ in lots], strict=True)
            shares += [replace(cut, inputs=list(own)) for cut, own in zip(share.cut(count), by_cut, strict=True)]
    # The largest first, so that no worker is left with one at the end.
    ready.sort(key=lambda share: -share.size_bytes)
    tasks_left = [partial(then, context, share) for share in ready]
    results = executor.run_in_lots(step, tasks_left, [share.size_bytes for share in ready], progress)
    by_slot: dict[int, list[T]] = {}
    for share, result in sorted(zip(ready, results, strict=True), key=lambda pair: pair[0].low):
        by_slot.setdefault(share.slot, []).append(result)
    return by_slot


def summed(context: BuildContext, share: HashRange, table: ValueTable | None = None) -> ValueTable:
    """The share's values that a training row has, added to `table` if one is given."""
    rule = context.slots[share.slot].rule
    table = table or ValueTable(rule.value_type, _expected(share))
    for values, counts in read_entries(context, rule, share.inputs):
        wanted = (counts > 0) & share.holds(values)
        table.add(*((values, counts) if wanted.all() else (values.filter(to_arrow(wanted)), counts[wanted])))
    return table


def _expected(share: HashRange) -> int:
    if share.estimate:
        return share.estimate[0]
    # A long input shares few of its values with the others, and a short one most.
    return sum(own.entries for own in share.inputs if own.entries > _SLICE_VALUES) // _MOST_READINGS


def _sampled(
    context: BuildContext, shares: list[HashRange], step: str, executor: Executor, progress: Progress
) -> list[HashRange]:
    """Inputs mostly have many values in common. Where that may save readings, a sample tells how many."""
    due = [
        number
        for number, share in enumerate(shares)
        if not share.density and 2 < _parts(context, share) <= _SAMPLE_PARTS and len(share.inputs) <= MOST_INPUTS
    ]
    found = dict(
        zip(due, executor.run(step, [partial(_density, context, shares[n]) for n in due], progress), strict=True)
    )
    return [replace(share, density=found.get(number, share.density)) for number, share in enumerate(shares)]


def _density(context: BuildContext, share: HashRange) -> tuple[float, float]:
    sample = share.cut(_SAMPLE_PARTS)[0]
    table, span = (
        summed(context, sample, ValueTable(context.slots[share.slot].rule.value_type)),
        sample.high - sample.low,
    )
    return table.size / max(span, 1), table.values().nbytes / max(span, 1)


def _range_hashes(values: pa.Array) -> np.ndarray:
    # A table's slots go by the hash's low bits, so the ranges go by its high ones.
    return (hashes_of(values) >> np.uint64(32)).astype(np.int64)


def _parts(context: BuildContext, share: HashRange) -> int:
    """Enough for each to fit in memory. Without a sample, no two inputs are taken to have a value in common."""
    free_bytes = max(
        context.task_bytes - max((own.size_bytes for own in share.inputs), default=0), context.task_bytes // 2
    )
    size_bytes = table_bytes(*share.estimate) if share.estimate else sum(own.table_bytes for own in share.inputs)
    needed = 1 + size_bytes // min(free_bytes, 1 << 32)
    return min(needed, share.high - share.low)


def _lots(context: BuildContext, inputs: Sequence[Entries]) -> list[list[Entries]]:
    lots: list[list[Entries]] = [[]]
    used_bytes = 0
    for own in inputs:
        if lots[-1] and (
            len(lots[-1]) == MOST_INPUTS or used_bytes + own.table_bytes > min(context.task_bytes, 1 << 32)
        ):
            lots.append([])
            used_bytes = 0
        lots[-1].append(own)
        used_bytes += own.table_bytes
    return lots


def _scatter(context: BuildContext, share: HashRange, count: int) -> list[Entries]:
    entries, path, pieces = dictionary_of(summed(context, share)), f"counts/{uuid.uuid4().hex}", []
    places = np.searchsorted([cut.high for cut in share.cut(count)], _range_hashes(entries.column("value")), "right")
    order = np.argsort(places.astype(np.uint8), kind="stable")
    with context.staging.draft("counts") as draft:
        for picks in np.split(order, np.cumsum(np.bincount(places, minlength=count))[:-1]):
            pieces.append(Entries(path, *append(draft, entries.take(to_arrow(picks))), len(picks)))
        draft.publish(path, durable=False)
    return pieces
