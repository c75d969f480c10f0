"""From runs of edges to the adjacency, out of core. An arc is an edge in one direction.

One round of tasks gives each run's edges their final ids and partitions the arcs by ranges of source nodes. The next
sorts a range, merges its duplicates and indexes it. The last joins the ranges into one file.
"""

import uuid
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from etl.errors import BudgetError, InputError
from etl.graph.adjacency import ARRAYS, AdjacencyFile
from etl.graph.edge_runs import (
    EdgeRules,
    EdgeRun,
)
from etl.graph.names import NameRange
from etl.graph.staged import Span, read_array, write_arrays
from etl.options import format_size
from etl.storage.store import Store

if TYPE_CHECKING:
    from etl.shuffle.context import RunTasks
    from etl.steps.base import StepContext

# An arc's key is its source, then its target.
_KEY = np.dtype([("key", "<i8")])
_WEIGHTED = np.dtype([("key", "<i8"), ("weight", "<f8")])
_TARGET_BITS = 32
# What an arc takes at most while its range is indexed.
_WORK_BYTES = {_KEY: 40, _WEIGHTED: 96}
_ALIGNMENT = 64


class Graph(NamedTuple):
    file: AdjacencyFile
    nodes: int
    edges: int
    self_loops: int
    dead_ends: int
    largest_degree: int


def build_adjacency(
    runs: Sequence[EdgeRun],
    ranges: Sequence[NameRange],
    rules: EdgeRules,
    context: "StepContext",
    run_tasks: "RunTasks",
) -> Graph:
    firsts = [0, *accumulate(name_range.nodes for name_range in ranges)]
    if firsts[-1] >= 2**31:
        raise InputError(f"The graph has {firsts[-1]:,} nodes, and ids are 32 bits wide: at most {2**31 - 1:,} fit.")
    # Weights that are all equal change no probability.
    varied = len({weight for run in runs for weight in run.weight_range or ()}) > 1
    kind = _WEIGHTED if varied or rules.sums_duplicates else _KEY
    bounds = _source_ranges(ranges, _WORK_BYTES[kind], context.task_bytes)
    partition_tasks = []
    for number, run in enumerate(runs):
        maps = [(name_range.maps[number], first) for name_range, first in zip(ranges, firsts, strict=False)]
        partition_tasks.append(partial(_partition, context.staging, rules, kind, run.ends, run.weights, maps, bounds))
    partitioned = run_tasks("sort edges", partition_tasks)
    index_tasks = [
        partial(_index, context.staging, rules, kind, first, stop, [spans[number] for spans in partitioned])
        for number, (first, stop) in enumerate(pairwise(bounds))
    ]
    arrays, edges, self_loops, dead_ends, degrees = zip(*run_tasks("index neighbours", index_tasks), strict=True)
    [file] = run_tasks("join adjacency", [partial(_join, context.staging, list(arrays))])
    return Graph(file, firsts[-1], sum(edges), sum(self_loops), sum(dead_ends), max(degrees))


def _source_ranges(ranges: Sequence[NameRange], arc_bytes: int, task_bytes: int) -> list[int]:
    """The first node of each range, and then the number of nodes."""
    bounds, node, held = [0], 0, 0
    for nodes, arcs in (group for name_range in ranges for group in name_range.groups):
        if arcs * arc_bytes > task_bytes:
            raise BudgetError(
                f"One node of the graph is in up to {arcs:,} edges. Sorting them takes "
                f"{format_size(arcs * arc_bytes)}, and a task has {format_size(task_bytes)}. "
                "Raise --memory, or lower --workers."
            )
        if held and (held + arcs) * arc_bytes > task_bytes:
            bounds.append(node)
            held = 0
        node, held = node + nodes, held + arcs
    return [*bounds, node]


