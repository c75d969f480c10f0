"""List the files of the spec's `tables`, and probe them when their columns are needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from etl.errors import changed_during_build
from etl.joins.options import SOURCE, JoinOptions
from etl.joins.tables import BoundTable
from etl.options import given_options
from etl.pipeline.checkpoints import digest, stamp_of
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.joins.tables import TableUnits
from etl.pipeline.joins.work import Reading, block_of_table, errors_of_block
from etl.pipeline.plan.fingerprint import JOINS, Fingerprints
from etl.pipeline.plan.inputs import describe_files
from etl.pipeline.plan.mentioned import words_of_table
from etl.pipeline.plan.pruning import filter_reasons, pruned
from etl.rows.function import LoadedFunction, RowFunction, load_function
from etl.rows.rules import Function
from etl.sources.base import Categorical, Probe, Probing, Snapshot, Source
from etl.sources.file_column import probe_files
from etl.sources.schema import SourceSchema
from etl.sources.selection import name_of_format
from etl.sources.source_file import SourceFile, longest_line_bytes
from etl.sources.stored_files import Versions
from etl.sources.units import cut_units
from etl.spec.joins import join_options
from etl.spec.load import LoadedSpec
from etl.spec.open_source import open_source, snapshot_key
from etl.spec.problems import Problems
from etl.steps.registry import steps_for
from etl.storage.credentials import masked_options
from etl.storage.filesystems import Options

_UNIT_BYTES = 128 << 20


@dataclass(frozen=True)
class ListedTable:
    name: str
    source: Source
    reading: Reading
    files: list[SourceFile]
    """In the table's order, which is that of their paths."""
    function: RowFunction | None
    words: tuple[str, ...] = ()
    """The spec's words for its columns. A CSV header takes their case, whichever the source's columns have."""
    _probes: list[Probe] = field(default_factory=list)

    def probing(self, probing: Probing) -> Probing:
        """The source's `probing`, for this table. Its columns have the types that a fresh build would find."""
        if self.name == SOURCE:
            return probing
        names = Categorical(probing.categorical.patterns, ()) if probing.categorical else None
        options = self.reading.storage_options
        probing = replace(probing, mentioned=[*probing.mentioned, *self.words])
        return replace(probing, storage_options=options, known=pa.schema([]), categorical=names, parse_options={})

    def probes(self, probing: Probing) -> list[Probe]:
        if not self._probes:
            with errors_of_block(block_of_table(self.name)):
                self._probes.extend(probe_files(self.reading.format, self.files, self.probing(probing)))
        return self._probes

    def columns(self, probing: Probing) -> SourceSchema:
        return SourceSchema(self.files, [probe.schema for probe in self.probes(probing)], self.probing(probing).known)

    def units(self, probing: Probing, bound: BoundTable) -> TableUnits:
        """The source's own history has the rows that its filters drop, so none of its files is skipped."""
        probes = self.probes(probing)
        if self.name != SOURCE:
            probes = pruned(probes, filter_reasons(bound.transforms, self.files, probes))
        return TableUnits(self.files, cut_units(self.files, probes, _UNIT_BYTES))


@dataclass(frozen=True)
class ListedTables:
    """The tables as they are at one moment. Without joins it is empty."""

    options: JoinOptions | None = None
    tables: dict[str, ListedTable] = field(default_factory=dict)
    """By name, with the source under the name SOURCE."""
    fingerprints: Fingerprints = field(default_factory=dict)
    filters: tuple[str, ...] = ()
    """The spec's own `filter`, which applies to the source."""
    snapshots: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """By key of the manifest's `snapshots`: what the table was read at."""

    @property
    def joined(self) -> list[ListedTable]:
        """The tables that a join or an aggregate names."""
        names = {entry.table for entry in self.options.entries} if self.options else ()
        return [table for name, table in self.tables.items() if name in names]

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for table in self.joined for file in table.files)

    @property
    def described(self) -> list[object]:
        """What a version's fingerprint covers of the tables' files."""
        return [describe_files(table.files) for table in self.joined]

    @property
    def stamps(self) -> list[str]:
        """A digest for each table that changes with any of its files, even if size and modification time were kept."""
        return [digest(*map(stamp_of, table.files)) for table in self.joined]

    def with_source_files(self, files: list[SourceFile]) -> "ListedTables":
        """The tables with the source's files under the names that the build gives them."""
        if SOURCE not in self.tables:
            return self
        source = replace(self.tables[SOURCE], files=sorted(files, key=lambda file: file.order))
        return replace(self, tables=self.tables | {SOURCE: source})

    def within_memory(self, executor: Executor) -> "ListedTables":
        """The tables, with a limit on the sheets of workbooks, which are read whole."""

        def limited(file: SourceFile) -> SourceFile:
            return replace(file, longest_line_bytes=longest_line_bytes(executor.budget.task_bytes))

        tables = {
            name: replace(table, files=[limited(file) if file.is_sheet else file for file in table.files])
            for name, table in self.tables.items()
        }
        return replace(self, tables=tables)

    def check_unchanged(self) -> None:
        """Fail if a table's file changed while it was read, since its rows may mix two versions."""
        for table in self.joined:
            now = {file.uri: (file.size_bytes, file.stamp) for file in table.source.current_files()}
            for file in (file for file in table.files if now.get(file.uri) != (file.size_bytes, file.stamp)):
                raise changed_during_build(file)


def list_tables(
    loaded: LoadedSpec,
    problems: Problems,
    source: Source,
    snapshot: Snapshot,
    function: RowFunction | None,
    previous: Mapping[str, Mapping[str, Any]],
    versions: Versions,
) -> ListedTables:
    """List the files of each table. `previous` is the last manifest's `snapshots`."""
    spec = loaded.spec
    if not (spec.join or spec.aggregate):
        return ListedTables()
    if steps_for(snapshot.format):
        problems.add(
            ("join" if spec.join else "aggregate",), "this format generates its rows, so they cannot be joined."
        )
        problems.check()
    options, parts, snapshots = join_options(spec), {}, {}
    tables = {SOURCE: _listed(SOURCE, source, snapshot, spec.source.storage_options, function)}
    for name, table in spec.tables.items():
        key = snapshot_key(keys := ("tables", name))
        files = open_source(
            table, keys, problems, spec.output, folder=loaded.folder, previous=previous.get(key), versions=versions
        )
        found = files.snapshot()
        code = block_function(table.function, table.storage_options, loaded.folder, problems.within(keys))
        listed = _listed(name, files, found, table.storage_options, code.call if code else None)
        tables[name] = replace(listed, words=tuple(words_of_table(spec, name)))
        snapshots[key] = found.read_at
        given = masked_options(given_options(found.format))
        parts[name] = [name_of_format(found.format), given, code and [code.digest, code.inputs]]
    given = given_options(options, "source")
    return ListedTables(options, tables, {JOINS: digest(given, spec.source.time, parts)}, spec.filter, snapshots)


def _listed(
    name: str, source: Source, snapshot: Snapshot, options: dict[str, object], function: RowFunction | None
) -> ListedTable:
    files = sorted(snapshot.files, key=lambda file: file.order)
    return ListedTable(name, source, Reading(snapshot.format, options), files, function)


def block_function(named: Function | None, options: Options, folder: str, problems: Problems) -> LoadedFunction | None:
    """Load the `function` of the spec, of a source or of a table. Raises SpecError if it cannot be loaded."""
    try:
        return load_function(named.call, folder, named.files, options) if named else None
    except ValueError as error:
        problems.add(("function",), f"`function`: {error}.")
        problems.check()
        raise
