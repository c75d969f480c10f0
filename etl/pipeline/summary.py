"""What `etl build` tells about the version that it built, or found up to date."""

from collections.abc import Sequence

from etl.accounting import RowAudit
from etl.features.protocols import Reports
from etl.pipeline.fit.fit import Fit, learns
from etl.pipeline.plan.commits import Base, Commit
from etl.pipeline.plan.plan import Plan
from etl.pipeline.result import BuildResult
from etl.pipeline.stages import Build, PreparedSegment
from etl.storage.inventory import SplitSize
from etl.storage.manifest import Manifest, shards_of
from etl.storage.store import Store
from etl.storage.token_counts import token_counts


def build_result(
    store: Store,
    manifest: Manifest,
    seconds: dict[str, float],
    audit: RowAudit | None = None,
    kept_segments: int = 0,
    notes: Sequence[str] = (),
) -> BuildResult:
    """`audit` has the records that the build read. It is None if the version was up to date."""
    shards = [shard for segment in manifest.segments for shard in shards_of(store, segment)]
    by_split = {split: [shard for shard in shards if shard.split == split] for split in manifest.splits}
    remarks = [f"The split `{split}` has no rows." for split, held in by_split.items() if not held]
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
        built=audit is not None,
        accounts=manifest.accounts,
        tables={name: table.accounts for name, table in manifest.joins.tables.items()} if manifest.joins else {},
        records_read=audit.accounts.read if audit else 0,
        segments=len(manifest.segments),
        segments_kept=kept_segments if audit else len(manifest.segments),
        splits={
            split: SplitSize(
                rows=sum(shard.rows for shard in held),
                shards=len(held),
                size_bytes=sum(shard.size_bytes for shard in held),
            )
            for split, held in by_split.items()
        },
        tokens=token_counts(manifest, shards),
        examples=audit.examples if audit else {},
        notes=(*remarks, *notes),
        stage_seconds={stage: round(spent, 3) for stage, spent in seconds.items()},
    )


def resume_notes(prepared: Sequence[PreparedSegment]) -> list[str]:
    resumed, units = sum(segment.resumed_units for segment in prepared), sum(len(segment.units) for segment in prepared)
    return [f"An earlier attempt had prepared {resumed:,} of {units:,} units."] if resumed else []


def fit_notes(build: Build, base: Base, commit: Commit, prepared: Sequence[PreparedSegment], fit: Fit) -> list[str]:
    """Notes on the fit of a run's first commit. A stream's later commits change nothing in it."""
    if base.audit.accounts.read:
        return []
    plan, encoders = build.plan, build.context.encoders
    reporting = [encoder for encoder in encoders if isinstance(encoder, Reports)]
    notes = [note for encoder in reporting for note in encoder.notes(fit.features[encoder.name].fitted)]
    if plan.previous:
        notes += _id_notes(plan, fit, plan.previous.manifest.version)
    fresh = [
        f"`{encoder.name}`" for encoder in encoders if learns(encoder) and encoder.name not in base.reused.features
    ]
    if fit.buckets and not base.reused.buckets:
        fresh.append("the buckets")
    if fresh and not commit.is_last:
        rows = sum(segment.stats.rows for segment in prepared)
        notes.append(f"--stream: {', '.join(fresh)} fitted on the first segment alone, {rows:,} rows.")
        build.progress.note(notes[-1])
    return notes


def _id_notes(plan: Plan, fit: Fit, version: int) -> list[str]:
    """What a model that was trained on `version` needs in order to go on."""
    notes, refitted = [], plan.reused.refitted
    for reason in dict.fromkeys(refitted.values()):
        names = ", ".join(f"`{name}`" for name in refitted if refitted[name] == reason)
        notes.append(f"Fitted afresh, since {reason}: {names}. A model of version {version} needs `version={version}`.")
    grown = {
        file.path: file.values - before.values
        for name, feature in plan.reused.features.items()
        for before, file in zip(feature.vocabularies, fit.features[name].vocabularies, strict=True)
    }
    if count := sum(grown.values()):
        notes.append(
            f"Values with a new id: {count:,}. A model of version {version} reads this one with "
            f"`vocabulary_version={version}`."
        )
    return notes
