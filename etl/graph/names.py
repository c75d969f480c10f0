"""Number the nodes out of core.

Ids follow the order of the names, so none depends on how the edges were cut into runs.
Tasks merge the runs' names, a range at a time, and map each run's ids to the final ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.graph.edge_runs import (
    LAST_KEY,
    EdgeRun,
    NameKey,
    Page,
    in_order,
    pages_within,
)
from etl.graph.staged import Span, write_arrays
from etl.storage.arrays import to_numpy
from etl.storage.records import FileRef, put, table_to_bytes
from etl.storage.store import Store
from etl.vocabulary.table import ValueTable, table_bytes

if TYPE_CHECKING:
    from etl.shuffle.context import RunTasks
    from etl.steps.base import StepContext


_GROUP_ARCS = 1 << 14
# A node's own entries in the adjacency, and the arrays that make them, cost as much as this many arcs.
_NODE_ARCS = 2


@dataclass(frozen=True)
class NameRange:
    names: FileRef
    nodes: int
    maps: list[Span]
    """By run: for each of its names in this range, the node's rank in the range."""
    groups: list[tuple[int, int]]
    """Consecutive groups of nodes: how many, and at most how many arcs leave them."""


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
        for low, high in zip(cuts, [*cuts[1:], LAST_KEY], strict=True)
    ]
    return run_tasks("number nodes", tasks)


def _overlapping(pages: list[Page], low: NameKey, high: NameKey) -> list[Span]:
    start = max(0, bisect_right(pages, low, key=lambda page: page.first) - 1)
    return [page.span for page in pages[start : bisect_left(pages, high, key=lambda page: page.first)]]


def _number_range(staging: Store, low: NameKey, high: NameKey, runs: list[list[Span]]) -> NameRange:
    table = ValueTable(pa.string())
    ids = [
        [table.add(rows[0], to_numpy(rows[1])) for rows in pages_within(staging, spans, low, high)] for spans in runs
    ]
    names, arcs, ranks = in_order(table)
    maps = write_arrays(staging, "maps", (ranks[np.concatenate([np.zeros(0, np.int32), *run])] for run in ids))
    file = put(staging, "graph/names", ".arrow", table_to_bytes(pa.table({"value": names})), durable=False)
    totals = np.cumsum(arcs + _NODE_ARCS)
    lasts = np.append(np.flatnonzero(np.diff(totals // _GROUP_ARCS)), len(totals) - 1)
    groups = zip(np.diff(lasts, prepend=-1).tolist(), np.diff(totals[lasts], prepend=0).tolist(), strict=True)
    return NameRange(file, len(names), maps, list(groups))
