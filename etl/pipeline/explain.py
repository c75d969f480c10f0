"""`etl plan`: what a build would read, keep and rebuild, and why."""

from etl.pipeline.fit.fit import learns
from etl.pipeline.plan.inputs import with_sidecars
from etl.pipeline.plan.plan import Plan, Step
from etl.pipeline.result import FeaturePlan, PlanResult, SegmentPlan, SkippedFiles
from etl.storage.filesystems import without_secrets

_NAMED_FILES = 3


def explain(plan: Plan) -> PlanResult:
    newest = plan.newest.version if plan.newest else 0
    features = {}
    for encoder in plan.binding.encoders if plan.binding else ():
        if learns(encoder) and encoder.name not in plan.reused.features:
            reason = plan.reused.refitted.get(encoder.name, "it has no fitted state yet")
            features[encoder.name] = FeaturePlan(action="fit", reason=reason)
        elif learns(encoder):
            grows = plan.reused.grows and any(rule.grows for rule in encoder.vocabularies)
            reason = f"`update` is `{plan.spec.update}`"
            features[encoder.name] = FeaturePlan(action="extend" if grows else "keep", reason=reason)
    read = [file for work in plan.works for file in work.files]
    return PlanResult(
        uri=without_secrets(plan.spec.output),
        up_to_date=plan.binding is None,
        version=newest + (plan.binding is not None),
        files_listed=plan.selection.listed,
        files_used=len({file.uri for file in with_sidecars(plan.files)}),
        skipped=[
            SkippedFiles(rule=rule, files=len(files), first_files=tuple(files[:_NAMED_FILES]))
            for rule, files in plan.selection.skipped.items()
        ],
        files_to_read=len(read),
        bytes_to_read=sum(file.size_bytes for file in read),
        units=len(plan.units),
        segments=[_segment(step) for step in plan.steps],
        features=features,
        notes=tuple(plan.notes),
    )


def _segment(step: Step) -> SegmentPlan:
    group, units = step.group, [unit for work in step.works for unit in work.units]
    if group.reason is None:
        action, reason = "keep", "its files are unchanged"
    elif step.works:
        action, reason = "rebuild" if group.numbers else "add", group.reason
    else:
        action, reason = ("drop", group.reason) if group.numbers else ("skip", "the files have no rows")
    counted = sum(unit.rows for unit in units) if all(unit.rows for unit in units) else None
    return SegmentPlan(
        action=action,  # type: ignore[arg-type]
        reason=reason,
        segments=group.numbers,
        files=len(group.files),
        first_files=tuple(map(str, group.files[:_NAMED_FILES])),
        size_bytes=sum(file.size_bytes for file in group.files),
        records=sum(own.accounts.read for own in group.segments) if action == "keep" else counted,
    )
