"""Run the joins of a build's new segments, up to the point where any task can add their columns to a unit's rows.

The tables are staged by key. For each key of the source, either its tables are small and every task loads them, or
the source's keys are staged too, each partition is joined, and the results are sorted back into the source's order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa

from etl.joins.keys import canonical_keys
from etl.joins.links import KEY, PLACE, TIME, Link, TableKey
from etl.joins.options import SOURCE
from etl.joins.tables import kept_rows
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.joins.attach import FileNumbers, Joined, JoinStep, broadcast_index
from etl.pipeline.joins.partition import join_partition, results_share
from etl.pipeline.joins.plan import Broadcasts, JoinPlan, link_groups, waits_for_joins
from etl.pipeline.joins.results import check_time_units, stored_joins
from etl.pipeline.joins.tables import WRITER_SHARE, KeyWriter, StagedTable, TableReading, readable
from etl.pipeline.joins.views import find_views
from etl.pipeline.joins.visible import JoinRecord, View, has_joined_history, layout_of, scope_of
from etl.pipeline.joins.work import CHUNK_BYTES, JoinWork
from etl.pipeline.task_sizes import in_tasks
from etl.progress import Progress
from etl.shuffle.keys import KEY_BITS
from etl.shuffle.merge import WordRange
from etl.shuffle.premerge import merge_groups, premerge
from etl.shuffle.runs import BYTES, ORDER, Run, discard, page_bytes, within
from etl.shuffle.sizes import fixed_bytes
from etl.sources.listing import SourceFile
from etl.sources.units import Unit, unshared
from etl.storage.arrays import to_arrow, validity
from etl.storage.records import get_record

_PARTITION_BYTES, _SMALLEST_PARTITION_BYTES = 64 << 20, 8 << 20
# A partition reads a page of every run in part, so it should read this many in full.
_PAGES_PER_RUN = 6
# A merge reads and writes all results once more, which costs less than reading this many times their size in vain.
_MOST_WASTE = 4

Segments = Sequence[tuple[list[SourceFile], list[Unit]]]


@dataclass(frozen=True)
class _Staged:
    steps: list[JoinStep]
    results: list[Run]
    """The runs that `steps` refer to. Listing them here makes a rerun check their files."""
    record: JoinRecord
    row_bytes: int
    """About how large a row's joined columns are, by their values alone."""
    held_bytes: int
    """The memory that a task needs in order to add the joined columns."""


