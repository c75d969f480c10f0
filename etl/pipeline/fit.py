"""The fit stage: from summaries of the training rows to scalers, vocabularies and bucket edges."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from etl.features.state import FeatureState, VocabularyFile
from etl.pipeline import summaries
from etl.pipeline.buckets import best_edges
from etl.pipeline.cluster import Cluster
from etl.pipeline.counts import Maps, fit_vocabularies
from etl.pipeline.derive import source_vocabulary
from etl.pipeline.job import Job
from etl.pipeline.prepare import Prepared
from etl.progress import Progress
from etl.storage.manifest import Buckets
from etl.storage.records import FileRef, put


@dataclass(frozen=True)
class Fit:
    features: dict[str, FeatureState]
    buckets: Buckets | None
    maps: Maps
    summaries: dict[str, tuple[FileRef, ...]]
    """What the segment keeps of its training rows."""


def fit(job: Job, prepared: Prepared, first: Fit | None, cluster: Cluster, progress: Progress) -> Fit:
    """A later segment of a streaming build keeps the state of the `first`, and only adds its own summaries."""
    refs = summaries.narrow(job, prepared.summaries, cluster, progress)
    if first is None:
        [(states, buckets, merged, given)] = cluster.run("fit: statistics", [partial(_statistics, job, refs)], progress)
        frozen = None
    else:
        [merged] = cluster.run("fit: statistics", [partial(_keep_summaries, job, refs)], progress)
        own = (first.features[encoder.name] for encoder in job.encoders if encoder.vocabularies)
        frozen = [file for feature in own for file in feature.vocabularies]
    vocabularies = fit_vocabularies(job, prepared.runs, frozen, cluster, progress)
    kept: dict[str, tuple[FileRef, ...]] = {"statistics": (merged,)}
    for (name, rule), counts in zip(job.vocabularies, vocabularies.counts, strict=True):
        kept[f"counts/{name}/{rule.name}"] = tuple(counts)
    if first is not None:
        return replace(first, maps=vocabularies.maps, summaries=kept)
    files = {name: [given[name]] if name in given else [] for name in job.features}
    for (name, _), file in zip(job.vocabularies, vocabularies.files, strict=True):
        files[name].append(file)
    features = {
        name: feature.model_copy(update={"state": states[name], "vocabularies": tuple(files[name])})
        for name, feature in job.features.items()
    }
    return Fit(features, buckets, vocabularies.maps, kept)


def _keep_summaries(job: Job, refs: list[FileRef]) -> FileRef:
    return _kept(job, summaries.merged(job, refs))


def _kept(job: Job, merged: summaries.Summaries) -> FileRef:
    return put(job.pending, "fitted/summaries", ".arrow", summaries.to_bytes(merged))


def _statistics(
    job: Job, refs: list[FileRef]
) -> tuple[dict[str, dict[str, Any]], Buckets | None, FileRef, dict[str, VocabularyFile]]:
    merged = summaries.merged(job, refs)
    states = {encoder.name: encoder.fit(merged.get(encoder.name, {})) for encoder in job.encoders}
    buckets = None
    if wanted := job.spec.bucket:
        lengths = merged[summaries.LENGTHS]
        buckets = Buckets(
            column=wanted.feature, edges=tuple(best_edges(lengths["length"], lengths["count"], wanted.count))
        )
    given = {
        encoder.name: source_vocabulary(job, encoder, merged[encoder.name])
        for encoder in job.encoders
        if encoder.id_column
    }
    return states, buckets, _kept(job, merged), given
