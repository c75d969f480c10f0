"""The commit stage: put the immutable files in place, then create the manifest."""

import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import EtlError, InputError
from etl.features.state import FittedState
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.schema import ShardSchema
from etl.pipeline.fit.fit import Fit
from etl.pipeline.plan.fingerprint import SOURCE, resolved
from etl.pipeline.plan.inputs import Checksums, content_checksums, with_sidecars
from etl.pipeline.plan.plan import Plan
from etl.progress import Progress
from etl.serving.misspelled import similar_names
from etl.sources.listing import list_files
from etl.storage.columns import allowing_nulls
from etl.storage.inventory import files_of
from etl.storage.manifest import Accounts, Manifest, Segment, list_versions, publish_manifest, read_manifest, shards_of
from etl.storage.records import FileRef, put, schema_to_text
from etl.version import REVISION, VERSION

LIBRARIES = {"shard-etl": VERSION, "pyarrow": pa.__version__, "numpy": np.__version__}


def fitted_state(context: BuildContext, plan: Plan, fit: Fit) -> FittedState:
    assert plan.binding is not None
    earlier = plan.previous.state.similar_columns if plan.previous and plan.previous.state else ()
    return FittedState(
        features=fit.features,
        rules=context.spec.dumped_rules("map", "function", "derive"),
        rule_inputs=schema_to_text(context.rule_inputs),
        missing={field.name: own for field in context.schema if (own := context.format.missing_spellings(field))},
        habits=plan.habits,
        revision=REVISION,
        similar_columns=similar_names(dict.fromkeys([*earlier, *plan.binding.available]), context.schema.names),
    )


def stage_state(context: BuildContext, state: FittedState) -> FileRef:
    text = json.dumps(state.model_dump(mode="json"), indent=1, allow_nan=False)
    return put(context.pending, "fitted/state", ".json", text.encode(), durable=False)


def put_in_place(context: BuildContext, segments: Sequence[Segment], others: Iterable[FileRef]) -> None:
    """The pending files that these new segments and `others` need. No reader sees them yet."""
    needed = {ref.path for ref in [*others, *(ref for segment in segments for ref in files_of(segment))]}
    if context.shard_store is context.pending:
        needed |= {shard.path for segment in segments for shard in shards_of(context.dataset_store, segment)}
    pending = set(context.pending.files())
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda path: context.store.adopt(context.pending, path), sorted(needed & pending)))
        # The rest is from an earlier version. Asking for a size fails if it is gone.
        list(pool.map(context.store.size, sorted(needed - pending)))
    context.store.sync_folders(needed & pending)


def manifest_of(
    context: BuildContext,
    plan: Plan,
    layout: ShardSchema,
    with_nulls: set[str],
    segments: Sequence[Segment],
    details: Mapping[str, Any],
) -> Manifest:
    """`details` are further keys."""
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        libraries=LIBRARIES,
        fingerprint=plan.fingerprint,
        recipe=plan.recipe,
        spec=resolved(plan.spec, plan.format),
        source_schema=schema_to_text(context.schema),
        splits=context.splits,
        arrow_schema=schema_to_text(layout.schema),
        columns=tuple(allowing_nulls(column) if column.name in with_nulls else column for column in layout.columns),
        packing=layout.packing,
        segments=tuple(segments),
        **details,
    )


def publish(context: BuildContext, manifest: Manifest) -> Manifest:
    # Its number may be free only because `etl clean` has removed the version that had it.
    if (newest := max(list_versions(context.store), default=0)) > manifest.version:
        raise lost_race(context, newest)
    # Manifest last: a crash before this line leaves nothing that a reader can see.
    if publish_manifest(context.store, manifest):
        return manifest
    winner = read_manifest(context.store, manifest.version)
    if not manifest.complete or _content(winner) != _content(manifest):
        raise lost_race(context, winner.version)
    return winner


def lost_race(context: BuildContext, version: int) -> EtlError:
    return EtlError(f"{context.store}: another build published version {version} meanwhile. Build again.")


def check_source_unchanged(plan: Plan, checksums: Checksums, executor: Executor, progress: Progress) -> None:
    """A file that was replaced while it was read may have given rows of both its versions. Other changes can wait."""
    if not (read := [file for work in plan.works for file in with_sidecars(work.files)]):
        return
    source = plan.spec.source
    now = {file.uri: file for file in list_files(source.path, source.storage_options, plan.spec.output)}
    stamps = {uri: (file.size_bytes, file.stamp) for uri, file in now.items()}
    changed = [file for file in read if stamps.get(file.uri) != (file.size_bytes, file.stamp)]
    if not changed:
        touched = [file for file in read if file.uri in checksums and now[file.uri].ctime_ns != file.ctime_ns]
        found = content_checksums(executor, progress, touched)
        changed = [file for file in touched if found[file.uri] != checksums[file.uri]]
    if changed:
        raise InputError(f"{changed[0]}: the file changed during the build. Build again once it is complete.")


def check_shrinking(plan: Plan, now: Accounts) -> None:
    """A lost mount or a bucket's lifecycle rule must not empty a dataset overnight."""
    if plan.previous is None:
        return
    last = plan.previous.manifest
    same_paths = last.spec["source"]["path"] == resolved(plan.spec, plan.format)["source"]["path"]  # type: ignore[index]
    if not same_paths or last.recipe.get(SOURCE) != plan.recipe[SOURCE]:
        return
    # A changed filter or feature may well keep fewer rows, but has as many records to read.
    counted = "kept" if last.recipe == plan.recipe else "read"
    before, after = getattr(last.accounts, counted), getattr(now, counted)
    if 2 * after < before:
        causes = [step.group.reason for step in plan.steps if step.group.reason and step.group.numbers]
        raise InputError(
            f"The dataset would shrink from {before:,} records in version {last.version} to {after:,}, and the spec "
            f"names the same source. It is rebuilt since {causes[0]}. Restore the files, or, if the loss is meant, "
            "build with --allow-shrink (`allow_shrink=True`)."
        )


def _content(manifest: Manifest) -> object:
    shards = [(segment.shards, segment.shard_list, segment.linked) for segment in manifest.segments]
    return manifest.fingerprint, manifest.complete, manifest.limit, shards
