"""The commit stage: run the last checks, put the immutable files in place, and then create the manifest."""

import json
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from etl.accounting import total_audit
from etl.errors import EtlError, changed_during_build
from etl.pipeline.checkpoints import stamp_of
from etl.pipeline.context import BuildContext
from etl.pipeline.finish_stage import Finished
from etl.pipeline.fit import checks
from etl.pipeline.fit.fit import Fit, learns
from etl.pipeline.plan.commits import Base, Commit
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import resolved
from etl.pipeline.plan.inputs import content_checksums, inputs_data
from etl.pipeline.plan.plan import Plan
from etl.pipeline.shrinking import check_held_out, check_shrinking
from etl.pipeline.source_checks import check_each_source
from etl.pipeline.stages import Build, PreparedSegment
from etl.pipeline.staging import LIBRARIES
from etl.pipeline.tolerance import check_rejected
from etl.sources.source_file import with_sidecars
from etl.sources.stored_files import is_untouched
from etl.storage.changes import Changes
from etl.storage.inventory import files_of
from etl.storage.manifest import (
    Accounts,
    Manifest,
    NamedSource,
    Segment,
    list_versions,
    publish_manifest,
    read_manifest,
    shards_of,
)
from etl.storage.records import FileRef, put, schema_to_text
from etl.storage.splits import Timeline
from etl.storage.store import Store


def commit_version(
    build: Build,
    base: Base,
    commit: Commit,
    prepared: list[PreparedSegment],
    fitted: Fit,
    finished: Finished,
    departed: FileRef | None,
    stage_seconds: dict[str, float],
    *,
    allow_shrink: bool,
) -> Manifest:
    plan, context = build.plan, build.context
    records = total_audit([base.audit, finished.audit])
    check_rejected(plan.spec.max_rejected, records)
    check_each_source(plan.spec, finished.source_audits, is_last=commit.is_last)
    refreshed = _refreshed_inputs(plan, context)
    segments = [_with_inputs(segment, refreshed) for segment in base.filled(finished.segments)]
    if commit.is_last:
        version = Accounts.total(segment.accounts for segment in segments)
        checks.refuse(
            checks.check_counts(plan.spec.checks, Accounts.total([records.accounts, base.resumed]), version.stored)
        )
        if not allow_shrink:
            check_shrinking(plan, segments)
            check_held_out(plan, segments, context.dataset_store)
    _check_source_unchanged(build, prepared)
    plan.tables.check_unchanged()
    joins = context.joined.stored if context.joined else base.parent.joins if base.parent else None
    timeline = _with_expired(plan, context)
    others = [finished.state_file, *finished.state.files(), *refreshed.values(), *(joins.files() if joins else ())]
    others += [ref for ref in (base.exceptions, departed, context.step_state, timeline and timeline.expired) if ref]
    if duplicates := build.duplicates:
        others += [*duplicates.files(), *duplicates.listed_files(context.dataset_store)]
    put_in_place(context, [*finished.segments, *(segments[place] for place in base.changes.merged)], others)

    reuses_fit = any(learns(encoder) and encoder.name in plan.reused.features for encoder in context.encoders)
    schema = finished.schema
    manifest = Manifest(
        version=base.version,
        complete=commit.is_last,
        first_version=base.first_version,
        limit=plan.limit,
        build=base.build,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        libraries=LIBRARIES,
        fingerprint=plan.fingerprint,
        recipe=plan.fingerprints,
        spec=resolved(plan.spec, plan.snapshot.format),
        snapshots=plan.snapshots,
        source_schema=schema_to_text(context.schema),
        cutoffs=plan.cutoffs,
        timeline=timeline,
        identity=plan.identity,
        exceptions=base.exceptions,
        departed=departed,
        step_state=context.step_state,
        changes=_changes(plan, base, commit, prepared, fitted, finished),
        inherits_fit=reuses_fit or plan.reused.buckets is not None or bool(plan.reused.step_ids),
        splits=context.splits,
        arrow_schema=schema_to_text(schema.schema),
        columns=schema.columns,
        buckets=fitted.buckets,
        packing=schema.packing,
        fit=finished.state_file,
        joins=joins,
        duplicates=build.duplicates,
        sources=_named_sources(plan),
        segments=tuple(segments),
        stage_seconds={stage: round(seconds, 3) for stage, seconds in stage_seconds.items()},
    )
    return publish(context.store, manifest)


def commit_weights(found: Comparison) -> Manifest:
    """Publish the newest version's segments again, with the weights and the order that the sources have now."""
    last = found.newest
    assert last is not None
    weights = found.weights.items()
    changed: dict[str, object] = {
        "version": last.version + 1,
        "first_version": None,
        "build": uuid.uuid4().hex[:16],
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "spec": resolved(found.spec, found.snapshot.format),
        "sources": {name: last.sources[name].model_copy(update={"weight": weight}) for name, weight in weights},
        "changes": Changes(previous=last.version),
        "stage_seconds": {},
    }
    return publish(found.store, last.model_copy(update=changed))


