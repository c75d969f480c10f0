"""Move `retain` and the cut-offs of a split by time to where the data now ends, and cut segments by time.

A stored segment is built again only if one of those boundaries has moved across its rows, and dropped unread once all
of them are too old.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from etl.errors import InputError
from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.cutoffs import by_last, by_sketches, crosses, crossing, cutoff_notes, earlier_cutoffs
from etl.pipeline.plan.file_groups import ExpiredFile, FileGroup, SegmentPlan
from etl.pipeline.plan.sampler import InputSampler
from etl.pipeline.plan.segments import SegmentCutter
from etl.pipeline.plan.sources import by_source
from etl.pipeline.plan.time_scan import TimeScan, merged, retain_axes
from etl.pipeline.prepare.splits import SplitAssigner
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.sources.base import Probing
from etl.sources.listing import SourceFile
from etl.sources.units import Unit, unshared
from etl.spec.model import Spec
from etl.storage.splits import RETAIN_TIME, SPLIT_TIME, Timeline, TimeRanges, united

# The number of periods into which `retain`, the held-out time of `last`, and all time under `fractions` are cut.
_RETAINED_PERIODS, _LAST_PERIODS, _ALL_PERIODS = 32, 8, 64
_UNITS_PER_TASK = 4


@dataclass(frozen=True)
class Timed:
    found: Comparison
    """The comparison, with each group's new segments. Unless `is_final`, it has further groups to read instead."""
    is_final: bool = True
    timeline: Timeline | None = None
    cutoffs: tuple[float, ...] | None = None
    notes: list[str] = field(default_factory=list)
    newest_row: str | None = None
    """A sentence on the newest row, from which `retain` or `last` count back, if it is in a file that is read."""
    is_guess: bool = False
    """Whether the cut-offs are provisional, since curation or the joins will drop further rows."""


def follow_time(
    found: Comparison,
    binding: Binding,
    cutter: SegmentCutter,
    probing: Probing,
    frozen: bool,
    scanned: dict[str, TimeRanges],
) -> Timed:
    """Move the boundaries in time, and cut the groups into segments.

    `frozen` keeps the cut-offs of format 1. `scanned` caches each file's range of times between calls.
    """
    spec, split = found.spec, found.spec.split
    assigner = SplitAssigner(split, binding.field) if split and split.time else None
    axes = retain_axes(spec, binding)
    cutoffs, notes = assigner.given_cutoffs or None if assigner else None, []
    if assigner and not cutoffs and frozen and found.previous:
        cutoffs = found.previous.manifest.cutoffs
        notes = ["The cut-offs stay where release 0.2.0 put them. After any change of `split` they move forward."]
    elif assigner and not cutoffs:
        axes[SPLIT_TIME] = assigner.axis
    if not axes:
        groups = [
            _with_new(group, cutter.segments(group, group.files) if group.reason else []) for group in found.groups
        ]
        return Timed(replace(found, groups=groups), cutoffs=cutoffs, notes=notes)
    follower = _Follower(found, cutter, TimeScan.of(found, binding, axes), probing, scanned)
    return follower.follow(assigner, cutoffs, drops_later=_drops_rows_later(found.spec, binding))


def _drops_rows_later(spec: Spec, binding: Binding) -> bool:
    """Whether rows are dropped by work that a plan does not do."""
    joined = binding.joined
    by_filter = any(not joined.isdisjoint(condition.columns) for condition in binding.transforms.filters)
    return bool(binding.curation.columns) or by_filter or any(join.unmatched != "keep" for join in spec.join)


def _with_new(group: FileGroup, segments: Iterable[SegmentPlan]) -> FileGroup:
    return replace(group, new=tuple(segment for segment in segments if segment.units))


