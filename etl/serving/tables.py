"""Compute the joined columns of the rows given to `transform`, from the tables that come with them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etl.errors import InputError, listed, suggest
from etl.features.ledger import Ledger
from etl.joins.bound import BoundJoins
from etl.joins.joiner import Indexes, JoinState, index_table, joined_columns, needed_links
from etl.joins.links import Link
from etl.joins.options import SOURCE
from etl.rows.function import RowFunction
from etl.rows.transforms import Columns
from etl.serving.convert import columns_of
from etl.serving.misspelled import KeyCheck
from etl.serving.table_columns import TableColumns
from etl.storage.records import schema_from_text

Functions = Mapping[str, RowFunction | None]
# What a caller may give: a function or its name, or a dict of those.
GivenFunctions = RowFunction | str | Mapping[str, RowFunction | str | None]


@dataclass(frozen=True)
class IndexedTable:
    """A table's rows after its rules, sorted by key and time. `transform` takes it in place of the rows."""

    name: str
    state: JoinState = field(repr=False)
    indexes: Indexes = field(repr=False)


class Joiner:
    def __init__(self, state: JoinState) -> None:
        self.state = state
        self._readers = {
            name: TableColumns(schema_from_text(text), state.missing.get(name, {}), state.habits.get(name, {}))
            for name, text in state.inputs.items()
        }
        self.source = self._readers[SOURCE]
        self._bound: dict[tuple[RowFunction | None, ...], BoundJoins] = {}

    def indexed(self, tables: Mapping[str, Any], functions: Functions) -> dict[str, IndexedTable]:
        joins, done = self._bind(functions), dict[str, IndexedTable]()
        self.check_names(tables)
        for name in tables:
            if name in joins.tables:
                self._index(joins, name, tables, done)
        return done

    def check_names(self, tables: Any) -> None:
        if not isinstance(tables, Mapping):
            raise InputError(
                f"`tables` must be a dict from each table's name to its rows, not {type(tables).__name__}."
            )
        names = [*self.state.options.tables, SOURCE]
        if unknown := [str(name) for name in tables if name not in names]:
            raise InputError(f"These rows were built without a table `{unknown[0]}`. {suggest(unknown[0], names)}")

    def columns(
        self,
        given: Mapping[str, Any],
        needed: Collection[str],
        optional: Collection[str],
        tables: Mapping[str, Any],
        functions: Functions,
        ledger: Ledger,
    ) -> Columns:
        """Return the joined columns that are not `given`.

        The `optional` ones, such as a label, are computed only if the rows and the tables have all that it takes.
        """
        needed, optional = set(needed) - given.keys(), set(optional) - given.keys()
        if not needed and not (optional and tables):
            return {}
        joins, indexed = self._bind(functions), dict[str, IndexedTable]()
        for name in optional:
            if all(self._can_compute(joins, link, given, tables) for link in needed_links(joins, [name], given)):
                needed.add(name)
        links = needed_links(joins, needed, given)
        _refuse_absent(links, given, tables, "the rows")
        for link in links:
            self._index(joins, link.theirs.table, tables, indexed)
        brought = [field for field in joins.schema if field.name in given and _is_key(field.name, links)]
        rows = self.source.convert([*joins.source.inputs, *brought], given, len(ledger.kept))
        joined = joined_columns(joins, links, rows, _indexes_of(indexed), ledger)
        return {name: values for name, values in joined.items() if name not in given}

    def _can_compute(self, joins: BoundJoins, link: Link, given: Collection[str], tables: Collection[str]) -> bool:
        read = [*link.ours.columns, *([self.state.options.source.time or ""] if link.scale else [])]
        raw = [source for name in read for source in joins.source.transforms.origins.get(name, [name])]
        return link.theirs.table in tables and all(name in given or name in joins.schema.names for name in raw)

    def _bind(self, functions: Functions) -> BoundJoins:
        options = self.state.options
        rules = {name: options.tables.get(name, options.source) for name in self.state.inputs}
        for name, table in rules.items():
            if table.function and not callable(functions.get(name)):
                raise InputError(
                    f"`{name}` was read with the function `{table.function.call}`, which is never loaded from a "
                    f"dataset. Import it, and pass it: `function={{{name!r}: ...}}`."
                )
        used = {name: functions.get(name) if table.function else None for name, table in rules.items()}
        if (joins := self._bound.get(key := tuple(used.values()))) is None:
            joins = self.state.bind(used)
            self._bound = {key: joins}
        return joins

    def _index(self, joins: BoundJoins, name: str, tables: Mapping[str, Any], done: dict[str, IndexedTable]) -> None:
        """Add the table to `done`, after any others that it needs."""
        if name in done:
            return
        if isinstance(rows := tables[name], IndexedTable):
            if rows.name != name or (rows.state is not self.state and rows.state != self.state):
                raise InputError(
                    f"The table `{name}` was indexed under another name, or for other joins. Index it again."
                )
            done[name] = rows
            return
        table = joins.tables[name]
        try:
            columns = self._columns_of(joins, name, rows)
        except InputError as error:
            raise InputError(f"The table `{name}`: {error}") from None
        # The source's own history may read the columns that joins add to it.
        links = needed_links(joins, table.joined_inputs, columns)
        _refuse_absent(links, columns, tables, f"the rows of `{name}`")
        for link in links:
            self._index(joins, link.theirs.table, tables, done)
        done[name] = IndexedTable(name, self.state, index_table(joins, name, columns, _indexes_of(done)))

    def _columns_of(self, joins: BoundJoins, name: str, rows: Any) -> Columns:
        table, reader = joins.tables[name], self._readers[name]
        joined = [joins.schema.field(column) for column in sorted(table.joined_inputs)]
        wanted = [*table.inputs.names, *(field.name for field in joined)]
        given, count, keys = columns_of(rows, wanted, reader.any_case)
        absent = [column for column in table.inputs.names if column not in given] if count else []
        if isinstance(rows, Mapping | Sequence):
            # JSON often leaves out a null. A key or a time that no row has would match nothing, however.
            KeyCheck(table.inputs.names, wanted, reader.any_case, typos=True).check_rows(rows)
            refuse_partly_given(rows, [field.name for field in joined if field.name in given])
            time = self.state.options.tables.get(name, self.state.options.source).time
            read = [time or "", *(column for key in table.keys for column in key.columns)]
            vital = {source for column in read for source in table.transforms.origins.get(column, [column])}
            absent = [column for column in absent if column in vital]
        if absent:
            raise InputError(f"it has no column `{absent[0]}`. {suggest(absent[0], keys)}")
        brought = [field for field in joined if field.name in given or not count]
        return reader.convert([*table.inputs, *brought], given, count)


