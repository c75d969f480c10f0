"""The driver of a build. `etl build` and the Prefect flow both call `run_build`."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

from etl.accounting import total_audit
from etl.curation.decontaminate import release_index
from etl.errors import EtlError, InputError, StoreError
from etl.pipeline.benchmark_index import with_benchmarks
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.commit import commit_version, commit_weights, lost_race
from etl.pipeline.compact.stage import compact_kept, piled_up
from etl.pipeline.copies import copied_sources
from etl.pipeline.cutoffs_stage import place_cutoffs
from etl.pipeline.dedup_stage import deduplicate
from etl.pipeline.finish_stage import finish_segments
from etl.pipeline.joins.attach import release_tables
from etl.pipeline.joins.run import with_joins
from etl.pipeline.plan.commits import Base, Commit, first_base, plan_commits, segments_read
from etl.pipeline.plan.comparison import REWEIGHTED, Comparison
from etl.pipeline.plan.plan import Plan, make_plan
from etl.pipeline.plan.stale import stale_segments
from etl.pipeline.prepare.departed import LeakError
from etl.pipeline.result import BuildResult
from etl.pipeline.run_steps import run_steps
from etl.pipeline.stages import Build, departed_rows, fit_segments, prepare_each, prepare_segments
from etl.pipeline.staging import clear_after_commit, overtaking_version, staging_area
from etl.pipeline.summary import Work, build_result, fit_notes, resume_notes
from etl.progress import Progress
from etl.spec.load import LoadedSpec
from etl.storage.store import Store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
RunStage = Callable[[str, Callable[[], Any]], Any]
"""Calls a stage's function and returns the result. The flow makes a Prefect task of each call."""


def run_build(
    loaded: LoadedSpec,
    executor: Executor,
    progress: Progress | None = None,
    *,
    limit: int | None = None,
    stream: bool = False,
    allow_shrink: bool = False,
    run_stage: RunStage = lambda name, function: function(),
) -> BuildResult:
    progress, store = progress or Progress(), Store(loaded.spec.output, loaded.spec.storage_options)
    stage = _Stages(store, run_stage)
    executor.send_notes_to(progress)
    with copied_sources(loaded, executor, progress, limit=limit, run_stage=stage) as copier:

        def planned(leak: str | None) -> Comparison:
            return copier.keep(make_plan(loaded, executor, progress, limit=limit, stream=stream, leak=leak))

        def built(leak: str | None) -> BuildResult:
            return _build(stage("plan", planned, leak), stage, executor, progress, allow_shrink)

        try:
            return copier.retried(partial(built, None))
        except LeakError as leak:
            return copier.retried(partial(built, str(leak)))


