"""Add up the statistics and counts of stored segments, for the segment that compaction makes of them."""

from collections.abc import Sequence

from etl.features.state import FittedState
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import Entries, HashRange, add_up
from etl.pipeline.fit.statistics import HELD_OUT, STATISTICS, VersionCounts, keep_counts, keep_summaries
from etl.progress import Progress
from etl.storage.manifest import Segment
from etl.storage.records import FileRef, get_record


def merged_summaries(
    context: BuildContext, segments: Sequence[Segment], executor: Executor, progress: Progress
) -> dict[str, tuple[FileRef, ...]]:
    """The `summaries` of a segment that has the rows of all `segments`. Its files are pending."""
    refs = [ref for segment in segments for ref in segment.summaries.get(STATISTICS, ())]
    statistics = keep_summaries(context, refs, executor, progress)
    merged: dict[str, tuple[FileRef, ...]] = {STATISTICS: (statistics,)} if statistics else {}
    counts = dict(enumerate(VersionCounts.of(context, n, (), segments) for n in range(len(context.vocabularies))))
    # Release 0.2.0 counted no held-out values. Sums that leave out such a segment would be taken for complete.
    complete = {n: found for n, found in counts.items() if all(part.held_out is not None for part in found.kept)}
    sides: dict[str, dict[int, list[Entries]]] = {
        "": {n: found.training for n, found in counts.items()},
        HELD_OUT: {n: found.held_out for n, found in complete.items()},
    }
    for prefix, inputs in sides.items():
        ranges = [HashRange(n, parts) for n, parts in inputs.items() if parts]
        added = add_up(context, ranges, keep_counts, "compact: add up counts", executor, progress)
        for n in inputs:
            files = tuple(part.file for part in added.get(n, ()) if part.file)
            merged[prefix + context.vocabularies[n].counts_key] = files
    return merged


def merged_fit(context: BuildContext, segments: Sequence[Segment]) -> FileRef | None:
    """The `fit` of the merged segment: of the states that encoded `segments`, the one with the fewest ids."""

    def ids(ref: FileRef) -> int:
        features = get_record(context.dataset_store, ref, FittedState).features.values()
        return sum(file.values for feature in features for file in feature.vocabularies)

    return min(dict.fromkeys(segment.fit for segment in segments if segment.fit), key=ids, default=None)
