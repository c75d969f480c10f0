"""Read a table's files: account for their rows, digest them, and stage them by each key that is joined on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby

import pyarrow as pa

from etl.accounting import RowAudit, RowAuditor, total_audit
from etl.errors import InputError
from etl.joins.links import KEY
from etl.joins.options import SOURCE
from etl.pipeline import checkpoints
from etl.pipeline.checkpoints import stamp_of
from etl.pipeline.joins.attach import Joined
from etl.pipeline.joins.visible import Content, Digester, Scope, TableFile
from etl.pipeline.joins.work import Definitions, JoinWork, key_words
from etl.pipeline.task_sizes import in_tasks
from etl.pipeline.tolerance import check_rejected
from etl.shuffle.context import RunTasks
from etl.shuffle.premerge import premerge
from etl.shuffle.runs import Run, staged_rows
from etl.sources.listing import SourceFile
from etl.sources.units import Unit
from etl.storage.arrays import columns_by_name
from etl.storage.store import Store

# The part of a task's memory in which rows wait to be sorted. The rest is for reading.
WRITER_SHARE = 0.85


@dataclass(frozen=True)
class TableUnits:
    """A table's files in the table's order, and the units that cover them."""

    files: list[SourceFile]
    units: list[Unit]

    def only(self, numbers: Iterable[int]) -> list[Unit]:
        """The units, cut down to the files with these numbers."""
        wanted = set(numbers)
        if len(wanted) == len(self.files):
            return self.units
        units = [replace(unit, ranges=[span for span in unit.ranges if span.number in wanted]) for unit in self.units]
        return [unit for unit in units if unit.ranges]


@dataclass(frozen=True)
class StagedTable:
    runs: list[list[Run]]
    """The table's staged rows, once for each key that it is joined on."""
    files: list[TableFile]


@dataclass(frozen=True)
class _StagedUnits:
    runs: list[list[Run]]
    contents: list[tuple[int, Content]]
    audits: list[RowAudit]


class KeyWriter:
    """Stages prepared rows as runs, sorted by the hash of their key."""

    def __init__(self, work: JoinWork, share: float) -> None:
        self._writer, self._runs = work.writer(share), list[Run]()

    def add(self, rows: pa.RecordBatch) -> None:
        self._writer.add(staged_rows(columns_by_name(rows), key_words(rows[KEY])))
        if self._writer.is_full():
            self._runs.append(self._writer.flush())

    def close(self) -> list[Run]:
        return [*self._runs, self._writer.flush()] if self._writer else self._runs


class TableReading:
    """The `tasks` that stage a table, and what their results add up to.

    `scopes` are those of the kept views and of the new ones. A file that is `known`, by its stamp, is read only if a
    new view can see some of it. `earlier` gives the joined columns that the source's own history reads.
    """

    def __init__(
        self,
        work: JoinWork,
        name: str,
        table: TableUnits,
        known: Mapping[str, TableFile],
        scopes: tuple[Sequence[Scope], Sequence[Scope]],
        earlier: Joined | None,
    ) -> None:
        self._work, self._name, self._table, self._scopes = work, name, table, [*scopes[0], *scopes[1]]
        self._files = [known.get(stamp_of(file)) for file in table.files]
        self._due = [
            n for n, file in enumerate(self._files) if file is None or any(map(file.content.overlaps, scopes[1]))
        ]
        groups = in_tasks(table.only(self._due))
        self.tasks = [partial(_stage_units, work, name, units, self._scopes, earlier) for units in groups]

    def staged(self, parts: Sequence[_StagedUnits], run: RunTasks, workers: int) -> StagedTable:
        work, name, files = self._work, self._name, list(self._files)
        audits: dict[int, list[RowAudit]] = {number: [] for number in self._due}
        for part in parts:
            for (number, _), audit in zip(part.contents, part.audits, strict=True):
                audits[number].append(audit)
        for number, content in combined([part.contents for part in parts], self._due, self._scopes).items():
            file, audit = self._table.files[number], total_audit(audits[number])
            accounts, rejected = audit.accounts, () if name == SOURCE else audit.rejected
            files[number] = TableFile(
                stamp=stamp_of(file), uri=str(file), content=content, accounts=accounts, rejected=rejected
            )
        if name != SOURCE:
            try:
                check_rejected(work.context.spec.max_rejected, total_audit([a for part in parts for a in part.audits]))
            except InputError as error:
                raise InputError(f"The table `{name}`: {error}") from None
        runs = [[run for part in parts for run in part.runs[n]] for n in range(len(work.joins.tables[name].keys))]
        return StagedTable([readable(work, listed, run, workers) for listed in runs], [file for file in files if file])


