"""The set-up job of a source that derives its rows, and what the later stages take from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import pyarrow as pa

from etl.accounting import FileCounts, RowAudit, RowAuditor, total_audit
from etl.errors import BudgetError
from etl.features.base import Summary
from etl.features.protocols import CountsIds
from etl.features.state import VocabularyFile
from etl.options import format_size
from etl.pipeline.budget import DRIVER_BYTES, SMALLEST_TASK_BYTES, WORKER_BYTES
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.tolerance import check_rejected
from etl.progress import Progress
from etl.sources.base import BadRecord
from etl.sources.derived import Derived, DerivingFormat
from etl.sources.units import Unit
from etl.storage.arrays import to_arrow
from etl.storage.manifest import Accounts
from etl.storage.records import get, put, table_from_bytes, table_to_bytes
from etl.storage.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class _Site:
    staging: Store
    task_bytes: int
    executor: Executor
    progress: Progress

    def run(self, step: str, tasks: Sequence[Callable[[], T]]) -> list[T]:
        return self.executor.run(f"set-up: {step}", tasks, self.progress)


@dataclass(frozen=True)
class SetUp:
    context: BuildContext
    """For the derived units."""
    derived: Derived
    audit: RowAudit
    """Of the files' records."""

    def spent(self) -> "SetUp":
        return replace(self, audit=total_audit([]))

    def books_with(self, rows: RowAudit) -> RowAudit:
        """The records in the accounts stay those of the files. Derived rows that were left out become counters."""
        own = rows.accounts
        lost = {f"derived rows left out: {why}": count for why, count in (own.filtered | own.rejected).items()}
        accounts = Accounts(stored=own.stored, counters=own.counters | lost)
        return total_audit([self.audit, RowAudit(accounts, (), {}, {})])


def set_up(
    context: BuildContext,
    source: DerivingFormat,
    units: list[Unit],
    limit: int | None,
    executor: Executor,
    progress: Progress,
) -> SetUp:
    """Run the job, and say what the rest of the build will take before any of it is spent."""
    site = _Site(context.staging, context.task_bytes, executor, progress)
    # Units that share their stretches do so for the sake of costly rows, and these are not the rows.
    units = [unit for unit in units if unit.share == 0]
    derived = source.set_up(units, context.spec.seed, context.spec.source.storage_options, site)

    workers = executor.budget.workers
    task_bytes = context.task_bytes - derived.task_bytes - derived.mapped_bytes // workers
    worker_bytes = WORKER_BYTES + SMALLEST_TASK_BYTES + derived.task_bytes
    needed = DRIVER_BYTES + workers * worker_bytes + derived.mapped_bytes
    total = sum(unit.rows for unit in derived.units)
    rows = min(total, limit or total)
    forecast = (
        f"The build will write {rows:,} {source.row_unit}, about {format_size(derived.stored_bytes * rows / total)}, "
        f"and stage as much again. With {workers} worker{'s' * (workers > 1)} it "
        f"needs {-(-needed >> 20):,} MiB of memory, of which {format_size(derived.mapped_bytes)} "
        "is mapped once a machine."
    )
    if task_bytes < SMALLEST_TASK_BYTES:
        raise BudgetError(f"{forecast} Raise --memory{', or lower --workers' * (workers > 1)}.")
    progress.note(forecast)

    names = {file_range.number: str(file_range.file) for unit in units for file_range in unit.ranges}
    rejected = site.run("list bad records", [partial(_reject, context, names, bad) for bad in derived.bad])
    usable = {names[number]: FileCounts(count) for number, count in derived.records.items()}
    audit = total_audit([RowAudit(derived.accounts, (), {}, usable), *rejected])
    check_rejected(context.spec.max_rejected, audit)
    reading = replace(context, format=derived.format, task_bytes=task_bytes, source_vocabularies=derived.vocabularies)
    return SetUp(reading, derived, audit)


def source_vocabulary(context: BuildContext, encoder: CountsIds, summary: Summary) -> VocabularyFile:
    """The values that the source gave for the encoder's ids, with their counts in the training rows."""
    parts = (table_from_bytes(get(context.staging, ref)) for ref in context.source_vocabularies[encoder.id_column])
    values = pa.concat_tables(parts).column("value").combine_chunks()
    counts = to_arrow(encoder.count_ids(summary, len(values)))
    data = table_to_bytes(pa.RecordBatch.from_arrays([values, counts], ["value", "count"]))
    ref = put(context.pending, "fitted/vocabulary", ".arrow", data, durable=False)
    return VocabularyFile(**dict(ref), name=encoder.id_column, first_id=0, values=len(values))


def _reject(
    context: BuildContext, names: dict[int, str], bad: Callable[[], Iterable[tuple[int, Sequence[BadRecord]]]]
) -> RowAudit:
    auditor, count = RowAuditor(context.pending, context.format, names.__getitem__), 0
    for number, records in bad():
        count += len(records)
        auditor.count_in_file(number, FileCounts(len(records)))
        auditor.reject_unparsed([(number, record) for record in records])
    audit = auditor.close()
    return audit._replace(accounts=audit.accounts.model_copy(update={"read": count}))
