"""Walks over a graph, as node ids. The `edges` source makes them, and supplies the nodes' names."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from etl.compiled import kernel, read_only
from etl.features.base import Assets, Encoder, Feature, Fitted, Needs, Summary
from etl.features.ledger import Ledger
from etl.features.protocols import plain_column
from etl.options import OptionError
from etl.storage.arrays import to_numpy
from etl.storage.columns import UNTRAINED, Column

_COLUMN = "walk"
_PAIR_COLUMNS = ("pair", "label")
_CARRY = 256
# The size of one node and its count in the sorted list.
_LISTED_BYTES = 12
# The default for `low`: the summaries that release 0.2 stored have only the list.
_NO_BYTES = np.zeros(0, np.uint8)


class Walk(Feature):
    """A walk of the `edges` source: node ids from 0, and -1 past a dead end.

    With `holdout` it also gives `pair` and `label`, which the held-out splits have in place of a walk.
    """

    type: Literal["walk"]

    def inputs(self, available: Sequence[str]) -> list[str]:
        if _COLUMN not in available:
            raise OptionError("type", "walks come from a graph. Set `format: edges` under `source`.")
        return [_COLUMN, *(name for name in _PAIR_COLUMNS if name in available)]

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        return WalkEncoder(name, inputs) if len(inputs) == 1 else HoldoutEncoder(name, inputs)


class WalkEncoder(Encoder):
    """Counts visits in two parts that add up: `low`, a byte for each node, and a sorted list for the remainder.

    At a byte a node, the counts of a large graph still fit the CPU's cache, and summaries are small and quick to add.
    """

    id_column = _COLUMN
    needs = Needs(unit_bytes=16 << 20)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        return rows.column(0)

    def summarize(self, prepared: pa.Array) -> Summary:
        visits = to_numpy(prepared).reshape(-1)
        size = int(visits.max(initial=-1)) + 1
        if size > _LISTED_BYTES * len(visits):
            nodes, counts = np.unique(visits[visits >= 0], return_counts=True)
            return {"low": _NO_BYTES, "nodes": nodes, "counts": counts}
        low, carries = _count_visits(visits, size)
        nodes, counts = np.unique(carries, return_counts=True)
        return {"low": low, "nodes": nodes, "counts": counts * _CARRY}

    def merge(self, first: Summary, second: Summary) -> Summary:
        short, long = sorted((first.get("low", _NO_BYTES), second.get("low", _NO_BYTES)), key=len)
        low = long.copy()
        low[: len(short)] += short
        carries = np.flatnonzero(low[: len(short)] < short).astype(np.int32)
        nodes, counts = carries, np.full(len(carries), _CARRY)
        for summary in (first, second):
            nodes, counts = _merge_counts(*map(read_only, (nodes, counts, summary["nodes"], summary["counts"])))
        return {"low": low, "nodes": nodes, "counts": counts}

    def count_ids(self, summary: Summary, size: int) -> np.ndarray:
        counts, low = np.zeros(size, np.int64), summary.get("low", _NO_BYTES)
        counts[summary["nodes"]] = summary["counts"]
        counts[: len(low)] += low
        return counts

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return plain_column(self, column).model_copy(update={"dtype": "int64", "pad": -1})


class HoldoutEncoder(WalkEncoder):
    """All shards have one schema, so each row stores a walk, a pair and a label. What its split lacks is padding."""

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        columns = [
            values.fill_null(pa.scalar(pad, values.type)) if values.null_count else values
            for values, pad in zip(rows.columns, ([-1] * rows[0].type.list_size, [-1, -1], UNTRAINED), strict=True)
        ]
        return pa.StructArray.from_arrays(columns, [self.name, *_PAIR_COLUMNS])

    def summarize(self, prepared: pa.Array) -> Summary:
        return super().summarize(prepared.field(0))

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return dict(zip([self.name, *_PAIR_COLUMNS], prepared.flatten(), strict=True))

    def reserved_names(self, *, packed: bool) -> list[str]:
        return list(_PAIR_COLUMNS)

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        plain = super().describe(column, fitted)
        place = {"only_in": "train" if column.name == self.name else "held_out"}
        return plain.model_copy(update=place | ({"pad": UNTRAINED} if column.name == "label" else {}))


@kernel
def _count_visits(visits: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the low byte of each node's count, and a node's id for each time that its byte overflowed."""
    low, carries = np.zeros(size, np.uint8), np.empty(len(visits) // _CARRY, np.int32)
    found = 0
    for node in visits:
        if node >= 0:
            low[np.uint32(node)] = count = (np.int64(low[np.uint32(node)]) + 1) % _CARRY
            if count == 0:
                carries[found] = node
                found += 1
    return low, carries[:found]


@kernel
def _merge_counts(
    left: np.ndarray, left_counts: np.ndarray, right: np.ndarray, right_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    nodes, counts = np.empty(len(left) + len(right), np.int32), np.empty(len(left) + len(right), np.int64)
    i = j = found = np.uint64(0)
    while i < len(left) and j < len(right):
        node = min(left[i], right[j])
        in_left, in_right = left[i] == node, right[j] == node
        nodes[found], counts[found] = node, left_counts[i] * in_left + right_counts[j] * in_right
        i, j, found = i + np.uint64(in_left), j + np.uint64(in_right), found + np.uint64(1)
    for rest, rest_counts in ((left[i:], left_counts[i:]), (right[j:], right_counts[j:])):
        for k in range(len(rest)):
            nodes[found], counts[found] = rest[k], rest_counts[k]
            found += np.uint64(1)
    return nodes[:found], counts[:found]
