"""What `etl build` tells about the version that it built, or found up to date."""

from collections.abc import Sequence
from typing import NamedTuple

from etl.features.protocols import Reports
from etl.pipeline.fit.fit import Fit
from etl.pipeline.result import BuildResult
from etl.pipeline.stages import Build, PreparedSegment
from etl.storage.changes import Changes
from etl.storage.inventory import all_shards, split_sizes
from etl.storage.manifest import Manifest
from etl.storage.store import Store
from etl.storage.token_counts import token_counts


class Work(NamedTuple):
    """What a build did."""

    records_read: int
    segments_kept: int
    examples: dict[str, str]
    notes: Sequence[str]


def build_result(store: Store, manifest: Manifest, seconds: dict[str, float], work: Work | None = None) -> BuildResult:
    """Describe a version. `work` is None if it was up to date, and nothing was built."""
    shards = all_shards(store, manifest)
    splits = split_sizes(manifest.splits, shards)
    remarks = [f"The split `{split}` has no rows." for split, size in splits.items() if not size.shards]
    remarks += [f"The source `{name}` has no rows." for name, own in manifest.source_accounts.items() if not own.stored]
    if packing := manifest.packing:
        fill = sum(shard.lengths[packing.column].total for shard in shards) / manifest.accounts.stored / packing.length
        remarks.append(f"Packs of {packing.length:,} are {fill:.2%} full.")
    remarks += [
        f"`{name}` found nothing for any row. Check its `key`, `window` and `where`."
        for name, rate in manifest.accounts.match_rates.items()
        if not rate
    ]
    if manifest.limit is not None:
        remarks.append(f"This is a sample: --limit {manifest.limit}.")
    return BuildResult(
        uri=str(store),
        version=manifest.version,
        built=work is not None,
        accounts=manifest.accounts,
        sources=manifest.source_accounts,
        tables={name: table.accounts for name, table in manifest.joins.tables.items()} if manifest.joins else {},
        records_read=work.records_read if work else 0,
        segments=len(manifest.segments),
        segments_kept=work.segments_kept if work else len(manifest.segments),
        splits=splits,
        tokens=token_counts(manifest, shards),
        examples=work.examples if work else {},
        changes=manifest.changes if work else None,
        notes=(*remarks, *work.notes, *_id_notes(manifest.changes), *_merge_notes(manifest.changes))
        if work
        else tuple(remarks),
        stage_seconds={stage: round(spent, 3) for stage, spent in seconds.items()},
    )


def resume_notes(prepared: Sequence[PreparedSegment]) -> list[str]:
    resumed, units = (
        sum(segment.resumed_units for segment in prepared),
        sum(len(segment.plan.units) for segment in prepared),
    )
    return [f"An earlier attempt had prepared {resumed:,} of {units:,} units."] if resumed else []


def fit_notes(build: Build, fit: Fit) -> list[str]:
    reporting = [encoder for encoder in build.context.encoders if isinstance(encoder, Reports)]
    return [*(note for encoder in reporting for note in encoder.notes(fit.features[encoder.name].fitted)), *fit.notes]


def _merge_notes(changes: Changes | None) -> list[str]:
    merged = changes.merged if changes else {}
    return [f"Compaction merged {sum(merged.values()):,} earlier segments into {len(merged):,}."] if merged else []


def _id_notes(changes: Changes | None) -> list[str]:
    """What a model that was trained on the previous version needs in order to go on."""
    if changes is None:
        return []
    notes, refitted, version = [], changes.refitted, changes.previous
    for reason in dict.fromkeys(refitted.values()):
        names = ", ".join(f"`{name}`" for name in refitted if refitted[name] == reason)
        notes.append(f"Fitted afresh, since {reason}: {names}. A model of version {version} needs `version={version}`.")
    if count := sum(ids.added for ids in changes.ids):
        retired = sum(ids.retired for ids in changes.ids)
        reused = f", of which {retired:,} took the id of one that has left" if retired else ""
        notes.append(
            f"Values with a new id: {count:,}{reused}. A model of version {version} reads this one with "
            f"`vocabulary_version={version}`."
        )
    return notes
