"""One build, stage by stage. `etl build` and the Prefect flow both drive this."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Self

from etl.errors import DatasetError, EtlError
from etl.features.state import FeatureState, FittedState
from etl.pipeline.accounts import Books, total_books
from etl.pipeline.cluster import Cluster
from etl.pipeline.commit import commit
from etl.pipeline.derive import SetUp, set_up
from etl.pipeline.finish import finish
from etl.pipeline.fit import fit
from etl.pipeline.job import Job, pending_store
from etl.pipeline.linked import links_unchanged
from etl.pipeline.output import absent_folders, remove_staging
from etl.pipeline.plan import describe_files, make_plan
from etl.pipeline.prepare import prepare
from etl.pipeline.result import BuildResult
from etl.pipeline.tolerance import check_rejected
from etl.progress import Progress
from etl.sources.derived import DerivingFormat
from etl.spec.load import LoadedSpec
from etl.storage.census import all_shards, named_files, split_sizes
from etl.storage.manifest import Manifest
from etl.storage.records import get_record, put, schema_to_text
from etl.storage.store import Store


class Build:
    """Call `plan`; if it returns a result, the dataset is up to date. Otherwise call the other stages in order.

    The stages hand one another references to staged files, never rows. Leaving the `with` block removes those files.
    """

    def __init__(self, loaded: LoadedSpec, cluster: Cluster, progress: Progress | None = None) -> None:
        self.id = uuid.uuid4().hex[:16]
        self.progress = progress or Progress()
        self._loaded, self._cluster = loaded, cluster
        self._store = Store(loaded.spec.output, loaded.spec.storage_options)
        self._new_folders = absent_folders(self._store)
        self._seconds: dict[str, float] = {}
        self._staged = False
        self._set_up: SetUp | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._staged:
            return
        if error is not None:
            self._cluster.stop_tasks()
            self._release_source()
        try:
            remove_staging(self._store, self.id)
        except EtlError as failure:
            self.progress.note(f"The staged files could not be removed: {failure}")
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

    @classmethod
    def stages(cls) -> list[tuple[str, Callable[["Build"], BuildResult | None]]]:
        """Run them in order, until one returns the result."""
        return [(stage.__name__, stage) for stage in (cls.plan, cls.prepare, cls.fit, cls.finish, cls.commit)]  # type: ignore[misc]

    def run(self) -> BuildResult:
        return next(result for _, stage in self.stages() if (result := stage(self)) is not None)

    def plan(self) -> BuildResult | None:
        with self._timed("plan"):
            self._plan = make_plan(self._loaded, self._cluster, self.progress)
            parent = self._plan.parent
            current = parent is not None and parent.fingerprint == self._plan.fingerprint and self._is_whole(parent)
            if parent and current:
                current = links_unchanged(self._plan.spec, parent, self._cluster, self.progress)
        return self._result(parent, None) if parent and current else None

    def prepare(self) -> None:
        with self._timed("prepare"):
            self._job = self._start_job()
            units = self._plan.units
            if isinstance(source := self._plan.format, DerivingFormat):
                self._set_up = set_up(self._job, source, units, self._cluster, self.progress)
                self._job, units = self._set_up.job, self._set_up.derived.units
            self._prepared = prepare(self._job, units, self._cluster, self.progress)
            self._release_source()
            books = self._set_up.books if self._set_up else self._prepared.books
            check_rejected(self._plan.spec.max_rejected, books)

    def fit(self) -> None:
        with self._timed("fit"):
            self._fit = fit(self._job, self._prepared, self._cluster, self.progress)

    def finish(self) -> None:
        with self._timed("finish"):
            self._finished = finish(self._job, self._fit, self._prepared.runs, self._cluster, self.progress)

    def commit(self) -> BuildResult:
        with self._timed("commit"):
            late = self._finished.books
            books = total_books([self._prepared.books, late])
            kept = books.accounts.kept - sum(late.accounts.rejected.values())
            stored = sum(shard.rows for shard in self._finished.shards)
            books = books._replace(accounts=books.accounts.model_copy(update={"kept": kept, "stored": stored}))
            books = self._set_up.books_with(books) if self._set_up else books
            check_rejected(self._plan.spec.max_rejected, books)
            linked, seconds = self._prepared.linked, dict(self._seconds)
            manifest = commit(self._job, self._plan, self._fit, self._finished, books, linked, seconds)
        return self._result(manifest, books)

    def _start_job(self) -> Job:
        plan, pending = self._plan, pending_store(self._plan.spec, self.id)
        task_bytes = self._cluster.budget.task_bytes
        self._staged = True
        features = {
            encoder.name: FeatureState(
                options=plan.spec.features[encoder.name].model_dump(mode="json"),
                inputs=schema_to_text(encoder.inputs),
                assets={
                    key: put(pending, "fitted/asset", ".bin", data) for key, data in plan.assets[encoder.name].items()
                },
            )
            for encoder in plan.encoders
        }
        inputs = put(pending, "inputs/files", ".json", json.dumps(describe_files(plan.files)).encode())
        job = Job(self.id, plan.spec, plan.format, plan.schema, features, plan.splits, inputs, task_bytes)
        job.remember(plan.encoders)
        return job

    def _release_source(self) -> None:
        if self._set_up and self._set_up.derived.release:
            self._cluster.everywhere(self._set_up.derived.release)

    def _is_whole(self, manifest: Manifest) -> bool:
        """Whether every file of the version is still there. If not, building again restores them."""
        try:
            state = get_record(self._store, manifest.fit, FittedState).files() if manifest.fit else []
            needed = [*named_files(manifest), *all_shards(self._store, manifest), *state]
        except DatasetError:
            return False
        return manifest.complete and {ref.path for ref in needed} <= set(self._store.files())

    def _result(self, manifest: Manifest, books: Books | None) -> BuildResult:
        splits = split_sizes(manifest.splits, all_shards(self._store, manifest))
        notes = [f"The split `{name}` has no rows." for name, size in splits.items() if not size.rows]
        if packing := manifest.packing:
            shards = all_shards(self._store, manifest)
            items, rows = sum(s.lengths[packing.column].total for s in shards), sum(s.rows for s in shards)
            notes.append(f"Packs of {packing.length:,} are {items / rows / packing.length:.2%} full.")
        if books is not None:
            notes += self._set_up.derived.notes if self._set_up else ()
            for encoder in self._plan.encoders:
                notes += encoder.notes(self._fit.features[encoder.name].fitted)
            if (parent := self._plan.parent) and parent.fit != manifest.fit:
                notes.append(
                    f"Statistics and ids were fitted afresh. A model trained on version {parent.version} "
                    f"needs `version={parent.version}`."
                )
        return BuildResult(
            uri=str(self._store),
            version=manifest.version,
            built=books is not None,
            accounts=manifest.accounts,
            splits=splits,
            examples=books.examples if books else {},
            notes=tuple(notes),
            stage_seconds=self._seconds,
        )

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[stage] = round(time.perf_counter() - started, 3)
