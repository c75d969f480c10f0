"""Merge the runs in key order, apply the fitted state, and write shards of even size."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import pyarrow as pa

from etl.accounting import RowAudit
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.encode import FinalEncoder, assign_buckets
from etl.pipeline.finish.id_maps import with_maps
from etl.pipeline.finish.pack import MERGING_SHARE, pack
from etl.pipeline.finish.schema import ShardSchema
from etl.pipeline.fit.fit import Fit
from etl.progress import Progress
from etl.shuffle.grouping import group_by_size
from etl.shuffle.keys import split_and_bucket
from etl.shuffle.merge import Merge, RowRange
from etl.shuffle.premerge import premerge
from etl.shuffle.runs import Run, discard, total
from etl.shuffle.sizes import fixed_bytes
from etl.storage.codecs import is_ragged
from etl.storage.manifest import Shard
from etl.storage.shard import write_shard

# A task reads the id maps and a page of every run before its first row, so tasks are few and long.
_MAX_TASK_BYTES = 4 << 30
# Rows come in bursts, and a buffer keeps the disk busy between them.
_MAX_BUFFER_BYTES = 32 << 20


@dataclass(frozen=True)
class _ShardPlan:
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
) -> tuple[list[Shard], RowAudit]:
    """Write a segment's shards. Also returns the rows rejected after the fit.

    `name` is a digest of all that the shards depend on, and names their checkpoints.
    """
    workers, make_finish = executor.budget.workers, partial(FinalEncoder, context, fit)

    def run_tasks(step: str, tasks: Sequence[Callable[[], Run]]) -> list[Run]:
        return executor.run(f"finish: {step}", tasks, progress)

    runs = with_maps(context, fit.vocabularies, runs, executor, progress)
    runs, audit = assign_buckets(context, fit, runs, executor, progress)
    if layout.packing and runs:
        runs = premerge(context, runs, run_tasks, workers=workers, share=MERGING_SHARE, make_finish=make_finish)
        runs = pack(context, fit, runs, layout.packing.columns, executor, progress)
    # Dask counts mapped pages against the memory limit of an external cluster's worker.
    shared = executor.is_local and context.staging.is_local
    runs = premerge(context, runs, run_tasks, workers=workers, make_finish=make_finish, maps_are_shared=shared)
    plans = list(_plan_shards(context, runs, layout.schema))
    sizes = [plan.size_bytes for plan in plans]
    groups = group_by_size(plans, sizes, count=workers * max(1, -(-sum(sizes) // (workers * _MAX_TASK_BYTES))))
    tasks = [partial(_write_shards, context, fit, runs, layout.schema, name, group) for group in groups]
    results = executor.run("finish", tasks, progress, [sum(plan.rows for plan in group) for group in groups], "rows")
    discard(context, runs)
    return [shard for result in results for shard in result], audit


def _plan_shards(context: BuildContext, runs: list[Run], schema: pa.Schema) -> Iterator[_ShardPlan]:
    """The shards of a group differ by at most one row. Nothing here depends on how the rows were staged."""
    variable, start = total(run.variable_bytes for run in runs), 0
    for group, rows in sorted(total(run.rows for run in runs).items()):
        size_bytes = max(1, rows * fixed_bytes(schema.types) + variable[group])
        count = min(rows, -(-size_bytes // context.spec.shard_size))
        block_rows = max(1, min(context.spec.block_size, context.spec.shard_size) * rows // size_bytes)
        for number in range(count):
            shard_rows = rows // count + (number < rows % count)
            yield _ShardPlan(group, number, start, shard_rows, block_rows, size_bytes // count)
            start += shard_rows


def _write_shards(
    context: BuildContext, fit: Fit, runs: list[Run], schema: pa.Schema, name: str, plans: list[_ShardPlan]
) -> list[Shard]:
    names = {plan: f"shard-{name}-{plan.group}-{plan.number}" for plan in plans}
    done = {plan: checkpoints.load(context, names[plan], Shard) if context.resumed else None for plan in plans}
    report(sum(plan.rows for plan in plans if done[plan]))
    final_encoder = None if all(done.values()) else FinalEncoder(context, fit, runs)
    # While one shard is being uploaded, the next is gathered.
    written: dict[_ShardPlan, Future[Shard]] = {}
    with ThreadPoolExecutor(3) as pool:
        for missing in (list(group) for known, group in groupby(plans, lambda plan: bool(done[plan])) if not known):
            assert final_encoder is not None
            merge = Merge(context, runs, RowRange(missing[0].start, sum(plan.rows for plan in missing)), final_encoder)
            for plan in missing:
                drained = threading.Event()
                write = partial(_write_shard, context, merge, final_encoder, schema, plan, names[plan], drained)
                written[plan] = pool.submit(copy_context().run, write)
                drained.wait()
                for earlier in list(written.values())[-3:]:
                    if earlier.done():
                        earlier.result()
                report(plan.rows)
    return [done[plan] or written[plan].result() for plan in plans]


def _write_shard(
    context: BuildContext,
    merge: Merge,
    final_encoder: FinalEncoder,
    schema: pa.Schema,
    plan: _ShardPlan,
    name: str,
    drained: threading.Event,
) -> Shard:
    """`drained` is set once the merge is free for the next shard."""

    def blocks() -> Iterator[pa.RecordBatch]:
        counts = (min(plan.block_rows, plan.rows - first) for first in range(0, plan.rows, plan.block_rows))
        for rows in final_encoder.with_large_values(map(merge.take, counts)):
            yield rows.select(schema.names)
        drained.set()

    split, bucket = split_and_bucket(plan.group)
    try:
        shard = write_shard(
            context.shard_store,
            blocks(),
            schema=schema,
            split=context.splits[split],
            bucket=bucket,
            number=plan.number,
            rows=plan.rows,
            block_rows=plan.block_rows,
            buffer_bytes=min(context.task_bytes // 32, _MAX_BUFFER_BYTES),
            ragged=[field.name for field in schema if is_ragged(field.type)],
        )
    except BaseException:
        if not drained.is_set():
            # The merge is now somewhere within this shard, and no later one may take its rows.
            merge.close()
        raise
    finally:
        drained.set()
    return checkpoints.save(context, name, Shard, shard)
