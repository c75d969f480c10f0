"""The place in one bucket of one source, and how the lanes of a step take their rows from it.

The order of a pass does not depend on the lanes. What an epoch needs of it is dealt to the lanes in contiguous shares,
so a rank fetches only its own part. Other weights or ranks deal the unread rows again.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from etl.reader.epoch.order import turns
from etl.reader.epoch.state import Place, Ranges


class Read(NamedTuple):
    """Rows `start` to `stop` in the order of a pass."""

    repeat: int
    start: int
    stop: int
    # Whether the rows are of another lane, which helps out as a pass ends.
    borrowed: bool


def undealt(place: Place) -> Place:
    """The same place, with no rows dealt to lanes."""
    if not place.left:
        return place
    spans = [(end - left, end) for end, left in zip(_lane_ends(place), place.left, strict=True)]
    unread: list[tuple[int, int]] = []
    for span in (*spans, (place.dealt, _count(place.unread))):
        for start, stop in _located(place.unread, *span):
            unread.append((unread.pop()[0] if unread and unread[-1][1] == start else start, stop))
    return Place(place.taken, tuple(unread))


def skipped(place: Place, size: int, taken: int) -> Place:
    """The place at which reading would be once `taken` rows have come, if the bucket has `size`."""
    place = undealt(place)
    rows, unread = taken - place.taken, _count(place.unread)
    if rows <= unread:
        return Place(taken, tuple(_located(place.unread, rows, unread)))
    return Place(taken, ((taken % size, size),) if taken % size else ())


def dealt(place: Place, size: int, end: int, lanes: int) -> Place:
    """A place whose lanes have rows: those of this pass that come before `end` have been taken in all."""
    if any(place.left):
        return place
    unread = undealt(place).unread or ((0, size),)
    rows = min(_count(unread), end - place.taken)
    return Place(place.taken, unread, rows, tuple(lane_rows(place.taken, rows, lanes).tolist()))


def fits(place: Place, size: int, lanes: int) -> bool:
    """Whether a saved place can be one in a bucket of `size` rows."""
    edges = [0, *(edge for span in place.unread for edge in span), size]
    read = place.dealt - sum(place.left)
    return (
        edges == sorted(edges)
        and len(place.left) in (0, lanes)
        and 0 <= read <= place.dealt <= _count(place.unread)
        and _count(place.unread) - read == (-place.taken % size if size else -place.taken)
    )


def lane_rows(position: int, rows: int, lanes: int) -> np.ndarray:
    """How many of `rows` each lane gets, if the lanes have taken `position` turns before."""
    numbers = np.arange(lanes)
    return turns(position + rows, numbers, lanes) - turns(position, numbers, lanes)  # type: ignore[arg-type, return-value]


def fill_lanes(counts: Sequence[int], places: Sequence[Place], room: np.ndarray) -> dict[int, np.ndarray]:
    """Divide each source's rows of a step among lanes that have `room`. Those that are behind in a source go first."""
    *smaller, largest = sorted((source for source, count in enumerate(counts) if count), key=counts.__getitem__)
    shares = {}
    for source in smaller:
        share = np.minimum(room, counts[source] // len(room))
        while missing := counts[source] - int(share.sum()):
            free = np.flatnonzero(room > share)
            share[free[np.argsort((share - places[source].left)[free], kind="stable")[:missing]]] += 1
        shares[source], room = share, room - share
    return shares | {largest: room}


def take(
    place: Place, size: int, end: int, wanted: list[int], lanes: Iterable[int]
) -> tuple[Place, dict[int, list[Read]]]:
    """Give each lane its `wanted` rows. Returns the place after that, and what these `lanes` read."""
    reads: dict[int, list[Read]] = {lane: [] for lane in lanes}
    while any(wanted):
        place = dealt(place, size, end, len(wanted))
        repeat, ends, left = place.taken // size, _lane_ends(place), list(place.left)
        for lane, giver, count in _transfers(wanted, left):
            if lane in reads:
                spans = _located(place.unread, ends[giver] - left[giver] - count, ends[giver] - left[giver])
                reads[lane] += [Read(repeat, *span, giver != lane) for span in spans]
        place = Place(place.taken + sum(place.left) - sum(left), place.unread, place.dealt, tuple(left))
    return place, reads


def _transfers(wanted: list[int], left: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield (lane, giver, rows), and subtract each from both lists. Lanes that run out use up the others' rows."""
    for lane, count in enumerate(map(min, wanted, left)):
        if count:
            wanted[lane], left[lane] = wanted[lane] - count, left[lane] - count
            yield lane, lane, count
    givers = sorted((lane for lane, rows in enumerate(left) if rows), key=left.__getitem__) if any(wanted) else []
    for lane in range(len(wanted) if givers else 0):
        while wanted[lane] and givers:
            giver, count = givers[-1], min(wanted[lane], left[givers[-1]])
            wanted[lane], left[giver] = wanted[lane] - count, left[giver] - count
            yield lane, giver, count
            if not left[giver]:
                givers.pop()


def _lane_ends(place: Place) -> list[int]:
    lanes = len(place.left)
    return _ends((place.taken - place.dealt + sum(place.left)) % lanes, place.dealt, lanes)


@lru_cache(512)
def _ends(position: int, rows: int, lanes: int) -> list[int]:
    return np.cumsum(lane_rows(position, rows, lanes)).tolist()


def _count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def _located(ranges: Ranges, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Rows `start` to `stop` of the ranges laid end to end."""
    for first, last in ranges:
        if stop <= max(0, start):
            return
        if start < last - first:
            yield first + max(0, start), min(last, first + stop)
        start, stop = start - (last - first), stop - (last - first)