def with_joins(
    plan: JoinPlan | None, context: BuildContext, segments: Segments, executor: Executor, progress: Progress
) -> BuildContext:
    """Run the joins, and return a context in which the segments' rows get their joined columns.

    The files that its `joined.stored` names are pending. Pass that context in again to join further segments.
    """
    if plan is None or not segments:
        return context
    if context.joined and context.joined.stored:
        plan = replace(plan, earlier=get_record(context.dataset_store, context.joined.stored.record, JoinRecord))
    segments = [(files, unshared(units)) for files, units in segments]
    # A stream empties the build's own folder after each commit, and joining further segments shares no checkpoint.
    folder = f"{context.folder}/joins/{checkpoints.digest([checkpoints.units_digest(units) for _, units in segments])}"
    task_bytes = executor.budget.task_bytes - context.index_bytes
    own = replace(context, folder=folder, rows=0, joined=None, task_bytes=task_bytes)
    # A rerun looks for checkpoints only if the build's folder has one.
    checkpoints.save(context, "joins", bool, True)
    work = JoinWork(own, plan.definitions)
    runner = _Runner(plan, work, segments, executor, progress)
    staged = work.checkpointed("joins", _Staged, runner.stage)
    stored, pending = stored_joins(staged.record, context.pending), set(own.pending.files())
    for ref in (ref for ref in stored.files() if ref.path in pending):
        context.pending.write(ref.path, own.pending.read(ref.path), durable=False)
    chunk_bytes = min(CHUNK_BYTES, *(encoder.needs.chunk_bytes for encoder in context.encoders))
    chunk_rows = max(1, chunk_bytes // staged.row_bytes)
    joined = replace(runner.joined, steps=tuple(staged.steps), chunk_rows=chunk_rows, stored=stored)
    return replace(context, joined=joined, task_bytes=max(own.task_bytes - staged.held_bytes, own.task_bytes // 2))


class _Runner:
    def __init__(self, plan: JoinPlan, work: JoinWork, segments: Segments, executor: Executor, progress: Progress):
        self._plan, self._work, self._segments = plan, work, segments
        self._executor, self._progress, self._workers = executor, progress, executor.budget.workers
        # An earlier row's joined columns count towards a later row's aggregates, so then all rows are joined.
        whole = [(plan.tables[SOURCE].files, plan.tables[SOURCE].units)] if has_joined_history(work.joins) else segments
        all_units = sum(len(units) for _, units in whole)
        self._groups = [group for _, units in whole for group in in_tasks(units, all_units)]
        self.joined = Joined(work, FileNumbers.of(work.context.staging, [file for files, _ in whole for file in files]))

    def stage(self) -> _Staged:
        work, joins = self._work, self._work.joins
        views = work.checkpointed("views", list[View], partial(find_views, work, self._segments, self._run))
        kept, joined, broadcasts = list(self._kept_views(views)), self.joined, Broadcasts(work.context.task_bytes)
        tables: dict[str, StagedTable] = {}
        runs: dict[TableKey, list[Run]] = {}
        row_bytes, results = 1, list[Run]()
        for number, links in enumerate(link_groups(joins)):
            if links[0].theirs.table not in tables:
                waits = waits_for_joins(joins, links[0])
                due = [link.theirs.table for link in joins.links if waits_for_joins(joins, link) == waits]
                tables |= self._stage_tables(
                    list(dict.fromkeys(due)), kept, views, _only_joins(joined) if waits else None
                )
                for name, table in tables.items():
                    check_time_units(joins, views, name, table.files)
                runs = {
                    TableKey(name, key): staged
                    for name, table in tables.items()
                    for key, staged in zip(joins.tables[name].keys, table.runs, strict=True)
                }
            names, inputs = [link.name for link in links], {link.theirs: runs[link.theirs] for link in links}
            if broadcasts.take(links, {key: _size(listed) for key, listed in inputs.items()}):
                step, own = JoinStep(names, tables=[runs[link.theirs] for link in links]), []
                lookups = {link.theirs: None for link in links if link.kind == "lookup"}
                self._run("check keys", [partial(_check_unique, work, key, runs[key]) for key in lookups])
            else:
                exchange = partial(self._exchange, links, inputs, joined)
                own = work.checkpointed(["results", number], list[Run], exchange)
                step = JoinStep.with_results(names, work.context.staging, own)
            row_bytes, results = row_bytes + _row_bytes(links, inputs, own), results + own
            joined = replace(joined, steps=(*joined.steps, step))
        record = JoinRecord(
            layout=layout_of(joins),
            views=(*kept, *views),
            tables={name: tuple(table.files) for name, table in tables.items()},
        )
        held_bytes = broadcasts.held_bytes + sum(max(file.largest_page_bytes for file in run.files) for run in results)
        staged = work.checkpointed(
            "joins", _Staged, lambda: _Staged(list(joined.steps), results, record, row_bytes, held_bytes)
        )
        loaded = [listed for step in joined.steps for listed in step.tables or ()]
        discard(work.context, [run for listed in runs.values() if listed not in loaded for run in listed])
        return staged

    def _run(self, name: str, tasks: Sequence[Any]) -> list[Any]:
        return self._executor.run(f"join: {name}", tasks, self._progress)

    def _kept_views(self, new: Sequence[View]) -> Iterator[View]:
        earlier, rebuilt = self._plan.earlier, {file for view in new for file in view.files}
        for view in earlier.views if earlier else ():
            if files := tuple(file for file in view.files if file not in rebuilt):
                yield view.model_copy(update={"files": files})

    def _stage_tables(
        self, names: list[str], kept: list[View], new: list[View], earlier: Joined | None
    ) -> dict[str, StagedTable]:
        """Stage the named tables. All are read in one step, so that no worker waits for a small table."""
        work, record = self._work, self._plan.earlier

        def reading(name: str) -> TableReading:
            work.note_files(name, list(map(str, self._plan.tables[name].files)))
            known = {file.stamp: file for file in record.tables[name]} if record else {}
            old, added = ([scope_of(work.joins, name, view) for view in views] for views in (kept, new))
            return TableReading(work, name, self._plan.tables[name], known, (old, added), earlier)

        def stage() -> dict[str, StagedTable]:
            readings = {name: reading(name) for name in names}
            parts = iter(self._run("read tables", [task for table in readings.values() for task in table.tasks]))
            return {
                name: work.checkpointed(
                    ["table", name], StagedTable, partial(table.staged, own, self._run, self._workers)
                )
                for name, table in readings.items()
                for own in [list(islice(parts, len(table.tasks)))]
            }

        return work.checkpointed(["tables", names], dict[str, StagedTable], stage)

    def _exchange(self, links: list[Link], tables: dict[TableKey, list[Run]], earlier: Joined) -> list[Run]:
        work, names, key = self._work, [link.name for link in links], ", ".join(links[0].ours.columns)
        if set(links[0].ours.columns).isdisjoint(work.joins.schema.names):
            earlier = replace(earlier, steps=())

        def stage_source() -> list[Run]:
            parts = self._run(f"sort by {key}", [partial(_stage_keys, earlier, names, units) for units in self._groups])
            return readable(work, [run for part in parts for run in part], self._run, self._workers)

        source = work.checkpointed(["keys", names], list[Run], stage_source)
        tasks = [
            partial(work.checkpointed, ["partition", names, words], list[Run], task)
            for words in self._partitions([*source, *(run for runs in tables.values() for run in runs)])
            for theirs in [{table: within(runs, *words) for table, runs in tables.items()}]
            for task in [partial(join_partition, work, names, within(source, *words), theirs, words)]
        ]
        results = [run for part in self._run(f"match by {key}", tasks) for run in part]
        discard(work.context, source)
        return results and self._for_units(results)

    def _for_units(self, results: list[Run]) -> list[Run]:
        """Every unit reads a page of each run. Where that is far more than its own rows, the runs become one."""
        context, workers = self._work.context, self._workers
        runs = premerge(context, results, self._run, workers=workers, share=results_share(self._work))
        pages_bytes = sum(max(file.largest_page_bytes for file in run.files) for run in runs)
        saved_bytes = sum(map(len, self._groups)) * (pages_bytes - page_bytes(context))
        size_bytes = sum(file.loaded_bytes for run in runs for file in run.files)
        return (
            merge_groups(context, [runs], self._run, workers=workers)
            if saved_bytes > _MOST_WASTE * size_bytes
            else runs
        )

    def _partitions(self, runs: list[Run]) -> list[WordRange]:
        size_bytes = sum(file.loaded_bytes for run in runs for file in run.files)
        least_bytes = _PAGES_PER_RUN * len(runs) * (self._work.page_bytes or page_bytes(self._work.context))
        busy = min(4 * self._workers, size_bytes // max(_SMALLEST_PARTITION_BYTES, least_bytes // _PAGES_PER_RUN))
        count = max(1, busy, -(-size_bytes // max(_PARTITION_BYTES, least_bytes)))
        return [WordRange(low, high - 1) for low, high in pairwise((n << KEY_BITS) // count for n in range(count + 1))]


def _only_joins(joined: Joined) -> Joined:
    """Without the steps whose keys only aggregates use, since the source's history does not read those keys."""
    names = {link.name for link in joined.work.joins.links if link.is_join}
    return replace(joined, steps=tuple(step for step in joined.steps if not names.isdisjoint(step.links)))


def _stage_keys(earlier: Joined, names: list[str], units: Sequence[Unit]) -> list[Run]:
    """Stage the key, the time and the place of each row of the source."""

    def stage() -> list[Run]:
        links = [link for link in work.joins.links if link.name in names]
        writer, key = KeyWriter(work, WRITER_SHARE / (1 + bool(earlier.steps))), links[0].ours
        for unit in units:
            reader = earlier.reader(unit)
            for chunk, columns, times, ledger in work.definitions.chunks(work.joins.source, unit):
                columns = reader.add_to(columns, times, chunk.origins)
                rows: dict[str, pa.Array] = {KEY: canonical_keys([columns[name] for name in key.columns], key.forms)}
                rows[PLACE] = to_arrow(reader.places(chunk.origins))
                if times is not None and any(link.scale for link in links):
                    rows[TIME] = to_arrow(times)
                writer.add(kept_rows(rows, ledger.kept & validity(rows[KEY])))
        return writer.close()

    work = earlier.work
    return work.checkpointed(["keys", names, checkpoints.units_digest(units)], list[Run], stage)


def _check_unique(work: JoinWork, key: TableKey, runs: list[Run]) -> None:
    broadcast_index(work, key, runs)


def _size(runs: Sequence[Run]) -> tuple[int, int]:
    """The rows of the runs, and their bytes by their values alone. The size of the files would depend on the memory."""
    rows = sum(run.total_rows for run in runs)
    width = fixed_bytes(field.type for field in runs[0].schema if field.name not in (ORDER, BYTES)) if runs else 0
    return rows, rows * width + sum(run.variable_bytes.total() for run in runs)


def _row_bytes(links: Sequence[Link], tables: dict[TableKey, list[Run]], results: list[Run]) -> int:
    if any(output.function == "list" for link in links for output in link.outputs):
        sizes = [_size(results)]
    else:
        sizes = [_size(tables[link.theirs]) for link in links]
    return sum(size_bytes // rows for rows, size_bytes in sizes if rows)
