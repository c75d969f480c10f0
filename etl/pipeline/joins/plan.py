"""What planning has settled about the joins, and which of them run together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etl.joins.bound import BoundJoins
from etl.joins.links import Link, TableKey
from etl.joins.options import SOURCE
from etl.pipeline.joins.tables import TableUnits
from etl.pipeline.joins.visible import JoinRecord, has_joined_history
from etl.pipeline.joins.work import Definitions

# Tables are broadcast while together they take no more than this, and no more than this share of a task's memory.
_BROADCAST_BYTES, _BROADCAST_SHARE = 64 << 20, 1 / 16
# An aggregate goes through its whole table for each chunk of the source.
_BROADCAST_AGGREGATE_ROWS = 1 << 17
# In a table without a time, each row has a key of its own, and so an entry in the index. `held_bytes` triples this.
_INDEX_BYTES = 12


@dataclass(frozen=True)
class JoinPlan:
    definitions: Definitions
    state: dict[str, Any]
    """What the fitted state keeps for `transform`."""
    tables: dict[str, TableUnits]
    """The tables that a link reads, which may include the source."""
    earlier: JoinRecord | None
    """The record of the previous version, if that had these joins."""
    notes: list[str]

    def is_small(self, most_bytes: int, most_rows: int) -> bool:
        units = [unit for table in self.tables.values() for unit in table.units]
        return sum(unit.size_bytes for unit in units) <= most_bytes and all(unit.rows <= most_rows for unit in units)

    @property
    def joins(self) -> BoundJoins:
        return self.definitions.joins


def link_groups(joins: BoundJoins) -> list[list[Link]]:
    """The links that have one key in the source share an exchange. Each group needs only those before it."""
    groups: dict[object, list[Link]] = {}
    for link in joins.links:
        groups.setdefault((link.ours, waits_for_joins(joins, link)), []).append(link)
    return list(groups.values())


def waits_for_joins(joins: BoundJoins, link: Link) -> bool:
    return link.theirs.table == SOURCE and has_joined_history(joins)


class Broadcasts:
    """Decides, group by group, whether every task holds the tables in memory. No result depends on it."""

    def __init__(self, task_bytes: int) -> None:
        self._room_bytes = min(_BROADCAST_BYTES, int(_BROADCAST_SHARE * task_bytes))
        self._held: dict[TableKey, int] = {}

    @property
    def held_bytes(self) -> int:
        """What the tables take in a task, sorted and indexed."""
        return 3 * sum(self._held.values())

    def take(self, links: Sequence[Link], sizes: Mapping[TableKey, tuple[int, int]]) -> bool:
        """Whether the tables of `links` can be broadcast too. If so, count them. `sizes` has their rows and bytes."""
        # Only the exchange tells how long the lists are, which decides the size of the source's chunks.
        if any(output.function == "list" for link in links for output in link.outputs):
            return False
        if any(not link.is_join and sizes[link.theirs][0] > _BROADCAST_AGGREGATE_ROWS for link in links):
            return False
        held = dict(self._held)
        for link in links:
            rows, size_bytes = sizes[link.theirs]
            held[link.theirs] = size_bytes + (_INDEX_BYTES * rows if link.kind == "lookup" else 0)
        if fits := sum(held.values()) <= self._room_bytes:
            self._held = held
        return fits
