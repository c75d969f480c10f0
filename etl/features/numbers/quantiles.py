"""A quantile sketch that is exact while the distinct values fit in it, and the same in any merge order.

Sampling sketches such as KLL are randomised, which would change the shards from one build to the next. This one
keeps sorted bins, each with its lowest value, highest value and count. Values share a bin when they differ only in
their last bits, and as few bits are dropped as will make the bins fit. That number depends on the set of values alone.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sketch:
    low: np.ndarray
    high: np.ndarray
    count: np.ndarray
    dropped_bits: int

    @classmethod
    def of(cls, values: np.ndarray, capacity: int) -> "Sketch":
        """Sketch the values that are not NaN."""
        ordered = np.sort(values[values == values] + 0.0)
        return _binned(ordered, ordered, np.ones(len(ordered), np.int64), 0, capacity)

    def merge(self, other: "Sketch", capacity: int) -> "Sketch":
        low = np.concatenate([self.low, other.low])
        order = np.argsort(low, kind="stable")
        high, count = np.concatenate([self.high, other.high]), np.concatenate([self.count, other.count])
        return _binned(low[order], high[order], count[order], max(self.dropped_bits, other.dropped_bits), capacity)

    def quantiles(self, levels: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the quantiles, interpolated as `numpy.quantile` does, and a bound on their absolute error."""
        if len(self.count) == 0:
            return np.zeros(len(levels)), 0.0
        ends = np.cumsum(self.count)
        ranks = levels * (ends[-1] - 1)
        neighbours = np.stack([np.floor(ranks), np.ceil(ranks)])
        bins = np.searchsorted(ends, neighbours, side="right")
        count, width = self.count[bins], (self.high - self.low)[bins]
        within = (neighbours - (ends[bins] - count)) / np.maximum(count - 1, 1)
        below, above = np.where(within == 1, self.high[bins], self.low[bins] + width * within)
        # A bin's first and last values are known exactly.
        error = float(np.max(width * ((within > 0) & (within < 1)), initial=0.0))
        return np.maximum.accumulate(below + (above - below) * (ranks - neighbours[0])), error


def _binned(low: np.ndarray, high: np.ndarray, count: np.ndarray, dropped_bits: int, capacity: int) -> Sketch:
    if len(low) == 0:
        return Sketch(low, high, count, dropped_bits)
    bits = low.view(np.uint64)
    # Two neighbours stay apart for as long as the highest bit in which they differ is kept.
    differences = bits[1:] ^ bits[:-1]
    if len(differences) >= capacity:
        must_join = int(np.partition(differences, -capacity)[-capacity])
        dropped_bits = max(dropped_bits, must_join.bit_length())
    starts = np.concatenate([[0], 1 + np.flatnonzero(differences >> np.uint64(dropped_bits))])
    return Sketch(low[starts], np.maximum.reduceat(high, starts), np.add.reduceat(count, starts), dropped_bits)
