"""Further passes over the staged rows, for when the runs cannot go straight into shards.

`regroup` settles what only the fit can: a row's bucket, and whether its label is known. `narrow` merges runs until
one task can hold a piece of each, so that requests stay large and their number linear in the data.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa

from etl.pipeline.accounts import Bookkeeper, Books, total_books
from etl.pipeline.buckets import bucket_of
from etl.pipeline.cluster import Cluster, report
from etl.pipeline.finisher import Finisher
from etl.pipeline.fit import Fit
from etl.pipeline.job import Job
from etl.pipeline.keys import with_buckets
from etl.pipeline.merge import Merge, read_piece
from etl.pipeline.runs import ORDER, ORIGIN, Run, Stager, piece_bytes, write_sorted
from etl.progress import Progress
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.codecs import lengths_of
from etl.storage.records import get, load_json
from etl.vocabulary.ids import refused_rows
from etl.vocabulary.rule import REFUSED

_MOST_RUNS = 256
# A merging task reads a piece of every run before its first row, so it should write many more than that.
_PIECES_A_RUN = 32
_LEAST_PIECES = 256


def regroup(job: Job, fit: Fit, runs: list[Run], cluster: Cluster, progress: Progress) -> tuple[list[Run], Books]:
    """The runs with every row in its final group, and the rows rejected on the way."""
    chosen = [run for run in runs if (fit.buckets and fit.buckets.edges) or run.number in fit.maps.refusing]
    tasks = [partial(_regroup, job, fit, run) for run in chosen]
    results = cluster.run("finish: regroup", tasks, progress, [run.total_rows for run in chosen], "rows")
    replaced = {run.number: new for run, (new, _) in zip(chosen, results, strict=True)}
    return [new for run in runs for new in replaced.get(run.number, [run])], total_books(
        [books for _, books in results]
    )


def narrow(job: Job, fit: Fit, runs: list[Run], cluster: Cluster, progress: Progress) -> list[Run]:
    while len(lots := _lots(job, fit, runs)) > 1:
        stretches = [
            (number, *stretch) for number, lot in enumerate(lots) if lot[1:] for stretch in _stretches(job, lot)
        ]
        tasks = [partial(_merge, job, fit, lots[number], start, count) for number, start, count in stretches]
        results = cluster.run("finish: merge runs", tasks, progress, [count for _, _, count in stretches], "rows")
        parts: list[list[Run]] = [[] for _ in lots]
        for (number, _, _), run in zip(stretches, results, strict=True):
            parts[number].append(run)
        for file in (file for lot in lots if lot[1:] for run in lot for file in run.files):
            job.staging.remove(file.path)
        runs = [Run.joined(own) if own else lot[0] for lot, own in zip(lots, parts, strict=True)]
    return runs


def _lots(job: Job, fit: Fit, runs: list[Run]) -> list[list[Run]]:
    """Consecutive runs that one task can merge. It holds each one's maps, and up to a few of its pieces."""
    lots: list[list[Run]] = [[]]
    used_bytes = 0
    for run in runs:
        needed = fit.maps.size_bytes(run) + 2 * max(file.largest_piece_bytes for file in run.files)
        if len(lots[-1]) >= 2 and (used_bytes + needed > 0.7 * job.task_bytes or len(lots[-1]) == _MOST_RUNS):
            lots.append([])
            used_bytes = 0
        lots[-1].append(run)
        used_bytes += needed
    return lots


def _row_bytes(runs: Sequence[Run]) -> float:
    return sum(file.index_offset for run in runs for file in run.files) / sum(run.total_rows for run in runs)


def _stretches(job: Job, runs: Sequence[Run]) -> list[tuple[int, int]]:
    rows = sum(run.total_rows for run in runs)
    step = max(1, int(max(_LEAST_PIECES, _PIECES_A_RUN * len(runs)) * piece_bytes(job) / _row_bytes(runs)))
    return [(start, min(step, rows - start)) for start in range(0, rows, step)]


def _merge(job: Job, fit: Fit, runs: list[Run], start: int, count: int) -> Run:
    merge = Merge(job, runs, start, Finisher(job, fit, runs))
    return write_sorted(job, merge.pieces(count))


def _regroup(job: Job, fit: Fit, run: Run) -> tuple[list[Run], Books]:
    files = cache(lambda: load_json(get(job.kept, job.inputs), job.inputs.path))
    bookkeeper = Bookkeeper(job, lambda number: files()[number]["uri"])
    finisher, stager = Finisher(job, fit, [run]), Stager(job, share=0.9)
    [file] = run.files
    runs = []
    for piece in file.pieces(job.staging):
        arrays = finisher.with_final_ids(run, read_piece(job, run, file.path, piece))
        if run.number in fit.maps.refusing:
            arrays = _without_refused(job, arrays, bookkeeper)
        rows = finisher.finished(arrays)
        if fit.buckets:
            buckets = bucket_of(lengths_of(rows.column(fit.buckets.column)), fit.buckets.edges)
            words = with_buckets(to_numpy(rows.column(ORDER)), buckets)
            rows = rows.set_column(rows.schema.get_field_index(ORDER), ORDER, to_arrow(words))
        stager.add(rows)
        report(int(piece["rows"]))
        if stager.is_full():
            runs.append(stager.flush())
    return [*runs, stager.flush()] if stager else runs, bookkeeper.close()


def _without_refused(job: Job, arrays: dict[str, pa.Array], bookkeeper: Bookkeeper) -> dict[str, pa.Array]:
    origins = to_numpy(arrays[ORIGIN])
    kept = np.ones(len(origins), np.bool_)
    for encoder in job.encoders:
        for number, rule in enumerate(encoder.vocabularies):
            rows = refused_rows(arrays[encoder.name], number) if rule.unknown_id == REFUSED else np.zeros(0, np.int64)
            if len(rows := rows[kept[rows]]):
                kept[rows] = False
                bookkeeper.reject(origins[rows], rule.refusal, f"no training row has this value of `{rule.name}`")
    return {name: array.filter(to_arrow(kept)) for name, array in arrays.items()}
