"""Judging versions: whether the newest is up to date, and what to tell of the one that was built."""

from collections.abc import Sequence

from etl.errors import DatasetError, InputError
from etl.features.state import FittedState
from etl.pipeline.accounts import Books
from etl.pipeline.cluster import Cluster
from etl.pipeline.linked import links_unchanged
from etl.pipeline.plan import Plan
from etl.pipeline.result import BuildResult
from etl.progress import Progress
from etl.storage.census import all_shards, named_files, split_sizes
from etl.storage.manifest import Manifest
from etl.storage.records import get_record
from etl.storage.store import Store


def is_up_to_date(plan: Plan, limit: int | None, stream: bool, cluster: Cluster, progress: Progress) -> bool:
    parent, store = plan.parent, Store(plan.spec.output, plan.spec.storage_options)
    if parent is None:
        return False
    if limit is not None and parent.limit is None:
        raise InputError(f"{store}: this holds a full build, which a sample must not replace. Give another --output.")
    # An ordinary build is shuffled and fitted as a whole, so it can stand for a streamed one, but not the reverse.
    suits = parent.complete and parent.limit == limit and (stream or parent.first_version is None)
    return (
        suits
        and parent.fingerprint == plan.fingerprint
        and _is_whole(store, parent)
        and links_unchanged(plan.spec, parent, cluster, progress)
    )


def build_result(
    store: Store, manifest: Manifest, books: Books | None, notes: Sequence[str], stage_seconds: dict[str, float]
) -> BuildResult:
    """Without books, nothing was built."""
    shards = all_shards(store, manifest)
    splits = split_sizes(manifest.splits, shards)
    own = [f"The split `{name}` has no rows." for name, size in splits.items() if not size.rows]
    if packing := manifest.packing:
        items, rows = sum(shard.lengths[packing.column].total for shard in shards), sum(shard.rows for shard in shards)
        own.append(f"Packs of {packing.length:,} are {items / rows / packing.length:.2%} full.")
    if manifest.limit is not None:
        own.append(f"This is a sample: --limit {manifest.limit}.")
    return BuildResult(
        uri=str(store),
        version=manifest.version,
        built=books is not None,
        accounts=manifest.accounts,
        splits=splits,
        examples=books.examples if books else {},
        notes=(*own, *notes),
        stage_seconds={stage: round(seconds, 3) for stage, seconds in stage_seconds.items()},
    )


def _is_whole(store: Store, manifest: Manifest) -> bool:
    """Whether every file of the version is still there. If not, building again restores them."""
    try:
        state = get_record(store, manifest.fit, FittedState).files() if manifest.fit else []
        needed = [*named_files(manifest), *all_shards(store, manifest), *state]
    except DatasetError:
        return False
    return {ref.path for ref in needed} <= set(store.files())
