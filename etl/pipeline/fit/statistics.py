"""A segment's statistics: what the fit needs to know of its training rows, in files that the segment keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from etl.accounting import RowAudit
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext, BuildVocabulary
from etl.pipeline.fit.counts import Entries, HashRange, add_up, summed
from etl.pipeline.prepare import summaries
from etl.pipeline.prepare.prepare import Prepared
from etl.pipeline.prepare.target_sums import SumFiles
from etl.progress import Progress
from etl.shuffle.keys import split_and_bucket
from etl.spec.split import TRAIN
from etl.storage.manifest import Segment
from etl.storage.records import FileRef, put
from etl.vocabulary.table import dictionary_of

STATISTICS = "statistics"
HELD_OUT = "held_out/"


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
    held_out: list[list[Entries]]
    """The counts in the other splits' rows. A later build must know every value that the segment holds."""
    sums: SumFiles = field(default_factory=dict)

    def summaries(self, context: BuildContext) -> dict[str, tuple[FileRef, ...]]:
        """The files of statistics and counts, under their keys in the manifest."""
        counts = {
            prefix + vocabulary.counts_key: tuple(part.file for part in parts if part.file)
            for prefix, by_vocabulary in (("", self.counts), (HELD_OUT, self.held_out))
            for vocabulary, parts in zip(context.vocabularies, by_vocabulary, strict=True)
        }
        return {STATISTICS: (self.statistics,), **counts} if self.statistics else counts


@dataclass(frozen=True)
class SegmentCounts:
    """One segment's counts of one vocabulary's values."""

    training: Sequence[Entries]
    held_out: Sequence[Entries] | None
    """None in a segment of release 0.2.0, which did not count them."""
    records: int
    fit: FileRef | None = None


@dataclass(frozen=True)
class VersionCounts:
    """The counts of one vocabulary's values in all segments of the version that is being built."""

    kept: list[SegmentCounts]
    new: list[SegmentCounts]
    columns: int
    """How many columns share the vocabulary."""

    @classmethod
    def of(
        cls, context: BuildContext, index: int, new_stats: Sequence[SegmentStats], old_segments: Sequence[Segment]
    ) -> "VersionCounts":
        # Counts are stored under the first feature that has the vocabulary, and the features may have been reordered.
        keys = [
            BuildVocabulary(encoder.name, rule).counts_key
            for encoder in context.encoders
            for rule, used in zip(encoder.vocabularies, context.vocabulary_indices.get(encoder.name, ()), strict=True)
            if used == index
        ]

        def stored(segment: Segment, prefix: str) -> list[Entries] | None:
            found = (segment.summaries[prefix + key] for key in keys if prefix + key in segment.summaries)
            return next((list(map(Entries.of_file, refs)) for refs in found), None)

        return cls(
            [
                SegmentCounts(stored(old, "") or (), stored(old, HELD_OUT), old.accounts.kept, old.fit)
                for old in old_segments
            ],
            [SegmentCounts(new.counts[index], new.held_out[index], new.audit.accounts.kept) for new in new_stats],
            len(keys),
        )

    @property
    def training(self) -> list[Entries]:
        return [part for segment in (*self.kept, *self.new) for part in segment.training]

    @property
    def held_out(self) -> list[Entries]:
        return [part for segment in (*self.kept, *self.new) for part in segment.held_out or ()]


def segment_stats(context: BuildContext, prepared: Prepared, executor: Executor, progress: Progress) -> SegmentStats:
    statistics = keep_summaries(context, prepared.summaries, executor, progress)
    indices = range(len(context.vocabularies))
    groups = [(group, rows) for run in prepared.runs for group, rows in run.rows.items()]
    training = sum(rows for group, rows in groups if context.splits[split_and_bucket(group)[0]] == TRAIN)
    all_rows = sum(rows for _, rows in groups)

    def count(step: str, *, held_out: bool) -> list[list[Entries]]:
        ranges = [HashRange(n, [Entries.of_run(run, n, held_out=held_out) for run in prepared.runs]) for n in indices]
        counts = add_up(context, ranges, keep_counts, step, executor, progress)
        return [counts[index] for index in indices]

    return SegmentStats(
        audit=prepared.audit,
        rows=all_rows,
        training_rows=training,
        missing=prepared.missing,
        linked=prepared.linked,
        statistics=statistics,
        counts=count("fit: count values", held_out=False),
        held_out=count("fit: count held-out values", held_out=True) if training < all_rows else [[] for _ in indices],
        sums=prepared.sums,
    )


def keep_summaries(
    context: BuildContext, refs: list[FileRef], executor: Executor, progress: Progress
) -> FileRef | None:
    """Merge the summaries `refs` into one file of the dataset."""
    if not (refs := summaries.premerge(context, refs, executor, progress)):
        return None
    return executor.run("fit: merge summaries", [partial(_write_summaries, context, refs)], Progress())[0]


def _write_summaries(context: BuildContext, refs: list[FileRef]) -> FileRef:
    data = summaries.to_bytes(summaries.merged(context, refs))
    return put(context.pending, "fitted/summaries", ".arrow", data, durable=False)


def keep_counts(context: BuildContext, hashes: HashRange) -> Entries:
    return Entries.write(context.pending, "fitted/counts", dictionary_of(summed(context, hashes)))
