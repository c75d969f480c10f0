"""Merge runs until one task can hold a page of each, to keep requests large and their number linear in the data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import numpy as np

from etl.shuffle.context import RunTasks, TaskContext
from etl.shuffle.merge import Finish, Merge, RowRange, merging_bytes
from etl.shuffle.runs import SPAN, Run, discard, page_bytes, write_sorted

MAX_RUNS = 256
# A task reads a page of every run before its first row, so it should write many more pages than that: this many for
# each run, or the minimum if workers would otherwise be idle.
_PAGES_PER_RUN, _MIN_PAGES_PER_RUN = 32, 4
_MIN_PAGES = 256
# A task is sent whole runs, unless they have more files than this each.
_FEW_FILES = 4
# Id maps in the page cache are read at random, so they must not be without limit: one byte in this many counts.
_MAPPED = 16

MakeFinish = Callable[[list[Run]], Finish]


def premerge(
    context: TaskContext,
    runs: list[Run],
    run_tasks: RunTasks,
    *,
    workers: int,
    share: float = 0.85,
    max_runs: int = MAX_RUNS,
    make_finish: MakeFinish | None = None,
    maps_are_shared: bool = False,
) -> list[Run]:
    """Return the same rows in runs that one task can merge in `share` of its memory, and discard the runs replaced.

    Each task calls `make_finish` with its runs, and passes their pages through the result. `maps_are_shared`
    says that the id maps stay in the page cache, so that only a part of their size counts against that memory.
    """
    room_bytes = int(share * context.task_bytes) - context.ahead_bytes
    while True:
        map_bytes = [4 * int(run.map_sizes.sum()) // (_MAPPED if maps_are_shared else 1) for run in runs]
        held_bytes = [max(map(merging_bytes, run.files)) for run in runs]
        groups = [runs[span.start : span.stop] for span in plan_merges(map_bytes, held_bytes, room_bytes, max_runs)]
        if len(groups) == 1:
            return runs
        runs = merge_groups(context, groups, run_tasks, workers=workers, make_finish=make_finish)


def merge_groups(
    context: TaskContext,
    groups: Sequence[list[Run]],
    run_tasks: RunTasks,
    *,
    workers: int,
    make_finish: MakeFinish | None = None,
) -> list[Run]:
    """Make one run of each group, which a task must be able to merge, and discard the runs replaced."""
    replaced = [run for group in groups if len(group) > 1 for run in group]
    worker_pages = _loaded_bytes(replaced) // page_bytes(context) // workers
    plan = [(group, _row_ranges(context, group, worker_pages) if len(group) > 1 else []) for group in groups]
    tasks = [partial(_merge, context, *own, make_finish) for group, ranges in plan for own in _narrowed(group, ranges)]
    merged = iter(run_tasks("merge runs", tasks))
    discard(context, replaced)
    return [Run.joined(list(islice(merged, len(ranges)))) if ranges else group[0] for group, ranges in plan]


def plan_merges(map_bytes: list[int], held_bytes: list[int], room_bytes: int, max_runs: int = MAX_RUNS) -> list[range]:
    """Group consecutive runs, merging only as many as it takes for one task to hold the rest. One group: merge none.

    A run needs its `map_bytes` and `held_bytes`. A merged run has no id maps, and holds as much as its largest input.
    """
    needs = [maps + held for maps, held in zip(map_bytes, held_bytes, strict=True)]
    count = len(needs)
    runs_left, bytes_left = count, sum(needs)
    # With as many groups as each has runs, neither level makes more requests than it must.
    fan_in = min(max_runs, math.isqrt(count) + 1)
    groups, start = list[range](), 0

    def left_after(stop: int) -> tuple[int, int]:
        return runs_left - (stop - start - 1), bytes_left - sum(needs[start:stop]) + max(held_bytes[start:stop])

    def too_much(runs: int, size_bytes: int) -> bool:
        return runs > max_runs or size_bytes > room_bytes

    while start < count and too_much(runs_left, bytes_left):
        stop, end = min(start + 2, count), min(start + fan_in, count)
        while stop < end and too_much(*left_after(stop)) and sum(needs[start : stop + 1]) <= room_bytes:
            stop += 1
        groups.append(range(start, stop))
        runs_left, bytes_left = left_after(stop)
        start = stop
    return [*groups, *(range(n, n + 1) for n in range(start, count))] if groups else [range(count)]


def _loaded_bytes(runs: Sequence[Run]) -> int:
    return sum(file.loaded_bytes for run in runs for file in run.files)


def _row_ranges(context: TaskContext, runs: Sequence[Run], worker_pages: int) -> list[RowRange]:
    rows = sum(run.total_rows for run in runs)
    pages = min(_PAGES_PER_RUN * len(runs), max(worker_pages, _MIN_PAGES_PER_RUN * len(runs)))
    step = max(1, max(_MIN_PAGES, pages) * page_bytes(context) * rows // _loaded_bytes(runs))
    return [RowRange(start, min(step, rows - start)) for start in range(0, rows, step)]


def _narrowed(runs: list[Run], ranges: list[RowRange]) -> Iterator[tuple[list[Run], RowRange]]:
    """For each range: the runs with only the files that it needs, and the range counted among those."""
    files = [(number, file) for number, run in enumerate(runs) for file in run.files]
    spans = np.array([(file.rows, file.first, file.last) for _, file in files], SPAN)
    for rows in ranges:
        if len(files) <= _FEW_FILES * len(runs):
            yield runs, rows
            continue
        chosen, rows = rows.select(spans)
        by_run = groupby((files[place] for place in np.sort(chosen)), lambda pair: pair[0])
        yield [replace(runs[number], files=tuple(file for _, file in own)) for number, own in by_run], rows


def _merge(context: TaskContext, runs: list[Run], wanted: RowRange, make_finish: MakeFinish | None) -> Run:
    merge = Merge(context, runs, wanted, make_finish(runs) if make_finish else None)
    return write_sorted(context, merge.pages(wanted.rows))