def refuse_partly_given(rows: Any, names: Collection[str]) -> None:
    """Refuse a joined column that only some dicts have. In the others it would count as missing, not be computed."""
    if isinstance(rows, Sequence):
        for name in (name for name in names if any(name in row for row in rows)):
            if (lacking := next((n for n, row in enumerate(rows) if name not in row), None)) is not None:
                raise InputError(
                    f"Row {lacking} lacks the joined column `{name}`, which other rows bring. Give it in every row, as "
                    "None where it is missing, or in none."
                )


def _refuse_absent(links: Sequence[Link], given: Collection[str], tables: Collection[str], rows: str) -> None:
    absent = [link for link in links if link.theirs.table not in tables]
    if names := list(dict.fromkeys(link.theirs.table for link in absent)):
        columns = [output.field.name for link in absent for output in link.outputs if output.field.name not in given]
        example = ", ".join(f"{name!r}: ..." for name in names)
        raise InputError(
            f"The joins add {listed(columns)}, which {rows} lack. Give {rows} these columns, or pass what they are "
            f"computed from: `tables={{{example}}}`. An empty list stands for a table without rows."
        )


def _indexes_of(tables: Mapping[str, IndexedTable]) -> Indexes:
    return {key: index for table in tables.values() for key, index in table.indexes.items()}


def _is_key(name: str, links: Sequence[Link]) -> bool:
    return any(name in link.ours.columns for link in links)
