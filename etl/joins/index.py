"""A table's rows in memory, sorted by key and time, in which each source row's window is a range.

Polars sorts the rows, and a hash table finds the keys.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etl.compiled import kernel, read_only
from etl.errors import InputError
from etl.forks import in_helper, polars_hangs
from etl.joins.aggregates import take
from etl.joins.links import KEY, PLACE, TIME, Key, Link, shown_key
from etl.joins.sums import running_totals
from etl.storage.arrays import safe_to_take, to_arrow, to_numpy
from etl.vocabulary.table import ValueTable

Places = Callable[[str, np.ndarray], list[str]]
"""Describes rows of a table for a message, given their values of PLACE."""


class Ranges(NamedTuple):
    """For each source row, a range of the table's rows that meet a link's `where`."""

    lo: np.ndarray
    hi: np.ndarray


class TableIndex:
    """Finds the rows of a table that `links` read.

    Within each key, the prepared `rows` must be in the table's order.
    """

    def __init__(self, rows: pa.RecordBatch, links: Sequence[Link], places: Places) -> None:
        self._links = links
        rows, starts = in_helper(_sorted, rows) if polars_hangs() else _sorted(rows)
        keys = rows.column(KEY).take(to_arrow(starts[:-1]))
        self._keys = ValueTable(keys.type)
        self._keys.reserve(len(keys), keys.nbytes)
        # By a key's id plus one. The first two rows are for keys that the table lacks, and for missing ones.
        self._ranges = np.zeros((len(keys) + 2, 2), np.int64)
        self._ranges[self._keys.add(keys) + 1] = np.column_stack([starts[:-1], starts[1:]])
        self._ranges[1] = 0
        self._times = to_numpy(rows.column(TIME)) if TIME in rows.schema.names else None
        if len(keys) < rows.num_rows and (lookup := next((link for link in links if link.kind == "lookup"), None)):
            repeated = starts[:-1][np.diff(starts) > 1]
            raise repeated_key(lookup, rows.slice(repeated[to_numpy(rows.column(PLACE))[repeated].argmin()], 2), places)
        conditions = {link.condition: rows.column(link.condition) for link in links if link.condition}
        self._places = {name: running_totals(to_numpy(meets)) for name, meets in conditions.items()}
        self._values = {
            link.name: {
                name: safe_to_take(rows.column(name)).filter(conditions[link.condition])
                if link.condition
                else rows.column(name)
                for name in link.values
            }
            for link in links
        }

    def find(self, keys: pa.Array, times: np.ndarray | None, ours: Key) -> dict[str, Ranges]:
        """By link that has the source's key `ours`: the ranges of rows with these canonical keys and times."""
        (starts, stops), found = self._ranges.take(self._keys.find(keys) + 1, axis=0).T.copy(), {}
        ends: dict[bool, np.ndarray] = {}
        for link in (link for link in self._links if link.ours == ours):
            lo, hi = starts, stops
            if self._times is not None:
                assert times is not None
                earliest, latest = link.edges(times)
                if link.is_join not in ends:
                    ends[link.is_join] = self._search(starts, stops, latest, after=True)
                hi = ends[link.is_join]
                lo = starts if earliest is None else self._search(starts, hi, earliest, after=False)
            if link.condition:
                lo, hi = self._places[link.condition][lo], self._places[link.condition][hi]
            found[link.name] = Ranges(*link.shortened(lo, hi))
        return found

    def results(self, found: Mapping[str, Ranges]) -> dict[str, pa.Array]:
        """The columns of the links in `found`."""
        return {
            name: values
            for link in self._links
            if link.name in found
            for name, values in link.results(self._values[link.name], *found[link.name]).items()
        }

    def value_bytes(self, link: Link, name: str) -> int:
        return value_bytes(self._values[link.name][name])

    @cached_property
    def time_range(self) -> list[int]:
        """The earliest and the latest time, if the rows have any."""
        return [] if self._times is None or not len(self._times) else [int(self._times.min()), int(self._times.max())]

    def _search(self, starts: np.ndarray, stops: np.ndarray, times: np.ndarray, *, after: bool) -> np.ndarray:
        assert self._times is not None
        places = np.empty(len(times), np.int64)
        wanted = read_only(np.ascontiguousarray(times))
        _bisect(read_only(self._times), read_only(starts), read_only(stops), wanted, after, places)
        return places


def repeated_key(link: Link, rows: pa.RecordBatch, places: Places) -> InputError:
    """The error for two prepared rows of a lookup's table that have one key."""
    table, names = link.theirs.table, link.theirs.key.columns
    first, second = places(table, to_numpy(rows.column(PLACE)))
    columns = {
        name: rows.column(shown_column(name) if shown_column(name) in rows.schema.names else KEY) for name in names
    }
    key = shown_key(names, columns, 0)
    return InputError(
        f"The table `{table}` has a key twice: {key} in {first} and in {second}. A join adds one row's columns. "
        "Remove the repeats, add a column to `key`, give the table a `time` to join the latest, or use `aggregate`."
    )


def value_bytes(values: pa.Array) -> int:
    """The mean size of a value."""
    return -(-values.nbytes // max(1, len(values)))


def shown_column(name: str) -> str:
    """The column of a lookup's prepared rows that holds a key column as it was read, for messages."""
    return f"__shown {name}"


def _sorted(rows: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray]:
    """The rows with equal keys together and in order of time, and where each key's rows start and the last end."""
    import polars as pl

    if not rows.num_rows:
        return rows, np.zeros(1, np.int64)
    keys = pl.Series(KEY, rows.column(KEY))
    starts = _run_starts(keys)
    times = [to_numpy(rows.column(TIME))] if TIME in rows.schema.names else []
    # The exchange brings a key's rows together, and a log is mostly written in order of time.
    if keys.gather(starts[:-1]).n_unique() == len(starts) - 1:
        going_back = [1 + np.flatnonzero(column[1:] < column[:-1]) for column in times]
        if all(np.isin(places, starts, kind="table").all() for places in going_back):
            return rows, starts
    frame = pl.DataFrame([keys, *(pl.Series(TIME, column) for column in times)])
    order = frame.select(pl.arg_sort_by(frame.columns, maintain_order=True)).to_series()
    columns = [take(column, order.to_numpy()) for column in rows.columns]
    return pa.RecordBatch.from_arrays(columns, schema=rows.schema), _run_starts(keys.gather(order))


def _run_starts(keys: Any) -> np.ndarray:
    changes = (keys[1:] != keys[:-1]).arg_true().to_numpy().astype(np.int64)
    return np.concatenate([[0], changes + 1, [len(keys)]])


@kernel
def _bisect(
    times: np.ndarray, starts: np.ndarray, stops: np.ndarray, wanted: np.ndarray, after: bool, places: np.ndarray
) -> None:
    """Fill in where each wanted time belongs in its range of `times`: `after` equal ones, or before them."""
    for row in range(len(wanted)):
        place, count, time = starts[row], stops[row] - starts[row], wanted[row]
        while count > 0:
            half = count >> 1
            found = times[np.uint64(place + half)]
            passed = (found < time) | (after & (found == time))
            place += (count - half) * passed
            count = half
        places[row] = place
