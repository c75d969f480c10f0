"""Further passes over the staged rows, for when the runs cannot go straight into shards.

`regroup` settles what only the fit can: a row's bucket, and whether its label is known. `narrow` merges runs until
one task can hold a page of each, so that requests stay large and their number linear in the data.
"""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa

from etl.accounting import RowAudit, RowAuditor, total_audit
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.encode import FinalEncoder
from etl.pipeline.fit.buckets import bucket_of
from etl.pipeline.fit.fit import Fit
from etl.progress import Progress
from etl.shuffle.codec import page_from_bytes
from etl.shuffle.keys import with_buckets
from etl.shuffle.merge import Merge, merging_bytes, read_pages
from etl.shuffle.runs import ORDER, ORIGIN, Run, RunWriter, discard, page_bytes, write_sorted
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.codecs import lengths_of
from etl.storage.records import get, load_json
from etl.vocabulary.ids import refused_rows
from etl.vocabulary.rule import REFUSED

_MOST_RUNS = 256
# A merging task reads a page of every run before its first row, so it should write many more than that: this many a
# run, or the fewer if workers would otherwise stand idle.
_PAGES_A_RUN, _FEWEST_PAGES_A_RUN = 32, 4
_LEAST_PAGES = 256


def assign_buckets(
    context: BuildContext, fit: Fit, runs: list[Run], executor: Executor, progress: Progress
) -> tuple[list[Run], RowAudit]:
    """The runs with every row in its final group, and the rows rejected on the way."""
    chosen = [run for run in runs if (fit.buckets and fit.buckets.edges) or (run.maps and run.maps.refusing)]
    tasks = [partial(_regroup, context, fit, run) for run in chosen]
    results = executor.run("finish: regroup", tasks, progress, [run.total_rows for run in chosen], "rows")
    replaced = {run.files[0].path: new for run, (new, _) in zip(chosen, results, strict=True)}
    regrouped = [new for run in runs for new in replaced.get(run.files[0].path, [run])]
    return regrouped, total_audit([audit for _, audit in results])


def premerge(
    context: BuildContext, fit: Fit, runs: list[Run], executor: Executor, progress: Progress, share: float = 0.85
) -> list[Run]:
    """Runs that a task can merge in this share of its memory."""
    while len(lots := _lots(context, runs, share)) > 1:
        due = [run for lot in lots if lot[1:] for run in lot]
        pages = _size_bytes(due) // page_bytes(context) // executor.budget.workers
        stretches = [
            (number, *stretch)
            for number, lot in enumerate(lots)
            if lot[1:]
            for stretch in _stretches(context, lot, pages)
        ]
        tasks = [partial(_merge, context, fit, lots[number], start, count) for number, start, count in stretches]
        merged = executor.run("finish: merge runs", tasks, progress, [count for _, _, count in stretches], "rows")
        parts: list[list[Run]] = [[] for _ in lots]
        for (number, _, _), run in zip(stretches, merged, strict=True):
            parts[number].append(run)
        discard(context, due)
        runs = [Run.joined(own) if own else lot[0] for lot, own in zip(lots, parts, strict=True)]
    return runs


def _lots(context: BuildContext, runs: list[Run], share: float) -> list[list[Run]]:
    """A merged run has no maps."""
    maps = [4 * int(run.map_sizes.sum()) for run in runs]
    pages = [max(map(merging_bytes, run.files)) for run in runs]
    room_bytes = int(share * context.task_bytes) - context.ahead_bytes
    return [runs[lot.start : lot.stop] for lot in merge_lots(maps, pages, room_bytes)]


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


def _stretches(context: BuildContext, runs: Sequence[Run], pages_a_worker: int) -> list[tuple[int, int]]:
    rows = sum(run.total_rows for run in runs)
    pages = min(_PAGES_A_RUN * len(runs), max(pages_a_worker, _FEWEST_PAGES_A_RUN * len(runs)))
    step = max(1, max(_LEAST_PAGES, pages) * page_bytes(context) * rows // _size_bytes(runs))
    return [(start, min(step, rows - start)) for start in range(0, rows, step)]


def _merge(context: BuildContext, fit: Fit, runs: list[Run], start: int, count: int) -> Run:
    merge = Merge(context, runs, start, count, FinalEncoder(context, fit, runs))
    return write_sorted(context, merge.pages(count))


def _regroup(context: BuildContext, fit: Fit, run: Run) -> tuple[list[Run], RowAudit]:
    inputs = context.inputs
    assert inputs is not None
    files = cache(lambda: load_json(get(context.dataset_store, inputs), inputs.path))
    auditor = RowAuditor(context.pending, context.format, lambda number: files()[number]["uri"])
    final_encoder, stager = FinalEncoder(context, fit, [run]), RunWriter(context, share=0.9)
    [file] = run.files
    runs = []
    pages = file.pages(context.staging)
    for page, data in zip(pages, read_pages(context, [file.path] * len(pages), pages), strict=True):
        arrays = final_encoder.with_final_ids(run, page_from_bytes(data, run.schema))
        if run.maps and run.maps.refusing:
            arrays = _without_refused(context, arrays, auditor)
        rows = final_encoder.finished(arrays)
        if fit.buckets:
            buckets = bucket_of(lengths_of(rows.column(fit.buckets.column)), fit.buckets.edges)
            words = with_buckets(to_numpy(rows.column(ORDER)), buckets)
            rows = rows.set_column(rows.schema.get_field_index(ORDER), ORDER, to_arrow(words))
        stager.add(rows)
        report(int(page["rows"]))
        if stager.is_full():
            runs.append(stager.flush())
    return [*runs, stager.flush()] if stager else runs, auditor.close()


def _without_refused(context: BuildContext, arrays: dict[str, pa.Array], auditor: RowAuditor) -> dict[str, pa.Array]:
    origins = to_numpy(arrays[ORIGIN])
    kept = np.ones(len(origins), np.bool_)
    for encoder in context.encoders:
        for number, rule in enumerate(encoder.vocabularies):
            rows = refused_rows(arrays[encoder.name], number) if rule.unknown_id == REFUSED else np.zeros(0, np.int64)
            if len(rows := rows[kept[rows]]):
                kept[rows] = False
                auditor.reject(origins[rows], rule.refusal, f"no training row has this value of `{rule.name}`")
    return {name: array.filter(to_arrow(kept)) for name, array in arrays.items()}
