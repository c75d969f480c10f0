"""Take the held-out edges from the runs, out of core, before the adjacency is built.

A hash of its two names and the seed gives each pair of nodes a draw, and a low draw holds the pair out. A node spares
the edge with its highest draw, and so keeps one. One round of tasks finds the highest draws in each run, the next in
each range of names, and the last divides each run. A spared edge has been walked, so later builds spare it too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.graph.edge_runs import (
    EdgeRun,
    names_of,
    weight_range,
)
from etl.graph.names import NameRange
from etl.graph.staged import Span, read_array, write_arrays
from etl.shuffle.context import RunTasks
from etl.shuffle.keys import draws, mix, salt
from etl.steps.base import StepContext
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes
from etl.vocabulary.table import hashes_of


class DividedEdges(NamedTuple):
    walked: list[EdgeRun]
    held_out: dict[str, list[EdgeRun]]
    """By split. An undirected edge starts at its lower id."""
    spared: FileRef
    """The identities of the edges that were drawn and yet walked, in this version or an earlier one."""
    spared_now: int
    follows_earlier: bool
    """Whether the last version had this seed and no smaller a share, so that no edge which it walked is held out."""


def hold_out(
    runs: Sequence[EdgeRun],
    ranges: Sequence[NameRange],
    shares: dict[str, float],
    directed: bool,
    context: StepContext,
    run_tasks: RunTasks,
) -> DividedEdges:
    # `test` has the lowest draws, so that it keeps its edges when the share of `validation` changes.
    divider = _Divider(context, dict(sorted(shares.items())), directed)
    [(earlier, earlier_share)] = run_tasks("recall spared edges", [divider.earlier_spared])
    divider = replace(divider, earlier=earlier)
    maps = [[name_range.maps[number] for name_range in ranges] for number in range(len(runs))]
    tasks = [partial(divider.highest_in_run, run, run_maps) for run, run_maps in zip(runs, maps, strict=True)]
    by_range = zip(*run_tasks("draw edges", tasks), strict=True)
    tasks = [partial(divider.highest_in_range, *pair) for pair in zip(ranges, by_range, strict=True)]
    by_run = zip(*run_tasks("find last edges", tasks), strict=True)
    divided = run_tasks("hold out edges", [partial(divider.divide, *pair) for pair in zip(runs, by_run, strict=True)])
    walked, held_out, spared = zip(*divided, strict=True)
    [(file, count)] = run_tasks("list spared edges", [partial(divider.list_spared, spared)])
    by_split = {split: [of_run[split] for of_run in held_out] for split in shares}
    return DividedEdges(list(walked), by_split, file, count, sum(shares.values()) <= earlier_share)


@dataclass(frozen=True)
class _Divider:
    context: StepContext
    shares: dict[str, float]
    directed: bool
    earlier: Span | None = None
    """The sorted identities of the edges that earlier versions spared."""

    def earlier_spared(self) -> tuple[Span | None, float]:
        """The last version's list, and the share that it drew. Under another seed neither means anything."""
        table = table_from_bytes(get(*self.context.earlier_state)) if self.context.earlier_state else None
        if table is None or int(table.schema.metadata[b"seed"]) != self.context.seed:
            return None, 0.0
        return self._write([to_numpy(table["identity"].combine_chunks())])[0], float(table.schema.metadata[b"share"])

    def highest_in_run(self, run: EdgeRun, maps: list[Span]) -> list[Span]:
        """By range of names: each node's highest draw among the edges that leave it, and among those that reach it."""
        ends, identities, drawn = self._drawn(run)
        drawn[np.isin(identities, self._earlier())] = 1
        drawn[ends[:, 0] == ends[:, 1]] = -1
        highest = np.full((sum(page.names for page in run.pages), 2), -1.0)
        for side in range(2):
            np.maximum.at(highest[:, side], ends[:, side], drawn)
        if not self.directed:
            highest[:] = highest.max(axis=1, keepdims=True)
        return self._write(np.split(highest, np.cumsum([span.size_bytes // 4 for span in maps])[:-1]))

    def highest_in_range(self, name_range: NameRange, by_run: Sequence[Span]) -> list[Span]:
        """By run: the same for its nodes in this range, over the whole graph."""
        staging, highest = self.context.staging, np.full((name_range.nodes, 2), -1.0)
        ranks = [read_array(staging, span, np.int32) for span in name_range.maps]
        for nodes, span in zip(ranks, by_run, strict=True):
            highest[nodes] = np.maximum(highest[nodes], read_array(staging, span, np.float64).reshape(-1, 2))
        return self._write(highest[nodes] for nodes in ranks)

    def divide(self, run: EdgeRun, by_range: Sequence[Span]) -> tuple[EdgeRun, dict[str, EdgeRun], Span]:
        """The run's walked edges, its held-out ones by split, and the identities of those that are spared."""
        staging, (ends, identities, drawn) = self.context.staging, self._drawn(run)
        highest = np.concatenate([read_array(staging, span, np.float64) for span in by_range]).reshape(-1, 2)
        parts = np.searchsorted(np.cumsum(list(self.shares.values())), drawn, "right")
        chosen = np.flatnonzero((parts < len(self.shares)) & (ends[:, 0] != ends[:, 1]))
        # Both ends and both sides are asked, so that an edge and its reverse have one fate.
        spared = np.isin(identities[chosen], self._earlier())
        for side in range(2):
            spared |= (highest[ends[chosen, side]] == drawn[chosen, None]).any(axis=1)
        held, is_walked = chosen[~spared], np.ones(len(ends), np.bool_)
        is_walked[held] = False
        weights = read_array(staging, run.weights, np.float64)[is_walked] if run.weights else np.zeros(0)
        pairs = ends[held] if self.directed else np.sort(ends[held], axis=1)
        by_split = [pairs[parts[held] == number] for number in range(len(self.shares))]
        arrays = [ends[is_walked], weights, np.unique(identities[chosen[spared]]), *by_split]
        walked, weight_span, listed, *spans = self._write(arrays)
        count = len(ends) - len(held)
        return (
            EdgeRun(walked, run.weights and weight_span, weight_range(weights, count), count, run.pages),
            {
                split: EdgeRun(span, None, None, len(edges), run.pages)
                for split, span, edges in zip(self.shares, spans, by_split, strict=True)
            },
            listed,
        )

    def list_spared(self, by_run: Sequence[Span]) -> tuple[FileRef, int]:
        """The list for the next build, and how many of its edges are in this graph."""
        spared = np.zeros(0, np.uint64)
        for span in by_run:
            spared = np.union1d(spared, read_array(self.context.staging, span, np.uint64))
        settings = {"seed": str(self.context.seed), "share": str(sum(self.shares.values()))}
        table = pa.table({"identity": to_arrow(np.union1d(spared, self._earlier()))}, metadata=settings)
        return put(self.context.pending, "fitted/spared", ".arrow", table_to_bytes(table), durable=False), len(spared)

    def _drawn(self, run: EdgeRun) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The run's edges, with the identity and the draw of each. Neither depends on the edge's direction."""
        hashes = mix(np.concatenate([hashes_of(names) for names in names_of(self.context.staging, run)]))
        ends = read_array(self.context.staging, run.ends, np.int32).reshape(-1, 2)
        identities = hashes[ends[:, 0]] + hashes[ends[:, 1]]
        return ends, identities, draws(identities, salt("holdout", self.context.seed))

    def _earlier(self) -> np.ndarray:
        return read_array(self.context.staging, self.earlier, np.uint64) if self.earlier else np.zeros(0, np.uint64)

    def _write(self, arrays: Iterable[np.ndarray]) -> list[Span]:
        return write_arrays(self.context.staging, "holdout", arrays)
