"""The finish stage: merge the runs in key order, apply the fitted state, and write even shards."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import pyarrow as pa

from etl.pipeline.accounts import Books
from etl.pipeline.cluster import Cluster, report
from etl.pipeline.finisher import Finisher
from etl.pipeline.fit import Fit
from etl.pipeline.job import Job
from etl.pipeline.keys import split_and_bucket
from etl.pipeline.merge import Merge
from etl.pipeline.pack import pack, packed_columns
from etl.pipeline.restage import narrow, regroup
from etl.pipeline.runs import Run, total
from etl.pipeline.sizes import fixed_bytes
from etl.progress import Progress
from etl.storage.arrays import holds_nulls
from etl.storage.codecs import is_ragged
from etl.storage.columns import Column, allowing_nulls
from etl.storage.manifest import Packing, Shard
from etl.storage.shard import write_shard

# A task reads the id maps and a piece of every run before its first row, so tasks are few and long.
_TASKS_A_WORKER = 1
_MOST_TASK_BYTES = 4 << 30


@dataclass(frozen=True)
class Finished:
    schema: pa.Schema
    columns: tuple[Column, ...]
    shards: list[Shard]
    books: Books
    """The rows that were rejected only after the fit."""
    packing: Packing | None = None


@dataclass(frozen=True)
class _Cut:
    """The rows of one shard: `rows` of them, from row `start` of the whole merged sequence."""

    group: int
    number: int
    start: int
    rows: int
    block_rows: int
    size_bytes: int


def finish(job: Job, fit: Fit, runs: list[Run], cluster: Cluster, progress: Progress) -> Finished:
    [(schema, columns)] = cluster.run("finish: columns", [partial(_stored_columns, job, fit, runs[0])], Progress())
    runs, books = regroup(job, fit, runs, cluster, progress)
    runs = narrow(job, fit, runs, cluster, progress)
    packing = None
    if job.spec.pack:
        packing = Packing(column=job.spec.pack.feature, length=job.spec.pack.length, columns=columns)
        runs = narrow(job, fit, pack(job, fit, runs, columns, cluster, progress), cluster, progress)
        schema, columns = packed_columns(job, schema, columns)
    lots = _lots(list(_cuts(job, runs, schema)), cluster.budget.workers)
    tasks = [partial(_write_shards, job, fit, runs, schema, lot) for lot in lots]
    results = cluster.run("finish", tasks, progress, [sum(cut.rows for cut in lot) for lot in lots], "rows")
    with_nulls = {name for _, names in results for name in names}
    columns = tuple(allowing_nulls(column) if column.name in with_nulls else column for column in columns)
    return Finished(schema, columns, [shard for shards, _ in results for shard in shards], books, packing)


def _stored_columns(job: Job, fit: Fit, run: Run) -> tuple[pa.Schema, tuple[Column, ...]]:
    fields, columns = [], []
    for encoder in job.encoders:
        fitted = fit.features[encoder.name].fitted
        for name, values in encoder.finish(pa.nulls(0, run.schema.field(encoder.name).type), fitted).items():
            fields.append(pa.field(name, values.type))
            columns.append(encoder.describe(fields[-1], fitted))
    return pa.schema(fields), tuple(_giving_way(column, job) for column in columns)


def _giving_way(column: Column, job: Job) -> Column:
    """A feature keeps its name, as a classifier's `labels` must, and an entry of that name is not derived."""
    keys = column.keys and {kind: key for kind, key in column.keys.items() if key not in job.features}
    return column.model_copy(update={"keys": keys})


def _cuts(job: Job, runs: list[Run], schema: pa.Schema) -> Iterator[_Cut]:
    """The shards of a group differ by at most one row. Nothing here depends on how the rows were staged."""
    variable, start = total(run.variable_bytes for run in runs), 0
    for group, rows in sorted(total(run.rows for run in runs).items()):
        size_bytes = max(1, rows * fixed_bytes(schema.types) + variable[group])
        count = min(rows, -(-size_bytes // job.spec.shard_size))
        block_rows = max(1, min(job.spec.block_size, job.spec.shard_size) * rows // size_bytes)
        for number in range(count):
            own = rows // count + (number < rows % count)
            yield _Cut(group, number, start, own, block_rows, size_bytes // count)
            start += own


def _lots(cuts: list[_Cut], workers: int) -> list[list[_Cut]]:
    """Consecutive shards for each task, about equal in bytes."""
    size_bytes = sum(cut.size_bytes for cut in cuts)
    count = workers * max(_TASKS_A_WORKER, -(-size_bytes // (workers * _MOST_TASK_BYTES)))
    places, before = [], 0
    for cut in cuts:
        places.append((before + cut.size_bytes // 2) * count // max(size_bytes, 1))
        before += cut.size_bytes
    return [[cut for _, cut in lot] for _, lot in groupby(zip(places, cuts, strict=True), lambda pair: pair[0])]


def _write_shards(
    job: Job, fit: Fit, runs: list[Run], schema: pa.Schema, cuts: list[_Cut]
) -> tuple[list[Shard], set[str]]:
    """The shards, and the columns in which they hold nulls."""
    merge = Merge(job, runs, cuts[0].start, Finisher(job, fit, runs))
    lists = [field.name for field in schema if is_ragged(field.type)]
    with_nulls: set[str] = set()

    def blocks(cut: _Cut, drained: threading.Event) -> Iterator[pa.RecordBatch]:
        for first in range(0, cut.rows, cut.block_rows):
            block = merge.take(min(cut.block_rows, cut.rows - first)).select(schema.names)
            with_nulls.update(name for name in schema.names if holds_nulls(block.column(name)))
            yield block
        drained.set()

    # While one shard is being synced or uploaded, the next is gathered.
    written: list[Future[Shard]] = []
    with ThreadPoolExecutor(2) as pool:
        for cut in cuts:
            drained = threading.Event()
            split, bucket = split_and_bucket(cut.group)
            place = {"split": job.splits[split], "bucket": bucket, "number": cut.number}
            sizes = {"durable": False, "rows": cut.rows, "block_rows": cut.block_rows}
            written.append(
                pool.submit(write_shard, job.store, blocks(cut, drained), schema=schema, ragged=lists, **place, **sizes)  # type: ignore[arg-type]
            )
            written[-1].add_done_callback(lambda _, drained=drained: drained.set())  # type: ignore[misc]
            drained.wait()
            for shard in written[-3:]:
                if shard.done():
                    shard.result()
            report(cut.rows)
    return [shard.result() for shard in written], with_nulls
