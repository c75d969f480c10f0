"""Merge the shards of several segments into those of one.

Each segment's rows are in random order already. So drawing the next row from a random segment shuffles them all, and
needs only one block of each in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.progress import Progress
from etl.shuffle.grouping import group_by_size
from etl.shuffle.take import RowBuffer
from etl.storage.codecs import is_ragged
from etl.storage.manifest import Shard
from etl.storage.shard import read_blocks, write_shard
from etl.storage.store import Store

# What one task holds of its inputs. It is not taken from the budget, since it decides the order of the rows.
_HELD_BYTES, _MAX_INPUTS = 32 << 20, 256


@dataclass(frozen=True)
class _Rows:
    """Rows `start` to `stop` of some shards laid end to end, which have one split and bucket."""

    store: Store
    shards: Sequence[Shard]
    start: int
    stop: int

    @classmethod
    def whole(cls, store: Store, shards: Sequence[Shard]) -> "_Rows":
        return cls(store, shards, 0, sum(shard.rows for shard in shards))

    @property
    def block_bytes(self) -> int:
        return max(shard.size_bytes // shard.blocks for shard in self.shards)

    def part(self, number: int, count: int, offset: int) -> "_Rows":
        """One of `count` equal parts. `offset` moves the cuts, so that rows left over do not all fall in the last."""
        start, stop = ((self.stop * n + offset % count) // count for n in (number, number + 1))
        ends = np.cumsum([shard.rows for shard in self.shards])
        first, last = ends.searchsorted([start, stop - 1], "right").tolist()
        before = int(ends[first - 1]) if first else 0
        return _Rows(self.store, self.shards[first : last + 1], start - before, stop - before)

    def blocks(self, schema: pa.Schema, request_bytes: int) -> Iterator[pa.RecordBatch]:
        start, stop = self.start, self.stop
        for shard in self.shards:
            numbers = range(max(start, 0) // shard.block_rows, -(-min(stop, shard.rows) // shard.block_rows))
            blocks = read_blocks(self.store, shard, schema, numbers, request_bytes=request_bytes)
            for number, block in zip(numbers, blocks, strict=True):
                first = number * shard.block_rows
                yield block[max(start - first, 0) : stop - first]
            start, stop = start - shard.rows, stop - shard.rows


def merge_shards(
    context: BuildContext,
    schema: pa.Schema,
    segments: Sequence[Sequence[Shard]],
    executor: Executor,
    progress: Progress,
) -> list[Shard]:
    """Write the rows of `segments` as the shards of one, in the same splits and buckets."""
    waiting: dict[tuple[int, int], list[_Rows]] = {}
    for shards in segments:
        groups: dict[tuple[int, int], list[Shard]] = {}
        for shard in shards:
            groups.setdefault((context.splits.index(shard.split), shard.bucket), []).append(shard)
        for group, members in groups.items():
            waiting.setdefault(group, []).append(_Rows.whole(context.store, members))
    done = {group: waiting.pop(group)[0].shards for group in list(waiting) if len(waiting[group]) == 1}
    while waiting:
        merges = []
        for group, inputs in waiting.items():
            sizes = [min(rows.block_bytes, _HELD_BYTES // 4) for rows in inputs]
            sets = group_by_size(inputs, sizes, max_size=_HELD_BYTES, max_items=_MAX_INPUTS)
            store = context.shard_store if len(sets) == 1 else context.staging
            merges += [(group, store, _tasks(context, schema, store, members)) for members in sets]
        written = iter(executor.run("compact", [task for _, _, tasks in merges for task in tasks], progress))
        waiting = {}
        for group, store, tasks in merges:
            shards = [next(written) for _ in tasks]
            if store is context.staging:
                waiting.setdefault(group, []).append(_Rows.whole(store, shards))
            else:
                done[group] = shards
    return [shard for group in sorted(done) for shard in done[group]]


def _tasks(context: BuildContext, schema: pa.Schema, store: Store, inputs: Sequence[_Rows]) -> list[partial[Shard]]:
    spec, rows = context.spec, sum(whole.stop for whole in inputs)
    size_bytes = sum(shard.size_bytes for whole in inputs for shard in whole.shards)
    count = min(max(whole.stop for whole in inputs), -(-size_bytes // spec.shard_size))
    block_rows = max(1, min(spec.block_size, spec.shard_size) * rows // size_bytes)
    tasks = []
    for number in range(count):
        parts = (whole.part(number, count, offset) for offset, whole in enumerate(inputs))
        held = [part for part in parts if part.start < part.stop]
        tasks.append(partial(_write, store, schema, held, spec.seed, number, block_rows))
    return tasks


def _write(store: Store, schema: pa.Schema, inputs: list[_Rows], seed: int, number: int, block_rows: int) -> Shard:
    # For each row of the shard, the input that it comes from.
    owners = np.repeat(np.arange(len(inputs), dtype=np.uint8), [rows.stop - rows.start for rows in inputs])
    first = inputs[0].shards[0]
    np.random.default_rng([seed, number, int(first.checksum, 16)]).shuffle(owners)
    readers = [rows.blocks(schema, _HELD_BYTES // (4 * len(inputs))) for rows in inputs]
    held = [next(reader) for reader in readers]

    def block(start: int) -> pa.RecordBatch:
        drawn, parts = owners[start : start + block_rows], []
        for owner, count in enumerate(np.bincount(drawn).tolist()):
            while count:
                if not len(held[owner]):
                    held[owner] = next(readers[owner])
                parts.append(held[owner][:count])
                held[owner], count = held[owner][count:], count - len(parts[-1])
        return RowBuffer(parts).take(drawn.argsort(kind="stable").argsort())

    return write_shard(
        store,
        map(block, range(0, len(owners), block_rows)),
        schema=schema,
        split=first.split,
        bucket=first.bucket,
        number=number,
        rows=len(owners),
        block_rows=block_rows,
        ragged=[field.name for field in schema if is_ragged(field.type)],
    )
