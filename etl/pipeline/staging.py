"""A build's staging folder: setting it up, and deciding what stays there when the build ends.

The folder is named by a hash of the spec, the schema and the previous version, so a rerun finds its checkpoints.
A build that starts while another uses that folder gets one of its own.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pyarrow as pa

from etl.errors import EtlError, InputError
from etl.features.state import FeatureState
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.preflight import reaches_output, reaches_source
from etl.pipeline.context import BuildContext, SplitBoundaries, pending_store
from etl.pipeline.output import absent_folders, remove_empty
from etl.pipeline.plan.commits import Base
from etl.pipeline.plan.plan import Plan
from etl.pipeline.prepare.departed import LeakError
from etl.progress import Progress
from etl.shuffle.runs import STAGING_FORMAT
from etl.storage.claims import claim_staging
from etl.storage.heartbeat import STAGING, Beat, all_beats, remove_beat
from etl.storage.manifest import list_versions, read_manifest
from etl.storage.records import put, schema_to_text
from etl.storage.store import Store
from etl.version import REVISION, VERSION

LIBRARIES = {"shard-etl": VERSION, "pyarrow": pa.__version__, "numpy": np.__version__}


@contextmanager
def staging_area(plan: Plan, base: Base, executor: Executor, progress: Progress) -> Iterator[BuildContext]:
    """The context of the build's tasks. On leaving, the folder is removed unless a rerun could resume from it."""
    store, binding = plan.store, plan.binding
    schemas = [*map(schema_to_text, [binding.schema, *(encoder.inputs for encoder in binding.encoders)])]
    parent = plan.previous.manifest.version if plan.previous else 0
    folder = checkpoints.digest(
        plan.fingerprints,
        schemas,
        plan.identities,
        plan.splits,
        parent,
        plan.limit,
        LIBRARIES,
        STAGING_FORMAT,
        *plan.tables.stamps,
    )
    new_folders, resumable = absent_folders(store), False
    # Followers and `etl clean` learn of the build from its heartbeat.
    heartbeat = claim_staging(store, Beat(build=base.build, staging=folder, first_version=base.first_version))
    can_be_found, folder = heartbeat.staging == folder, heartbeat.staging
    try:
        executor.require(partial(reaches_output, store, heartbeat.path, f"{STAGING}/{folder}"))
        for name in dict.fromkeys(segment.source for segment in plan.segments):
            read = [file for segment in plan.segments if segment.source == name for file in segment.read_files]
            ends = list({file.uri: file for file in (*read[:1], *read[-1:])}.values())
            executor.require(partial(reaches_source, ends, plan.spec.block_of(name).storage_options))
        yield _context(plan, folder, executor)
    except BaseException as error:
        executor.stop_tasks()
        resumable = not isinstance(error, InputError | LeakError) and not overtaking_version(store, base.version)
        raise
    finally:
        try:
            heartbeat.stop()
            if not (resumable and can_be_found and _has_checkpoints(store, folder)):
                remove_staging(store, folder)
                remove_empty(new_folders)
        except (EtlError, FileNotFoundError) as failure:
            progress.note(f"The staged files could not be removed: {failure}")


def overtaking_version(store: Store, version: int) -> int | None:
    """The newest version, if it is complete and `version` or later. A build that was to make `version` is then over."""
    with suppress(EtlError):
        if (newest := max(list_versions(store), default=0)) >= version and read_manifest(store, newest).complete:
            return newest
    return None


def clear_after_commit(context: BuildContext) -> None:
    """Remove what a stream's last commit staged. A step's files stay, since later segments read them."""
    for folder in ("pending", "runs", "maps", "counts", "summaries", "lists", checkpoints.FOLDER):
        context.staging.remove_tree(folder)


def _context(plan: Plan, folder: str, executor: Executor) -> BuildContext:
    binding, pending = plan.binding, pending_store(plan.spec, folder)
    features = {
        encoder.name: FeatureState(
            revision=REVISION,
            options=plan.spec.features[encoder.name].model_dump(mode="json"),
            inputs=schema_to_text(encoder.inputs),
            assets={
                key: put(pending, "fitted/asset", ".bin", data, durable=False)
                for key, data in plan.assets[encoder.name].items()
            },
        )
        for encoder in binding.encoders
    }
    context = BuildContext(
        attempt=uuid.uuid4().hex[:16],
        folder=folder,
        spec=plan.spec,
        format=plan.snapshot.format,
        schema=binding.schema,
        features=features,
        rule_inputs=binding.transforms.inputs,
        function=plan.function,
        splits=plan.splits,
        task_bytes=executor.budget.task_bytes,
        resumed=_has_checkpoints(plan.store, folder),
        boundaries=SplitBoundaries(times=plan.cutoffs or (), horizon=plan.timeline.horizon if plan.timeline else None),
        identity=plan.identity,
        lists_rows=plan.lists_rows,
        curation=binding.curation,
        closed_columns=len(plan.reused.features) == len(features),
    )
    context.remember(binding.encoders, binding.transforms)
    return context


def _has_checkpoints(store: Store, folder: str) -> bool:
    paths = store.files(f"{STAGING}/{folder}/{checkpoints.FOLDER}")
    return any(not path.rpartition("/")[2].startswith(".") for path in paths)


def remove_staging(store: Store, folder: str) -> None:
    store.remove_tree(f"{STAGING}/{folder}")
    # Attempts that were killed have left their heartbeats.
    for beat in all_beats(store):
        if beat.staging == folder:
            remove_beat(store, beat.build)
    store.remove_if_empty(STAGING)
