"""The stage of a build that merges the kept segments, once they have piled up."""

from dataclasses import replace

from etl.pipeline.compact.choice import choose
from etl.pipeline.compact.segments import compacted
from etl.pipeline.finish_stage import Finished
from etl.pipeline.plan.commits import Base
from etl.pipeline.stages import Build


def piled_up(build: Build, base: Base, finished: Finished) -> list[list[int]]:
    """The sets of indices in `base.segments` to merge. The segments of the running stream are left alone."""
    own, plan = {segment.inputs for segment in finished.segments}, build.plan
    kept = {place: segment for place, segment in enumerate(base.segments) if segment and segment.inputs not in own}
    return choose(plan.store, kept, plan.timeline, plan.spec.segment_size, everything=False)


def compact_kept(build: Build, base: Base, finished: Finished, sets: list[list[int]]) -> Base:
    schema = finished.schema.schema
    segments, merged = compacted(build.context, schema, base.segments, sets, build.executor, build.progress)
    return replace(base, segments=segments, changes=base.changes.model_copy(update={"merged": merged}))
