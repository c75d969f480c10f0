"""The fit stage: from summaries of the training rows to scalers, vocabularies and bucket edges."""

from dataclasses import dataclass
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


def fit(job: Job, prepared: Prepared, cluster: Cluster, progress: Progress) -> Fit:
    refs = summaries.narrow(job, prepared.summaries, cluster, progress)
    [(states, buckets, merged, given)] = cluster.run("fit: statistics", [partial(_statistics, job, refs)], progress)
    vocabularies = fit_vocabularies(job, prepared.runs, cluster, progress)
    kept: dict[str, tuple[FileRef, ...]] = {"statistics": (merged,)}
    files: dict[str, list[Any]] = {name: [given[name]] if name in given else [] for name in job.features}
    for (name, rule), file, counts in zip(job.vocabularies, vocabularies.files, vocabularies.counts, strict=True):
        files[name].append(file)
        kept[f"counts/{name}/{rule.name}"] = tuple(counts)
    features = {
        name: feature.model_copy(update={"state": states[name], "vocabularies": tuple(files[name])})
        for name, feature in job.features.items()
    }
    return Fit(features, buckets, vocabularies.maps, kept)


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
    return states, buckets, put(job.pending, "fitted/summaries", ".arrow", summaries.to_bytes(merged)), given
