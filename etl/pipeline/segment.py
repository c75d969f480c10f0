"""One new segment on its way through the stages. Each stage leaves a memo, so the driver holds little between them."""

from dataclasses import dataclass

from etl.accounting import RowAudit, total_audit
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.derive import SetUp
from etl.pipeline.finish.schema import ShardSchema
from etl.pipeline.finish.shards import finish
from etl.pipeline.fit.fit import Fit
from etl.pipeline.fit.statistics import SegmentStats, tally
from etl.pipeline.prepare.linked_files import lists_unchanged
from etl.pipeline.prepare.prepare import Prepared, prepare
from etl.progress import Progress
from etl.sources.units import Unit
from etl.storage.manifest import Segment, Shard, with_shards
from etl.storage.records import FileRef, put


@dataclass(frozen=True)
class _Written:
    shards: list[Shard]
    late: RowAudit
    with_nulls: set[str]


class NewSegment:
    """`job` has the segment's inputs and cuts."""

    tally: SegmentStats
    segment: Segment
    audit: RowAudit
    with_nulls: set[str]

    def __init__(self, context: BuildContext, units: list[Unit]) -> None:
        self.context, self.units = context, units
        self.reused = 0
        """The units that an earlier attempt had prepared."""
        self._name = checkpoints.digest(checkpoints.units_digest(units), context.boundaries.model_dump())
        self._prepared: Prepared | None = None

    def prepare(self, executor: Executor, progress: Progress) -> RowAudit:
        context = self.context
        known = checkpoints.load(context, f"tally-{self._name}", SegmentStats) if context.resumed else None
        if known and lists_unchanged(context.spec, context.dataset_store, known.linked):
            self.tally, self.reused = known, len(self.units)
            return known.audit
        self._prepared = prepare(context, self.units, executor, progress)
        self.reused = self._prepared.reused
        return self._prepared.audit

    def count(self, executor: Executor, progress: Progress, *, holds_runs: bool) -> None:
        """Unless it `holds_runs`, it fetches them again for `finish`."""
        if self._prepared:
            self.tally = checkpoints.save(
                self.context,
                f"tally-{self._name}",
                SegmentStats,
                tally(self.context, self._prepared, executor, progress),
            )
        self._prepared = self._prepared if holds_runs else None

    def finish(self, fit: Fit, state: FileRef, layout: ShardSchema, executor: Executor, progress: Progress) -> None:
        context, linked = self.context, [ref.checksum for ref in self.tally.linked]
        name = checkpoints.digest(self._name, state.checksum, linked, fit.buckets and fit.buckets.edges)
        written = checkpoints.load(context, f"segment-{name}", _Written) if context.resumed else None
        if written is None:
            runs = (self._prepared or prepare(context, self.units, executor, progress, again=True)).runs
            written = checkpoints.save(
                context,
                f"segment-{name}",
                _Written,
                _Written(*finish(context, fit, layout, runs, name, executor, progress)),
            )
            context.staging.remove_all([file.path for run in runs for file in run.files])
        self._prepared, self.with_nulls = None, written.with_nulls
        audit = total_audit([self.tally.audit, written.late])
        kept = audit.accounts.kept - sum(written.late.accounts.rejected.values())
        stored = sum(shard.rows for shard in written.shards)
        self.audit = audit._replace(accounts=audit.accounts.model_copy(update={"kept": kept, "stored": stored}))
        segment = Segment(
            fit=state,
            inputs=context.inputs,
            linked=self.tally.linked,
            summaries=self.tally.summaries(context),
            missing={name: count for name, count in self.tally.missing.items() if count},
            strata=_stage_strata(context),
        )
        self.segment = with_shards(context.pending, segment, written.shards)

    def close_books(self, set_up: SetUp | None) -> None:
        context = self.context
        self.audit = set_up.books_with(self.audit) if set_up else self.audit
        accounts = self.audit.accounts
        reshaped = set_up or any(own.needs.splits_records for own in context.encoders)
        if not accounts.balanced or not (reshaped or context.spec.pack or accounts.stored == accounts.kept):
            raise RuntimeError(f"the accounts do not balance: {accounts}")
        self.segment = self.segment.model_copy(update={"accounts": accounts, "rejected": self.audit.rejected})


def _stage_strata(context: BuildContext) -> FileRef | None:
    if not (context.spec.split and context.spec.split.stratify):
        return None
    return put(
        context.pending,
        "fitted/strata",
        ".json",
        context.boundaries.model_dump_json(include={"strata"}).encode(),
        durable=False,
    )
