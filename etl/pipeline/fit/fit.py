"""Fit scalers, vocabularies and buckets from the statistics of the new segments and the state that is reused."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from etl.features.base import Encoder, Summary
from etl.features.folds import OutOfFoldEncoder
from etl.features.protocols import CountsIds
from etl.features.state import FeatureState, Measured, VocabularyFile
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.buckets import fit_buckets
from etl.pipeline.fit.drift import find_drift, measured
from etl.pipeline.fit.statistics import STATISTICS, SegmentStats
from etl.pipeline.fit.target_means import fit_target_means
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
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReusedFit:
    features: dict[str, FeatureState] = field(default_factory=dict)
    """The features that keep their fitted state."""
    grows: bool = False
    """Whether their state is brought up to date with the rows, as under `update: extend`."""
    buckets: Buckets | None = None
    refitted: dict[str, str] = field(default_factory=dict)
    """For each other feature that had a fitted state, why it is fitted again."""
    step_ids: dict[str, VocabularyFile] = field(default_factory=dict)
    """The features whose ids a step gives, with the vocabularies that it extends."""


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
    """Fit what is new, and under `extend` bring the rest up to date with the rows of all segments."""
    kept = reused.features
    refs = [ref for segment in old_segments for ref in segment.summaries.get(STATISTICS, ())]
    refs += [stats.statistics for stats in new_stats if stats.statistics]
    refits = {
        encoder.name: encoder.needs.refit
        for encoder in context.encoders
        if reused.grows and encoder.name in kept and encoder.needs.statistics and refs
        if not isinstance(encoder, OutOfFoldEncoder)
    }
    drifted, baselines = dict[str, str](), dict[str, Measured]()
    if watched := {name: kept[name] for name, when in refits.items() if when == "on_drift"}:
        [(drifted, baselines)] = executor.run("fit: drift", [partial(find_drift, context, refs, watched)], Progress())
    names = [name for name in context.features if name not in kept or name in drifted or refits.get(name) == "always"]
    # The ids of a step stay throughout a stream, and only their counts grow.
    recounted = [own.name for own in context.encoders if isinstance(own, CountsIds) and own.name not in names]

    features = {
        name: feature.model_copy(
            update={
                "state": kept[name].state,
                "vocabularies": kept[name].vocabularies,
                "measured": baselines.get(name, kept[name].measured),
            }
            if name in kept
            else {}
        )
        for name, feature in context.features.items()
    }
    buckets = reused.buckets
    if names or recounted or (context.spec.bucket and not buckets):
        merged = summaries.premerge(context, refs, executor, progress)
        extended = reused.step_ids | {name: kept[name].vocabularies[0] for name in recounted}
        task = partial(_statistics, context, merged, [*names, *recounted], extended, version)
        [(fitted, edges)] = executor.run("fit: statistics", [task], progress)
        features, buckets = features | fitted, buckets or edges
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
            files = tuple(ranked[index].file.model_copy(update={"name": rule.name}) for index, rule in pairs)
            features[encoder.name] = features[encoder.name].model_copy(update={"vocabularies": files})

    changed = [name for name in names if name in kept and _differs(kept[name], features[name])]
    stale = {number: reason for vocabulary in ranked for number, reason in vocabulary.stale.items()}
    if changed:
        reason = drifted.get(changed[0], f"feature `{changed[0]}` follows the training rows, which have changed")
        stale = dict.fromkeys(range(len(old_segments)), reason)
    means = fit_target_means(context, new_stats, old_segments, kept, executor, progress)
    changes = FitChanges(
        ids=tuple(vocabulary.changes for vocabulary in ranked if vocabulary.changes),
        refitted=reused.refitted | means.refitted | {name: drifted[name] for name in changed if name in drifted},
    )
    notes = [vocabulary.note for vocabulary in ranked if vocabulary.note]
    chosen = [vocabulary.file for vocabulary in ranked]
    return Fit(features | means.features, buckets, chosen, stale | means.stale, changes, notes)


def _differs(before: FeatureState, after: FeatureState) -> bool:
    files = [[file.checksum for file in feature.vocabularies] for feature in (before, after)]
    return before.state != after.state or files[0] != files[1]


def _statistics(
    context: BuildContext, refs: list[FileRef], names: list[str], extended: dict[str, VocabularyFile], version: int
) -> tuple[dict[str, FeatureState], Buckets | None]:
    merged, features = summaries.merged(context, refs), {}
    for encoder in (encoder for encoder in context.encoders if encoder.name in names):
        summary = merged.get(encoder.name, {})
        files: tuple[VocabularyFile, ...] = ()
        if isinstance(encoder, CountsIds):
            files = (_step_vocabulary(context, encoder, summary, extended.get(encoder.name), version),)
        fitted = {"state": encoder.fit(summary), "measured": measured(summary), "vocabularies": files}
        features[encoder.name] = context.features[encoder.name].model_copy(update=fitted)
    return features, fit_buckets(context.spec.bucket, merged) if context.spec.bucket else None


def _step_vocabulary(
    context: BuildContext, encoder: CountsIds, summary: Summary, earlier: VocabularyFile | None, version: int
) -> VocabularyFile:
    """The values that a step gave for the encoder's ids, with their counts in the training rows."""
    parts = (table_from_bytes(get(context.staging, ref)) for ref in context.step_vocabularies[encoder.id_column])
    values = pa.concat_tables(parts).column("value").combine_chunks()
    counts = to_arrow(encoder.count_ids(summary, len(values)))
    data = table_to_bytes(pa.RecordBatch.from_arrays([values, counts], ["value", "count"]))
    ref = put(context.pending, "fitted/vocabulary", ".arrow", data, durable=False)
    sizes = earlier.sizes if earlier else {}
    sizes = sizes if len(values) in sizes.values() else sizes | {version: len(values)}
    return VocabularyFile(**dict(ref), name=encoder.id_column, first_id=0, values=len(values), sizes=sizes)
