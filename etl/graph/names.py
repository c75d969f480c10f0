"""Numbering the nodes out of core.

Ids follow the names' order: shorter first, then by bytes. Whole numbers are thus in numeric order, and no id depends on
how the edges were cut into runs. A run holds edges under ids of its own, and its names in order, in small pages.
Tasks then merge the runs' names, a range at a time, and map each run's ids to the final ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.graph.staged import Span, read_array, write_arrays
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.storage.records import FileRef, put, table_to_bytes
from etl.storage.store import Store
from etl.vocabulary.table import ValueTable, table_bytes

if TYPE_CHECKING:
    from etl.shuffle.context import RunTasks
    from etl.steps.base import StepContext

NameKey = tuple[int, bytes]

_LAST_KEY = (1 << 62, b"")
_PAGE_NAMES = 4096
_PAGE = pa.schema({"name": pa.string(), "arcs": pa.int64()})
# What an edge of a run takes at most, which is when it becomes two arcs and is sorted.
_EDGE_BYTES = 128
_GROUP_ARCS = 1 << 14
# A node's own entries in the adjacency, and the arrays that make them, cost as much as this many arcs.
_NODE_ARCS = 2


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


@dataclass(frozen=True)
class NameRange:
    names: FileRef
    nodes: int
    maps: list[Span]
    """By run: for each of its names in this range, the node's rank in the range."""
    groups: list[tuple[int, int]]
    """Consecutive groups of nodes: how many, and at most how many arcs leave them."""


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
        names, arcs, ranks = _in_order(self._table)
        weights = np.concatenate([np.zeros(0), *self._weights])
        rows = pa.RecordBatch.from_arrays([names, to_arrow(arcs)], schema=_PAGE)
        slices = [rows.slice(first, _PAGE_NAMES) for first in range(0, len(names), _PAGE_NAMES)]
        arrays = chain([ranks[np.concatenate(self._ends)], weights], (page.serialize() for page in slices))
        ends, weight_span, *spans = write_arrays(self._staging, "edges", arrays)
        pages = [Page(_key(page[0][0]), len(page), span) for page, span in zip(slices, spans, strict=True)]
        extremes = (float(weights.min()), float(weights.max())) if len(weights) else (1.0, 1.0)
        self._runs.append(
            EdgeRun(ends, weight_span if self._weights else None, extremes if self._edges else None, self._edges, pages)
        )
        self._reset()


def number_nodes(runs: Sequence[EdgeRun], context: "StepContext", run_tasks: "RunTasks") -> list[NameRange]:
    """Number the nodes in ranges of names, each small enough for a task even if no two runs share a name."""
    pages = sorted(page for run in runs for page in run.pages)
    cuts, held = [pages[0].first], 0
    for page in pages:
        if held > context.task_bytes // 2 and page.first > cuts[-1]:
            cuts.append(page.first)
            held = 0
        held += table_bytes(page.names, page.span.size_bytes - 12 * page.names)
    tasks = [
        partial(_number_range, context.staging, low, high, [_overlapping(run.pages, low, high) for run in runs])
        for low, high in zip(cuts, [*cuts[1:], _LAST_KEY], strict=True)
    ]
    return run_tasks("number nodes", tasks)


def names_of(staging: Store, run: EdgeRun) -> Iterator[pa.Array]:
    """A run's names, in the order of its own ids."""
    return (rows[0] for rows in _pages_within(staging, [page.span for page in run.pages], (0, b""), _LAST_KEY))


def _overlapping(pages: list[Page], low: NameKey, high: NameKey) -> list[Span]:
    start = max(0, bisect_right(pages, low, key=lambda page: page.first) - 1)
    return [page.span for page in pages[start : bisect_left(pages, high, key=lambda page: page.first)]]


def _number_range(staging: Store, low: NameKey, high: NameKey, runs: list[list[Span]]) -> NameRange:
    table = ValueTable(pa.string())
    ids = [
        [table.add(rows[0], to_numpy(rows[1])) for rows in _pages_within(staging, spans, low, high)] for spans in runs
    ]
    names, arcs, ranks = _in_order(table)
    maps = write_arrays(staging, "maps", (ranks[np.concatenate([np.zeros(0, np.int32), *run])] for run in ids))
    file = put(staging, "graph/names", ".arrow", table_to_bytes(pa.table({"value": names})), durable=False)
    totals = np.cumsum(arcs + _NODE_ARCS)
    lasts = np.append(np.flatnonzero(np.diff(totals // _GROUP_ARCS)), len(totals) - 1)
    groups = zip(np.diff(lasts, prepend=-1).tolist(), np.diff(totals[lasts], prepend=0).tolist(), strict=True)
    return NameRange(file, len(names), maps, list(groups))


def _pages_within(staging: Store, spans: list[Span], low: NameKey, high: NameKey) -> Iterator[pa.RecordBatch]:
    """Read a run's names from `low` to before `high`. The pages are adjacent, so one request fetches them."""
    if not spans:
        return
    whole = spans[0]._replace(size_bytes=sum(span.size_bytes for span in spans))
    data = pa.py_buffer(read_array(staging, whole, np.uint8))
    for span in spans:
        rows = pa.ipc.read_record_batch(data.slice(span.offset - whole.offset, span.size_bytes), _PAGE)
        yield rows[bisect_left(rows[0], low, key=_key) : bisect_left(rows[0], high, key=_key)]


def _in_order(table: ValueTable) -> tuple[pa.Array, np.ndarray, np.ndarray]:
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
