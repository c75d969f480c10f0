"""A segment's statistics: what the fit needs to know of its training rows, in files that the segment keeps."""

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
from etl.storage.records import FileRef, put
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
    """For each vocabulary: the counts of all training values, even rare ones without an id. Each is in one file."""

    def summaries(self, context: BuildContext) -> dict[str, tuple[FileRef, ...]]:
        """The files of statistics and counts, under their keys in the manifest."""
        pairs = zip(context.vocabularies, self.counts, strict=True)
        counts = {vocabulary.counts_key: tuple(part.file for part in parts if part.file) for vocabulary, parts in pairs}
        return {STATISTICS: (self.statistics,), **counts} if self.statistics else counts


def segment_stats(context: BuildContext, prepared: Prepared, executor: Executor, progress: Progress) -> SegmentStats:
    statistics = None
    if refs := summaries.premerge(context, prepared.summaries, executor, progress):
        [statistics] = executor.run("fit: merge summaries", [partial(_keep_summaries, context, refs)], Progress())
    indices = range(len(context.vocabularies))
    ranges = [HashRange(index, [Entries.of_run(run, index) for run in prepared.runs]) for index in indices]
    counts = add_up(context, ranges, _keep_counts, "fit: count values", executor, progress)
    groups = [(group, rows) for run in prepared.runs for group, rows in run.rows.items()]
    return SegmentStats(
        audit=prepared.audit,
        rows=sum(rows for _, rows in groups),
        training_rows=sum(rows for group, rows in groups if context.splits[split_and_bucket(group)[0]] == TRAIN),
        missing=prepared.missing,
        linked=prepared.linked,
        statistics=statistics,
        counts=[counts[index] for index in indices],
    )


def _keep_summaries(context: BuildContext, refs: list[FileRef]) -> FileRef:
    data = summaries.to_bytes(summaries.merged(context, refs))
    return put(context.pending, "fitted/summaries", ".arrow", data, durable=False)


def _keep_counts(context: BuildContext, hashes: HashRange) -> Entries:
    return Entries.write(context.pending, "fitted/counts", dictionary_of(summed(context, hashes)))