def _partition(
    staging: Store,
    rules: EdgeRules,
    kind: np.dtype,
    ends: Span,
    weights: Span | None,
    maps: list[tuple[Span, int]],
    bounds: list[int],
) -> list[Span]:
    """Write a run's arcs by range. The arcs keep the source's order, so that no sum of weights depends on the runs."""
    ids = np.concatenate([read_array(staging, span, np.int32) + np.int32(first) for span, first in maps])
    pairs = ids[read_array(staging, ends, np.int32)].reshape(-1, 2)
    arcs = np.empty((len(pairs), 1 if rules.directed else 2), kind)
    for side in range(arcs.shape[1]):
        arcs["key"][:, side] = pairs[:, side].astype(np.int64) << _TARGET_BITS | pairs[:, 1 - side]
    if kind == _WEIGHTED:
        arcs["weight"] = 1 if weights is None else read_array(staging, weights, np.float64)[:, None]
    arcs = arcs.reshape(-1)
    if not rules.directed and len(loops := np.flatnonzero(pairs[:, 0] == pairs[:, 1])):
        arcs = np.delete(arcs, 2 * loops)
    partitions = np.searchsorted(np.array(bounds[1:]) << _TARGET_BITS, arcs["key"], side="right")
    stops = np.cumsum(np.bincount(partitions, minlength=len(bounds) - 1))
    partitions = partitions.astype(np.min_scalar_type(len(bounds)))
    arcs = arcs.take(np.argsort(partitions, kind="stable"))
    return write_arrays(staging, "arcs", np.split(arcs, stops[:-1]))


def _index(
    staging: Store, rules: EdgeRules, kind: np.dtype, first: int, stop: int, spans: list[Span]
) -> tuple[dict[str, Span], int, int, int, int]:
    """Index a range of nodes. Returns the arrays, the edges, self-loops and dead ends, and the largest degree."""
    # Imported on use, since it loads numba.
    from etl.graph import sampling

    keys, weights = _distinct(np.concatenate([read_array(staging, span, kind) for span in spans]), rules)
    offsets = np.searchsorted(keys, np.arange(first, stop + 1) << _TARGET_BITS)
    neighbours, sources = keys.astype(np.int32), (keys >> _TARGET_BITS).astype(np.int32)
    del keys
    arrays = {"offsets": offsets[1:], "neighbours": neighbours}
    if rules.second_order:
        arrays["signatures"] = sampling.signatures(offsets, neighbours)
    if weights is not None:
        shares, arrays["thresholds"], arrays["aliases"] = sampling.alias_tables(offsets, neighbours, weights)
        if rules.second_order:
            arrays["shares"] = shares
    degrees = np.diff(offsets)
    edges = len(neighbours) if rules.directed else int((sources <= neighbours).sum())
    written = dict(zip(arrays, write_arrays(staging, "parts", arrays.values()), strict=True))
    return written, edges, int((sources == neighbours).sum()), int((degrees == 0).sum()), int(degrees.max())


def _distinct(arcs: np.ndarray, rules: EdgeRules) -> tuple[np.ndarray, np.ndarray | None]:
    """Sort the arcs and merge duplicates. Returns their keys and their weights."""
    if arcs.dtype == _WEIGHTED:
        arcs = arcs.take(np.argsort(arcs["key"], kind="stable"))
    else:
        arcs.view(np.int64).sort()
    keys = arcs["key"]
    new = np.ones(len(keys), np.bool_)
    new[1:] = keys[1:] != keys[:-1]
    if arcs.dtype == _KEY:
        return keys[new], None
    with np.errstate(over="ignore"):
        weights = (np.add if rules.sums_duplicates else np.maximum).reduceat(arcs["weight"], np.flatnonzero(new))
    if np.isinf(weights).any():
        raise InputError("The weights of a repeated edge add up to more than a 64-bit float holds. Scale them down.")
    return keys[new], weights


def _join(staging: Store, parts: list[dict[str, Span]]) -> AdjacencyFile:
    path, byte_ranges = f"graph/adjacency-{uuid.uuid4().hex}", {}
    with staging.draft("graph") as draft:
        for name in parts[0]:
            draft.write(bytes(-draft.size_bytes % _ALIGNMENT))
            start, arcs = draft.size_bytes, 0
            if name == "offsets":
                draft.write(np.zeros(1, ARRAYS[name]).view(np.uint8))
            for part in parts:
                values = read_array(staging, part[name], ARRAYS[name])
                if name == "offsets":
                    values = values + arcs
                    arcs = int(values[-1])
                draft.write(values.view(np.uint8))
            byte_ranges[name] = (start, draft.size_bytes)
        draft.publish(path, durable=False)
    return AdjacencyFile(staging, path, draft.size_bytes, byte_ranges)
