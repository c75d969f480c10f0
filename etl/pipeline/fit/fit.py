"""Fit scalers, vocabularies and buckets from the statistics of the new segments and the state that is reused."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from etl.features.base import Encoder, Summary
from etl.features.protocols import CountsIds
from etl.features.state import FeatureState, VocabularyFile
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.buckets import fit_buckets
from etl.pipeline.fit.statistics import SegmentStats
from etl.pipeline.fit.vocabularies import fit_vocabularies
from etl.pipeline.prepare import summaries
from etl.progress import Progress
from etl.storage.arrays import to_arrow
from etl.storage.buckets import Buckets
from etl.storage.changes import FitChanges
from etl.storage.manifest import Segment
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes


@dataclass(frozen=True)
class Fit:
    features: dict[str, FeatureState]
    buckets: Buckets | None
    vocabularies: list[VocabularyFile]
    """One file for each vocabulary of the build."""
    stale: dict[int, str] = field(default_factory=dict)
    """The old segments that must be encoded again, by index, with the reasons. If there are any, this fit is void."""
    changes: FitChanges = field(default_factory=FitChanges)


@dataclass(frozen=True)
class ReusedFit:
    features: dict[str, FeatureState] = field(default_factory=dict)
    """The features that keep their fitted state."""
    grows: bool = False
    """Whether the vocabularies of those features take new values."""
    buckets: Buckets | None = None
    refitted: dict[str, str] = field(default_factory=dict)
    """For each other feature that had a fitted state, why it is fitted again."""


def learns(encoder: Encoder) -> bool:
    return encoder.needs.statistics or bool(encoder.vocabularies)


def fit(
    context: BuildContext,
    new_stats: Sequence[SegmentStats],
    reused: ReusedFit,
    old_segments: Sequence[Segment],
    version: int,
    executor: Executor,
    progress: Progress,
) -> Fit:
    kept, buckets = reused.features, reused.buckets
    fresh = [name for name in context.features if name not in kept]
    states = {name: feature.state for name, feature in kept.items()}
    files = {name: feature.vocabularies for name, feature in kept.items()}
    if fresh or (context.spec.bucket and not buckets):
        refs = [stats.statistics for stats in new_stats if stats.statistics]
        task = partial(_statistics, context, summaries.premerge(context, refs, executor, progress), fresh, version)
        [(fitted, edges, from_steps)] = executor.run("fit: statistics", [task], progress)
        states, buckets, files = states | fitted, buckets or edges, files | from_steps
    earlier = {
        index: file
        for name, indices in context.vocabulary_indices.items()
        if name in kept
        for index, file in zip(indices, kept[name].vocabularies, strict=True)
    }
    ranked = fit_vocabularies(
        context, new_stats, old_segments, earlier, version, executor, progress, grows=reused.grows
    )
    for encoder in context.encoders:
        if encoder.vocabularies:
            pairs = zip(context.vocabulary_indices[encoder.name], encoder.vocabularies, strict=True)
            files[encoder.name] = tuple(ranked[index].model_copy(update={"name": rule.name}) for index, rule in pairs)
    features = {
        name: feature.model_copy(update={"state": states[name], "vocabularies": files.get(name, ())})
        for name, feature in context.features.items()
    }
    return Fit(features, buckets, ranked, changes=FitChanges(refitted=reused.refitted))


def _statistics(
    context: BuildContext, refs: list[FileRef], names: list[str], version: int
) -> tuple[dict[str, dict[str, Any]], Buckets | None, dict[str, tuple[VocabularyFile, ...]]]:
    merged = summaries.merged(context, refs)
    encoders = [encoder for encoder in context.encoders if encoder.name in names]
    states = {encoder.name: encoder.fit(merged.get(encoder.name, {})) for encoder in encoders}
    buckets = fit_buckets(context.spec.bucket, merged) if context.spec.bucket else None
    counting = [encoder for encoder in encoders if isinstance(encoder, CountsIds)]
    files = {encoder.name: (_step_vocabulary(context, encoder, merged[encoder.name], version),) for encoder in counting}
    return states, buckets, dict(files)


def _step_vocabulary(context: BuildContext, encoder: CountsIds, summary: Summary, version: int) -> VocabularyFile:
    """The values that a step gave for the encoder's ids, with their counts in the training rows."""
    parts = (table_from_bytes(get(context.staging, ref)) for ref in context.step_vocabularies[encoder.id_column])
    values = pa.concat_tables(parts).column("value").combine_chunks()
    counts = to_arrow(encoder.count_ids(summary, len(values)))
    data = table_to_bytes(pa.RecordBatch.from_arrays([values, counts], ["value", "count"]))
    ref = put(context.pending, "fitted/vocabulary", ".arrow", data, durable=False)
    return VocabularyFile(
        **dict(ref), name=encoder.id_column, first_id=0, values=len(values), sizes={version: len(values)}
    )
