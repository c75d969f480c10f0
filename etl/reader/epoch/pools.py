"""Less padding within a bucket: the rows of a few steps make a pool, and each of those steps gets a range of lengths.

A pool's rows are those that the shuffled order has at its positions, so they change with every epoch. Each lane sorts
its own, and all lanes give a step the same range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from etl.reader.epoch import shuffle
from etl.reader.epoch.order import turns
from etl.reader.epoch.state import Order, Pooling

# Padding falls in proportion to a pool's steps, and its memory grows so. The bytes are those of one lane.
POOL_STEPS, POOL_BYTES = 4, 64 << 20
# A pool's steps come within about so many of the epoch, so that only a few buckets have a pool in memory at a time.
SPREAD_STEPS = 24


def pooling(rows: int, size_bytes: int, step_rows: int, lanes: int) -> Pooling:
    """A bucket has two pools at least, since a single one would give the same batches in every epoch."""
    steps = -(-rows // step_rows)
    step_bytes = size_bytes // max(1, steps * lanes)
    most = min(POOL_STEPS, max(1, POOL_BYTES // max(1, step_bytes)))
    return Pooling(steps, min(steps, max(2, -(-steps // most))))


class Pool(NamedTuple):
    # The positions in the bucket at which its steps begin, and the one at which it ends.
    edges: Sequence[int]
    key: int

    def rows(self, lane: int, lanes: int) -> range:
        """The rows of a lane that it holds."""
        return range(*(turns(edge, lane, lanes) for edge in (self.edges[0], self.edges[-1])))

    def order(self, lengths: np.ndarray, lane: int, lanes: int) -> np.ndarray:
        """An order for those rows. The ranges of length come at random, and so do the rows within each."""
        sizes = np.diff([turns(edge, lane, lanes) for edge in self.edges])
        shortest_first = shuffle.permutation(len(sizes), self.key)
        steps = np.empty_like(shortest_first, shape=len(lengths))
        steps[np.argsort(lengths, kind="stable")] = np.repeat(shortest_first, sizes[shortest_first])
        return np.argsort(steps, kind="stable")

    def squeezed(self, position: float, most: float) -> float:
        """The position, once the pool is shrunk to `most` positions at a random place within it."""
        start, size = self.edges[0], self.edges[-1] - self.edges[0]
        kept, place = min(size, most), shuffle.fraction(shuffle.derive(self.key, shuffle.POOL))
        return start + place * (size - kept) + (position - start) * kept / size


class Pools:
    """One bucket's pools. They are cut for the steps with which the epoch began, and stay so under other ones."""

    def __init__(self, rows: int, bucket: int, order: Order) -> None:
        self._rows, (self._steps, self._count) = rows, order.pools[bucket]
        self._key = shuffle.derive(0, order.seed, order.epoch, bucket, shuffle.POOL)
        # As in `Steps`, the steps differ by at most a row, and the smaller come first.
        self._size, larger = divmod(rows, self._steps)
        self._smaller = self._steps - larger

    def at(self, position: int) -> Pool:
        """The pool that holds a position. Past the bucket's last, it is an empty one."""
        if position >= self._rows:
            return Pool([self._rows], self._key)
        small = position < self._smaller * self._size
        step = position // self._size if small else (position + self._smaller) // (self._size + 1)
        number = ((step + 1) * self._count - 1) // self._steps
        steps = range(number * self._steps // self._count, (number + 1) * self._steps // self._count + 1)
        edges = [step * self._size + max(0, step - self._smaller) for step in steps]
        return Pool(edges, shuffle.derive(self._key, number))


def pools_of(rows: Sequence[int], order: Order) -> dict[int, Pools]:
    """The pools of each bucket in which any has several steps."""
    sorted_buckets = (bucket for bucket, (steps, pools) in enumerate(order.pools) if 0 < pools < steps)
    return {bucket: Pools(rows[bucket], bucket, order) for bucket in sorted_buckets}
