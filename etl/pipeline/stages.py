"""The prepare, fit and finish stages of one commit. They hand one another references to staged files, never rows."""

import json
from dataclasses import dataclass, replace
from functools import partial

from etl.accounting import RowAudit, total_audit
from etl.errors import InputError
from etl.features.state import FittedState
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext, SplitBoundaries
from etl.pipeline.finish.schema import ShardSchema, shard_schema_of
from etl.pipeline.finish.shards import finish
from etl.pipeline.fit import checks
from etl.pipeline.fit.fit import Fit, fit
from etl.pipeline.fit.statistics import SegmentStats, segment_stats
from etl.pipeline.joins.results import check_matches
from etl.pipeline.plan.commits import Base, Commit
from etl.pipeline.plan.diff import SegmentPlan
from etl.pipeline.plan.fingerprint import JOINS, RULES, feature_part
from etl.pipeline.plan.inputs import Checksums, content_checksums, inputs_data
from etl.pipeline.plan.plan import Plan
from etl.pipeline.prepare.linked_files import lists_unchanged
from etl.pipeline.prepare.prepare import prepare
from etl.pipeline.prepare.split_boundaries import find_boundaries
from etl.pipeline.tolerance import check_rejected, check_training_rows
from etl.progress import Progress
from etl.serving.misspelled import similar_names
from etl.shuffle.runs import Run
from etl.sources.listing import with_sidecars
from etl.sources.units import Unit
from etl.storage.manifest import Accounts, Manifest, Segment, Shard, with_shards
from etl.storage.records import FileRef, get_record, put, schema_to_text
from etl.version import REVISION


@dataclass(frozen=True)
class Build:
    """What is the same for every stage of a build."""

    plan: Plan
    context: BuildContext
    executor: Executor
    progress: Progress


@dataclass(frozen=True)
class PreparedSegment:
    context: BuildContext
    """The build's context, with this segment's list of files and split boundaries."""
    units: list[Unit]
    name: str
    """A digest of the units and boundaries, which names the segment's checkpoints."""
    checksums: Checksums
    stats: SegmentStats
    runs: list[Run] | None
    """None if they must be loaded again from the units' checkpoints."""
    resumed_units: int


@dataclass(frozen=True)
class Finished:
    segments: list[Segment]
    audit: RowAudit
    state: FittedState
    state_file: FileRef
    schema: ShardSchema
    with_nulls: set[str]
    """The columns in which the segments hold nulls."""


@dataclass(frozen=True)
class _Written:
    shards: list[Shard]
    rejected_after_fit: RowAudit
    with_nulls: set[str]


def prepare_segments(build: Build, base: Base, commit: Commit) -> list[PreparedSegment]:
    cutoffs, split = base.cutoffs, build.plan.spec.split
    if split and split.time is not None and cutoffs is None:
        cutoffs = _boundaries(build, [unit for segment in commit.segments for unit in segment.units]).times
    return [_prepare_segment(build, commit, segment, cutoffs or ()) for segment in commit.segments]


def _prepare_segment(build: Build, commit: Commit, segment: SegmentPlan, cutoffs: tuple[float, ...]) -> PreparedSegment:
    context, executor, progress, units = build.context, build.executor, build.progress, segment.units
    boundaries = SplitBoundaries(times=cutoffs)
    if context.spec.split and context.spec.split.stratify is not None:
        stored = segment.strata and get_record(context.store, segment.strata, SplitBoundaries)
        boundaries = stored or _boundaries(build, units)
    checksums = (
        content_checksums(executor, progress, list(with_sidecars(segment.files))) if commit.takes_checksums else {}
    )
    inputs = put(context.pending, "inputs/files", ".json", inputs_data(segment.files, checksums), durable=False)
    counted = all(unit.rows for unit in units) and not any(encoder.needs.splits_records for encoder in context.encoders)
    context = replace(context, inputs=inputs, rows=sum(unit.rows for unit in units) * counted, boundaries=boundaries)
    name = checkpoints.digest(checkpoints.units_digest(units), boundaries.model_dump())
    stats = checkpoints.load(context, f"stats-{name}", SegmentStats) if context.resumed else None
    if stats and lists_unchanged(context.spec, context.dataset_store, stats.linked):
        return PreparedSegment(context, units, name, checksums, stats, None, len(units))
    prepared = prepare(context, units, executor, progress)
    stats = checkpoints.save(
        context, f"stats-{name}", SegmentStats, segment_stats(context, prepared, executor, progress)
    )
    # Holding the runs of many segments would make the driver's memory grow with the source.
    runs = prepared.runs if len(commit.segments) == 1 else None
    return PreparedSegment(context, units, name, checksums, stats, runs, prepared.reused)


def _boundaries(build: Build, units: list[Unit]) -> SplitBoundaries:
    context, name = build.context, f"boundaries-{checkpoints.units_digest(units)}"
    if context.resumed and (known := checkpoints.load(context, name, SplitBoundaries)):
        return known
    return checkpoints.save(
        context, name, SplitBoundaries, find_boundaries(context, units, build.executor, build.progress)
    )


