"""One new segment on its way through the stages. Each stage leaves a memo, so the driver holds little between them."""

from dataclasses import dataclass

from etl.pipeline import memos
from etl.pipeline.accounts import Books, total_books
from etl.pipeline.cluster import Cluster
from etl.pipeline.derive import SetUp
from etl.pipeline.finish import finish
from etl.pipeline.fit import Fit
from etl.pipeline.job import Job
from etl.pipeline.layout import Layout
from etl.pipeline.linked import lists_unchanged
from etl.pipeline.prepare import Prepared, prepare
from etl.pipeline.tally import Tally, tally
from etl.progress import Progress
from etl.sources.derived import DerivingFormat
from etl.sources.units import Unit
from etl.storage.manifest import Segment, Shard, with_shards
from etl.storage.records import FileRef, put


@dataclass(frozen=True)
class _Written:
    shards: list[Shard]
    late: Books
    with_nulls: set[str]


class NewSegment:
    """`job` has the segment's inputs and cuts."""

    tally: Tally
    segment: Segment
    books: Books
    with_nulls: set[str]

    def __init__(self, job: Job, units: list[Unit]) -> None:
        self.job, self.units = job, units
        self.reused = 0
        """The units that an earlier attempt had prepared."""
        self._name = memos.digest(memos.units_digest(units), job.cuts.model_dump())
        self._prepared: Prepared | None = None

    def prepare(self, cluster: Cluster, progress: Progress) -> Books:
        job = self.job
        known = memos.recall(job, f"tally-{self._name}", Tally) if job.resumed else None
        if known and lists_unchanged(job.spec, job.kept, known.linked):
            self.tally, self.reused = known, len(self.units)
            return known.books
        self._prepared = prepare(job, self.units, cluster, progress)
        self.reused = self._prepared.reused
        return self._prepared.books

    def count(self, cluster: Cluster, progress: Progress, *, holds_runs: bool) -> None:
        """Unless it `holds_runs`, it fetches them again for `finish`."""
        if self._prepared:
            self.tally = memos.note(
                self.job, f"tally-{self._name}", Tally, tally(self.job, self._prepared, cluster, progress)
            )
        self._prepared = self._prepared if holds_runs else None

    def finish(self, fit: Fit, state: FileRef, layout: Layout, cluster: Cluster, progress: Progress) -> None:
        job, linked = self.job, [ref.checksum for ref in self.tally.linked]
        name = memos.digest(self._name, state.checksum, linked, fit.buckets and fit.buckets.edges)
        written = memos.recall(job, f"segment-{name}", _Written) if job.resumed else None
        if written is None:
            runs = (self._prepared or prepare(job, self.units, cluster, progress, again=True)).runs
            written = memos.note(
                job, f"segment-{name}", _Written, _Written(*finish(job, fit, layout, runs, name, cluster, progress))
            )
            job.staging.remove_all([file.path for run in runs for file in run.files])
        self._prepared, self.with_nulls = None, written.with_nulls
        books = total_books([self.tally.books, written.late])
        kept = books.accounts.kept - sum(written.late.accounts.rejected.values())
        stored = sum(shard.rows for shard in written.shards)
        self.books = books._replace(accounts=books.accounts.model_copy(update={"kept": kept, "stored": stored}))
        segment = Segment(
            fit=state,
            inputs=job.inputs,
            linked=self.tally.linked,
            summaries=self.tally.summaries(job),
            missing={name: count for name, count in self.tally.missing.items() if count},
            strata=_stage_strata(job),
        )
        self.segment = with_shards(job.pending, segment, written.shards)

    def close_books(self, set_up: SetUp | None) -> None:
        job = self.job
        self.books = set_up.books_with(self.books) if set_up else self.books
        accounts = self.books.accounts
        reshaped = (
            isinstance(job.format, DerivingFormat) or set_up or any(own.needs.splits_records for own in job.encoders)
        )
        if not accounts.balanced or not (reshaped or job.spec.pack or accounts.stored == accounts.kept):
            raise RuntimeError(f"the accounts do not balance: {accounts}")
        self.segment = self.segment.model_copy(update={"accounts": accounts, "rejected": self.books.rejected})


def _stage_strata(job: Job) -> FileRef | None:
    if not (job.spec.split and job.spec.split.stratify):
        return None
    return put(
        job.pending, "fitted/strata", ".json", job.cuts.model_dump_json(include={"strata"}).encode(), durable=False
    )