def _named_sources(plan: Plan) -> dict[str, NamedSource]:
    recipes = plan.recipes
    return {
        name: NamedSource(weight=weight, recipe=recipes.get(name, ""), identity=plan.identities[name])
        for name, weight in plan.weights.items()
    }


def lost_race(store: Store, version: int) -> EtlError:
    return EtlError(f"{store}: another build published version {version} meanwhile. Build again.")


def _with_expired(plan: Plan, context: BuildContext) -> Timeline | None:
    if not (plan.timeline and plan.expired):
        return plan.timeline
    data = json.dumps({stamp_of(old.file): old.latest for old in plan.expired}, sort_keys=True).encode()
    ref = put(context.pending, "inputs/expired", ".json", data, durable=False)
    return plan.timeline.model_copy(update={"expired": ref})


def _changes(
    plan: Plan, base: Base, commit: Commit, prepared: list[PreparedSegment], fitted: Fit, finished: Finished
) -> Changes | None:
    if (previous := plan.previous) is None:
        return None
    rows_in = base.changes.rows_in + sum(
        segment.accounts.kept
        for segment, read in zip(finished.segments, prepared, strict=True)
        if not (read.plan.again or any(map(previous.has_file, read.plan.files)))
    )
    # Unchanged files gain rows too, as when the gap before a cut-off moves on.
    kept = {id(read.plan): segment.accounts.kept for segment, read in zip(finished.segments, prepared, strict=True)}
    for group in (group for group in plan.groups if group.again):
        before = sum(segment.accounts.kept for segment in group.stored)
        rows_in += max(sum(kept.get(id(segment), 0) for segment in group.new) - before, 0)
    now = sum(segment.accounts.kept for segment in base.filled(finished.segments))
    balance = now - previous.manifest.accounts.kept - rows_in if commit.is_last else 0
    rebuilt = Counter(group.reason for group in plan.groups if group.reason for _ in group.numbers)
    rows = {"rows_in": rows_in + max(balance, 0), "rows_out": max(-balance, 0), "rebuilt": dict(rebuilt)}
    return base.changes.with_fit(fitted.changes).model_copy(update=rows)


def _refreshed_inputs(plan: Plan, context: BuildContext) -> dict[FileRef | None, FileRef]:
    """New lists of files for kept segments whose ctimes have moved, so that later builds need not compare content."""
    return {
        group.stored[0].inputs: put(
            context.pending, "inputs/files", ".json", inputs_data(group.files, group.checksums), durable=False
        )
        for group in plan.groups
        if not group.reason and group.checksums is not None
    }


def _with_inputs(segment: Segment, refreshed: dict[FileRef | None, FileRef]) -> Segment:
    return segment.model_copy(update={"inputs": refreshed.get(segment.inputs, segment.inputs)})


def _check_source_unchanged(build: Build, prepared: list[PreparedSegment]) -> None:
    """Fail if a source file changed while it was read, since its rows may mix two versions."""
    read = [file for segment in build.plan.segments for file in with_sidecars(segment.files)]
    if all(map(is_untouched, read)):
        return
    now = {file.uri: file for file in build.plan.source.current_files()}
    stamps = {uri: (file.size_bytes, file.stamp) for uri, file in now.items()}
    changed = [file for file in read if stamps.get(file.uri) != (file.size_bytes, file.stamp)]
    if not changed:
        checksums = {uri: checksum for segment in prepared for uri, checksum in segment.checksums.items()}
        touched = [file for file in read if file.uri in checksums and now[file.uri].ctime_ns != file.ctime_ns]
        found = content_checksums(build.executor, build.progress, touched)
        changed = [file for file in touched if found[file.uri] != checksums[file.uri]]
    if changed:
        raise changed_during_build(changed[0])


def put_in_place(context: BuildContext, segments: Sequence[Segment], others: Iterable[FileRef]) -> None:
    """Move the pending files of the new segments, and `others`, into the dataset. No reader sees them yet."""
    needed = {ref.path for ref in [*others, *(ref for segment in segments for ref in files_of(segment))]}
    if context.shard_store is context.pending:
        needed |= {shard.path for segment in segments for shard in shards_of(context.dataset_store, segment)}
    pending = set(context.pending.files())
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda path: context.store.adopt(context.pending, path), sorted(needed & pending)))
        # The other files belong to an earlier version. Asking for their sizes checks that they are still there.
        list(pool.map(context.store.size, sorted(needed - pending)))
    context.store.sync_folders(needed & pending)


def publish(store: Store, manifest: Manifest) -> Manifest:
    # The version's number may be free only because `etl clean` has removed the version that had it.
    if (newest := max(list_versions(store), default=0)) > manifest.version:
        raise lost_race(store, newest)
    # Manifest last: a crash before this line leaves nothing that a reader can see.
    if publish_manifest(store, manifest):
        return manifest
    winner = read_manifest(store, manifest.version)
    if not manifest.complete or _content(winner) != _content(manifest):
        raise lost_race(store, winner.version)
    return winner


def _content(manifest: Manifest) -> object:
    shards = [(segment.shards, segment.shard_list, segment.linked) for segment in manifest.segments]
    return manifest.fingerprint, manifest.complete, manifest.limit, manifest.sources, shards
