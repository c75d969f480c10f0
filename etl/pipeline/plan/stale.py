"""Plan to encode kept segments again, once the fit has found that the new fitted state would make them wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.plan.commits import Base, Commit
from etl.pipeline.plan.file_groups import FileGroup, SegmentPlan
from etl.pipeline.plan.identities import identity_schemas, listed_sources
from etl.pipeline.plan.plan import Plan, with_line_limit
from etl.pipeline.plan.segments import SegmentCutter
from etl.pipeline.plan.time_scan import stored_sketch
from etl.progress import Progress
from etl.sources.file_column import probe_files
from etl.sources.schema import SourceSchema
from etl.storage.records import get, load_json
from etl.storage.splits import united


def stale_segments(
    plan: Plan, base: Base, commits: list[Commit], stale: Mapping[int, str], executor: Executor, progress: Progress
) -> tuple[Plan, dict[int, Sequence[SegmentPlan]]]:
    """The plan with the further work, and what takes the place of each stale segment, by its index in `base.kept`."""
    kept, groups = base.kept, list(plan.groups)
    # A stream's own segments come last.
    own = [segment for commit in commits[: base.commits_done] for segment in commit.segments]
    older = len(kept) - len(own)
    new: dict[int, Sequence[SegmentPlan]] = {
        index: [replace(own[index - older], again=True)] for index in stale if index >= older
    }
    group_of = {(file.split, file.name): number for number, group in enumerate(groups) for file in group.files}
    for index, reason in sorted(stale.items()):
        if index not in new and (inputs := kept[index].inputs):
            entry = load_json(get(plan.store, inputs), inputs.path)[0]
            number = group_of[entry["split"], entry["name"]]
            groups[number] = _reopened(plan, replace(groups[number], reason=reason, again=True), executor, progress)
            first, *rest = (place for place in range(older) if kept[place].inputs == inputs)
            new |= {first: groups[number].new} | dict.fromkeys(rest, ())
    return replace(plan, groups=groups), new


def _reopened(plan: Plan, group: FileGroup, executor: Executor, progress: Progress) -> FileGroup:
    source, [group] = plan.snapshot.format, with_line_limit(plan, [group], executor)
    probing = replace(plan.probing(executor, progress), known=plan.binding.schema)
    probes = probe_files(source, group.files, probing)
    columns = SourceSchema(group.files, [probe.schema for probe in probes])
    by_key = {file.key: probe for file, probe in zip(group.files, probes, strict=True)}
    listed = listed_sources(plan, plan.binding, columns, group.files, probes, probing)
    cutter = SegmentCutter(plan, by_key, plan.binding.encoders, identity_schemas(listed, plan.identities))
    times, sketch = united(stored.times for stored in group.stored), stored_sketch(plan.store, group.stored)
    return replace(group, new=(replace(cutter.segment(group, group.files), times=times, sketch=sketch),))
