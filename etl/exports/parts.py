"""Which stored rows go into which file, and how a task reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import pyarrow as pa

from etl.storage.manifest import Shard
from etl.storage.shard import read_blocks
from etl.storage.store import Store


class RowRange(NamedTuple):
    """Consecutive rows of a shard."""

    shard: Shard
    start: int
    stop: int


class Group(NamedTuple):
    """Shards whose rows may share a file."""

    folder: str
    shards: list[Shard]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


@dataclass(frozen=True)
class Part:
    """The rows of one file, and one task."""

    folder: str
    number: int
    """The file's number within its folder."""
    serial: int
    """The file's number within its split."""
    ranges: tuple[RowRange, ...]

    @property
    def split(self) -> str:
        return self.ranges[0].shard.split

    @property
    def rows(self) -> int:
        return sum(rows.stop - rows.start for rows in self.ranges)

    def key(self, row: int) -> str:
        """A name for a row of this file that is unique in the split."""
        return f"{self.serial:05}_{row:07}"


def by_bucket(shards: Sequence[Shard]) -> list[list[Shard]]:
    ordered = sorted(shards, key=lambda shard: shard.bucket)
    return [list(bucket) for _, bucket in groupby(ordered, lambda shard: shard.bucket)]


def cut(groups: Sequence[Group], stored_bytes: float, multiple: int) -> list[Part]:
    """Divide one split into files, each from about `stored_bytes` of shards at most.

    A group's files differ by at most one row, and so do any two equally long sequences of them, which ranks read.
    The number of files is a multiple of `multiple`, unless that would leave one empty.
    """
    parts: list[Part] = []
    for group in groups:
        rows, needed = group.rows, sum(shard.size_bytes for shard in group.shards) / stored_bytes
        count = min(int(-(-needed // multiple)), rows // multiple) * multiple or rows
        first = parts[-1].number + 1 if parts and parts[-1].folder == group.folder else 0
        sizes = [stop - start for start, stop in pairwise(rows * n // count for n in range(count + 1))]
        for number, ranges in enumerate(_row_ranges(group.shards, sizes), first):
            parts.append(Part(group.folder, number, len(parts), ranges))
    return parts


def read(store: Store, schema: pa.Schema, ranges: Sequence[RowRange]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `ranges`, a verified block at a time."""
    for shard, start, stop in ranges:
        numbers = range(start // shard.block_rows, -(-stop // shard.block_rows))
        for number, block in zip(numbers, read_blocks(store, shard, schema, numbers), strict=True):
            before = number * shard.block_rows
            yield block[max(start - before, 0) : stop - before]


def _row_ranges(shards: Sequence[Shard], sizes: Sequence[int]) -> Iterator[tuple[RowRange, ...]]:
    current = start = 0
    for left in sizes:
        ranges = []
        while left:
            stop = min(start + left, shards[current].rows)
            ranges.append(RowRange(shards[current], start, stop))
            left -= stop - start
            current, start = (current + 1, 0) if stop == shards[current].rows else (current, stop)
        yield tuple(ranges)
