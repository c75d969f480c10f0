"""The finish stage: merge the runs in key order, apply the fitted state, and write even shards."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import pyarrow as pa

from etl.accounting import RowAudit
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.encode import FinalEncoder
from etl.pipeline.finish.id_maps import with_maps
from etl.pipeline.finish.pack import MERGING_SHARE, pack
from etl.pipeline.finish.rewrite import assign_buckets, premerge
from etl.pipeline.finish.schema import ShardSchema
from etl.pipeline.fit.fit import Fit
from etl.progress import Progress
from etl.shuffle.keys import split_and_bucket
from etl.shuffle.merge import Merge
from etl.shuffle.runs import Run, discard, total
from etl.shuffle.sizes import fixed_bytes
from etl.storage.arrays import holds_nulls
from etl.storage.codecs import is_ragged
from etl.storage.manifest import Shard
from etl.storage.shard import write_shard

# A task reads the id maps and a piece of every run before its first row, so tasks are few and long.
_MOST_TASK_BYTES = 4 << 30


@dataclass(frozen=True)
class _Done:
    shard: Shard
    with_nulls: set[str]
    """The columns in which it holds nulls."""


@dataclass(frozen=True)
class _Cut:
    """The rows of one shard: `rows` of them, from row `start` of the whole merged sequence."""

    group: int
    number: int
    start: int
    rows: int
    block_rows: int
    size_bytes: int


def finish(
    context: BuildContext,
    fit: Fit,
    layout: ShardSchema,
    runs: list[Run],
    name: str,
    executor: Executor,
    progress: Progress,
) -> tuple[list[Shard], RowAudit, set[str]]:
    """The shards, the rows that were rejected only after the fit, and the columns with nulls.

    `name` stands for all that the shards depend on.
    """
    runs, audit = assign_buckets(
        context, fit, with_maps(context, fit.vocabularies, runs, executor, progress), executor, progress
    )
    if layout.packing and runs:
        runs = premerge(context, fit, runs, executor, progress, MERGING_SHARE)
        runs = pack(context, fit, runs, layout.packing.columns, executor, progress)
    runs = premerge(context, fit, runs, executor, progress)
    lots = _lots(list(_cuts(context, runs, layout.schema)), executor.budget.workers)
    tasks = [partial(_write_shards, context, fit, runs, layout.schema, name, lot) for lot in lots]
    results = executor.run("finish", tasks, progress, [sum(cut.rows for cut in lot) for lot in lots], "rows")
    discard(context, runs)
    done = [own for result in results for own in result]
    return [own.shard for own in done], audit, set[str]().union(*(own.with_nulls for own in done))


def _cuts(context: BuildContext, runs: list[Run], schema: pa.Schema) -> Iterator[_Cut]:
    """The shards of a group differ by at most one row. Nothing here depends on how the rows were staged."""
    variable, start = total(run.variable_bytes for run in runs), 0
    for group, rows in sorted(total(run.rows for run in runs).items()):
        size_bytes = max(1, rows * fixed_bytes(schema.types) + variable[group])
        count = min(rows, -(-size_bytes // context.spec.shard_size))
        block_rows = max(1, min(context.spec.block_size, context.spec.shard_size) * rows // size_bytes)
        for number in range(count):
            own = rows // count + (number < rows % count)
            yield _Cut(group, number, start, own, block_rows, size_bytes // count)
            start += own


def _lots(cuts: list[_Cut], workers: int) -> list[list[_Cut]]:
    """Consecutive shards for each task, about equal in bytes."""
    size_bytes = sum(cut.size_bytes for cut in cuts)
    count = workers * max(1, -(-size_bytes // (workers * _MOST_TASK_BYTES)))
    places, before = [], 0
    for cut in cuts:
        places.append((before + cut.size_bytes // 2) * count // max(size_bytes, 1))
        before += cut.size_bytes
    return [[cut for _, cut in lot] for _, lot in groupby(zip(places, cuts, strict=True), lambda pair: pair[0])]


def _write_shards(
    context: BuildContext, fit: Fit, runs: list[Run], schema: pa.Schema, name: str, cuts: list[_Cut]
) -> list[_Done]:
    names = {cut: f"shard-{name}-{cut.group}-{cut.number}" for cut in cuts}
    done = {cut: checkpoints.load(context, names[cut], _Done) if context.resumed else None for cut in cuts}
    report(sum(cut.rows for cut in cuts if done[cut]))
    final_encoder = None if all(done.values()) else FinalEncoder(context, fit, runs)
    # While one shard is being uploaded, the next is gathered.
    written: dict[_Cut, Future[_Done]] = {}
    with ThreadPoolExecutor(3) as pool:
        for stretch in (list(own) for known, own in groupby(cuts, lambda cut: bool(done[cut])) if not known):
            assert final_encoder is not None
            merge = Merge(context, runs, stretch[0].start, sum(cut.rows for cut in stretch), final_encoder)
            for cut in stretch:
                drained = threading.Event()
                written[cut] = pool.submit(_write_shard, context, merge, schema, cut, names[cut], drained)
                drained.wait()
                for earlier in list(written.values())[-3:]:
                    if earlier.done():
                        earlier.result()
                report(cut.rows)
    return [done[cut] or written[cut].result() for cut in cuts]


def _write_shard(
    context: BuildContext, merge: Merge, schema: pa.Schema, cut: _Cut, name: str, drained: threading.Event
) -> _Done:
    """`drained` is set once the merge is free for the next shard."""
    with_nulls: set[str] = set()

    def blocks() -> Iterator[pa.RecordBatch]:
        for first in range(0, cut.rows, cut.block_rows):
            block = merge.take(min(cut.block_rows, cut.rows - first)).select(schema.names)
            with_nulls.update(column for column in schema.names if holds_nulls(block.column(column)))
            yield block
        drained.set()

    split, bucket = split_and_bucket(cut.group)
    try:
        shard = write_shard(
            context.shard_store,
            blocks(),
            schema=schema,
            split=context.splits[split],
            bucket=bucket,
            number=cut.number,
            rows=cut.rows,
            block_rows=cut.block_rows,
            durable=False,
            ragged=[field.name for field in schema if is_ragged(field.type)],
        )
    except BaseException:
        if not drained.is_set():
            # The merge is now somewhere within this shard, and no later one may take its rows.
            merge.close()
        raise
    finally:
        drained.set()
    context.shard_store.write_out(shard.path)
    return checkpoints.save(context, name, _Done, _Done(shard, with_nulls))