def readable(work: JoinWork, runs: list[Run], run: RunTasks, workers: int) -> list[Run]:
    """The same rows in so few runs that a task can hold a page of each, beside those of all other inputs."""
    inputs = 1 + len({link.theirs for link in work.joins.links})
    # The share is that of a merge, which needs about three pages for each that a `RangeReader` holds.
    return premerge(work.context, runs, run, workers=workers, share=min(0.4, 1.3 / inputs)) if runs else runs


def digest_unit(
    definitions: Definitions, name: str, unit: Unit, scopes: Sequence[Scope], store: Store
) -> list[tuple[int, Content]]:
    """The content of each range of files, as staging finds it."""
    contents = []
    for span in unit.ranges:
        digester = Digester(definitions.joins, scopes, store)
        for chunk, columns, times, ledger in definitions.chunks(definitions.joins.tables[name], Unit([span])):
            digester.add(chunk.rows, columns, times, ledger.kept)
        contents.append((span.number, digester.content))
    return contents


def combined(
    parts: Iterable[list[tuple[int, Content]]], numbers: Iterable[int], scopes: Sequence[Scope]
) -> dict[int, Content]:
    """By file number: the content of all its ranges."""
    by_file: dict[int, list[Content]] = {number: [] for number in numbers}
    for number, content in (pair for part in parts for pair in part):
        by_file[number].append(content)
    return {
        number: reduce(lambda first, later: first.followed_by(later, scopes), contents, Content())
        for number, contents in by_file.items()
    }


def _stage_units(
    work: JoinWork, name: str, units: Sequence[Unit], scopes: Sequence[Scope], earlier: Joined | None
) -> _StagedUnits:
    def stage() -> _StagedUnits:
        table, context = work.joins.tables[name], work.context
        writers = {key: KeyWriter(work, WRITER_SHARE / len(table.keys)) for key in table.keys}
        ranges, contents, audits = [span for unit in units for span in unit.ranges], [], []
        reader = earlier.reader(Unit(ranges)) if earlier else None
        duplicates = context.duplicates.reader(Unit(ranges)) if context.duplicates and name == SOURCE else None
        for (number, file), spans in groupby(ranges, lambda span: (span.number, span.file)):
            digester = Digester(work.joins, scopes, context.dataset_store)
            source = work.definitions.readings[name].format.format_of(file.source)
            auditor = RowAuditor(context.pending, source, lambda _, f=file: str(f))  # type: ignore[misc]
            for unit in (Unit([span]) for span in spans):
                auditor.enter_skipped(unit)
                for chunk, columns, times, ledger in work.definitions.chunks(table, unit):
                    digester.add(chunk.rows, columns, times, ledger.kept)
                    if duplicates:
                        duplicates.drop(chunk.origins, ledger)
                    columns = reader.add_to(columns, times, chunk.origins) if reader else columns
                    for key, rows in table.prepare(columns, times, chunk.origins, ledger).items():
                        writers[key].add(rows)
                    auditor.enter_whole(chunk, ledger)
            contents.append((number, digester.content))
            audits.append(auditor.close())
        return _StagedUnits([writer.close() for writer in writers.values()], contents, audits)

    return work.checkpointed(["table", name, checkpoints.units_digest(units)], _StagedUnits, stage)
