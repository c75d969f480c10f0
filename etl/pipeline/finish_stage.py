"""The finish stage of one commit: store the fitted state, and write and describe each new segment."""

import json
from dataclasses import dataclass
from functools import partial

from etl.accounting import RowAudit, by_source, total_audit
from etl.errors import InputError
from etl.features.state import FittedState
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.together import run_together
from etl.pipeline.finish.schema import ShardSchema, shard_schema_of
from etl.pipeline.finish.shards import finish
from etl.pipeline.fit.fit import Fit
from etl.pipeline.plan.commits import Base, Commit
from etl.pipeline.plan.time_scan import sketch_to_bytes
from etl.pipeline.prepare.prepare import prepare
from etl.pipeline.stages import Build, PreparedSegment
from etl.progress import Progress
from etl.serving.misspelled import similar_names
from etl.storage.manifest import Segment, Shard, with_shards
from etl.storage.records import FileRef, put, schema_to_text
from etl.storage.splits import ROWS, TIMES
from etl.version import REVISION


@dataclass(frozen=True)
class Finished:
    segments: list[Segment]
    audit: RowAudit
    """What became of the new records. Segments that were only encoded again do not count."""
    source_audits: dict[str, RowAudit]
    """The same for each source, including a stream's earlier commits."""
    state: FittedState
    state_file: FileRef
    schema: ShardSchema


@dataclass(frozen=True)
class _Written:
    shards: list[Shard]
    rejected_after_fit: RowAudit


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
    segments, audits = [], []
    calls = [partial(_write_shards, segment, fitted, state_file, schema, build.progress) for segment in prepared]
    units = [len(segment.plan.units) for segment in prepared]
    for segment, written in zip(prepared, run_together(build.executor, calls, units), strict=True):
        audits.append(_final_audit(build, commit, segment.stats.audit, written))
        segments.append(_describe_segment(build, segment, written.shards, audits[-1], state_file))
    new = [(read.plan.source, audit) for audit, read in zip(audits, prepared, strict=True) if not read.plan.again]
    sources = by_source([*base.source_audits.items(), *new])
    return Finished(segments, total_audit([audit for _, audit in new]), sources, state, state_file, schema)


def _fitted_state(build: Build, fitted: Fit) -> FittedState:
    plan, context = build.plan, build.context
    earlier = plan.previous.state.similar_columns if plan.previous and plan.previous.state else ()
    return FittedState(
        features=fitted.features,
        rules=plan.spec.dumped_rules("map", "function", "derive"),
        rule_inputs=schema_to_text(context.rule_inputs),
        missing={field.name: texts for field in context.schema if (texts := context.format.missing_values(field))},
        habits=plan.parse_options,
        sources=plan.source_states,
        revision=REVISION,
        joins=plan.binding.joins.state if plan.binding.joins else {},
        similar_columns=similar_names(dict.fromkeys([*earlier, *plan.binding.available]), context.schema.names),
    )


def _write_shards(
    segment: PreparedSegment, fitted: Fit, state: FileRef, schema: ShardSchema, progress: Progress, executor: Executor
) -> _Written:
    context = segment.context
    linked = [ref.checksum for ref in segment.stats.linked]
    name = checkpoints.digest(segment.name, state.checksum, linked, fitted.buckets and dict(fitted.buckets))
    if context.resumed and (known := checkpoints.load(context, f"segment-{name}", _Written)):
        return known
    runs = (
        prepare(context, segment.plan.units, executor, progress, again=True).runs
        if segment.runs is None
        else segment.runs
    )
    written = _Written(*finish(context, fitted, schema, runs, name, executor, progress))
    checkpoints.save(context, f"segment-{name}", _Written, written)
    context.staging.remove_all([file.path for run in runs for file in (*run.files, *run.values)])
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


def _describe_segment(
    build: Build, segment: PreparedSegment, shards: list[Shard], audit: RowAudit, state: FileRef
) -> Segment:
    context, plan = segment.context, segment.plan
    summaries = segment.stats.summaries(context) | ({ROWS: segment.row_lists} if segment.row_lists else {})
    if plan.sketch:
        data = sketch_to_bytes(build.sketches.get(plan.files[0].key, plan.sketch))
        summaries[TIMES] = (put(context.pending, "fitted/times", ".arrow", data, durable=False),)
    dropped = json.dumps([example.model_dump(exclude_defaults=True) for example in audit.dropped]).encode()
    examples = [put(context.pending, "filtered/examples", ".json", dropped, durable=False)] if audit.dropped else []
    described = Segment(
        source=plan.source or None,
        accounts=audit.accounts,
        fit=state,
        inputs=context.inputs,
        source_bytes=sum(unit.size_bytes for unit in plan.units),
        linked=segment.stats.linked,
        rejected=audit.rejected,
        examples=tuple(examples),
        summaries=summaries,
        missing={name: count for name, count in segment.stats.missing.items() if count},
        strata=plan.strata,
        times=plan.times,
    )
    return with_shards(context.pending, described, shards)
