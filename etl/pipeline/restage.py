"""Further passes over the staged rows, for when the runs cannot go straight into shards.

`regroup` settles what only the fit can: a row's bucket, and whether its label is known. `narrow` merges runs until
one task can hold a piece of each, so that requests stay large and their number linear in the data.
"""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa

from etl.pipeline.accounts import Bookkeeper, Books, total_books
from etl.pipeline.buckets import bucket_of
from etl.pipeline.cluster import Cluster
from etl.pipeline.finisher import Finisher
from etl.pipeline.fit import Fit
from etl.pipeline.job import Job
from etl.pipeline.keys import with_buckets
from etl.pipeline.merge import Merge, merging_bytes, read_pieces
from etl.pipeline.pieces import piece_from_bytes
from etl.pipeline.reporting import report
from etl.pipeline.runs import ORDER, ORIGIN, Run, Stager, discard, piece_bytes, write_sorted
from etl.progress import Progress
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.codecs import lengths_of
from etl.storage.records import get, load_json
from etl.vocabulary.ids import refused_rows
from etl.vocabulary.rule import REFUSED

_MOST_RUNS = 256
# A merging task reads a piece of every run before its first row, so it should write many more than that: this many a
# run, or the fewer if workers would otherwise stand idle.
_PIECES_A_RUN, _FEWEST_PIECES_A_RUN = 32, 4
_LEAST_PIECES = 256


def regroup(job: Job, fit: Fit, runs: list[Run], cluster: Cluster, progress: Progress) -> tuple[list[Run], Books]:
    """The runs with every row in its final group, and the rows rejected on the way."""
    chosen = [run for run in runs if (fit.buckets and fit.buckets.edges) or (run.maps and run.maps.refusing)]
    tasks = [partial(_regroup, job, fit, run) for run in chosen]
    results = cluster.run("finish: regroup", tasks, progress, [run.total_rows for run in chosen], "rows")
    replaced = {run.files[0].path: new for run, (new, _) in zip(chosen, results, strict=True)}
    regrouped = [new for run in runs for new in replaced.get(run.files[0].path, [run])]
    return regrouped, total_books([books for _, books in results])


def narrow(job: Job, fit: Fit, runs: list[Run], cluster: Cluster, progress: Progress, share: float = 0.85) -> list[Run]:
    """Runs that a task can merge in this share of its memory."""
    while len(lots := _lots(job, runs, share)) > 1:
        due = [run for lot in lots if lot[1:] for run in lot]
        pieces = _size_bytes(due) // piece_bytes(job) // cluster.budget.workers
        stretches = [
            (number, *stretch) for number, lot in enumerate(lots) if lot[1:] for stretch in _stretches(job, lot, pieces)
        ]
        tasks = [partial(_merge, job, fit, lots[number], start, count) for number, start, count in stretches]
        merged = cluster.run("finish: merge runs", tasks, progress, [count for _, _, count in stretches], "rows")
        parts: list[list[Run]] = [[] for _ in lots]
        for (number, _, _), run in zip(stretches, merged, strict=True):
            parts[number].append(run)
        discard(job, due)
        runs = [Run.joined(own) if own else lot[0] for lot, own in zip(lots, parts, strict=True)]
    return runs


def _lots(job: Job, runs: list[Run], share: float) -> list[list[Run]]:
    """A merged run has no maps."""
    maps = [4 * int(run.map_sizes.sum()) for run in runs]
    pieces = [max(map(merging_bytes, run.files)) for run in runs]
    room_bytes = int(share * job.task_bytes) - job.ahead_bytes
    return [runs[lot.start : lot.stop] for lot in merge_lots(maps, pieces, room_bytes)]


def merge_lots(map_bytes: list[int], held_bytes: list[int], room_bytes: int) -> list[range]:
    """Consecutive runs for a task each. Only as many are merged as it takes for one task to hold all that are left."""
    needs = [maps + held for maps, held in zip(map_bytes, held_bytes, strict=True)]
    count = len(needs)
    runs_left, bytes_left = count, sum(needs)
    # With as many lots as each has runs, neither level has more requests to make than it must.
    most = min(_MOST_RUNS, math.isqrt(count) + 1)
    lots, start = list[range](), 0

    def left_after(stop: int) -> tuple[int, int]:
        return runs_left - (stop - start - 1), bytes_left - sum(needs[start:stop]) + max(held_bytes[start:stop])

    def too_much(runs: int, size_bytes: int) -> bool:
        return runs > _MOST_RUNS or size_bytes > room_bytes

    while start < count and too_much(runs_left, bytes_left):
        stop, end = min(start + 2, count), min(start + most, count)
        while stop < end and too_much(*left_after(stop)) and sum(needs[start : stop + 1]) <= room_bytes:
            stop += 1
        lots.append(range(start, stop))
        runs_left, bytes_left = left_after(stop)
        start = stop
    return [*lots, *(range(n, n + 1) for n in range(start, count))] if lots else [range(count)]


def _size_bytes(runs: Sequence[Run]) -> int:
    return sum(file.loaded_bytes for run in runs for file in run.files)


def _stretches(job: Job, runs: Sequence[Run], pieces_a_worker: int) -> list[tuple[int, int]]:
    rows = sum(run.total_rows for run in runs)
    pieces = min(_PIECES_A_RUN * len(runs), max(pieces_a_worker, _FEWEST_PIECES_A_RUN * len(runs)))
    step = max(1, max(_LEAST_PIECES, pieces) * piece_bytes(job) * rows // _size_bytes(runs))
    return [(start, min(step, rows - start)) for start in range(0, rows, step)]


def _merge(job: Job, fit: Fit, runs: list[Run], start: int, count: int) -> Run:
    merge = Merge(job, runs, start, count, Finisher(job, fit, runs))
    return write_sorted(job, merge.pieces(count))


def _regroup(job: Job, fit: Fit, run: Run) -> tuple[list[Run], Books]:
    inputs = job.inputs
    assert inputs is not None
    files = cache(lambda: load_json(get(job.kept, inputs), inputs.path))
    bookkeeper = Bookkeeper(job, lambda number: files()[number]["uri"])
    finisher, stager = Finisher(job, fit, [run]), Stager(job, share=0.9)
    [file] = run.files
    runs = []
    pieces = file.pieces(job.staging)
    for piece, data in zip(pieces, read_pieces(job, [file.path] * len(pieces), pieces), strict=True):
        arrays = finisher.with_final_ids(run, piece_from_bytes(data, run.schema))
        if run.maps and run.maps.refusing:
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
