"""`etl plan`: what a build would read, keep and rebuild, and why."""

from etl.pipeline.budget import UNKNOWN_TASK_BYTES
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.fit.fit import learns
from etl.pipeline.joins.explain import explain_joins
from etl.pipeline.plan.comparison import REWEIGHTED, Comparison
from etl.pipeline.plan.file_groups import FileGroup
from etl.pipeline.plan.plan import Plan
from etl.pipeline.result import FeaturePlan, PlanResult, SegmentSummary, SkippedFiles
from etl.sources.source_file import with_sidecars

_NAMED_FILES = 3


def explain(found: Comparison, executor: Executor | None = None) -> PlanResult:
    plan, newest = found if isinstance(found, Plan) else None, found.newest.version if found.newest else 0
    read = [file for segment in plan.segments for file in segment.read_files] if plan else []
    joins = plan.binding.joins if plan else None
    expired = [str(file) for file in with_sidecars([old.file for old in found.expired])]
    unread = {f"older than {found.spec.retain}": expired} if expired else {}
    builds = plan is not None or found.is_reweighted
    skipped = {str(file) for segment in plan.segments for file in segment.skipped_files} if plan else set()
    # Another source may read the same file.
    ruled_out = sorted(skipped - set(map(str, read))) if skipped else []
    unread |= {"`filter` rules out their partitions": ruled_out} if ruled_out else {}
    return PlanResult(
        uri=str(found.store),
        up_to_date=not builds,
        version=newest + builds,
        files_listed=found.snapshot.listed,
        files_used=len({file.uri for file in with_sidecars(found.snapshot.files)}) - len(expired) - len(ruled_out),
        skipped=[
            SkippedFiles(rule=rule, files=len(files), first_files=tuple(files[:_NAMED_FILES]))
            for rule, files in (found.snapshot.skipped | unread).items()
        ],
        files_to_read=len(read),
        bytes_to_read=sum(file.size_bytes for file in read),
        units=len(plan.units) if plan else 0,
        segments=[_explain_group(group) for group in found.groups],
        features=_explain_features(plan) if plan else {},
        joins=tuple(explain_joins(joins, _task_bytes(executor))) if joins and read else (),
        last_changes=found.newest.changes if found.newest else None,
        notes=(*plan.notes, *_dedup_notes(plan)) if plan else (REWEIGHTED,) * builds,
    )


def _dedup_notes(plan: Plan) -> list[str]:
    rules, changes = plan.spec.dedup, any(group.reason and group.stored for group in plan.groups)
    if rules and not all(group.reason for group in plan.groups) and (changes or any(r.compares_rows for r in rules)):
        return ["A segment that is kept here is built again if `dedup` then drops other rows of it."]
    return []


def _task_bytes(executor: Executor | None) -> int:
    # Asking another cluster for its budget would start it.
    return executor.budget.task_bytes if executor and executor.is_local else UNKNOWN_TASK_BYTES


def _explain_features(plan: Plan) -> dict[str, FeaturePlan]:
    features = {}
    for encoder in filter(learns, plan.binding.encoders):
        if encoder.name not in plan.reused.features:
            reason = plan.reused.refitted.get(encoder.name, "it has no fitted state yet")
            features[encoder.name] = FeaturePlan(action="fit", reason=reason)
        else:
            grows = plan.reused.grows and any(rule.grows for rule in encoder.vocabularies)
            reason = f"`update` is `{plan.spec.update}`"
            features[encoder.name] = FeaturePlan(action="extend" if grows else "keep", reason=reason)
    return features


def _explain_group(group: FileGroup) -> SegmentSummary:
    units = [unit for segment in group.new for unit in segment.units]
    records = sum(unit.rows for unit in units) if all(unit.rows for unit in units) else None
    if group.reason is None:
        action, reason = "keep", "its files are unchanged"
        records = sum(segment.accounts.read for segment in group.stored)
    elif group.new:
        action, reason = "rebuild" if group.numbers else "add", group.reason
    else:
        action, reason = ("drop", group.reason) if group.numbers else ("skip", "the files have no rows to keep")
        records = sum(segment.accounts.read for segment in group.stored)
    return SegmentSummary(
        action=action,  # type: ignore[arg-type]
        reason=reason,
        source=group.source or None,
        segments=group.numbers,
        files=len(group.files),
        first_files=tuple(map(str, group.files[:_NAMED_FILES])),
        size_bytes=sum(file.size_bytes for file in group.files),
        records=records,
    )
