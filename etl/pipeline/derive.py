"""The set-up job of a source that derives its rows, and what the later stages take from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import pyarrow as pa

from etl.errors import BudgetError
from etl.features.base import Summary
from etl.features.protocols import CountsIds
from etl.features.state import VocabularyFile
from etl.options import format_size
from etl.pipeline.accounts import Bookkeeper, Books, FileCounts, total_books
from etl.pipeline.budget import DRIVER_BYTES, SMALLEST_TASK_BYTES, WORKER_BYTES
from etl.pipeline.cluster import Cluster
from etl.pipeline.job import Job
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
    cluster: Cluster
    progress: Progress

    def run(self, step: str, tasks: Sequence[Callable[[], T]]) -> list[T]:
        return self.cluster.run(f"set-up: {step}", tasks, self.progress)


@dataclass(frozen=True)
class SetUp:
    job: Job
    """For the derived units."""
    derived: Derived
    books: Books
    """Of the files' records."""

    def spent(self) -> "SetUp":
        return replace(self, books=total_books([]))

    def books_with(self, rows: Books) -> Books:
        """The records in the accounts stay those of the files. Derived rows that were left out become counters."""
        own = rows.accounts
        lost = {f"derived rows left out: {why}": count for why, count in (own.filtered | own.rejected).items()}
        accounts = Accounts(stored=own.stored, counters=own.counters | lost)
        return total_books([self.books, Books(accounts, (), {}, {})])


def set_up(
    job: Job, source: DerivingFormat, units: list[Unit], limit: int | None, cluster: Cluster, progress: Progress
) -> SetUp:
    """Run the job, and say what the rest of the build will take before any of it is spent."""
    site = _Site(job.staging, job.task_bytes, cluster, progress)
    # Units that share their stretches do so for the sake of costly rows, and these are not the rows.
    units = [unit for unit in units if unit.share == 0]
    derived = source.set_up(units, job.spec.seed, job.spec.source.storage_options, site)

    workers = cluster.budget.workers
    task_bytes = job.task_bytes - derived.task_bytes - derived.mapped_bytes // workers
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

    names = {stretch.number: str(stretch.file) for unit in units for stretch in unit.stretches}
    rejected = site.run("list bad records", [partial(_reject, job, names, bad) for bad in derived.bad])
    usable = {names[number]: FileCounts(count) for number, count in derived.records.items()}
    books = total_books([Books(derived.accounts, (), {}, usable), *rejected])
    check_rejected(job.spec.max_rejected, books)
    reading = replace(job, format=derived.format, task_bytes=task_bytes, source_vocabularies=derived.vocabularies)
    return SetUp(reading, derived, books)


def source_vocabulary(job: Job, encoder: CountsIds, summary: Summary) -> VocabularyFile:
    """The values that the source gave for the encoder's ids, with their counts in the training rows."""
    parts = (table_from_bytes(get(job.staging, ref)) for ref in job.source_vocabularies[encoder.id_column])
    values = pa.concat_tables(parts).column("value").combine_chunks()
    counts = to_arrow(encoder.count_ids(summary, len(values)))
    data = table_to_bytes(pa.RecordBatch.from_arrays([values, counts], ["value", "count"]))
    ref = put(job.pending, "fitted/vocabulary", ".arrow", data, durable=False)
    return VocabularyFile(**dict(ref), name=encoder.id_column, first_id=0, values=len(values))


def _reject(job: Job, names: dict[int, str], bad: Callable[[], Iterable[tuple[int, Sequence[BadRecord]]]]) -> Books:
    bookkeeper, count = Bookkeeper(job, names.__getitem__), 0
    for number, records in bad():
        count += len(records)
        bookkeeper.count_in_file(number, FileCounts(len(records)))
        bookkeeper.reject_unparsed([(number, record) for record in records])
    books = bookkeeper.close()
    return books._replace(accounts=books.accounts.model_copy(update={"read": count}))
