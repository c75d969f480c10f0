"""The prepare stage: read each unit once, do the work that needs no statistics, and stage the rows as sorted runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from etl.errors import InputError
from etl.features.chunk import prepare_rows
from etl.features.ledger import Ledger
from etl.pipeline import summaries
from etl.pipeline.accounts import Bookkeeper, Books, total_books
from etl.pipeline.cluster import Cluster, report
from etl.pipeline.counts import dictionary_of
from etl.pipeline.job import Job
from etl.pipeline.keys import Keyer, derived_keys, order_words, split_and_bucket
from etl.pipeline.linked import Linker
from etl.pipeline.runs import Run, Stager, staged_rows
from etl.progress import Progress
from etl.sources.base import Request
from etl.sources.units import Chunk, Unit, read_unit
from etl.spec.model import TRAIN
from etl.storage.records import FileRef
from etl.vocabulary.ids import local_ids
from etl.vocabulary.rule import REFUSED
from etl.vocabulary.table import ValueTable


@dataclass(frozen=True)
class Prepared:
    runs: list[Run]
    summaries: list[FileRef]
    books: Books
    linked: tuple[FileRef, ...] = ()
    """Lists of the files that rows named."""


def prepare(job: Job, units: list[Unit], cluster: Cluster, progress: Progress) -> Prepared:
    counted = all(unit.rows for unit in units)
    weights = [unit.rows if counted else 1 for unit in units]
    tasks = [partial(_prepare_unit, job, unit, counted) for unit in units]
    parts = cluster.run("prepare", tasks, progress, weights, "rows" if counted else "units")
    runs = [replace(run, number=number) for number, run in enumerate(run for part in parts for run in part.runs)]
    prepared = Prepared(
        runs,
        [ref for part in parts for ref in part.summaries],
        total_books([part.books for part in parts]),
        tuple(dict.fromkeys(ref for part in parts for ref in part.linked)),
    )
    if job.segment == 0 and not any(
        job.splits[split_and_bucket(group)[0]] == TRAIN for run in runs for group in run.rows
    ):
        raise InputError(_no_training_rows(prepared.books))
    return prepared


def _prepare_unit(job: Job, unit: Unit, counted: bool) -> Prepared:
    work, linker = _UnitWork(job, unit), Linker(job, unit)
    for whole in read_unit(job.format, unit, request_of(job)):
        for chunk, loaded in linker.slices(whole):
            work.add(chunk, loaded)
            if counted:
                report(chunk.rows.num_rows)
    return replace(work.close(), linked=linker.close())


def request_of(job: Job) -> Request:
    plain = {name for encoder in job.encoders if not encoder.reads_dictionaries for name in encoder.inputs.names}
    plain |= {job.spec.split.by or ""} if job.spec.split else set()
    flat = {name for encoder in job.encoders if not encoder.reads_nested for name in encoder.inputs.names}
    return Request(
        job.schema,
        min(encoder.chunk_bytes for encoder in job.encoders),
        frozenset(field.name for field in job.schema if field.type == pa.string() and field.name not in plain),
        job.spec.source.storage_options,
        nested=frozenset(job.schema.names) - flat,
        would_read=partial(_would_read, job),
    )


def _would_read(job: Job, name: str) -> bool:
    return any(name in feature.inputs([*job.schema.names, name]) for feature in job.spec.features.values())


class _UnitWork:
    def __init__(self, job: Job, unit: Unit) -> None:
        self._job = job
        files = {stretch.number: stretch.file for stretch in unit.stretches}
        self._keyer = Keyer(job.spec, job.splits, files)
        self._bookkeeper = Bookkeeper(job, lambda number: str(files[number]))
        self._stager = Stager(job)
        self._tables = self._new_tables()
        self._summaries: summaries.Summaries | None = None
        self._runs: list[Run] = []
        # A row that may yet be rejected must know where it came from.
        self._keeps_origins = any(rule.unknown_id == REFUSED for _, rule in job.vocabularies)

    def add(self, chunk: Chunk, loaded: Mapping[str, Sequence[object]]) -> None:
        job = self._job
        ledger = Ledger(chunk.rows.num_rows)
        ledger.loaded = loaded
        inputs = {encoder.name: chunk.rows.select(encoder.inputs.names) for encoder in job.encoders}
        rows = prepare_rows(job.encoders, inputs, ledger)
        self._bookkeeper.enter(chunk, ledger)
        keys, splits = (values[rows.records] for values in self._keyer.keys_and_splits(chunk.rows, chunk.origins))
        if rows.pieces is not None:
            keys = derived_keys(keys, rows.pieces)
        training = splits == self._keyer.train

        latest = summaries.summarize(job, rows.arrays, training)
        self._summaries = latest if self._summaries is None else summaries.merge(job, self._summaries, latest)
        arrays = rows.arrays | {name: local_ids(rows.arrays[name], own, training) for name, own in self._tables.items()}
        origins = chunk.origins[rows.records] if self._keeps_origins else None
        self._stager.add(staged_rows(arrays, order_words(splits, keys), origins))
        if self._stager.is_full(sum(table.size_bytes for own in self._tables.values() for table in own)):
            self._flush()

    def close(self) -> Prepared:
        self._flush()
        refs = [] if self._summaries is None else [summaries.stage(self._job, self._summaries)]
        return Prepared(self._runs, refs, self._bookkeeper.close())

    def _flush(self) -> None:
        if self._stager:
            self._runs.append(self._stager.flush(self._dictionaries()))
        self._tables = self._new_tables()

    def _dictionaries(self) -> Iterator[pa.RecordBatch]:
        """Each table's content in slot order. A table is let go as it is written, to make room for the sort."""
        for own in self._tables.values():
            while own:
                yield dictionary_of(own.pop(0))

    def _new_tables(self) -> dict[str, list[ValueTable]]:
        return {
            encoder.name: [ValueTable(rule.value_type) for rule in encoder.vocabularies]
            for encoder in self._job.encoders
            if encoder.vocabularies
        }


def _no_training_rows(books: Books) -> str:
    accounts = books.accounts
    lines = [f"No training rows are left of the {accounts.read:,} read, so nothing can be fitted."]
    lines += [f"  {count:,} filtered: {reason}" for reason, count in accounts.filtered.items()]
    lines += [
        f"  {count:,} rejected: {reason} ({books.examples[reason]})" for reason, count in accounts.rejected.items()
    ]
    if accounts.kept:
        lines.append(f"  {accounts.kept:,} fell into other splits")
    return "\n".join(lines)
