"""Stopping a build that would publish far less than the last version has, unless `--allow-shrink` is given."""

from collections.abc import Sequence

from etl.errors import InputError
from etl.pipeline.plan.fingerprint import SPLIT, blocks_of, resolved
from etl.pipeline.plan.plan import Plan
from etl.pipeline.prepare.splits import SplitAssigner
from etl.spec.split import TRAIN
from etl.storage.manifest import Segment, shards_of
from etl.storage.store import Store

# A leap in time is suspect if it is so many times the held-out stretch, and leaves so many times fewer rows there.
_LEAP, _FEWER = 2, 10


def check_shrinking(plan: Plan, segments: Sequence[Segment]) -> None:
    """Fail if the dataset or a source would lose most of its records, as when a mount is lost or files expire."""
    if plan.previous is None:
        return
    last = plan.previous.manifest
    earlier = blocks_of(last.spec)
    for name, block in blocks_of(resolved(plan.spec, plan.snapshot.format)).items():
        if not plan.is_read_alike(name) or any(earlier[name].get(key) != block.get(key) for key in ("path", "sql")):
            continue
        # A changed filter or feature may well keep fewer rows, but has as many records to read.
        counted = "kept" if last.recipe == plan.fingerprints else "read"
        before, after = (
            sum(getattr(segment.accounts, counted) for segment in version if (segment.source or "") == name)
            for version in (last.segments, segments)
        )
        if 2 * after < before:
            causes = (group for group in plan.groups if group.reason and group.numbers)
            cause = max(causes, key=lambda group: group.source == name).reason
            raise InputError(
                f"{f'The source `{name}`' if name else 'The dataset'} would shrink from {before:,} records in version "
                f"{last.version} to {after:,}, and the spec names the same source. A segment is dropped or "
                f"rebuilt since {cause}. {_remedy(plan)}"
            )


def check_held_out(plan: Plan, segments: Sequence[Segment], store: Store) -> None:
    """Fail if a leap in time leaves `last` almost nothing to hold out, as one row with a far future time does."""
    split, last = plan.spec.split, plan.previous and plan.previous.manifest
    if not (split and split.last and last and last.cutoffs and plan.cutoffs and plan.is_unchanged(SPLIT)):
        return
    if plan.cutoffs[0] - last.cutoffs[0] <= _LEAP * sum(SplitAssigner(split, plan.binding.field).last_lengths):
        return

    def held_out(version: Sequence[Segment]) -> int:
        shards = (shard for segment in version for shard in shards_of(store, segment))
        return sum(shard.rows for shard in shards if shard.split != TRAIN and shard.split in split.names)

    if _FEWER * (after := held_out(segments)) < (before := held_out(last.segments)):
        raise InputError(
            f"The rows that `last` holds out would shrink from {before:,} in version {last.version} to {after:,}, "
            f"after a leap in time. {_remedy(plan)}"
        )


def _remedy(plan: Plan) -> str:
    advice = "Restore the files"
    if plan.newest_row:
        advice = f"{plan.newest_row} If that is wrong, correct it or `filter` it out. Restore any lost files"
    return f"{advice}, or, if the loss is meant, build with --allow-shrink (`allow_shrink=True`)."
