"""The commit stage: move the immutable files into place, then create the manifest."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import EtlError, InputError
from etl.features.state import FittedState
from etl.pipeline.accounts import Books
from etl.pipeline.finish import Finished
from etl.pipeline.fit import Fit
from etl.pipeline.job import Job
from etl.pipeline.plan import Plan, resolved
from etl.sources.derived import DerivingFormat
from etl.sources.listing import list_files
from etl.storage.filesystems import store_errors
from etl.storage.manifest import Manifest, Segment, publish_manifest, read_manifest, with_shards
from etl.storage.records import FileRef, put, schema_to_text
from etl.storage.store import sync_path
from etl.version import VERSION


def store_segment(
    job: Job, plan: Plan, fit: Fit, finished: Finished, books: Books, linked: tuple[FileRef, ...]
) -> Segment:
    """Put every file that the segment needs in its place. No reader sees them yet."""
    _check_accounts(job, books)
    _check_source_unchanged(plan)
    state = json.dumps(FittedState(features=fit.features).model_dump(mode="json"), indent=1, allow_nan=False)
    fitted = put(job.pending, "fitted/state", ".json", state.encode())
    with ThreadPoolExecutor(16) as pool:
        if job.store.is_local:
            # The runs go first, so that the disk need not write them out before the shards.
            job.staging.remove_tree("runs")
            paths = [Path(job.store.uri(shard.path)) for shard in finished.shards]
            with store_errors(job.store.uri("shards")):
                list(pool.map(sync_path, [*paths, *{path.parent for path in paths}]))
        list(pool.map(partial(_move, job), job.pending.files()))
    segment = Segment(
        accounts=books.accounts,
        fit=fitted,
        inputs=job.inputs,
        linked=linked,
        rejected=books.rejected,
        summaries=fit.summaries,
    )
    return with_shards(job.store, segment, finished.shards)


def commit(
    job: Job,
    plan: Plan,
    fit: Fit,
    finished: Finished,
    segment: Segment,
    earlier: Manifest | None,
    details: Mapping[str, Any],
) -> Manifest:
    """Publish the segment, after those of this build's `earlier` version. `details` are further manifest keys."""
    # A column that had nulls in any segment keeps the layout that can show them.
    as_objects = {column.name: column for column in earlier.columns if column.layout == "object"} if earlier else {}
    manifest = Manifest(
        build=job.build,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        libraries={"shard-etl": VERSION, "pyarrow": pa.__version__, "numpy": np.__version__},
        fingerprint=plan.fingerprint,
        spec=resolved(plan.spec, plan.format),
        splits=job.splits,
        arrow_schema=schema_to_text(finished.schema),
        columns=tuple(as_objects.get(column.name, column) for column in finished.columns),
        buckets=fit.buckets,
        packing=finished.packing,
        fit=segment.fit,
        segments=(*(earlier.segments if earlier else ()), segment),
        **details,
    )
    # Manifest last: a crash before this line leaves nothing that a reader can see.
    if publish_manifest(job.store, manifest):
        return manifest
    winner = read_manifest(job.store, manifest.version)
    if not manifest.complete or _content(winner) != _content(manifest):
        raise EtlError(f"{job.store}: another build published version {winner.version} meanwhile. Build again.")
    return winner


def _content(manifest: Manifest) -> object:
    shards = [(segment.shards, segment.shard_list, segment.linked) for segment in manifest.segments]
    return manifest.fingerprint, manifest.complete, manifest.limit, shards


def _check_accounts(job: Job, books: Books) -> None:
    accounts = books.accounts
    one_to_one = not (isinstance(job.format, DerivingFormat) or any(encoder.splits_records for encoder in job.encoders))
    if not accounts.balanced or (one_to_one and not job.spec.pack and accounts.stored != accounts.kept):
        raise RuntimeError(f"the accounts do not balance: {accounts}")


def _check_source_unchanged(plan: Plan) -> None:
    """A file that was replaced while it was read may have given rows of both its versions. New files can wait."""
    source = plan.spec.source
    now = {
        file.uri: (file.size_bytes, file.stamp)
        for file in list_files(source.path, source.storage_options, plan.spec.output)
    }
    for file in (each for own in plan.files for each in (own, *own.companions)):
        if now.get(file.uri) != (file.size_bytes, file.stamp):
            raise InputError(f"{file}: the file changed during the build. Build again once it is complete.")


def _move(job: Job, path: str) -> None:
    """From the pending files into the dataset."""
    if Path(path).name.startswith("."):
        return
    (filesystem, source), (_, target) = job.pending.locate(path), job.store.locate(path)
    with store_errors(job.store.uri(path)):
        if job.store.is_local:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)  # noqa: PTH105
            # Synced here, side by side, rather than by each task while the disk is busy with the runs.
            sync_path(Path(target))
            sync_path(Path(target).parent)
        else:
            filesystem.cp_file(source, target)