@dataclass(frozen=True)
class _Follower:
    found: Comparison
    cutter: SegmentCutter
    scan: TimeScan
    probing: Probing
    scanned: dict[str, TimeRanges]

    def follow(self, assigner: SplitAssigner | None, cutoffs: tuple[float, ...] | None, *, drops_later: bool) -> Timed:
        self._scan_ranges()
        found, timeline, notes = self._retained() if RETAIN_TIME in self.scan.axes else (self.found, Timeline(), [])
        moves = assigner if SPLIT_TIME in self.scan.axes else None
        waits, guesses = self._waits(found), drops_later and bool(moves)
        # Cut-offs by fractions need the times of the retained rows, which the groups that wait do not tell.
        if waits and not (moves and moves.split.last):
            return Timed(found, is_final=False)
        span = united(map(self._times_of, found.groups)).get(SPLIT_TIME)
        if moves and span is None:
            raise _no_times("split", moves.axis)
        width = _width(moves, span) if moves and span else None
        new = [[] if waits else self._cut(group, timeline, width) for group in found.groups]
        if moves and span:
            if moves.last_lengths:
                cutoffs = by_last(found, moves, span[1])
                new = [[replace(own, sketch=merged([]) if guesses else None) for own in cut] for cut in new]
            else:
                new = self._sketched(new, timeline.horizon)
                # Until those rows are dropped, the last version's cut-offs are the better guess.
                cutoffs = earlier_cutoffs(found) if guesses else None
                cutoffs = cutoffs or by_sketches(found, moves, (segment.sketch for cut in new for segment in cut))
            found = self._crossed_by_cutoffs(found, moves, cutoffs)
            if self._waits(found):
                return Timed(found, is_final=False)
            timeline = timeline.model_copy(update={"settled": cutoffs[0] - moves.gap if cutoffs else None})
            notes += [] if guesses else cutoff_notes(moves, cutoffs)
        groups = [
            _with_new(group, self._joined(group, cut, timeline)) for group, cut in zip(found.groups, new, strict=True)
        ]
        return Timed(replace(found, groups=groups), True, timeline, cutoffs, notes, self._newest_row(found), guesses)

    def _newest_row(self, found: Comparison) -> str | None:
        key, split = RETAIN_TIME if found.spec.retain else SPLIT_TIME, found.spec.split
        span = united(map(self._times_of, found.groups)).get(key)
        if span is None or not (found.spec.retain or (split and split.last)):
            return None
        files = (file for group in found.groups if group.reason for file in group.files)
        holder = next((file for file in files if self.scanned[file.key].get(key, (0, None))[1] == span[1]), None)
        axis = self.scan.axes[key]
        return f"The newest row is in {holder}, and has `{axis.name}` {axis.shown(span[1])}." if holder else None

    def _scan_ranges(self) -> None:
        groups = [group for group in self.found.groups if group.reason]
        for group in (group for group in groups if group.again and len(group.files) == 1):
            self.scanned[group.files[0].key] = united(segment.times for segment in group.stored)
        files = [file for group in groups for file in group.files]
        unknown = [file for file in files if file.key not in self.scanned]
        self.scanned.update({file.key: {} for file in unknown})
        tasks = [partial(self.scan.ranges, unit) for unit in self._units(unknown)]
        for file_key, times in (pair for part in self.probing.run("find times", tasks) for pair in part.items()):
            self.scanned[file_key] = united([self.scanned[file_key], times])

    def _units(self, files: Sequence[SourceFile]) -> list[Unit]:
        """The units to scan. The cut-offs of a sample are those of its own rows."""
        limit, sources = None if self.found.spec.retain else self.found.limit, {file.source for file in files}
        # A sample is drawn from all sources together.
        drawn = [files] if limit is None else [group.files for group in self.found.groups if group.reason]
        units = [unit for own in drawn for unit in unshared(self.cutter.units(own))]
        if limit is None or not units:
            return units
        sampler = InputSampler(self.scan.source, units, self.scan.request, self.cutter.encoders)
        sampler.limit(limit)
        return [unit for source in sorted(sources) for unit in sampler.of(source).whole()]

    def _times_of(self, group: FileGroup) -> TimeRanges:
        if group.reason and all(file.key in self.scanned for file in group.files):
            return united(self.scanned[file.key] for file in group.files)
        return united(segment.times for segment in group.stored)

    def _waits(self, found: Comparison) -> bool:
        return any(file.key not in self.cutter.probes for group in found.groups if group.reason for file in group.files)

    def _retained(self) -> tuple[Comparison, Timeline, list[str]]:
        found, axis, retain = self.found, self.scan.axes[RETAIN_TIME], self.found.spec.retain or ""
        ends = [times[RETAIN_TIME][1] for times in map(self._times_of, found.groups) if RETAIN_TIME in times]
        if (newest := max([*ends, *(old.latest for old in found.expired)], default=None)) is None:
            raise _no_times("retain", axis)
        length = axis.length("retain", retain)
        horizon, earlier = newest - length, found.previous and found.previous.manifest.timeline
        edge = f"{axis.shown(horizon)}, which is {retain} before the newest row"
        expired, groups = [old for old in found.expired if old.latest < horizon], []
        for group in found.groups:
            low, high = self._times_of(group).get(RETAIN_TIME, (np.inf, np.inf))
            if group.reason:
                latest = {file.key: self.scanned[file.key].get(RETAIN_TIME, (0, np.inf))[1] for file in group.files}
                expired += [ExpiredFile(file, latest[file.key]) for file in group.files if latest[file.key] < horizon]
                group = replace(group, files=[file for file in group.files if latest[file.key] >= horizon])
            elif high < horizon:
                expired += [ExpiredFile(file, high) for file in group.files]
                group = replace(group, files=[], reason=f"all its rows are older than {edge}")
            elif earlier and earlier.horizon is not None and crosses(earlier.horizon, horizon, low, high):
                group = replace(group, reason=f"the retained rows now begin at {edge}", again=True)
            groups.append(group)
        if back := [old.file for old in found.expired if old.latest >= horizon]:
            groups += by_source([FileGroup(back, reason=f"the retained rows now begin at {edge}")])
        timeline = Timeline(horizon=horizon, period=length / _RETAINED_PERIODS)
        return replace(found, groups=groups, expired=expired), timeline, [f"Rows are retained from {edge}."]

    def _cut(self, group: FileGroup, timeline: Timeline, width: float | None) -> list[SegmentPlan]:
        """The group's files in segments by the periods in which they end."""
        by_period: dict[object, list[SourceFile]] = {}
        for file in group.files if group.reason else ():
            times = self.scanned[file.key]
            period = timeline.period_of(times), times[SPLIT_TIME][1] // width if width and SPLIT_TIME in times else None
            by_period.setdefault(self.cutter.most_bytes and period, []).append(file)
        segments = [segment for files in by_period.values() for segment in self.cutter.segments(group, files)]
        return [replace(new, times=united(self.scanned[file.key] for file in new.files)) for new in segments]

    def _sketched(self, new: list[list[SegmentPlan]], horizon: float | None) -> list[list[SegmentPlan]]:
        tasks, ends = [], [0]
        for segment in (segment for cut in new for segment in cut):
            units = self._units(segment.files)
            count = min(len(units), max(len(units) // _UNITS_PER_TASK, _UNITS_PER_TASK), _ALL_PERIODS)
            tasks += [partial(self.scan.sketch, units[first::count], horizon) for first in range(count)]
            ends.append(len(tasks))
        parts = self.probing.run("split pre-scan", tasks)
        sketches = iter([merged(parts[first:stop]) for first, stop in pairwise(ends)])
        return [[replace(segment, sketch=next(sketches)) for segment in cut] for cut in new]

    def _crossed_by_cutoffs(self, found: Comparison, moves: SplitAssigner, cutoffs: tuple[float, ...]) -> Comparison:
        def marked(group: FileGroup) -> FileGroup:
            reason = None if group.reason else crossing(found, moves, self._times_of(group), cutoffs)
            return replace(group, reason=reason, again=True) if reason else group

        return replace(found, groups=list(map(marked, found.groups)))

    def _joined(self, group: FileGroup, cut: list[SegmentPlan], timeline: Timeline) -> list[SegmentPlan]:
        """Merge the planned segments that no cut-off will cross again and that `retain` will drop together."""
        sets: list[list[SegmentPlan]] = []
        filling: dict[object, tuple[list[SegmentPlan], int]] = {}
        for segment in cut:
            period, size = timeline.period_of(segment.times), self.cutter.size_bytes(segment.files)
            members, held = filling.get(period, ([], 0))
            if not members or period == Timeline.UNSETTLED or held + size > (self.cutter.most_bytes or 0):
                sets.append(members := [])
                held = 0
            members.append(segment)
            filling[period] = members, held + size
        return [members[0] if len(members) == 1 else self._union(group, members) for members in sets]

    def _union(self, group: FileGroup, members: list[SegmentPlan]) -> SegmentPlan:
        keys = {file.key for member in members for file in member.files}
        sketches = [member.sketch for member in members if member.sketch]
        segment = self.cutter.segment(group, [file for file in group.files if file.key in keys])
        times = united(member.times for member in members)
        return replace(segment, times=times, sketch=merged(sketches) if sketches else None)


def _width(moves: SplitAssigner, span: tuple[float, float]) -> float:
    """How long a stretch of time a segment covers while cut-offs may still cross it."""
    if moves.last_lengths:
        return (sum(moves.last_lengths) + moves.gap) / _LAST_PERIODS
    return (span[1] - span[0]) / _ALL_PERIODS


def _no_times(key: str, axis: TimeAxis) -> InputError:
    return InputError(f"`{key}`: no row has a value of `{axis.name}` that is plainly a time, as 2024-06-01 is.")