def fit_segments(build: Build, base: Base, commit: Commit, prepared: list[PreparedSegment]) -> Fit:
    """Fit on the training rows, and run every check that needs no shards."""
    context, executor, progress = build.context, build.executor, build.progress
    stats = [segment.stats for segment in prepared]
    rows = total_audit([segment.audit for segment in stats])
    if commit.is_last:
        check_matches(context.joined, Accounts.total([rows.accounts, *(kept.accounts for kept in base.kept)]))
    check_training_rows(context.store, base.kept, sum(segment.training_rows for segment in stats), rows)
    records = total_audit([base.audit, commit.step_audit.followed_by(rows) if commit.step_audit else rows])
    check_rejected(context.spec.max_rejected, records)
    fitted = fit(context, stats, base.reused, base.kept, base.version, executor, progress)
    failures = checks.check_data(context, stats, fitted.vocabularies, _comparable(build.plan), executor, progress)
    if commit.is_last:
        failures += checks.check_counts(context.spec.checks, Accounts.total([records.accounts, base.resumed]), None)
    checks.refuse(failures)
    return fitted


def _comparable(plan: Plan) -> Manifest | None:
    """The previous version, if the rules and features that made its summaries are unchanged."""
    if plan.previous is None:
        return None
    parts = {*plan.fingerprints, *plan.previous.manifest.recipe}
    encoding = [part for part in parts if part in (RULES, JOINS) or part.startswith(feature_part(""))]
    return plan.previous.manifest if all(map(plan.is_unchanged, encoding)) else None


def finish_segments(build: Build, base: Base, commit: Commit, prepared: list[PreparedSegment], fitted: Fit) -> Finished:
    context, state = build.context, _fitted_state(build, fitted)
    text = json.dumps(state.model_dump(mode="json"), indent=1, allow_nan=False)
    state_file = put(context.pending, "fitted/state", ".json", text.encode(), durable=False)
    [schema] = build.executor.run("finish: columns", [partial(shard_schema_of, context, fitted)], Progress())
    if base.parent and not base.parent.shard_schema.equals(schema.schema):
        raise InputError(
            f"The new rows would be stored as {schema.schema.types}, and those of version {base.parent.version} "
            f"are {base.parent.shard_schema.types}. Fix the new files, or build with `update: refit`."
        )
    segments, audits, with_nulls = [], [], set[str]()
    for segment in prepared:
        written = _write_shards(build, segment, fitted, state_file, schema)
        audits.append(_final_audit(build, commit, segment.stats.audit, written))
        segments.append(_describe_segment(segment, written.shards, audits[-1], state_file))
        with_nulls |= written.with_nulls
    return Finished(segments, total_audit(audits), state, state_file, schema, with_nulls)


def _fitted_state(build: Build, fitted: Fit) -> FittedState:
    plan, context = build.plan, build.context
    earlier = plan.previous.state.similar_columns if plan.previous and plan.previous.state else ()
    return FittedState(
        features=fitted.features,
        rules=plan.spec.dumped_rules("map", "function", "derive"),
        rule_inputs=schema_to_text(context.rule_inputs),
        missing={field.name: texts for field in context.schema if (texts := context.format.missing_values(field))},
        habits=plan.parse_options,
        revision=REVISION,
        joins=plan.binding.joins.state if plan.binding.joins else {},
        similar_columns=similar_names(dict.fromkeys([*earlier, *plan.binding.available]), context.schema.names),
    )


def _write_shards(build: Build, segment: PreparedSegment, fitted: Fit, state: FileRef, schema: ShardSchema) -> _Written:
    context, executor, progress = segment.context, build.executor, build.progress
    linked = [ref.checksum for ref in segment.stats.linked]
    name = checkpoints.digest(segment.name, state.checksum, linked, fitted.buckets and dict(fitted.buckets))
    if context.resumed and (known := checkpoints.load(context, f"segment-{name}", _Written)):
        return known
    runs = (
        prepare(context, segment.units, executor, progress, again=True).runs if segment.runs is None else segment.runs
    )
    written = _Written(*finish(context, fitted, schema, runs, name, executor, progress))
    checkpoints.save(context, f"segment-{name}", _Written, written)
    context.staging.remove_all([file.path for run in runs for file in run.files])
    return written


def _final_audit(build: Build, commit: Commit, prepared: RowAudit, written: _Written) -> RowAudit:
    audit = total_audit([prepared, written.rejected_after_fit])
    kept = audit.accounts.kept - sum(written.rejected_after_fit.accounts.rejected.values())
    stored = sum(shard.rows for shard in written.shards)
    accounts = audit.accounts.model_copy(update={"kept": kept, "stored": stored})
    reshaped = build.plan.spec.pack or any(encoder.needs.splits_records for encoder in build.context.encoders)
    audit = audit._replace(accounts=accounts)
    audit = commit.step_audit.followed_by(audit) if commit.step_audit else audit
    if not (accounts.balanced and audit.accounts.balanced and (reshaped or stored == kept)):
        raise RuntimeError(f"the accounts do not balance: {accounts}, {audit.accounts}")
    return audit


def _describe_segment(segment: PreparedSegment, shards: list[Shard], audit: RowAudit, state: FileRef) -> Segment:
    context, strata = segment.context, None
    if context.spec.split and context.spec.split.stratify:
        data = context.boundaries.model_dump_json(include={"strata"}).encode()
        strata = put(context.pending, "fitted/strata", ".json", data, durable=False)
    described = Segment(
        accounts=audit.accounts,
        fit=state,
        inputs=context.inputs,
        linked=segment.stats.linked,
        rejected=audit.rejected,
        summaries=segment.stats.summaries(context),
        missing={name: count for name, count in segment.stats.missing.items() if count},
        strata=strata,
    )
    return with_shards(context.pending, described, shards)
