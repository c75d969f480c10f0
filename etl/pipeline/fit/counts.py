"""Add up the counts of values exactly, in bounded memory.

A task adds up one range of the values' hashes. If it would read many inputs, or each input would be read many times,
earlier tasks first merge the inputs in groups and cut the results by range.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.progress import Progress
from etl.shuffle.grouping import group_by_size
from etl.shuffle.runs import Run, append
from etl.shuffle.staged import read_staged, read_staged_soon
from etl.storage.ahead import prefetched
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes
from etl.storage.store import Store
from etl.vocabulary.ids import widened
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.run_counts import ENTRY_BYTES, counts_from_bytes
from etl.vocabulary.table import ValueTable, dictionary_of, hashes_of, table_bytes

T = TypeVar("T")
Slices = Iterator[tuple[pa.Array, np.ndarray]]

_MAX_INPUTS, _INPUTS_AHEAD = 128, 4
_MAX_READS, _MAX_CUTS = 3, 64
_SLICE_VALUES = 1 << 16
_MIN_ENTRY_BYTES, _MAX_TABLE_BYTES = 12, 1 << 31
_LONG_ENTRIES, _DISTINCT_SHARE = 1 << 17, 0.6
# A sample is the first of this many equal parts of a hash range.
_SAMPLE_PARTS = 32


class Entries(NamedTuple):
    """Where some values and their counts are: in a run, in a staged Arrow message, or in the Arrow `file`."""

    path: str
    offset: int
    size_bytes: int
    entries: int
    file: FileRef | None = None
    held_out: bool | None = None
    """For a run, which counts its training rows and the others apart: which of the two to read."""

    @classmethod
    def of_run(cls, run: Run, vocabulary: int, *, held_out: bool = False) -> "Entries":
        return cls(run.files[0].path, *run.dictionaries[vocabulary], held_out=held_out)

    @classmethod
    def of_file(cls, file: FileRef) -> "Entries":
        """The number of entries is not stored, so this gives the most that there can be."""
        return cls(file.path, 0, file.size_bytes, file.size_bytes // _MIN_ENTRY_BYTES, file)

    @classmethod
    def write(cls, store: Store, prefix: str, counts: pa.RecordBatch) -> "Entries":
        file = put(store, prefix, ".arrow", table_to_bytes(counts), durable=False)
        return cls(file.path, 0, file.size_bytes, len(counts), file)

    @property
    def loaded_bytes(self) -> int:
        """In memory, each value has an offset and a count."""
        return self.size_bytes + (0 if self.held_out is None else (12 - ENTRY_BYTES) * self.entries)

    @property
    def value_bytes(self) -> int:
        return max(0, self.loaded_bytes - 8 * self.entries)

    @property
    def table_bytes(self) -> int:
        return table_bytes(self.entries, self.value_bytes)


@dataclass(frozen=True)
class HashRange:
    """The values of one vocabulary whose hashes are in [`low`, `high`), and the inputs that count them."""

    vocabulary: int
    inputs: list[Entries]
    low: int = 0
    high: int = 1 << 32
    density: tuple[float, float] | None = None
    """If a sample was taken: the distinct values for each hash of the range, and their bytes."""
    known: Entries | None = None
    """Values of all ranges that a table holds before the inputs are added."""

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.inputs)

    @property
    def estimate(self) -> tuple[int, int] | None:
        """The number of distinct values and their bytes, by the sample, plus a tenth."""
        span = 1.1 * (self.high - self.low)
        known = (self.known.entries, self.known.value_bytes) if self.known else (0, 0)
        return self.density and (
            int((self.density[0] + known[0] / (1 << 32)) * span),
            int((self.density[1] + known[1] / (1 << 32)) * span),
        )

    @property
    def guess(self) -> tuple[int, int]:
        """`estimate` without a sample. A long input shares few of its values with the others, and a short one most."""
        long = [part for part in self.inputs if part.entries > _LONG_ENTRIES]
        share = _DISTINCT_SHARE * (self.high - self.low) / (1 << 32)
        return int(share * sum(part.entries for part in long)), int(share * sum(part.value_bytes for part in long))

    def holds(self, values: pa.Array) -> np.ndarray:
        if self.high - self.low == 1 << 32:
            return np.ones(len(values), np.bool_)
        hashes = _range_hashes(values)
        return (hashes >= self.low) & (hashes < self.high)

    def cut(self, count: int) -> list["HashRange"]:
        bounds = [self.low + (self.high - self.low) * n // count for n in range(count + 1)]
        return [replace(self, low=low, high=high) for low, high in pairwise(bounds)]


def read_each(context: BuildContext, rule: VocabularyRule, inputs: Sequence[Entries | FileRef]) -> Iterator[Slices]:
    """For each input, yield an iterator over slices of its values and their counts."""
    sizes = [part.loaded_bytes if isinstance(part, Entries) else part.size_bytes for part in inputs]
    loaded = prefetched(partial(_batches, context, rule), inputs, sizes, context.ahead_bytes)
    for batches, later in zip_longest(loaded, inputs[_INPUTS_AHEAD:]):
        if isinstance(later, Entries) and later.file is None:
            read_staged_soon(context.staging, later.path, later.offset, later.size_bytes)
        parts = (batch[at : at + _SLICE_VALUES] for batch in batches for at in range(0, len(batch), _SLICE_VALUES))
        yield ((widened(part.column("value"), rule), to_numpy(part.column("count"))) for part in parts)


def read_entries(context: BuildContext, rule: VocabularyRule, inputs: Sequence[Entries | FileRef]) -> Slices:
    """The slices of all inputs, in turn."""
    return chain.from_iterable(read_each(context, rule, inputs))


def _batches(context: BuildContext, rule: VocabularyRule, part: Entries | FileRef) -> list[pa.RecordBatch]:
    if isinstance(part, Entries):
        if part.file is None:
            data = read_staged(context.staging, part.path, part.offset, part.size_bytes)
            if part.held_out is not None:
                return [counts_from_bytes(data, rule.value_type, held_out=part.held_out)]
            return [pa.ipc.read_record_batch(data, pa.schema({"value": rule.value_type, "count": pa.int64()}))]
        part = part.file
    return table_from_bytes(get(context.store_for(part.path), part)).to_batches()


def add_up(
    context: BuildContext,
    ranges: list[HashRange],
    then: Callable[[BuildContext, HashRange], T],
    step: str,
    executor: Executor,
    progress: Progress,
) -> dict[int, list[T]]:
    """Cut `ranges` until `summed` fits in a task, and call `then` on each part. Returns the results by vocabulary."""
    ready: list[HashRange] = []
    while ranges:
        wide, tasks = [], []
        for hashes in _with_densities(context, ranges, f"{step} in a sample", executor, progress):
            count = _parts(context, hashes)
            if count <= _MAX_READS and len(hashes.inputs) <= _MAX_INPUTS:
                ready += hashes.cut(count)
                continue
            count, sizes = min(count, _MAX_CUTS), [part.table_bytes for part in hashes.inputs]
            max_size = min(context.task_bytes, _MAX_TABLE_BYTES)
            groups = group_by_size(hashes.inputs, sizes, max_size=max_size, max_items=_MAX_INPUTS)
            tasks += [
                partial(_scatter, context, replace(hashes, inputs=group, density=None), count) for group in groups
            ]
            wide.append((hashes.cut(count), len(groups)))
        scattered, ranges = iter(executor.run(f"{step} by range", tasks, progress)), []
        for cuts, task_count in wide:
            by_cut = zip(*islice(scattered, task_count), strict=True)
            ranges += [replace(cut, inputs=list(inputs)) for cut, inputs in zip(cuts, by_cut, strict=True)]
    # The largest first, so that no worker is left with one at the end.
    ready.sort(key=lambda hashes: -hashes.size_bytes)
    last_tasks = [partial(then, context, hashes) for hashes in ready]
    results = executor.run_batched(step, last_tasks, [hashes.size_bytes for hashes in ready], progress)
    by_vocabulary: dict[int, list[T]] = {}
    for hashes, result in sorted(zip(ready, results, strict=True), key=lambda pair: pair[0].low):
        by_vocabulary.setdefault(hashes.vocabulary, []).append(result)
    return by_vocabulary


def summed(context: BuildContext, hashes: HashRange, table: ValueTable | None = None) -> ValueTable:
    """Count the range's values that have a count, into `table` if one is given."""
    rule = context.vocabularies[hashes.vocabulary].rule
    table = table or ValueTable(rule.value_type)
    table.reserve(*(hashes.estimate or hashes.guess))
    for values, counts in read_entries(context, rule, hashes.inputs):
        wanted = (counts > 0) & hashes.holds(values)
        table.add(*((values, counts) if wanted.all() else (values.filter(to_arrow(wanted)), counts[wanted])))
    return table


