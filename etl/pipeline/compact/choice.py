"""Choose the segments to merge."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from etl.storage.manifest import Segment, shards_of
from etl.storage.records import FileRef
from etl.storage.splits import Timeline
from etl.storage.store import Store

# A build merges once so many segments have piled up, into one that is so many times the largest of them.
PILE, _GROWTH = 8, 4


class _Group(NamedTuple):
    """The segments that share a list of source files, as those of a stream do. They are kept or rebuilt together."""

    size_bytes: int
    places: list[int]


def choose(
    store: Store, segments: Mapping[int, Segment], timeline: Timeline | None, most_bytes: int, *, everything: bool
) -> list[list[int]]:
    """The sets of `segments` to merge, by their keys. Without `everything`, only where many have accumulated."""
    chosen: list[list[int]] = []
    for source in dict.fromkeys(segment.source for segment in segments.values()):
        own = {place: segment for place, segment in segments.items() if segment.source == source}
        chosen += _of_one_source(store, own, timeline, most_bytes, everything)
    return sorted(chosen)


def _of_one_source(
    store: Store, segments: Mapping[int, Segment], timeline: Timeline | None, most_bytes: int, everything: bool
) -> list[list[int]]:
    by_inputs: dict[FileRef, list[int]] = {}
    for place, segment in segments.items():
        # The cuts of a stratified split of format 1 hold for one segment's files alone.
        if segment.inputs and not segment.strata:
            by_inputs.setdefault(segment.inputs, []).append(place)
    by_period: dict[int | str | None, list[_Group]] = {}
    for places in by_inputs.values():
        period = timeline.period_of(segments[places[0]].times) if timeline else None
        size_bytes = sum(source_bytes(store, segments[place]) for place in places)
        by_period.setdefault(period, []).append(_Group(size_bytes, places))
    by_period.pop(Timeline.UNSETTLED, None)
    latest = max((period for period in by_period if isinstance(period, int)), default=0)
    chosen: list[list[int]] = []
    for period, groups in by_period.items():
        # A period of `retain` that has ended gains no more segments, so waiting for a pile would leave it in pieces.
        has_ended = isinstance(period, int) and period < latest and len(groups) > 1
        sets = (_filled if everything or has_ended else _piled_up)(sorted(groups), most_bytes)
        chosen += [sorted(place for group in members for place in group.places) for members in sets]
    return [places for places in chosen if len(places) > 1]


def source_bytes(store: Store, segment: Segment) -> int:
    """The size of a segment's source files. For one of release 0.2.0 or earlier, that of its shards."""
    return segment.source_bytes or sum(shard.size_bytes for shard in shards_of(store, segment))


def _fitting(groups: Sequence[_Group], most_bytes: int) -> int:
    """How many of the first groups fit in one segment, and at least one."""
    return max(1, sum(total <= most_bytes for total in accumulate(group.size_bytes for group in groups)))


def _filled(groups: list[_Group], most_bytes: int) -> Iterator[list[_Group]]:
    while groups:
        count = _fitting(groups, most_bytes)
        yield groups[:count]
        groups = groups[count:]


def _piled_up(groups: list[_Group], most_bytes: int) -> Iterator[list[_Group]]:
    """Yield sets of groups that are worth merging.

    Each merge multiplies a segment's size, so a row is rewritten only a few times.
    """
    groups = [group for group in groups if 2 * group.size_bytes <= most_bytes]
    while len(groups) >= PILE:
        fitting = _fitting(groups, most_bytes)
        totals = list(accumulate(group.size_bytes for group in groups))
        counts = range(fitting, min(PILE, fitting) - 1, -1)
        count = next((n for n in counts if totals[n - 1] >= groups[n - 1].size_bytes * min(_GROWTH, 0.75 * n)), 0)
        if count:
            yield groups[:count]
        groups = groups[count or 1 :]
