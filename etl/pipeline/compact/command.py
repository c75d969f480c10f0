"""`etl compact`: merge all the segments that may be merged, and publish that as a version. It reads no source."""

import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa

from etl.errors import EtlError, InputError, StoreError
from etl.features.state import FittedState
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.preflight import reaches_output
from etl.pipeline.commit import publish, put_in_place
from etl.pipeline.compact.choice import choose
from etl.pipeline.compact.segments import compacted
from etl.pipeline.context import BuildContext
from etl.pipeline.result import CompactResult
from etl.pipeline.staging import overtaking_version, remove_staging
from etl.progress import Progress
from etl.sources.parquet.format import Parquet
from etl.spec.model import Spec
from etl.storage.changes import Changes
from etl.storage.claims import claim_staging
from etl.storage.heartbeat import STAGING, Beat, all_beats
from etl.storage.manifest import Manifest, list_versions, read_manifest
from etl.storage.records import get_record
from etl.storage.running import running_builds
from etl.storage.store import Store


def run_compact(store: Store, segment_size: int | None, executor: Executor, progress: Progress) -> CompactResult:
    """Compact the newest version. `segment_size`, if given, replaces that of the last build."""
    if running_builds(store):
        raise EtlError(f"{store}: a build is running, and would lose its work. Compact when it has ended.")
    newest = last = read_manifest(store)
    if max(list_versions(store)) > last.version:
        raise InputError(f"{store}: the newest version is of a stream that has not ended. Build again to end it.")
    most_bytes = segment_size or last.spec["segment_size"]
    if sets := choose(store, dict(enumerate(last.segments)), last.timeline, most_bytes, everything=True):
        try:
            newest = _next_version(_context(store, last, executor), last, sets, executor, progress)
        except (EtlError, FileNotFoundError) as error:
            if winner := overtaking_version(store, last.version + 1):
                raise EtlError(f"{store}: version {winner} was published meanwhile. Compact again.") from None
            if isinstance(error, EtlError):
                raise
            raise StoreError(f"{store}: a file vanished during the compaction. Compact again.") from None
    return CompactResult(
        uri=str(store), version=newest.version, segments_before=len(last.segments), segments=len(newest.segments)
    )


def _next_version(
    context: BuildContext, last: Manifest, sets: list[list[int]], executor: Executor, progress: Progress
) -> Manifest:
    store = context.store
    heartbeat, folder = claim_staging(store, Beat(build=context.attempt, staging=context.folder)), context.folder
    context = replace(context, folder=heartbeat.staging)
    try:
        executor.require(partial(reaches_output, store, heartbeat.path, f"{STAGING}/{context.folder}"))
        dead = all_beats(store)
        segments, merged = compacted(context, last.shard_schema, last.segments, sets, executor, progress)
        if any(beat.staging not in (folder, context.folder) and beat not in dead for beat in all_beats(store)):
            raise EtlError(f"{store}: a build has begun, and would lose its work. Compact when it has ended.")
        put_in_place(context, [segments[place] for place in merged], ())
        changed: dict[str, object] = {
            "version": last.version + 1,
            "first_version": None,
            "build": context.attempt,
            # Format 1 has no ctimes, so a build compares the source files with this time.
            "created": last.created if last.format == 1 else datetime.now(UTC).isoformat(timespec="seconds"),
            "segments": tuple(segments),
            "changes": Changes(previous=last.version, merged=merged),
            "stage_seconds": {},
        }
        return publish(store, last.model_copy(update=changed))
    finally:
        # `etl clean` removes whatever cannot be removed now.
        with suppress(EtlError, FileNotFoundError):
            heartbeat.stop()
            remove_staging(store, context.folder)


def _context(store: Store, manifest: Manifest, executor: Executor) -> BuildContext:
    """The context of a build that reads no source. Its spec has only what decides where and how shards are written."""
    stored = {key: manifest.spec[key] for key in ("seed", "shard_size", "block_size")}
    return BuildContext(
        attempt=uuid.uuid4().hex[:16],
        folder=digest("compact", manifest.version),
        spec=Spec.model_construct(output=store.root, storage_options=store.options, **stored),
        format=Parquet(),
        schema=pa.schema([]),
        features=get_record(store, manifest.fit, FittedState).features if manifest.fit else {},
        rule_inputs=pa.schema([]),
        function=None,
        splits=manifest.splits,
        task_bytes=executor.budget.task_bytes,
    )
