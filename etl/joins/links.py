"""A link is one join, or one aggregate with one window, as it is computed: functions of a range of a table's rows.

A join is the function `last` of each column, over the one latest row.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from etl.features.ledger import Ledger
from etl.joins.aggregates import Summary, aggregate
from etl.joins.keys import KeyForm
from etl.joins.times import TimeScale
from etl.storage.arrays import to_arrow, to_numpy

# Columns of the rows that are matched: the canonical key, the time on the joins' scale, and a row's place.
KEY, TIME, PLACE = "__key", "__time", "__place"

LinkKind = Literal["lookup", "as-of join", "aggregate"]


class Key(NamedTuple):
    columns: tuple[str, ...]
    forms: tuple[KeyForm, ...]


class TableKey(NamedTuple):
    """A table with one of its keys. The links that have both in common share the table's sorted rows."""

    table: str
    key: Key


class Output(NamedTuple):
    field: pa.Field
    function: str
    value: str | None
    """The column of the table's prepared rows that the function takes, or None for `count(*)`."""


@dataclass(frozen=True)
class Link:
    name: str
    """The name under which its matches are counted."""
    kind: LinkKind
    ours: Key
    theirs: TableKey
    scale: TimeScale | None
    """None if the table has no time."""
    window: int | float | None
    last: int | None
    condition: str | None
    """The column of the table's prepared rows that says which of them meet `where`."""
    outputs: tuple[Output, ...]
    unmatched: str = "keep"

    @property
    def is_join(self) -> bool:
        return self.kind != "aggregate"

    @property
    def matched(self) -> str:
        """The column of its results that says whether a row had a match."""
        return f"__matched {self.name}"

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(output.value for output in self.outputs if output.value))

    def edges(self, times: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """For rows with these times: the earliest time that each can see, if there is one, and the latest."""
        assert self.scale is not None
        earliest = None if self.window is None else self.scale.shifted(times, -self.window)
        return earliest, times if self.is_join else times - 1

    def shortened(self, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ranges `lo` to `hi`, each cut to its `last` rows."""
        lo = np.minimum(lo, hi)
        return lo if self.last is None else np.maximum(lo, hi - min(self.last, 1 << 62)), hi

    def results(
        self,
        values: Mapping[str, pa.Array],
        lo: np.ndarray,
        hi: np.ndarray,
        between: tuple[int, Mapping[str, Summary]] | None = None,
        at: int = 0,
    ) -> dict[str, pa.Array]:
        """The link's columns for these ranges. `between` has the count of further rows, and each output's summary."""
        more, summaries = between or (0, {})
        counts = hi - lo + more
        return {self.matched: to_arrow(counts > 0)} | {
            field.name: aggregate(function, values[value], lo, hi, summaries.get(field.name), at)
            if value
            else to_arrow(counts)
            for field, function, value in self.outputs
        }

    def account(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> None:
        """Count the link's matches among the rows of `columns`, and drop the unmatched ones if the spec says so."""
        matched = to_numpy(columns[self.matched])
        ledger.count_matches(self.name, matched)
        if self.unmatched == "filter":
            ledger.filter(~matched, f"no match in {self.name}")
        elif self.unmatched == "reject":
            ledger.reject(~matched, f"no match in {self.name}", lambda row: shown_key(self.ours.columns, columns, row))


def shown_key(names: tuple[str, ...], columns: Mapping[str, pa.Array], row: int) -> str:
    return ", ".join(
        f"`{name}` is " + (f"`{str(value)[:80]}`" if (value := columns[name][row]).is_valid else "missing")
        for name in names
    )
