"""Place the cut-offs of a split by time. This follows curation and the joins, since they drop rows."""

from dataclasses import replace
from functools import partial

from etl.pipeline.plan.commits import Base, Commit, segments_read
from etl.pipeline.plan.cutoffs import by_sketches, crossing, cutoff_notes
from etl.pipeline.plan.held_out import cutoff_leak
from etl.pipeline.plan.time_scan import TimeScan, merged, retain_axes
from etl.pipeline.prepare.departed import LeakError
from etl.pipeline.prepare.splits import SplitAssigner
from etl.pipeline.stages import Build
from etl.sources.units import unshared
from etl.storage.splits import SPLIT_TIME, united


def place_cutoffs(build: Build, base: Base, commits: list[Commit]) -> tuple[Build, dict[int, str], list[str]]:
    """Return the build with its cut-offs, the stale segments, and notes.

    Each stale segment is given by its index in `base.kept`, with the reason.
    """
    plan, context, spec = build.plan, build.context, build.plan.spec
    assert spec.split is not None
    assert plan.timeline is not None
    moves = SplitAssigner(spec.split, plan.binding.field)
    scan = TimeScan.of(plan, plan.binding, retain_axes(spec, plan.binding) | {SPLIT_TIME: moves.axis}, context)
    segments = segments_read(plan, commits)
    units = [(new.files[0].key, unit) for new in segments for unit in unshared(new.units)]
    tasks = [partial(scan.sketch, [unit], plan.timeline.horizon) for _, unit in units]
    sketches = {new.files[0].key: merged([]) for new in segments}
    # A few at a time, since each sketch takes up to 400 KB.
    for first in range(0, len(tasks), 1024):
        found = build.executor.run("split pre-scan", tasks[first : first + 1024], build.progress)
        for (key, _), sketch in zip(units[first:], found, strict=False):
            sketches[key] = merged([sketches[key], sketch])

    cutoffs = by_sketches(plan, moves, sketches.values())
    if plan.previous and not plan.leak and (leak := cutoff_leak(plan, plan.binding, cutoffs)):
        raise LeakError(leak)
    reasons = {
        id(old): reason
        for group in plan.groups
        if not group.reason and (reason := crossing(plan, moves, united(old.times for old in group.stored), cutoffs))
        for old in group.stored
    }
    timeline = plan.timeline.model_copy(update={"settled": cutoffs[0] - moves.gap if cutoffs else None})
    context = replace(context, boundaries=context.boundaries.model_copy(update={"times": cutoffs}))
    build = replace(build, plan=replace(plan, cutoffs=cutoffs, timeline=timeline), context=context, sketches=sketches)
    stale = {index: reasons[id(old)] for index, old in enumerate(base.kept) if id(old) in reasons}
    return build, stale, cutoff_notes(moves, cutoffs)
