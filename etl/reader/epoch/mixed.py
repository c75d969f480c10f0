"""The shuffled order of a bucket with several segments: every window holds rows of each, in proportion to its size.

A stream is a segment's rows in the order of its permuted blocks, read in a circle from a random row. A lane reads the
same share of every stream, and so needs one block of each at a time. Where that would take too much memory, several
segments make one stream.
"""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from etl.reader.catalog import Bucket
from etl.reader.epoch import shuffle
from etl.reader.epoch.order import Lanes, Piece, Window
from etl.reader.epoch.state import Order

# The memory for one block of each stream, in all buckets of a lane together.
STREAMS_BYTES = 128 << 20
_FEWEST_STREAMS = 8


def stream_count(buckets: Sequence[Bucket]) -> int | None:
    """The most streams of a bucket. None if no bucket has segments to mix."""
    segments = max(len(bucket.segment_blocks) for bucket in buckets)
    if segments < 2:
        return None
    return min(segments, max(_FEWEST_STREAMS, STREAMS_BYTES // max(1, block_bytes(buckets))))


def block_bytes(buckets: Sequence[Bucket]) -> int:
    """The size of one average block of each bucket."""
    return sum(
        sum(shard.size_bytes * min(shard.block_rows, shard.rows) // shard.rows for shard in bucket.shards)
        // len(bucket.shards)
        for bucket in buckets
        if bucket.shards
    )


def lanes_of(bucket: Bucket, number: int, order: Order) -> Lanes:
    mixes = order.shuffle and order.streams is not None and len(bucket.segment_blocks) > 1
    return (MixedLanes if mixes else Lanes)(bucket, number, order)


class MixedLanes(Lanes):
    """Here the permuted blocks are those of the streams, laid end to end."""

    def __init__(self, bucket: Bucket, number: int, order: Order) -> None:
        super().__init__(bucket, number, order)
        self._window_rows = order.window_blocks * max(shard.block_rows for shard in bucket.shards)
        self._size_bytes = bucket.size_bytes
        # A window begins where the one before it ends.
        self._rows_read = lru_cache(2)(self._apportion)

    def window(self, lane: int, row: int) -> Window:
        origin, rows = self._lane_start(lane), self.rows(lane)
        count = -(-rows // self._window_rows)
        number = ((row + 1) * count - 1) // rows
        start, stop = number * rows // count, (number + 1) * rows // count
        spans = zip(self._rows_read(origin + start), self._rows_read(origin + stop), strict=True)
        pieces = tuple(piece for stream, span in enumerate(spans) for piece in self._pieces(stream, *span))
        return Window(lane, start, stop, pieces, number, self._size_bytes * (stop - start) // self._bucket.rows)

    def picks(self, window: Window) -> np.ndarray:
        return self._shuffled(window)

    def _permute(self, block_rows: np.ndarray) -> np.ndarray:
        edges = np.cumsum([0, *self._bucket.segment_blocks])
        segment_rows = np.add.reduceat(block_rows, edges[:-1]).tolist()
        segment_blocks = [np.arange(first, stop) for first, stop in pairwise(edges.tolist())]
        # The first row of each stream among the permuted blocks, its rows, and the row from which it is read.
        self._streams: list[tuple[int, int, int]] = []
        permuted, first = [], 0
        for stream, segments in enumerate(_deal(segment_rows, self._order.streams or 1)):
            blocks = np.concatenate([segment_blocks[segment] for segment in segments])
            permuted.append(blocks[shuffle.permutation(len(blocks), shuffle.derive(self._key, shuffle.BLOCKS, stream))])
            rows = sum(segment_rows[segment] for segment in segments)
            self._streams.append((first, rows, shuffle.derive(self._key, shuffle.SEGMENTS, stream) % rows))
            first += rows
        return np.concatenate(permuted)

    def _apportion(self, position: int) -> list[int]:
        """How many of the bucket's first `position` rows each stream gives. No share falls as `position` grows."""
        shares, total = [], self._bucket.rows
        for _, rows, _ in self._streams:
            shares.append(position * rows // total)
            position, total = position - shares[-1], total - rows
        return shares

    def _pieces(self, stream: int, start: int, stop: int) -> Iterator[Piece]:
        first, rows, offset = self._streams[stream]
        while start < stop:
            row = first + (offset + start) % rows
            position = int(self._ends.searchsorted(row, side="right"))
            block, inside = self._block(position), row - self._rows_before(position)
            count = min(stop - start, block.rows - inside)
            yield Piece(block, inside, inside + count, stream)
            start += count


def _deal(sizes: Sequence[int], most: int) -> list[list[int]]:
    """Divide the segments into at most `most` groups of about equal size: the largest first, each to the smallest."""
    groups: list[list[int]] = [[] for _ in range(min(most, len(sizes)))]
    totals = [(0, group) for group in range(len(groups))]
    for segment in sorted(range(len(sizes)), key=lambda segment: -sizes[segment]):
        total, group = totals[0]
        groups[group].append(segment)
        heapq.heapreplace(totals, (total + sizes[segment], group))
    return groups
