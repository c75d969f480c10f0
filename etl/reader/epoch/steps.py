"""An epoch's steps, and each rank's share of a step.

A bucket's lanes take turns: position p of the bucket is row `p // lanes` of lane `p % lanes`, and a step is a range of
positions. The steps to come depend only on the rows that remain, so one number a bucket is enough to resume.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etl.reader.epoch import shuffle
from etl.reader.epoch.state import State


class Step(NamedTuple):
    """Positions `start` to `stop` of a bucket, due at a fraction `time` of the epoch."""

    time: float
    bucket: int
    start: int
    stop: int


class Run(NamedTuple):
    """Rows `start` to `stop` of a lane."""

    lane: int
    start: int
    stop: int


class Steps:
    """What remains of an epoch, for global batches of at most `limits[bucket]` rows."""

    def __init__(self, rows: Sequence[int], limits: Sequence[int], state: State) -> None:
        self._rows = rows
        self._state = state
        self._counts = [
            -((done - total) // most) for total, done, most in zip(rows, state.consumed, limits, strict=True)
        ]
        self._keys = [shuffle.derive(0, state.seed, state.epoch, bucket, shuffle.STEP) for bucket in range(len(rows))]

    def __len__(self) -> int:
        return sum(self._counts)

    def __iter__(self) -> Iterator[Step]:
        return heapq.merge(*(self._of_bucket(bucket) for bucket in range(len(self._rows))))

    def at(self, bucket: int, position: int) -> Step:
        """The step that takes a position. Steps differ by at most a row, and the smaller come first."""
        total, origin, count = self._rows[bucket], self._state.consumed[bucket], self._counts[bucket]
        size, larger = divmod(total - origin, count)
        if position >= (first_larger := origin + (count - larger) * size):
            origin, size = first_larger, size + 1
        start = position - (position - origin) % size
        jitter = shuffle.fraction(shuffle.derive(self._keys[bucket], start)) if self._state.shuffle else 0.5
        return Step((start + jitter * size) / total, bucket, start, start + size)

    def _of_bucket(self, bucket: int) -> Iterator[Step]:
        position = self._state.consumed[bucket]
        while position < self._rows[bucket]:
            step = self.at(bucket, position)
            position = step.stop
            yield step


def turns(position: int, index: int, count: int) -> int:
    """Count the positions below `position` that go to `index`, when `count` lanes or ranks take turns."""
    return (position - index + count - 1) // count


def share(step: Step, lanes: int, rank: int, world_size: int) -> list[Run]:
    """A rank's rows of a step. Shares differ by at most a row, and are empty only if ranks outnumber the rows.

    Ranks take turns as lanes do, so those that are equal modulo the common divisor are due exactly the rows of the
    matching lanes. They cut these lanes' rows into contiguous parts, which keeps each rank to few lanes.
    """

    def due(index: int) -> int:
        return turns(step.stop, index, world_size) - turns(step.start, index, world_size)

    groups = math.gcd(lanes, world_size)
    skip, wanted = sum(map(due, range(rank % groups, rank, groups))), due(rank)
    runs = []
    for lane in range(rank % groups, lanes, groups):
        start, stop = turns(step.start, lane, lanes) + skip, turns(step.stop, lane, lanes)
        skip = max(0, start - stop)
        if (count := min(wanted, stop - start)) > 0:
            runs.append(Run(lane, start, start + count))
            wanted -= count
    return runs


def usual_lanes(lanes: int, rank: int, world_size: int) -> range:
    """The lanes that `share` gives a rank when a step divides evenly."""
    groups = math.gcd(lanes, world_size)
    index = rank // groups
    first, stop = index * lanes // world_size, -(-(index + 1) * lanes // world_size)
    return range(rank % groups + first * groups, stop * groups, groups)
