"""One build, stage by stage. `etl build` and the Prefect flow both drive this."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from types import TracebackType
from typing import Any, Self

from etl.accounting import total_audit
from etl.errors import EtlError, InputError, StoreError
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.commit import (
    check_shrinking,
    check_source_unchanged,
    fitted_state,
    lost_race,
    manifest_of,
    publish,
    put_in_place,
    stage_state,
)
from etl.pipeline.context import BuildContext
from etl.pipeline.course import Course
from etl.pipeline.derive import SetUp, set_up
from etl.pipeline.finish.schema import shard_schema_of
from etl.pipeline.fit import checks
from etl.pipeline.fit.fit import fit, learns
from etl.pipeline.plan.plan import make_plan
from etl.pipeline.result import BuildResult
from etl.pipeline.staging import StagingArea
from etl.pipeline.summary import build_result, fit_notes
from etl.pipeline.tolerance import check_rejected, check_training_rows
from etl.progress import Progress
from etl.spec.load import LoadedSpec
from etl.storage.manifest import Accounts, find_manifest
from etl.storage.store import Store

Stage = Callable[["Build"], BuildResult | None]


class Build:
    """Run `stages` until one returns the result. Leaving the `with` block clears what no rerun could use.

    An ordinary build commits all its new segments at once. A streaming build goes from `prepare` to `commit` once for
    each. The stages hand one another references to staged files, never rows.
    """

    def __init__(
        self,
        loaded: LoadedSpec,
        executor: Executor,
        progress: Progress | None = None,
        *,
        limit: int | None = None,
        stream: bool = False,
        allow_shrink: bool = False,
    ) -> None:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InputError(f"--limit must be a whole number, 1 or more, not {limit!r}.")
        self.id = uuid.uuid4().hex[:16]
        self.progress = progress or Progress()
        self._loaded, self._executor, self._limit, self._stream = loaded, executor, limit, stream
        self._allow_shrink = allow_shrink
        self._store = Store(loaded.spec.output, loaded.spec.storage_options)
        self._seconds: dict[str, float] = {}
        self._place: StagingArea | None = None
        self._context: BuildContext | None = None
        self._set_up: SetUp | None = None
        self._audit = total_audit([])
        self._notes: list[str] = []
        self._reused = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._place is None:
            return
        if error is not None:
            self._executor.stop_tasks()
            self._release_source()
        try:
            self._place.leave(
                resumable=error is not None and not isinstance(error, InputError) and not self._is_overtaken()
            )
        except (EtlError, FileNotFoundError) as failure:
            self.progress.note(f"The staged files could not be removed: {failure}")

    @classmethod
    def stages(cls) -> Iterator[tuple[str, Stage]]:
        yield "plan", cls.plan
        yield from cycle([("prepare", cls.prepare), ("fit", cls.fit), ("finish", cls.finish), ("commit", cls.commit)])

    def run(self) -> BuildResult:
        return next(result for _, stage in self.stages() if (result := stage(self)) is not None)

    def plan(self) -> BuildResult | None:
        with self._stage("plan"):
            plan = make_plan(self._loaded, self._executor, self.progress, limit=self._limit, stream=self._stream)
            if plan.binding is None:
                assert plan.newest is not None
                return build_result(self._store, plan.newest, None, 0, (), self._seconds)
            self._plan, self._course = plan, Course(plan, self.id, self._limit, self._stream)
            self._executor.for_work(small=plan.is_little)
            self._notes += plan.notes
            self._place = StagingArea(plan, self._limit)
            self._place.announce(self._course.build, self._course.first_version)
        return None

    def prepare(self) -> None:
        executor, course = self._executor, self._course
        with self._stage("prepare"):
            if self._context is None:
                self._context = self._start_job()
                course.lay_out(self._context, self._set_up)
            self._round = course.next_round(self._context, executor, self.progress)
            read = self._audit
            for segment in self._round:
                read = total_audit([read, segment.prepare(executor, self.progress)])
                self._reused += segment.reused
                if len(self._round) > 1:
                    segment.count(executor, self.progress, holds_runs=False)
            self._read = read

    def fit(self) -> None:
        context, executor, course = self._started_job, self._executor, self._course
        with self._stage("fit"):
            for segment in self._round:
                segment.count(executor, self.progress, holds_runs=True)
            tallies = [segment.tally for segment in self._round]
            check_training_rows(self._store, course.standing, sum(own.training_rows for own in tallies), self._read)
            check_rejected(context.spec.max_rejected, self._set_up.audit if self._set_up else self._read)
            self._fit = fit(context, tallies, course.reused, course.standing, course.version, executor, self.progress)
            if not self._audit.accounts.read:
                self._notes += fit_notes(self._plan, self._fit)
                self._note_partial_fit(sum(own.rows for own in tallies))
            failures = checks.check_data(
                context, tallies, self._fit.vocabularies, course.comparable, executor, self.progress
            )
            if course.is_last and not self._set_up:
                failures += checks.check_counts(context.spec.checks, course.accounts_with(self._read), None)
            checks.refuse(failures)

    def finish(self) -> None:
        context, executor = self._started_job, self._executor
        with self._stage("finish"):
            self._state = fitted_state(context, self._plan, self._fit)
            self._state_file = stage_state(context, self._state)
            [self._layout] = executor.run("finish: columns", [partial(shard_schema_of, context, self._fit)], Progress())
            self._course.check_layout(self._layout)
            for segment in self._round:
                segment.finish(self._fit, self._state_file, self._layout, executor, self.progress)
            if self._course.is_last:
                self._release_source()

    def commit(self) -> BuildResult | None:
        context, plan, course = self._started_job, self._plan, self._course
        with self._stage("commit"):
            for segment in self._round:
                # The source's own records are counted once, with the first segment.
                segment.close_books(self._set_up and (self._set_up.spent() if course.standing else self._set_up))
            self._audit = total_audit([self._audit, *(segment.audit for segment in self._round)])
            check_rejected(plan.spec.max_rejected, self._set_up.audit if self._set_up else self._audit)
            segments = course.segments_with(context, self._round)
            if course.is_last:
                rows = sum(segment.accounts.stored for segment in segments)
                checks.refuse(checks.check_counts(context.spec.checks, course.accounts_with(self._audit), rows))
                if not self._allow_shrink:
                    check_shrinking(plan, Accounts.total(segment.accounts for segment in segments))
            check_source_unchanged(plan, course.checksums, self._executor, self.progress)
            relisted = {own.inputs for own in segments if own.inputs} - {own.inputs for own in course.standing}
            others = [self._state_file, *self._state.files(), *filter(None, relisted)]
            put_in_place(context, [own.segment for own in self._round], others)
            details = course.details() | {
                "buckets": self._fit.buckets,
                "fit": self._state_file,
                "stage_seconds": {stage: round(seconds, 3) for stage, seconds in self._seconds.items()},
            }
            with_nulls = course.with_nulls.union(*(segment.with_nulls for segment in self._round))
            manifest = publish(context, manifest_of(context, plan, self._layout, with_nulls, segments, details))
        if course.is_last:
            if self._reused:
                self._notes.append(f"An earlier attempt had prepared {self._reused:,} of {course.units:,} units.")
            return build_result(self._store, manifest, self._audit, course.kept, self._notes, self._seconds)
        self.progress.note(
            f"Segment {len(segments)} of {course.rounds} is version {manifest.version}: "
            f"{manifest.accounts.stored:,} rows so far."
        )
        for folder in ("pending", "runs", "maps", "counts", "summaries", "memos"):
            context.staging.remove_tree(folder)
        course.advance(manifest, self._state)
        return None

    @property
    def _started_job(self) -> BuildContext:
        assert self._context is not None
        return self._context

    def _start_job(self) -> BuildContext:
        assert self._place is not None
        plan, context = self._plan, self._place.start_job(self.id, self._executor)
        if not plan.row_steps:
            return context
        self._set_up = set_up(context, plan, self._limit, self._executor, self.progress)
        self._notes += self._set_up.derived.notes
        return self._set_up.context

    def _note_partial_fit(self, rows: int) -> None:
        reused = self._course.reused
        names = [
            f"`{own.name}`" for own in self._started_job.encoders if learns(own) and own.name not in reused.features
        ]
        if not self._course.is_last and (
            names := names + ["the buckets"] * bool(self._fit.buckets and not reused.buckets)
        ):
            self._notes.append(f"--stream: {', '.join(names)} fitted on the first segment alone, {rows:,} rows.")
            self.progress.note(self._notes[-1])

    def _release_source(self) -> None:
        if self._set_up and self._set_up.derived.release:
            self._executor.everywhere(self._set_up.derived.release)

    def _is_overtaken(self) -> bool:
        """Whether the version that this build was making exists by now."""
        with suppress(EtlError):
            return find_manifest(self._store, self._course.version) is not None and self._course.is_last
        return False

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        except (EtlError, FileNotFoundError) as error:
            # A build with the same spec shares the staging folder, and clears it when it wins.
            if self._context and name != "commit" and not isinstance(error, InputError) and self._is_overtaken():
                raise lost_race(self._context, self._course.version) from None
            if isinstance(error, EtlError):
                raise
            raise StoreError(
                f"{self._store}: a file vanished during the build. Another build or `etl clean` may have removed it, "
                "or the store may be gone. Build again."
            ) from None
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - started


def run_build(
    loaded: LoadedSpec,
    executor: Executor,
    progress: Progress | None = None,
    *,
    limit: int | None = None,
    stream: bool = False,
    allow_shrink: bool = False,
    run_stage: Callable[[str, Callable[[], Any]], Any] = lambda name, stage: stage(),
) -> BuildResult:
    with Build(loaded, executor, progress, limit=limit, stream=stream, allow_shrink=allow_shrink) as build:
        return next(result for name, stage in Build.stages() if (result := run_stage(name, partial(stage, build))))
