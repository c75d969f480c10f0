"""Compute joined columns for rows in memory, from what a dataset stores of its joins."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field, field_serializer

from etl.errors import InputError
from etl.features.ledger import Ledger
from etl.joins.bound import BoundJoins
from etl.joins.index import TableIndex
from etl.joins.keys import canonical_keys
from etl.joins.links import Link, TableKey
from etl.joins.options import JoinOptions
from etl.joins.tables import RawColumns
from etl.options import given_options
from etl.rows.function import RowFunction
from etl.rows.transforms import Columns
from etl.storage.records import Record, schema_from_text, schema_to_text

Indexes = Mapping[TableKey, TableIndex]


class JoinState(Record):
    """What it takes to compute a dataset's joined columns again. It holds no code and no rows."""

    options: JoinOptions
    columns: tuple[str, ...]
    """The joined columns that the rules and the features read."""
    inputs: dict[str, str]
    """By table, and for the source: the columns that are read, as a base64 Arrow schema."""
    missing: dict[str, dict[str, tuple[str, ...]]] = Field(default_factory=dict)
    """By table and column: the texts that were read as a missing value."""
    habits: dict[str, dict[str, tuple[str, ...]]] = Field(default_factory=dict)
    """By table and column of a delimited file: its parse options."""

    @field_serializer("options")
    def _without_defaults(self, options: JoinOptions) -> dict[str, Any]:
        return given_options(options)

    @classmethod
    def of(cls, joins: BoundJoins, **parsing: Any) -> "JoinState":
        inputs = {name: schema_to_text(schema) for name, schema in joins.inputs.items()}
        return cls(options=joins.options, columns=tuple(joins.schema.names), inputs=inputs, **parsing)

    def bind(self, functions: Mapping[str, RowFunction | None]) -> BoundJoins:
        """`functions` has the `function` of each table that has one, and the source's under the name SOURCE."""
        raw = {name: RawColumns.of(schema_from_text(text), functions.get(name)) for name, text in self.inputs.items()}
        return BoundJoins(self.options, raw, self.columns)


def index_table(joins: BoundJoins, name: str, columns: Columns, indexes: Indexes | None = None) -> Indexes:
    """Prepare a table's rows, which have the columns `joins.tables[name].inputs`, for any number of `joined_columns`.

    The source's own history may read joined columns. It then brings them in `columns`, or needs their `indexes`.
    Rows that a build would reject are left out, as they are there.
    """
    table, count = joins.tables[name], len(next(iter(columns.values())))
    ledger = Ledger(count)
    columns = table.transforms.apply(columns, ledger)
    times = table.times(columns, ledger)
    if lacking := table.joined_inputs - columns.keys():
        columns = _with_links(needed_links(joins, lacking, columns), columns, times, indexes or {})
    return {
        TableKey(name, key): TableIndex(rows, [link for link in joins.links if link.theirs == (name, key)], _places)
        for key, rows in table.prepare(columns, times, np.arange(count, dtype=np.uint64), ledger).items()
    }


def needed_links(joins: BoundJoins, wanted: Collection[str], given: Collection[str]) -> list[Link]:
    """The links to compute for the `wanted` columns, if the rows bring those that are `given`."""
    needed, links = set(wanted) - set(given), list[Link]()
    for link in reversed(joins.links):
        if any(output.field.name in needed for output in link.outputs):
            links.insert(0, link)
            needed |= set(link.ours.columns) - set(given)
    return links


def joined_columns(
    joins: BoundJoins, links: Sequence[Link], rows: Columns, indexes: Indexes, ledger: Ledger
) -> Columns:
    """The columns of `links` for rows that have `joins.source.inputs`, and any joined columns that they bring.

    Those stay as they are. Rows without a time, and those that `unmatched: reject` refuses, are noted in the ledger.
    """
    columns = joins.source.transforms.apply(rows, ledger)
    times = joins.source.times(columns, ledger) if any(link.scale for link in links) else None
    columns = _with_links(links, columns, times, indexes)
    for link in links:
        if times is not None and ledger.kept.any():
            _check_time_units(link, times[ledger.kept], indexes[link.theirs])
        link.account(columns, ledger)
    return {output.field.name: columns[output.field.name] for link in links for output in link.outputs}


def link_results(link: Link, index: TableIndex, columns: Columns, times: np.ndarray | None) -> Columns:
    """The results of `link`, and of all others that share its index and its key."""
    keys = canonical_keys([columns[name] for name in link.ours.columns], link.ours.forms)
    return index.results(index.find(keys, times, link.ours))


def _with_links(links: Sequence[Link], columns: Columns, times: np.ndarray | None, indexes: Indexes) -> Columns:
    for link in links:
        if link.theirs not in indexes:
            raise InputError(f"The table `{link.theirs.table}` is needed for `{link.name}`.")
        if link.matched not in columns:
            columns = link_results(link, indexes[link.theirs], columns, times) | columns
    return columns


def _check_time_units(link: Link, times: np.ndarray, index: TableIndex) -> None:
    if link.scale and (units := link.scale.unlike_units([int(times.min()), int(times.max())], index.time_range)):
        raise InputError(
            f"By their size, the times of the table `{link.theirs.table}` count {units[1]}, and those of the rows "
            f"{units[0]}. Give both in the units that the build read."
        )


def _places(table: str, places: np.ndarray) -> list[str]:
    return [f"row {place}" for place in places.tolist()]
