"""A bounded sample of a split's rows. A segment is shuffled within each bucket, so any block is a fair draw of it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import DatasetError
from etl.storage.manifest import Shard
from etl.storage.shard import parse_block, parse_index
from etl.storage.store import Store

# A split of up to this size, in up to so many shards, is read whole. Of any other, about as much is read.
BUDGET_BYTES = 32 << 20
_MOST_SHARDS = 256
_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 64
_MOST_ROWS = 250_000
_THREADS = 16


@dataclass(frozen=True)
class Draw:
    blocks: list[pa.RecordBatch]
    weights: np.ndarray
    """For each row of the blocks, how many stored rows it stands for."""
    exact: bool
    """Whether these are all the rows."""


class _Pick(NamedTuple):
    shard: Shard
    blocks: dict[int, float]
    """By number, the stored rows that a block stands for. Empty for all blocks, each for itself."""


def draw(store: Store, schema: pa.Schema, segments: Sequence[Sequence[Shard]], budget_bytes: int) -> Draw:
    """`segments` holds the split's shards of each. The same shards always give the same rows."""
    shards = [shard for own in segments for shard in own]
    size_bytes = sum(shard.size_bytes for shard in shards)
    exact = size_bytes <= budget_bytes and len(shards) <= _MOST_SHARDS
    if exact:
        picks = [_Pick(shard, {}) for shard in shards]
    else:
        affordable = budget_bytes * sum(shard.blocks for shard in shards) // size_bytes
        count, rows = min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, affordable)), sum(shard.rows for shard in shards)
        picks = [
            pick
            for own in _strata(segments, count)
            for pick in _evenly(own, max(1, round(count * sum(shard.rows for shard in own) / rows)))
        ]
    with ThreadPoolExecutor(_THREADS) as pool:
        read = [pair for pairs in pool.map(lambda pick: _read(store, schema, pick), picks) for pair in pairs]
    if not exact:
        read = [(block.slice(0, -(-_MOST_ROWS // len(read))), rows) for block, rows in read]
    weights = np.repeat([rows / len(block) for block, rows in read], [len(block) for block, _ in read] or 0)
    return Draw([block for block, _ in read], weights, exact)


def _strata(segments: Sequence[Sequence[Shard]], most: int) -> list[list[Shard]]:
    """The finest groups of which each can have a block: a segment's buckets, or buckets, or all shards by bucket."""
    placed = sorted(((shard.bucket, n, shard) for n, own in enumerate(segments) for shard in own), key=lambda x: x[:2])
    keys: list[Callable[[int, int], Hashable]] = [lambda bucket, n: (bucket, n), lambda bucket, _: bucket]
    for key in keys:
        groups: dict[Hashable, list[Shard]] = {}
        for bucket, number, shard in placed:
            groups.setdefault(key(bucket, number), []).append(shard)
        if len(groups) <= most:
            return list(groups.values())
    return [[shard for *_, shard in placed]]


def _evenly(shards: list[Shard], count: int) -> Iterator[_Pick]:
    """The blocks that hold `count` evenly spaced rows, each of which stands for as many others."""
    ends = np.cumsum([shard.rows for shard in shards])
    rows = ((np.arange(count) + 0.5) * ends[-1] / count).astype(np.int64)
    owners = ends.searchsorted(rows, "right")
    for number in np.unique(owners).tolist():
        shard = shards[number]
        hits = Counter(((rows[owners == number] - ends[number] + shard.rows) // shard.block_rows).tolist())
        yield _Pick(shard, {block: times * int(ends[-1]) / count for block, times in hits.items()})


def _read(store: Store, schema: pa.Schema, pick: _Pick) -> list[tuple[pa.RecordBatch, float]]:
    shard, place = pick.shard, store.place(pick.shard.path)
    try:
        whole = None if pick.blocks else memoryview(store.read(shard.path))

        def fetched(offset: int, size_bytes: int) -> bytes | memoryview:
            end = offset + size_bytes
            return store.read(shard.path, offset, end) if whole is None else whole[offset:end]

        spans = parse_index(fetched(shard.index.offset, shard.index.size_bytes), shard, place)
        blocks = {
            n: parse_block(fetched(spans[n].offset, spans[n].size_bytes), shard, n, spans[n], schema, place)
            for n in pick.blocks or range(len(spans))
        }
    except FileNotFoundError:
        raise DatasetError(f"{place}: the file is missing.") from None
    return [(block, pick.blocks.get(number, len(block))) for number, block in blocks.items()]
