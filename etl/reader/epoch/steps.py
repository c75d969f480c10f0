"""An epoch's steps, and each rank's share of a step.

A bucket's lanes take turns: position p of the bucket is row `p // lanes` of lane `p % lanes`, and a step is a range of
positions. The steps to come depend only on the rows that remain, so one number a bucket is enough to resume.

A bucket's last rows are left over if they would make a step with fewer rows than ranks. The epoch's last steps take the
leftovers of all buckets, one for each rank, so only the very last can leave a rank without a row.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from etl.reader.epoch import shuffle
from etl.reader.epoch.order import turns
from etl.reader.epoch.pools import SPREAD_STEPS, pools_of
from etl.reader.epoch.state import State


class Step(NamedTuple):
    """Positions `start` to `stop` of a bucket, due at a fraction `time` of the epoch."""

    time: float
    bucket: int
    start: int
    stop: int

    def advance(self, consumed: list[int]) -> None:
        consumed[self.bucket] = self.stop


class Leftovers(NamedTuple):
    """A step of leftover rows: a bucket and a position in it for each rank, or for the first ranks."""

    rows: Sequence[tuple[int, int]]

    def advance(self, consumed: list[int]) -> None:
        for bucket, position in self.rows:
            consumed[bucket] = position + 1


class Run(NamedTuple):
    """Rows `start` to `stop` of a lane."""

    lane: int
    start: int
    stop: int


class Steps:
    """What remains of an epoch, for batches of at most `sizes[bucket]` rows on each rank."""

    def __init__(
        self, rows: Sequence[int], sizes: Sequence[int], world_size: int, state: State, *, mix_leftovers: bool
    ) -> None:
        self._rows = rows
        self._state = state
        self._world_size = world_size
        remaining = [total - done for total, done in zip(rows, state.consumed, strict=True)]
        self._counts, leftovers = _divide(remaining, sizes, world_size, mix_leftovers)
        # Where each bucket's leftovers begin.
        self._ends = [total - count for total, count in zip(rows, leftovers, strict=True)]
        self._length = count_steps(remaining, sizes, world_size, mix_leftovers=mix_leftovers)
        self._keys = [shuffle.derive(0, state.seed, state.epoch, bucket, shuffle.STEP) for bucket in range(len(rows))]
        self.pools = pools_of(rows, state)
        # The fraction of the epoch within which a pool's steps come.
        self._spread = SPREAD_STEPS / max(1, sum(own.steps for own in state.pools))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Step | Leftovers]:
        steps = heapq.merge(*(self._of_bucket(bucket) for bucket in range(len(self._rows))))
        return chain(steps, self._leftovers())

    def time(self, bucket: int, position: int) -> float:
        """The fraction of the epoch at which a position is due, or the first of its pool."""
        if pools := self.pools.get(bucket):
            position = max(pools.at(position).edges[0], self._state.consumed[bucket])
        return self._at(bucket, position).time if position < self._ends[bucket] else 1.0

    def _at(self, bucket: int, position: int) -> Step:
        """The step that takes a position. Steps differ by at most a row, and the smaller come first."""
        total, origin, count = self._rows[bucket], self._state.consumed[bucket], self._counts[bucket]
        size, larger = divmod(self._ends[bucket] - origin, count)
        if position >= (first_larger := origin + (count - larger) * size):
            origin, size = first_larger, size + 1
        start = position - (position - origin) % size
        jitter = shuffle.fraction(shuffle.derive(self._keys[bucket], start)) if self._state.shuffle else 0.5
        due = start + jitter * size
        if pools := self.pools.get(bucket):
            due = pools.at(int(due)).squeezed(due, self._spread * total)
        return Step(due / total, bucket, start, start + size)

    def _of_bucket(self, bucket: int) -> Iterator[Step]:
        position = self._state.consumed[bucket]
        while position < self._ends[bucket]:
            step = self._at(bucket, position)
            position = step.stop
            yield step

    def _leftovers(self) -> Iterator[Leftovers]:
        rows = [(bucket, at) for bucket, end in enumerate(self._ends) for at in range(end, self._rows[bucket])]
        for first in range(0, len(rows), self._world_size):
            yield Leftovers(rows[first : first + self._world_size])


def count_steps(rows: Sequence[int], sizes: Sequence[int], world_size: int, *, mix_leftovers: bool = True) -> int:
    """The steps that buckets of so many rows take, in batches of at most `sizes[bucket]` rows on each rank."""
    counts, leftovers = _divide(rows, sizes, world_size, mix_leftovers)
    return sum(counts) - (-sum(leftovers) // world_size)


def _divide(
    rows: Sequence[int], sizes: Sequence[int], world_size: int, mix_leftovers: bool
) -> tuple[list[int], list[int]]:
    """Each bucket's steps, and its leftover rows."""
    counts, leftovers = [], []
    for total, size in zip(rows, sizes, strict=True):
        # Even steps are over half full, so batches of two or more rows leave no rank out unless the bucket is tiny.
        leftovers.append(total % world_size if mix_leftovers and (size == 1 or total < world_size) else 0)
        counts.append(-((leftovers[-1] - total) // (size * world_size)))
    return counts, leftovers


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
