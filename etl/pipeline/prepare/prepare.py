"""Read each unit once, do the work that needs no statistics, and stage the rows as sorted runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.accounting import RowAudit, RowAuditor, total_audit
from etl.features.chunk import prepare_rows
from etl.features.ledger import Ledger
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare import summaries
from etl.pipeline.prepare.lengths import staged_lengths
from etl.pipeline.prepare.linked_files import LinkedFiles, lists_unchanged
from etl.pipeline.prepare.read import IDENTITY, KEY, SPLIT, RecordReader
from etl.pipeline.prepare.target_sums import SumFiles, TargetSums, joined
from etl.progress import Progress
from etl.shuffle.keys import derived_keys, order_words
from etl.shuffle.large_values import ValueWriter
from etl.shuffle.runs import Run, RunWriter, staged_rows, total
from etl.sources.units import Chunk, Unit
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef
from etl.vocabulary.ids import local_ids
from etl.vocabulary.rule import REFUSED
from etl.vocabulary.run_counts import counts_to_bytes
from etl.vocabulary.table import ValueTable

# How many values each table held in the first run of the last unit. Starting at that size saves growing them.
_last_sizes: dict[str, list[int]] = {}


@dataclass(frozen=True)
class Prepared:
    runs: list[Run]
    summaries: list[FileRef]
    audit: RowAudit
    missing: dict[str, int]
    """For each column that a feature reads, how many kept records have no value."""
    linked: tuple[FileRef, ...] = ()
    """Lists of the files that rows named."""
    reused: int = 0
    """The number of units that an earlier attempt had prepared."""
    sums: SumFiles = field(default_factory=dict)
    row_lists: tuple[FileRef, ...] = ()


def prepare(
    context: BuildContext, units: list[Unit], executor: Executor, progress: Progress, *, again: bool = False
) -> Prepared:
    """`again` says that this attempt has prepared the units already, and only needs their results back."""
    counted = all(unit.rows for unit in units)
    weights = [unit.rows if counted else 1 for unit in units]
    tasks = [partial(_prepare_unit, context, unit, counted, context.resumed or again) for unit in units]
    parts = executor.run("prepare", tasks, Progress() if again else progress, weights, "rows" if counted else "units")
    return Prepared(
        [run for part in parts for run in part.runs],
        [ref for part in parts for ref in part.summaries],
        total_audit([part.audit for part in parts]),
        dict(total(Counter(part.missing) for part in parts)),
        tuple(dict.fromkeys(ref for part in parts for ref in part.linked)),
        sum(part.reused for part in parts),
        sums=joined([part.sums for part in parts]),
        row_lists=tuple(ref for part in parts for ref in part.row_lists),
    )


def _prepare_unit(context: BuildContext, unit: Unit, counted: bool, resumes: bool) -> Prepared:
    name = f"unit-{checkpoints.digest(checkpoints.unit_digest(unit), context.boundaries.model_dump())}"
    known = checkpoints.load(context, name, Prepared) if resumes else None
    files = [file_range.file for file_range in unit.ranges]
    if known and lists_unchanged(context.spec, files[0].source, context.dataset_store, known.linked, files):
        return replace(known, reused=1)
    reader, linked_files = RecordReader(context, unit), LinkedFiles(context, unit)
    with ValueWriter(context.staging, [encoder.name for encoder in context.large_encoders]) as values:
        writer = _UnitWriter(context, unit, reader.train, values)
        writer.auditor.enter_skipped(unit)
        for read, ledger, kept in reader.chunks(linked_files):
            writer.auditor.enter(read, ledger, final=False)
            for chunk, loaded in linked_files.slices(kept):
                writer.add(chunk, loaded)
                report(len(chunk.origins) if counted else 0)
            report(read.records - len(kept.origins) if counted else 0)
        prepared = replace(writer.close(), linked=linked_files.close(), row_lists=reader.row_lists())
    return checkpoints.save(context, name, Prepared, prepared)


class _UnitWriter:
    def __init__(self, context: BuildContext, unit: Unit, train: int, values: ValueWriter) -> None:
        self._context, self._train, self._values = context, train, values
        files = {file_range.number: file_range.file for file_range in unit.ranges}
        source = context.format.format_of(unit.ranges[0].file.source)
        self.auditor = RowAuditor(context.pending, source, lambda number: str(files[number]))
        self._run_writer = RunWriter(context)
        self._sums = TargetSums(context)
        self._tables: list[ValueTable] = []
        self._summaries: summaries.Summaries | None = None
        self._runs: list[Run] = []
        self._inputs = {encoder.name: encoder.inputs.names for encoder in context.encoders}
        self._missing = dict.fromkeys((name for names in self._inputs.values() for name in names), 0)
        # A row that may be rejected after the fit must carry its place in the source.
        self._keeps_origins = any(vocabulary.rule.unknown_id == REFUSED for vocabulary in context.vocabularies)

    def add(self, chunk: Chunk, loaded: Mapping[str, Sequence[object]]) -> None:
        context = self._context
        if not self._tables:
            sizes = _last_sizes.get(context.attempt) or [0] * len(context.vocabularies)
            self._tables = [
                ValueTable(rule.value_type, n) for (_, rule), n in zip(context.vocabularies, sizes, strict=True)
            ]
        ledger = Ledger(chunk.rows.num_rows)
        ledger.loaded = loaded
        inputs = {feature: chunk.rows.select(names) for feature, names in self._inputs.items()}
        rows = prepare_rows(context.encoders, inputs, ledger)
        self.auditor.enter(chunk, ledger)
        self._count_missing(chunk.rows, None if ledger.kept.all() else to_arrow(ledger.kept))
        keys, splits = (to_numpy(chunk.rows.column(name))[rows.records] for name in (KEY, SPLIT))
        if rows.part_numbers is not None:
            keys = derived_keys(keys, rows.part_numbers)
        training = splits == self._train
        if self._sums:
            identities = to_numpy(chunk.rows.column(IDENTITY))[rows.records]
            rows = replace(rows, arrays=self._sums.add(rows.arrays, identities, training))

        latest = summaries.summarize(context, rows.arrays, training)
        self._summaries = latest if self._summaries is None else summaries.merge(context, self._summaries, latest)
        arrays = rows.arrays | {
            name: local_ids(rows.arrays[name], [self._tables[index] for index in indices], training)
            for name, indices in context.vocabulary_indices.items()
        }
        origins = chunk.origins[rows.records] if self._keeps_origins else None
        arrays |= staged_lengths(context, arrays)
        self._run_writer.add(self._values.with_places(staged_rows(arrays, order_words(splits, keys), origins)))
        if self._run_writer.is_full(sum(table.next_size_bytes for table in self._tables)):
            self._flush()

    def close(self) -> Prepared:
        self._flush()
        refs = [] if self._summaries is None else [summaries.stage(self._context, self._summaries)]
        return Prepared(self._runs, refs, self.auditor.close(), self._missing, sums=self._sums.close())

    def _count_missing(self, rows: pa.RecordBatch, kept: pa.Array | None) -> None:
        for name in self._missing:
            values = rows.column(name)
            if kept is None and not pa.types.is_floating(values.type):
                self._missing[name] += values.null_count
            else:
                absent = pc.is_null(values, nan_is_null=True)
                self._missing[name] += (absent if kept is None else pc.and_(absent, kept)).true_count

    def _flush(self) -> None:
        if self._run_writer:
            if not self._runs:
                _last_sizes.clear()
                # Tables that started with much of a run's memory would leave it no room for rows.
                if 3 * sum(table.size_bytes for table in self._tables) <= self._context.task_bytes:
                    _last_sizes[self._context.attempt] = [table.size for table in self._tables]
            self._runs.append(replace(self._run_writer.flush(self._dictionaries()), values=self._values.flush()))
        self._tables = []

    def _dictionaries(self) -> Iterator[tuple[list[np.ndarray], int]]:
        """Yield each table's values and counts. A table is freed as it is written, to make room for the sort."""
        while self._tables:
            yield counts_to_bytes(self._tables[0]), self._tables.pop(0).size
