"""What to tell of a version that was built, or found up to date."""

from collections.abc import Sequence

from etl.accounting import RowAudit
from etl.features.protocols import Reports
from etl.pipeline.fit.fit import Fit
from etl.pipeline.plan.plan import Plan
from etl.pipeline.result import BuildResult
from etl.storage.inventory import SplitSize
from etl.storage.manifest import Manifest, shards_of
from etl.storage.store import Store


def build_result(
    store: Store, manifest: Manifest, audit: RowAudit | None, kept: int, notes: Sequence[str], seconds: dict[str, float]
) -> BuildResult:
    """Without books, nothing was built. `kept` is the number of segments that stood."""
    sizes, items = {split: [0, 0, 0] for split in manifest.splits}, 0
    for shard in (shard for segment in manifest.segments for shard in shards_of(store, segment)):
        sizes[shard.split] = [
            sum(pair) for pair in zip(sizes[shard.split], (shard.rows, 1, shard.size_bytes), strict=True)
        ]
        items += shard.lengths[manifest.packing.column].total if manifest.packing else 0
    own = [f"The split `{name}` has no rows." for name, (rows, _, _) in sizes.items() if not rows]
    if packing := manifest.packing:
        own.append(f"Packs of {packing.length:,} are {items / manifest.accounts.stored / packing.length:.2%} full.")
    if manifest.limit is not None:
        own.append(f"This is a sample: --limit {manifest.limit}.")
    return BuildResult(
        uri=str(store),
        version=manifest.version,
        built=audit is not None,
        accounts=manifest.accounts,
        records_read=audit.accounts.read if audit else 0,
        segments=len(manifest.segments),
        segments_kept=kept if audit else len(manifest.segments),
        splits={
            name: SplitSize(rows=rows, shards=count, size_bytes=size) for name, (rows, count, size) in sizes.items()
        },
        examples=audit.examples if audit else {},
        notes=(*own, *notes),
        stage_seconds={stage: round(own, 3) for stage, own in seconds.items()},
    )


def fit_notes(plan: Plan, fit: Fit) -> list[str]:
    assert plan.binding is not None
    reporting = [encoder for encoder in plan.binding.encoders if isinstance(encoder, Reports)]
    notes = [note for encoder in reporting for note in encoder.notes(fit.features[encoder.name].fitted)]
    if plan.previous is None:
        return notes
    version = plan.previous.manifest.version
    for reason in dict.fromkeys(plan.reused.refitted.values()):
        names = ", ".join(f"`{name}`" for name, own in plan.reused.refitted.items() if own == reason)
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
