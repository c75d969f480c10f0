"""The order of a bucket's rows in one epoch: blocks permuted, cut into lanes, and shuffled a window at a time.

A lane is a contiguous share of the permuted blocks. A window is the few blocks of a lane that are in memory together.
The order depends on the manifest and `Order`, never on the batch size or the ranks. It costs 16 bytes a block.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from etl.reader.catalog import Bucket
from etl.reader.epoch import shuffle
from etl.reader.epoch.state import Order
from etl.storage.manifest import Shard

# The build has shuffled each segment already, and a small window stays in a processor's cache.
WINDOW_BLOCKS = 4


def turns(position: int, index: int, count: int) -> int:
    """Count the positions below `position` that go to `index`, when `count` lanes or ranks take turns."""
    return (position - index + count - 1) // count


class Block(NamedTuple):
    shard: Shard
    number: int

    @property
    def rows(self) -> int:
        return min(self.shard.block_rows, self.shard.rows - self.number * self.shard.block_rows)


class Piece(NamedTuple):
    """Rows `start` to `stop` of a block."""

    block: Block
    start: int
    stop: int
    # Where segments are mixed: the stream, whose next window may need more of this block.
    stream: int | None = None


@dataclass(frozen=True)
class Window:
    """Rows `start` to `stop` of a lane, and the blocks that hold them."""

    lane: int
    start: int
    stop: int
    pieces: tuple[Piece, ...]
    # The position of its first block among the bucket's permuted blocks or, where segments are mixed, its number.
    first: int
    # An estimate that needs no footer.
    size_bytes: int


class Lanes:
    """One bucket's lanes. The first `rows % lanes` of them have one row more than the rest."""

    def __init__(self, bucket: Bucket, number: int, order: Order) -> None:
        self._bucket = bucket
        self._order = order
        self._key = shuffle.derive(0, order.seed, order.epoch, number)
        counts = np.array([shard.blocks for shard in bucket.shards], np.int64)
        self._shard_ends = np.cumsum(counts)
        rows = np.repeat(np.array([shard.block_rows for shard in bucket.shards], np.int64), counts)
        rows[self._shard_ends - 1] = [Block(shard, shard.blocks - 1).rows for shard in bucket.shards]
        self._blocks = self._permute(rows) if order.shuffle else np.arange(len(rows))
        self._ends = np.cumsum(rows[self._blocks])
        self._permutation = lru_cache(2)(partial(shuffle.permutation, key=shuffle.derive(self._key, shuffle.WINDOW)))

    def rows(self, lane: int) -> int:
        return self._lane_start(lane + 1) - self._lane_start(lane)

    def window(self, lane: int, row: int) -> Window:
        """The window that holds a lane's row."""
        start, stop = self._lane_start(lane), self._lane_start(lane + 1)
        head, here, tail = self._ends.searchsorted([start, start + row, stop - 1], side="right").tolist()
        first = here - (here - head) % self._order.window_blocks
        last = min(first + self._order.window_blocks - 1, tail)
        blocks = tuple(self._block(position) for position in range(first, last + 1))
        return Window(
            lane=lane,
            start=max(self._rows_before(first), start) - start,
            stop=min(self._rows_before(last + 1), stop) - start,
            pieces=tuple(Piece(block, 0, block.rows) for block in blocks),
            first=first,
            size_bytes=sum(block.shard.size_bytes * block.rows // block.shard.rows for block in blocks),
        )

    def picks(self, window: Window) -> np.ndarray:
        """The window's rows in order, as indices into its pieces laid end to end."""
        origin = self._rows_before(window.first) - self._lane_start(window.lane)
        start, stop = window.start - origin, window.stop - origin
        if not self._order.shuffle:
            return np.arange(start, stop)
        picks = self._shuffled(window)
        total = self._rows_before(window.first + len(window.pieces)) - self._rows_before(window.first)
        if stop - start == total:
            return picks
        # Divide a block that lanes share at random, or a small dataset would give a rank the same rows forever.
        rows, at = np.arange(total), 0
        for position, (block, *_) in enumerate(window.pieces, window.first):
            if at < start or at + block.rows > stop:
                permuted = shuffle.permutation(block.rows, shuffle.derive(self._key, shuffle.CUT, position))
                rows[at : at + block.rows] = at + permuted
            at += block.rows
        return rows[start:stop][picks]

    def _shuffled(self, window: Window) -> np.ndarray:
        # Sorting afresh would cost a tenth of the reader's time on narrow rows. Windows hold different rows, so those
        # of one size can share the epoch's permutation, each starting at a different offset.
        rows = window.stop - window.start
        rotation = shuffle.derive(self._key, shuffle.WINDOW, window.lane, window.first) % rows
        shared = self._permutation(rows)
        return np.concatenate([shared[rotation:], shared[:rotation]])

    def _permute(self, block_rows: np.ndarray) -> np.ndarray:
        """Permute each segment's blocks, and interleave the segments. Only a state of format 1 has several here."""
        blocks, times, first = [], [], 0
        for segment, count in enumerate(self._bucket.segment_blocks):
            blocks.append(first + shuffle.permutation(count, shuffle.derive(self._key, shuffle.BLOCKS, segment)))
            jitter = shuffle.fractions(count, shuffle.derive(self._key, shuffle.SEGMENTS, segment))
            times.append((np.arange(count) + jitter) / count)
            first += count
        return np.concatenate(blocks)[np.argsort(np.concatenate(times), kind="stable")]

    def _lane_start(self, lane: int) -> int:
        rows, extra = divmod(self._bucket.rows, self._order.lanes)
        return lane * rows + min(lane, extra)

    def _rows_before(self, position: int) -> int:
        return int(self._ends[position - 1]) if position else 0

    def _block(self, position: int) -> Block:
        block = int(self._blocks[position])
        owner = int(self._shard_ends.searchsorted(block, side="right"))
        shard = self._bucket.shards[owner]
        return Block(shard, block - int(self._shard_ends[owner]) + shard.blocks)
