"""Read the benchmarks of `decontaminate`, and stage the index of their n-grams for the build's tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.curation.decontaminate import DecontaminateStep, texts_in
from etl.curation.ngrams import BUILDING_BYTES, Lengths, NgramIndex, entries_of
from etl.curation.words import word_hashes
from etl.errors import BudgetError, InputError
from etl.options import format_size
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.plan.benchmarks import BenchmarkFile
from etl.progress import Progress
from etl.sources.base import Request
from etl.sources.chunks import read_unit
from etl.sources.units import FileRange, Unit
from etl.storage.arrays import from_values
from etl.storage.records import FileRef, put, table_to_bytes
from etl.storage.store import Store
from etl.text.nested import to_python

_CHUNK_BYTES = 1 << 20


class _Staged(NamedTuple):
    file: FileRef
    size_bytes: int
    """The index's size in a worker's memory."""
    items: int
    short_items: int


def with_benchmarks(
    files: Sequence[BenchmarkFile], context: BuildContext, executor: Executor, progress: Progress
) -> tuple[BuildContext, list[str]]:
    """Index the benchmarks. Returns a context that has the index and leaves memory for it, and notes for the user."""
    step = next(step for step in context.curation.steps if isinstance(step, DecontaminateStep))
    names = tuple(dict.fromkeys(file.name for file in files))
    task = partial(_stage_index, files, names, step.lengths, context.staging, context.task_bytes)
    [staged] = executor.run("index the benchmarks", [task], progress)
    ready = replace(step, names=names, index=(context.staging, staged.file))
    curation = replace(context.curation, steps=tuple(ready if own is step else own for own in context.curation.steps))
    note = (
        f"{staged.short_items:,} of {staged.items:,} test items have under {step.lengths.min_words} words, so they "
        "match only a text that has no further word. `min_words` changes that."
    )
    task_bytes = context.task_bytes - staged.size_bytes
    context = replace(context, curation=curation, task_bytes=task_bytes, index_bytes=staged.size_bytes)
    return context, [note] if staged.short_items else []


def _stage_index(
    files: Sequence[BenchmarkFile], names: Sequence[str], lengths: Lengths, staging: Store, task_bytes: int
) -> _Staged:
    numbers, entries, keys, items, short_items = {name: n for n, name in enumerate(names)}, [], 0, 0, 0
    for file in sorted(files, key=lambda file: numbers[file.name]):
        before = items
        for texts in _items(file):
            words = word_hashes(texts)
            sizes = np.diff(words.offsets)
            items += int(np.count_nonzero(sizes))
            short_items += int(np.count_nonzero((sizes > 0) & (sizes < lengths.min_words)))
            entries.append((numbers[file.name], entries_of(words, lengths)))
            if (keys := keys + len(entries[-1][1])) * BUILDING_BYTES > task_bytes:
                raise BudgetError(
                    f"{file.file}: the benchmarks have over {task_bytes // BUILDING_BYTES:,} n-grams, which is all "
                    f"that a task's {format_size(task_bytes)} can index. Raise --memory, lower --workers, or name "
                    "fewer files or `columns` in `against`."
                )
        if items == before:
            raise InputError(f"{file.file}: this benchmark has no test item. Fill the file, or leave it out.")
    table = NgramIndex.table_of(entries)
    entries.clear()
    ref = put(staging, "benchmarks/index", ".arrow", table_to_bytes(table), durable=False)
    return _Staged(ref, NgramIndex(table).size_bytes, items, short_items)


def _items(benchmark: BenchmarkFile) -> Iterator[pa.Array]:
    """Yield a benchmark's test items. Each text is one, also within a list or a conversation."""
    file, schema, options = benchmark.file, benchmark.schema, benchmark.storage_options
    request = Request(schema, _CHUNK_BYTES, storage_options=options, nested=frozenset(schema.names))
    unit = Unit([FileRange(0, file, benchmark.probe.parts)])
    for chunk in read_unit(benchmark.format, unit, request) if benchmark.probe.parts else ():
        for _, bad in chunk.bad:
            place = f"{file}, {benchmark.format.position_unit} {bad.position}"
            raise InputError(f"{place}: {bad.reason}: {bad.detail}\nIts test item would go unnoticed. Fix the file.")
        try:
            values = [value for column in chunk.rows.columns for value in to_python(column)]
        except UnicodeDecodeError:
            raise InputError(f"{file}: a test item is not UTF-8. Fix the file.") from None
        yield from_values([text for value in values for text in texts_in(value)], pa.string())