def _build(
    plan: Comparison, stage: "_Stages", executor: Executor, progress: Progress, allow_shrink: bool
) -> BuildResult:
    if not isinstance(plan, Plan):
        assert plan.newest is not None
        if not plan.is_reweighted:
            return build_result(stage.store, plan.newest, stage.seconds)
        manifest = stage("commit", commit_weights, plan)
        return build_result(stage.store, manifest, stage.seconds, Work(0, len(manifest.segments), {}, [REWEIGHTED]))

    workers, executor, base = executor, executor.for_work(small=plan.is_small), first_base(plan)
    stage, notes, records_read = replace(stage, version=base.version), list(plan.notes), 0
    with ExitStack() as cleanup, staging_area(plan, base, executor, progress) as context:
        stepped = None
        if plan.steps:
            context, stepped = stage("prepare", run_steps, plan, context, executor, progress)
            notes += stepped.notes
            if stepped.release:
                cleanup.callback(executor.call_everywhere, stepped.release)
        if plan.benchmark_files:
            cleanup.callback(workers.call_everywhere, release_index)
            context, found = stage("prepare", with_benchmarks, plan.benchmark_files, context, executor, progress)
            notes += found
        if plan.binding.joins:
            cleanup.callback(workers.call_everywhere, release_tables)
        commits = plan_commits(plan, context, stepped)
        build, due = Build(plan, context, executor, progress), commits[base.commits_done :]
        replanned = partial(_replanned, stage, workers, commits)
        build, stale = stage("dedup", deduplicate, build, base, commits) if plan.binding.dedup else (build, {})
        build, base, due[0] = replanned(build, base, due[0], stale)
        if plan.guesses_cutoffs:
            build, stale, found = stage("prepare", place_cutoffs, build, base, commits)
            notes += found
            if stale:
                build, base, due[0] = replanned(build, base, due[0], stale)

        compares_rows = plan.lists_rows or (plan.previous and plan.previous.splits_by_position)
        for commit in due:
            base, prepared = stage("prepare", prepare_segments, build, base, commit)
            departed = stage("prepare", departed_rows, build, base, commit, prepared) if compares_rows else None
            while (fitted := stage("fit", fit_segments, build, base, commit, prepared)).stale:
                build, base, commit = replanned(build, base, commit, fitted.stale)
                ready = {id(segment.plan): segment for segment in prepared}
                waiting = [segment for segment in commit.segments if id(segment) not in ready]
                ready |= {id(done.plan): done for done in stage("prepare", prepare_each, build, base, commit, waiting)}
                prepared = [ready[id(segment)] for segment in commit.segments]
            notes += resume_notes(prepared) + (fit_notes(build, fitted) if commit.is_last else [])
            finished = stage("finish", finish_segments, build, base, commit, prepared, fitted)
            if commit.is_last and (sets := piled_up(build, base, finished)):
                base = stage("compact", compact_kept, replace(build, executor=workers), base, finished, sets)
            publish = partial(commit_version, build, base, commit, prepared, fitted, finished, departed, stage.seconds)
            manifest = stage("commit", publish, allow_shrink=allow_shrink)
            records_read += sum(segment.accounts.read for segment in finished.segments)
            audit = total_audit([base.audit, finished.audit])
            base = base.after(manifest, finished.state, audit, grows=plan.stream_grows)
            base = replace(base, source_audits=finished.source_audits)
            if not commit.is_last:
                rows = f"{manifest.accounts.stored:,} rows so far"
                progress.note(f"Segment {base.commits_done} of {len(commits)} is version {manifest.version}: {rows}.")
                clear_after_commit(context)
        kept = sum(len(group.stored) for group in build.plan.groups if not group.reason)
        kept -= sum(count - 1 for count in base.changes.merged.values())
        return build_result(stage.store, manifest, stage.seconds, Work(records_read, kept, base.audit.examples, notes))


def _replanned(
    stage: "_Stages",
    workers: Executor,
    commits: list[Commit],
    build: Build,
    base: Base,
    commit: Commit,
    stale: Mapping[int, str],
) -> tuple[Build, Base, Commit]:
    """Add the `stale` segments to those that the commit builds, and run the joins for every segment that is read."""
    if stale:
        plan, new = stage("plan", stale_segments, build.plan, base, commits, stale, build.executor, build.progress)
        build = replace(build, plan=plan, executor=workers.for_work(small=plan.is_small))
        base, commit = base.with_replaced(commit, new)
    if joins := build.plan.binding.joins:
        read = [(segment.files, segment.units) for segment in segments_read(build.plan, commits)]
        context = stage("join", with_joins, joins, build.context, read, build.executor, build.progress)
        build = replace(build, context=context)
    return build, base, commit


@dataclass(frozen=True)
class _Stages:
    """Runs stages, adds up their times, and explains a failure that another build has caused."""

    store: Store
    run_stage: RunStage
    seconds: dict[str, float] = field(default_factory=dict)
    version: int | None = None
    """The first version that the build makes, once it is planned."""

    def __call__(
        self, name: str, function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        return self.run_stage(name, partial(self._run, name, partial(function, *arguments, **keywords)))

    def _run(self, name: str, function: Callable[[], Result]) -> Result:
        started = time.perf_counter()
        try:
            result = function()
        except (EtlError, FileNotFoundError) as error:
            # A build that seemed dead has lost its staging folder to another, which clears it when it wins.
            may_have_lost = self.version and name != "commit" and not isinstance(error, InputError)
            if may_have_lost and (winner := overtaking_version(self.store, self.version or 0)):
                raise lost_race(self.store, winner) from None
            if isinstance(error, EtlError):
                raise
            raise StoreError(
                f"{self.store}: a file vanished during the build. Another build or `etl clean` may have removed it, "
                "or the store may be gone. Build again."
            ) from None
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started
        return result
