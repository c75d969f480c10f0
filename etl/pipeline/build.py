"""One build, stage by stage. `etl build` and the Prefect flow both drive this."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from types import TracebackType
from typing import Self

from etl.errors import EtlError, InputError
from etl.features.state import FeatureState
from etl.pipeline.accounts import Books, total_books
from etl.pipeline.cluster import Cluster
from etl.pipeline.commit import commit, store_segment
from etl.pipeline.derive import SetUp, set_up
from etl.pipeline.finish import finish
from etl.pipeline.fit import Fit, fit
from etl.pipeline.job import Job, pending_store
from etl.pipeline.outcome import build_result, is_up_to_date
from etl.pipeline.output import absent_folders, remove_staging
from etl.pipeline.plan import describe_files, make_plan
from etl.pipeline.prepare import prepare, request_of
from etl.pipeline.result import BuildResult
from etl.pipeline.spread import Spread
from etl.pipeline.tolerance import check_rejected
from etl.progress import Progress
from etl.sources.derived import DerivingFormat
from etl.sources.units import Unit
from etl.spec.load import LoadedSpec
from etl.storage.heartbeat import Heartbeat
from etl.storage.manifest import Manifest
from etl.storage.records import put, schema_to_text
from etl.storage.store import Store

Stage = Callable[["Build"], BuildResult | None]


class Build:
    """Run `stages` until one returns the result. Leaving the `with` block removes the staged files.

    An ordinary build is one segment. A streaming build goes from `prepare` to `commit` once for each of several.
    The stages hand one another references to staged files, never rows.
    """

    def __init__(
        self,
        loaded: LoadedSpec,
        cluster: Cluster,
        progress: Progress | None = None,
        *,
        limit: int | None = None,
        stream: bool = False,
    ) -> None:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InputError(f"--limit must be a whole number, 1 or more, not {limit!r}.")
        self.id = uuid.uuid4().hex[:16]
        self.progress = progress or Progress()
        self._loaded, self._cluster, self._limit, self._stream = loaded, cluster, limit, stream
        self._store = Store(loaded.spec.output, loaded.spec.storage_options)
        self._new_folders = absent_folders(self._store)
        self._seconds: dict[str, float] = {}
        self._staged = False
        self._set_up: SetUp | None = None
        self._heartbeat: Heartbeat | None = None
        self._fit: Fit | None = None
        self._committed: Manifest | None = None
        self._books = total_books([])
        self._notes: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._staged:
            return
        if error is not None:
            self._cluster.stop_tasks()
            self._release_source()
        try:
            if self._heartbeat:
                self._heartbeat.stop()
            remove_staging(self._store, self.id)
        except EtlError as failure:
            self.progress.note(f"The staged files could not be removed: {failure}")
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

    @classmethod
    def stages(cls) -> Iterator[tuple[str, Stage]]:
        yield "plan", cls.plan
        yield from cycle([("prepare", cls.prepare), ("fit", cls.fit), ("finish", cls.finish), ("commit", cls.commit)])

    def run(self) -> BuildResult:
        return next(result for _, stage in self.stages() if (result := stage(self)) is not None)

    def plan(self) -> BuildResult | None:
        with self._timed("plan"):
            plan = self._plan = make_plan(self._loaded, self._cluster, self.progress)
            current = is_up_to_date(plan, self._limit, self._stream, self._cluster, self.progress)
        if plan.parent and current:
            return build_result(self._store, plan.parent, None, (), self._seconds)
        self._first_version = plan.parent.version + 1 if plan.parent else 1
        if self._stream:
            self._staged = True
            self._heartbeat = Heartbeat(self._store, self.id, self._first_version)
        return None

    def prepare(self) -> None:
        with self._timed("prepare"):
            if self._committed is None:
                self._job = self._start_job()
                self._segments = self._cut_segments()
            self._prepared = prepare(self._job, self._segments[self._job.segment], self._cluster, self.progress)
            if self._is_last:
                self._release_source()
            books = self._set_up.books if self._set_up else total_books([self._books, self._prepared.books])
            check_rejected(self._plan.spec.max_rejected, books)

    def fit(self) -> None:
        with self._timed("fit"):
            if self._fit is None:
                self._fit = fit(self._job, self._prepared, None, self._cluster, self.progress)
                self._notes += self._notes_on(self._fit)
            elif self._prepared.runs:
                self._fit = fit(self._job, self._prepared, self._fit, self._cluster, self.progress)
            else:
                self._fit = replace(self._fit, summaries={})

    def finish(self) -> None:
        assert self._fit is not None
        with self._timed("finish"):
            if self._prepared.runs:
                self._finished = finish(self._job, self._fit, self._prepared.runs, self._cluster, self.progress)
            else:
                self._finished = replace(self._finished, shards=[], books=total_books([]))

    def commit(self) -> BuildResult | None:
        assert self._fit is not None
        job = self._job
        with self._timed("commit"):
            books = self._segment_books()
            self._books = total_books([self._books, books])
            check_rejected(self._plan.spec.max_rejected, self._books)
            segment = store_segment(job, self._plan, self._fit, self._finished, books, self._prepared.linked)
            details = {
                "version": self._first_version + job.segment,
                "complete": self._is_last,
                "first_version": self._first_version if self._stream else None,
                "limit": self._limit,
                "stage_seconds": {stage: round(seconds, 3) for stage, seconds in self._seconds.items()},
            }
            self._committed = commit(job, self._plan, self._fit, self._finished, segment, self._committed, details)
        if self._is_last:
            return build_result(self._store, self._committed, self._books, self._notes, self._seconds)
        self.progress.note(
            f"Segment {job.segment + 1} of {len(self._segments)} is version {self._committed.version}: "
            f"{self._books.accounts.stored:,} rows so far."
        )
        for folder in ("pending", "runs", "maps", "summaries"):
            job.staging.remove_tree(folder)
        self._job = replace(job, segment=job.segment + 1)
        return None

    @property
    def _is_last(self) -> bool:
        return self._job.segment == len(self._segments) - 1

    @property
    def _learners(self) -> list[str]:
        """The features that have something to fit."""
        return [encoder.name for encoder in self._plan.encoders if encoder.summarizes or encoder.vocabularies]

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
        if isinstance(plan.format, DerivingFormat):
            self._set_up = set_up(job, plan.format, plan.units, self._limit, self._cluster, self.progress)
            self._notes += self._set_up.derived.notes
            return self._set_up.job
        return job

    def _cut_segments(self) -> list[list[Unit]]:
        units = self._set_up.derived.units if self._set_up else self._plan.units
        if self._limit is None and not self._stream:
            return [units]
        spread = Spread(self._job.format, units, request_of(self._job), self._plan.encoders)
        if self._limit is not None:
            spread.limit(self._limit)
        fitted = bool(self._learners or self._plan.spec.bucket)
        return spread.segments(fitted=fitted) if self._stream else [spread.whole()]

    def _segment_books(self) -> Books:
        late = self._finished.books
        books = total_books([self._prepared.books, late])
        kept = books.accounts.kept - sum(late.accounts.rejected.values())
        stored = sum(shard.rows for shard in self._finished.shards)
        books = books._replace(accounts=books.accounts.model_copy(update={"kept": kept, "stored": stored}))
        if self._set_up is None:
            return books
        # The source's own records are counted once, with the first segment.
        return (replace(self._set_up, books=total_books([])) if self._job.segment else self._set_up).books_with(books)

    def _notes_on(self, fitted: Fit) -> list[str]:
        features, parent = fitted.features, self._plan.parent
        notes = [note for encoder in self._plan.encoders for note in encoder.notes(features[encoder.name].fitted)]
        learns = self._learners
        if not self._is_last and (
            names := [*(f"`{name}`" for name in learns), *["the buckets"] * bool(fitted.buckets)]
        ):
            rows = sum(run.total_rows for run in self._prepared.runs)
            notes.append(f"--stream: {', '.join(names)} fitted on the first segment alone, {rows:,} rows.")
            self.progress.note(notes[-1])
        if parent and learns:
            notes.append(
                f"Statistics and ids were fitted afresh. A model trained on version {parent.version} "
                f"needs `version={parent.version}`."
            )
        return notes

    def _release_source(self) -> None:
        if self._set_up and self._set_up.derived.release:
            self._cluster.everywhere(self._set_up.derived.release)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[stage] = self._seconds.get(stage, 0) + time.perf_counter() - started
