"""Stage edges as runs. A run holds edges under ids of its own, and its nodes' names in order, in small pages.

Names are ordered shorter first, and then by bytes, so that whole numbers are in numeric order.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.graph.staged import Span, read_array, write_arrays
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.storage.store import Store
from etl.vocabulary.table import ValueTable

NameKey = tuple[int, bytes]
LAST_KEY = (1 << 62, b"")
_PAGE_NAMES = 4096
_PAGE = pa.schema({"name": pa.string(), "arcs": pa.int64()})
# What an edge of a run takes at most, which is when it becomes two arcs and is sorted.
_EDGE_BYTES = 128


class EdgeRules(NamedTuple):
    directed: bool
    keeps_self_loops: bool
    sums_duplicates: bool
    """Otherwise a repeated edge has the largest of its weights."""
    second_order: bool
    """Whether a step of a walk depends on the previous one, which takes further arrays."""


class Page(NamedTuple):
    first: NameKey
    names: int
    span: Span


@dataclass(frozen=True)
class EdgeRun:
    ends: Span
    """int32 pairs: each end's rank among the run's names."""
    weights: Span | None
    weight_range: tuple[float, float] | None
    """None if the run has names but no edges."""
    edges: int
    pages: list[Page]


class EdgeRunWriter:
    """Stages edges as runs. A node counts even if its edges are all filtered."""

    def __init__(self, staging: Store, rules: EdgeRules, task_bytes: int) -> None:
        self._staging, self._rules, self._task_bytes = staging, rules, task_bytes
        self._runs: list[EdgeRun] = []
        self._reset()

    def add(self, sources: pa.Array, targets: pa.Array, weights: np.ndarray | None) -> dict[str, np.ndarray]:
        """Add edges between named nodes. Returns a mask of the filtered edges for each reason."""
        ones = np.ones(len(sources), np.int64)
        source_ids = self._table.add(sources, ones)
        ends = np.stack([source_ids, self._table.add(targets, None if self._rules.directed else ones)], axis=1)
        filtered = {} if self._rules.keeps_self_loops else {"self-loop": ends[:, 0] == ends[:, 1]}
        if weights is not None:
            filtered["zero weight"] = weights == 0
        elif self._rules.sums_duplicates:
            weights = np.ones(len(ends))
        kept = ~np.any([np.zeros(len(ends), np.bool_), *filtered.values()], axis=0)
        self._ends.append(ends if kept.all() else ends[kept])
        self._edges += len(self._ends[-1])
        if weights is not None:
            self._weights.append(weights[kept])
        # The table may double before the next check.
        if max(self._edges * _EDGE_BYTES, 5 * self._table.size_bytes) >= self._task_bytes:
            self._flush()
        return filtered

    def close(self) -> list[EdgeRun]:
        self._flush()
        return self._runs

    def _reset(self) -> None:
        self._table = ValueTable(pa.string())
        self._ends: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []
        self._edges = 0

    def _flush(self) -> None:
        if not self._table.size:
            return
        names, arcs, ranks = in_order(self._table)
        weights = np.concatenate([np.zeros(0), *self._weights])
        rows = pa.RecordBatch.from_arrays([names, to_arrow(arcs)], schema=_PAGE)
        slices = [rows.slice(first, _PAGE_NAMES) for first in range(0, len(names), _PAGE_NAMES)]
        arrays = chain([ranks[np.concatenate(self._ends)], weights], (page.serialize() for page in slices))
        ends, weight_span, *spans = write_arrays(self._staging, "edges", arrays)
        pages = [Page(_key(page[0][0]), len(page), span) for page, span in zip(slices, spans, strict=True)]
        extremes = weight_range(weights, self._edges)
        self._runs.append(EdgeRun(ends, weight_span if self._weights else None, extremes, self._edges, pages))
        self._reset()


def weight_range(weights: np.ndarray, edges: int) -> tuple[float, float] | None:
    """The least and the greatest weight of a run. Edges without `weights` weigh 1."""
    if not edges:
        return None
    return (float(weights.min()), float(weights.max())) if len(weights) else (1.0, 1.0)


def names_of(staging: Store, run: EdgeRun) -> Iterator[pa.Array]:
    """A run's names, in the order of its own ids."""
    return (rows[0] for rows in pages_within(staging, [page.span for page in run.pages], (0, b""), LAST_KEY))


def pages_within(staging: Store, spans: list[Span], low: NameKey, high: NameKey) -> Iterator[pa.RecordBatch]:
    """Read a run's names from `low` to before `high`. The pages are adjacent, so one request fetches them."""
    if not spans:
        return
    whole = spans[0]._replace(size_bytes=sum(span.size_bytes for span in spans))
    data = pa.py_buffer(read_array(staging, whole, np.uint8))
    for span in spans:
        rows = pa.ipc.read_record_batch(data.slice(span.offset - whole.offset, span.size_bytes), _PAGE)
        yield rows[bisect_left(rows[0], low, key=_key) : bisect_left(rows[0], high, key=_key)]


def in_order(table: ValueTable) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The sorted names, their counts, and the rank of each name by its id in `table`."""
    names = table.values()
    keys = pa.table({"length": to_arrow(np.diff(offsets_of(names))), "name": names})
    order = to_numpy(pc.sort_indices(keys, [("length", "ascending"), ("name", "ascending")]), np.int64)
    ranks = np.zeros(len(names) + 1, np.int32)
    ranks[order + 1] = np.arange(len(names), dtype=np.int32)
    return names.take(to_arrow(order)), table.counts()[order], ranks


def _key(name: pa.Scalar) -> NameKey:
    data = name.as_py().encode()
    return len(data), data
