"""The fit stage: from the tallies of the new segments, and what is inherited, to scalers, vocabularies and buckets."""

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
from etl.pipeline.fit.buckets import best_edges
from etl.pipeline.fit.statistics import SegmentStats
from etl.pipeline.fit.vocabularies import fit_vocabularies
from etl.pipeline.prepare import summaries
from etl.progress import Progress
from etl.storage.arrays import to_arrow
from etl.storage.manifest import Buckets, Segment
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes


@dataclass(frozen=True)
class Fit:
    features: dict[str, FeatureState]
    buckets: Buckets | None
    vocabularies: list[VocabularyFile]
    """By slot."""


@dataclass(frozen=True)
class ReusedFit:
    features: dict[str, FeatureState] = field(default_factory=dict)
    """Those that keep their fitted state."""
    grows: bool = False
    """Whether their vocabularies take further values."""
    buckets: Buckets | None = None
    refitted: dict[str, str] = field(default_factory=dict)
    """For each of the others that had a state, why it is fitted afresh."""


def learns(encoder: Encoder) -> bool:
    return encoder.needs.statistics or bool(encoder.vocabularies)


def fit(
    context: BuildContext,
    tallies: Sequence[SegmentStats],
    reused: ReusedFit,
    standing: Sequence[Segment],
    version: int,
    executor: Executor,
    progress: Progress,
) -> Fit:
    kept, buckets = reused.features, reused.buckets
    fresh = [name for name in context.features if name not in kept]
    states = {name: feature.state for name, feature in kept.items()}
    files = {name: feature.vocabularies for name, feature in kept.items()}
    if fresh or (context.spec.bucket and not buckets):
        refs = summaries.narrow(context, [own.statistics for own in tallies if own.statistics], executor, progress)
        [(fitted, edges, given)] = executor.run(
            "fit: statistics", [partial(_statistics, context, refs, fresh)], progress
        )
        states, buckets = states | fitted, buckets or edges
        files |= {name: (own.model_copy(update={"sizes": {version: own.cardinality}}),) for name, own in given.items()}
    earlier = {
        slot: file
        for name, slots in context.slots_of.items()
        if name in kept
        for slot, file in zip(slots, kept[name].vocabularies, strict=True)
    }
    by_slot = fit_vocabularies(context, tallies, standing, earlier, version, executor, progress, grows=reused.grows)
    for encoder in context.encoders:
        if encoder.vocabularies:
            pairs = zip(context.slots_of[encoder.name], encoder.vocabularies, strict=True)
            files[encoder.name] = tuple(by_slot[slot].model_copy(update={"name": rule.name}) for slot, rule in pairs)
    features = {
        name: feature.model_copy(update={"state": states[name], "vocabularies": files.get(name, ())})
        for name, feature in context.features.items()
    }
    return Fit(features, buckets, by_slot)


def _statistics(
    context: BuildContext, refs: list[FileRef], names: list[str]
) -> tuple[dict[str, dict[str, Any]], Buckets | None, dict[str, VocabularyFile]]:
    merged, encoders = (
        summaries.merged(context, refs),
        [encoder for encoder in context.encoders if encoder.name in names],
    )
    states = {encoder.name: encoder.fit(merged.get(encoder.name, {})) for encoder in encoders}
    buckets = None
    if wanted := context.spec.bucket:
        lengths = merged[summaries.LENGTHS]
        edges = best_edges(lengths["length"], lengths["count"], wanted.count)
        buckets = Buckets(column=wanted.feature, edges=tuple(edges))
    given = {
        own.name: _step_vocabulary(context, own, merged[own.name]) for own in encoders if isinstance(own, CountsIds)
    }
    return states, buckets, given


def _step_vocabulary(context: BuildContext, encoder: CountsIds, summary: Summary) -> VocabularyFile:
    """The values that a step gave for the encoder's ids, with their counts in the training rows."""
    parts = (table_from_bytes(get(context.staging, ref)) for ref in context.step_vocabularies[encoder.id_column])
    values = pa.concat_tables(parts).column("value").combine_chunks()
    counts = to_arrow(encoder.count_ids(summary, len(values)))
    data = table_to_bytes(pa.RecordBatch.from_arrays([values, counts], ["value", "count"]))
    ref = put(context.pending, "fitted/vocabulary", ".arrow", data, durable=False)
    return VocabularyFile(**dict(ref), name=encoder.id_column, first_id=0, values=len(values))
