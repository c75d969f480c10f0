"""A bounded sample of a split's rows. A segment is shuffled within each bucket, so any block is a fair sample."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.storage.manifest import Shard
from etl.storage.shard import read_blocks
from etl.storage.store import Store

# A split within this size and `_MAX_SHARDS` is read whole. About this much is read of any other.
BUDGET_BYTES = 32 << 20
_MAX_SHARDS = 256
_MIN_BLOCKS, _MAX_BLOCKS = 4, 64
_MAX_ROWS = 250_000
_THREADS = 16


@dataclass(frozen=True)
class BlockSample:
    blocks: list[pa.RecordBatch]
    weights: np.ndarray
    """For each row of the blocks, the number of stored rows that it represents."""
    exact: bool
    """Whether the blocks hold all rows of the split."""


class _Pick(NamedTuple):
    shard: Shard
    blocks: dict[int, float]
    """By block number, the stored rows that the block represents. Empty means that all blocks are read."""


def sample_blocks(
    store: Store, schema: pa.Schema, segments: Sequence[Sequence[Shard]], budget_bytes: int
) -> BlockSample:
    """Sample the blocks of a split, given its shards in each segment. The same shards always give the same rows."""
    shards = [shard for segment in segments for shard in segment]
    size_bytes = sum(shard.size_bytes for shard in shards)
    exact = size_bytes <= budget_bytes and len(shards) <= _MAX_SHARDS
    if exact:
        picks = [_Pick(shard, {}) for shard in shards]
    else:
        affordable = budget_bytes * sum(shard.blocks for shard in shards) // size_bytes
        count, rows = min(_MAX_BLOCKS, max(_MIN_BLOCKS, affordable)), sum(shard.rows for shard in shards)
        picks = [
            pick
            for stratum in _strata(segments, count)
            for pick in _evenly(stratum, max(1, round(count * sum(shard.rows for shard in stratum) / rows)))
        ]
    with ThreadPoolExecutor(_THREADS) as pool:
        read = [pair for pairs in pool.map(lambda pick: _read(store, schema, pick), picks) for pair in pairs]
    if not exact:
        read = [(block.slice(0, -(-_MAX_ROWS // len(read))), rows) for block, rows in read]
    weights = np.repeat([rows / len(block) for block, rows in read], [len(block) for block, _ in read] or 0)
    return BlockSample([block for block, _ in read], weights, exact)


def _strata(segments: Sequence[Sequence[Shard]], max_groups: int) -> list[list[Shard]]:
    """Group the shards as finely as `max_groups` allows: by segment and bucket, by bucket, or all together."""
    placed = [(shard.bucket, number, shard) for number, segment in enumerate(segments) for shard in segment]
    placed.sort(key=lambda entry: entry[:2])
    keys: list[Callable[[int, int], Hashable]] = [lambda bucket, n: (bucket, n), lambda bucket, _: bucket]
    for key in keys:
        groups: dict[Hashable, list[Shard]] = {}
        for bucket, number, shard in placed:
            groups.setdefault(key(bucket, number), []).append(shard)
        if len(groups) <= max_groups:
            return list(groups.values())
    return [[shard for *_, shard in placed]]


def _evenly(shards: list[Shard], count: int) -> Iterator[_Pick]:
    """Pick the blocks that hold `count` evenly spaced rows, each of which represents equally many rows."""
    ends = np.cumsum([shard.rows for shard in shards])
    rows = ((np.arange(count) + 0.5) * ends[-1] / count).astype(np.int64)
    shard_numbers = ends.searchsorted(rows, "right")
    for number in np.unique(shard_numbers).tolist():
        shard = shards[number]
        hits = Counter(((rows[shard_numbers == number] - ends[number] + shard.rows) // shard.block_rows).tolist())
        yield _Pick(shard, {block: times * int(ends[-1]) / count for block, times in hits.items()})


def _read(store: Store, schema: pa.Schema, pick: _Pick) -> list[tuple[pa.RecordBatch, float]]:
    blocks = read_blocks(store, pick.shard, schema, list(pick.blocks) or None)
    if not pick.blocks:
        return [(block, len(block)) for block in blocks]
    return list(zip(blocks, pick.blocks.values(), strict=True))
