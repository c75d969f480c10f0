"""Walks over a graph, as node ids. The `edges` source makes them, and supplies the nodes' names."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from etl.compiled import kernel, read_only
from etl.features.base import Assets, Encoder, Feature, Fitted, Summary
from etl.features.ledger import Ledger
from etl.options import OptionError
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column

_COLUMN = "walk"


class Walk(Feature):
    """A walk of the `edges` source: node ids from 0, and -1 past a dead end."""

    type: Literal["walk"]

    def inputs(self, available: Sequence[str]) -> list[str]:
        if _COLUMN not in available:
            raise OptionError("type", "walks come from a graph. Set `format: edges` under `source`.")
        return [_COLUMN]

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        return WalkEncoder(name, inputs)


class WalkEncoder(Encoder):
    """Its summary is the visited nodes in order, each with its number of visits."""

    id_column = _COLUMN
    unit_bytes = 16 << 20

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        return rows.column(0)

    def summarize(self, prepared: pa.Array) -> Summary:
        visits = to_numpy(prepared).reshape(-1)
        size = int(visits.max(initial=-1)) + 1
        if size > 2 * len(visits):
            nodes, counts = np.unique(visits[visits >= 0], return_counts=True)
        else:
            nodes, counts = _tally(visits, size)
        return {"nodes": nodes, "counts": counts}

    def merge(self, first: Summary, second: Summary) -> Summary:
        nodes, counts = _added(*(read_only(own[key]) for own in (first, second) for key in ("nodes", "counts")))
        return {"nodes": nodes, "counts": counts}

    def count_ids(self, summary: Summary, size: int) -> np.ndarray:
        counts = np.zeros(size, np.int64)
        counts[summary["nodes"]] = summary["counts"]
        return counts

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return super().describe(column, fitted).model_copy(update={"dtype": "int64", "pad": -1})


@kernel
def _tally(visits: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    seen = np.zeros(size + 1, np.int32)
    for node in visits:
        seen[np.uint32(node + 1)] += 1
    nodes, counts = np.empty(size, np.int32), np.empty(size, np.int64)
    found = 0
    for node in range(size):
        nodes[found], counts[found] = node, seen[node + 1]
        found += seen[node + 1] > 0
    return nodes[:found], counts[:found]


@kernel
def _added(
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
