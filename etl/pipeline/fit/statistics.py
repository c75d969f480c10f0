"""A segment's tally: what the fit needs of its training rows, in files that the segment keeps."""

from dataclasses import dataclass
from functools import partial

from etl.accounting import RowAudit
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import Entries, HashRange, add_up, summed
from etl.pipeline.prepare import summaries
from etl.pipeline.prepare.prepare import Prepared
from etl.progress import Progress
from etl.shuffle.keys import split_and_bucket
from etl.spec.split import TRAIN
from etl.storage.records import FileRef, put, table_to_bytes
from etl.vocabulary.table import dictionary_of

STATISTICS = "statistics"


@dataclass(frozen=True)
class SegmentStats:
    audit: RowAudit
    rows: int
    training_rows: int
    missing: dict[str, int]
    linked: tuple[FileRef, ...]
    statistics: FileRef | None
    counts: list[list[Entries]]
    """By slot: the count of every training value, those too rare for an id included. Each value is in one file."""

    def summaries(self, context: BuildContext) -> dict[str, tuple[FileRef, ...]]:
        """As the manifest lists them."""
        pairs = zip(context.slots, self.counts, strict=True)
        counts = {slot.counts_key: tuple(part.file for part in own if part.file) for slot, own in pairs}
        return {STATISTICS: (self.statistics,), **counts} if self.statistics else counts


def tally(context: BuildContext, prepared: Prepared, executor: Executor, progress: Progress) -> SegmentStats:
    statistics = None
    if refs := summaries.narrow(context, prepared.summaries, executor, progress):
        [statistics] = executor.run("fit: merge summaries", [partial(_keep_summaries, context, refs)], Progress())
    shares = [
        HashRange(slot, [Entries(run.files[0].path, *run.dictionaries[slot]) for run in prepared.runs])
        for slot in range(len(context.slots))
    ]
    counts = add_up(context, shares, _keep_counts, "fit: count values", executor, progress)
    groups = [(group, rows) for run in prepared.runs for group, rows in run.rows.items()]
    return SegmentStats(
        audit=prepared.audit,
        rows=sum(rows for _, rows in groups),
        training_rows=sum(rows for group, rows in groups if context.splits[split_and_bucket(group)[0]] == TRAIN),
        missing=prepared.missing,
        linked=prepared.linked,
        statistics=statistics,
        counts=[counts[slot] for slot in range(len(context.slots))],
    )


def _keep_summaries(context: BuildContext, refs: list[FileRef]) -> FileRef:
    return put(
        context.pending,
        "fitted/summaries",
        ".arrow",
        summaries.to_bytes(summaries.merged(context, refs)),
        durable=False,
    )


def _keep_counts(context: BuildContext, share: HashRange) -> Entries:
    counts = dictionary_of(summed(context, share))
    return Entries.of_file(
        put(context.pending, "fitted/counts", ".arrow", table_to_bytes(counts), durable=False), len(counts)
    )