def _with_densities(
    context: BuildContext, ranges: list[HashRange], step: str, executor: Executor, progress: Progress
) -> list[HashRange]:
    """Inputs usually have many values in common. Sample the ranges where knowing how many may save reads."""
    tasks = {
        number: partial(_density, context, hashes)
        for number, hashes in enumerate(ranges)
        if not hashes.density and 2 < _parts(context, hashes) <= _SAMPLE_PARTS and len(hashes.inputs) <= _MAX_INPUTS
    }
    found = dict(zip(tasks, executor.run(step, list(tasks.values()), progress), strict=True))
    return [replace(hashes, density=found.get(number, hashes.density)) for number, hashes in enumerate(ranges)]


def _density(context: BuildContext, hashes: HashRange) -> tuple[float, float]:
    sample = hashes.cut(_SAMPLE_PARTS)[0]
    table = summed(context, sample)
    span = max(sample.high - sample.low, 1)
    return table.size / span, table.values().nbytes / span


def _range_hashes(values: pa.Array) -> np.ndarray:
    # A `ValueTable` places values by the low bits of their hashes, so ranges use the high bits.
    return (hashes_of(values) >> np.uint64(32)).view(np.int64)


def _parts(context: BuildContext, hashes: HashRange) -> int:
    """How many parts the range needs to fit in memory. Without a sample, all values are assumed to differ."""
    largest = max((part.loaded_bytes for part in hashes.inputs), default=0)
    free_bytes = max(context.task_bytes - largest, context.task_bytes // 2)
    size_bytes = sum(part.table_bytes for part in hashes.inputs)
    if hashes.estimate:
        size_bytes = table_bytes(*hashes.estimate, reserved=True)
    needed = 1 + size_bytes // min(free_bytes, _MAX_TABLE_BYTES)
    return min(needed, hashes.high - hashes.low)


def _scatter(context: BuildContext, hashes: HashRange, count: int) -> list[Entries]:
    entries, path, parts = dictionary_of(summed(context, hashes)), f"counts/{uuid.uuid4().hex}", []
    places = np.searchsorted([cut.high for cut in hashes.cut(count)], _range_hashes(entries.column("value")), "right")
    order = np.argsort(places.astype(np.uint8), kind="stable")
    with context.staging.draft("counts") as draft:
        for picks in np.split(order, np.cumsum(np.bincount(places, minlength=count))[:-1]):
            parts.append(Entries(path, *append(draft, [entries.take(to_arrow(picks)).serialize()]), len(picks)))
        draft.publish(path, durable=False)
    return parts
