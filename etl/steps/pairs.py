"""The rows of a graph's held-out splits: its held-out edges, and pairs of nodes that no edge joins."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from etl.errors import InputError, listed
from etl.graph.adjacency import Adjacency, AdjacencyFile
from etl.graph.arcs import Graph, build_adjacency
from etl.graph.edge_runs import (
    EdgeRules,
)
from etl.graph.names import NameRange
from etl.graph.staged import Span
from etl.shuffle.context import RunTasks
from etl.shuffle.keys import derived_keys, salt
from etl.sources.edges.format import Holdout
from etl.steps.base import StepContext
from etl.steps.holdout import DividedEdges

# A staged row is two nodes and a label, as int32.
ROW_BYTES = 12
_BLOCK_ROWS = 1 << 16
_ROUNDS = 6


@dataclass(frozen=True)
class HeldOutPairs:
    spans: dict[str, Span] = field(default_factory=dict)
    """By split: its staged rows."""
    edges: int = 0
    counters: dict[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()


def held_out_pairs(
    divided: DividedEdges,
    walked: Graph,
    ranges: Sequence[NameRange],
    holdout: Holdout,
    directed: bool,
    context: StepContext,
    run_tasks: RunTasks,
) -> HeldOutPairs:
    # An adjacency of its own sorts a split's edges and merges their repeats. It lists an undirected edge once.
    rules = EdgeRules(directed=True, keeps_self_loops=False, sums_duplicates=False, second_order=False)
    graphs = {
        split: build_adjacency(runs, ranges, rules, context, run_tasks) for split, runs in divided.held_out.items()
    }
    counters = {"drawn edges that were a node's last, and are walked": divided.spared_now}
    if empty := [split for split, graph in graphs.items() if not graph.edges]:
        raise InputError(
            f"`holdout` leaves {listed(empty)} without an edge: the graph has {walked.edges:,} others, and a node's "
            "last edge is never held out. Raise the share."
        )
    files = {split: graph.file for split, graph in graphs.items()}
    [spans] = run_tasks("draw negatives", [partial(_stage, walked.file, files, holdout.negatives, directed, context)])
    for split, graph in graphs.items():
        counters[f"edges held out for {split}"] = graph.edges
        counters[f"negative pairs in {split}"] = spans[split].size_bytes // ROW_BYTES - graph.edges
    notes = []
    if context.follows_version and not divided.follows_earlier:
        notes.append(
            "`holdout` or `seed` has changed, so edges that earlier versions walked are held out. Train afresh."
        )
    return HeldOutPairs(spans, sum(graph.edges for graph in graphs.values()), counters, notes)


def _stage(
    walked: AdjacencyFile, held_out: Mapping[str, AdjacencyFile], negatives: float, directed: bool, context: StepContext
) -> dict[str, Span]:
    """Write each split's rows. No pair comes twice, in one split or in two."""
    files, spans = [walked, *held_out.values()], {}
    try:
        graphs = [file.mapped() for file in files]
        others, waiting = _non_edges(graphs, directed, context.seed), np.zeros((0, 2), np.int64)
        for split, graph in zip(held_out, graphs[1:], strict=True):
            path, wanted = f"graph/pairs/{uuid.uuid4().hex}", round(negatives * len(graph.neighbours))
            with context.staging.draft("graph/pairs") as draft:
                for edges in _edges(graph):
                    draft.write(_rows(edges, 1))
                while wanted:
                    if (block := waiting if len(waiting) else next(others, None)) is None:
                        raise InputError(
                            f"The graph is so dense that `{split}` lacks {wanted:,} pairs of nodes without an edge. "
                            "Lower `negatives` under `holdout`."
                        )
                    draft.write(_rows(block[:wanted], 0))
                    waiting, wanted = block[wanted:], max(0, wanted - len(block))
                draft.publish(path, durable=False)
            spans[split] = Span(path, 0, draft.size_bytes)
    finally:
        for file in files:
            file.release()
    return spans


def _rows(pairs: np.ndarray, label: int) -> np.ndarray:
    return np.column_stack([pairs, np.full(len(pairs), label)]).astype(np.int32).reshape(-1).view(np.uint8)


def _edges(graph: Adjacency) -> Iterator[np.ndarray]:
    for first in range(0, len(graph.neighbours), _BLOCK_ROWS):
        arcs = np.arange(first, min(first + _BLOCK_ROWS, len(graph.neighbours)))
        yield np.column_stack([graph.offsets.searchsorted(arcs, "right") - 1, graph.neighbours[arcs]])


def _non_edges(graphs: Sequence[Adjacency], directed: bool, seed: int) -> Iterator[np.ndarray]:
    """Blocks of all the pairs that have no edge in either direction, in a random order.

    A Feistel network permutes the pairs, so none is drawn twice and no list of the drawn ones is needed.
    """
    nodes = len(graphs[0].offsets) - 1
    for first in range(0, nodes**2, _BLOCK_ROWS):
        left, right = np.divmod(np.arange(first, min(first + _BLOCK_ROWS, nodes**2)), nodes)
        for number in range(_ROUNDS):
            shifts = derived_keys(salt(f"negatives {number}", seed), right) % np.uint64(nodes)
            left, right = right, (left + shifts.astype(np.int64)) % nodes
        pairs = np.column_stack([left, right])[left != right if directed else left < right]
        for graph in graphs:
            for side in range(1 + directed):
                pairs = pairs[~_has_arcs(graph, pairs[:, side], pairs[:, 1 - side])]
        yield pairs


def _has_arcs(graph: Adjacency, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Bisect the neighbours of all the sources at once."""
    low, high, found = graph.offsets[sources], graph.offsets[sources + 1], np.zeros(len(sources), np.bool_)
    rows = np.arange(len(sources))
    while len(rows := rows[low[rows] < high[rows]]):
        middle = (low[rows] + high[rows]) // 2
        seen, sought = graph.neighbours[middle], targets[rows]
        found[rows] = seen == sought
        low[rows], high[rows] = (
            np.where(seen <= sought, middle + 1, low[rows]),
            np.where(seen < sought, high[rows], middle),
        )
    return found
