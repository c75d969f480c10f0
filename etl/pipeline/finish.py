"""The finish stage: merge the runs in key order, apply the fitted state, and write even shards."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import pyarrow as pa

from etl.pipeline import memos
from etl.pipeline.accounts import Books
from etl.pipeline.cluster import Cluster
from etl.pipeline.finisher import Finisher
from etl.pipeline.fit import Fit
from etl.pipeline.job import Job
from etl.pipeline.keys import split_and_bucket
from etl.pipeline.layout import Layout
from etl.pipeline.maps import with_maps
from etl.pipeline.merge import Merge
from etl.pipeline.pack import MERGING_SHARE, pack
from etl.pipeline.reporting import report
from etl.pipeline.restage import narrow, regroup
from etl.pipeline.runs import Run, discard, total
from etl.pipeline.sizes import fixed_bytes
from etl.progress import Progress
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
    job: Job, fit: Fit, layout: Layout, runs: list[Run], name: str, cluster: Cluster, progress: Progress
) -> tuple[list[Shard], Books, set[str]]:
    """The shards, the rows that were rejected only after the fit, and the columns with nulls.

    `name` stands for all that the shards depend on.
    """
    runs, books = regroup(job, fit, with_maps(job, fit.vocabularies, runs, cluster, progress), cluster, progress)
    if layout.packing and runs:
        runs = narrow(job, fit, runs, cluster, progress, MERGING_SHARE)
        runs = pack(job, fit, runs, layout.packing.columns, cluster, progress)
    runs = narrow(job, fit, runs, cluster, progress)
    lots = _lots(list(_cuts(job, runs, layout.schema)), cluster.budget.workers)
    tasks = [partial(_write_shards, job, fit, runs, layout.schema, name, lot) for lot in lots]
    results = cluster.run("finish", tasks, progress, [sum(cut.rows for cut in lot) for lot in lots], "rows")
    discard(job, runs)
    done = [own for result in results for own in result]
    return [own.shard for own in done], books, set[str]().union(*(own.with_nulls for own in done))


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
    count = workers * max(1, -(-size_bytes // (workers * _MOST_TASK_BYTES)))
    places, before = [], 0
    for cut in cuts:
        places.append((before + cut.size_bytes // 2) * count // max(size_bytes, 1))
        before += cut.size_bytes
    return [[cut for _, cut in lot] for _, lot in groupby(zip(places, cuts, strict=True), lambda pair: pair[0])]


def _write_shards(job: Job, fit: Fit, runs: list[Run], schema: pa.Schema, name: str, cuts: list[_Cut]) -> list[_Done]:
    names = {cut: f"shard-{name}-{cut.group}-{cut.number}" for cut in cuts}
    done = {cut: memos.recall(job, names[cut], _Done) if job.resumed else None for cut in cuts}
    report(sum(cut.rows for cut in cuts if done[cut]))
    finisher = None if all(done.values()) else Finisher(job, fit, runs)
    # While one shard is being uploaded, the next is gathered.
    written: dict[_Cut, Future[_Done]] = {}
    with ThreadPoolExecutor(3) as pool:
        for stretch in (list(own) for known, own in groupby(cuts, lambda cut: bool(done[cut])) if not known):
            assert finisher is not None
            merge = Merge(job, runs, stretch[0].start, sum(cut.rows for cut in stretch), finisher)
            for cut in stretch:
                drained = threading.Event()
                written[cut] = pool.submit(_write_shard, job, merge, schema, cut, names[cut], drained)
                drained.wait()
                for earlier in list(written.values())[-3:]:
                    if earlier.done():
                        earlier.result()
                report(cut.rows)
    return [done[cut] or written[cut].result() for cut in cuts]


def _write_shard(job: Job, merge: Merge, schema: pa.Schema, cut: _Cut, name: str, drained: threading.Event) -> _Done:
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
            job.shelf,
            blocks(),
            schema=schema,
            split=job.splits[split],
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
    job.shelf.write_out(shard.path)
    return memos.note(job, name, _Done, _Done(shard, with_nulls))
