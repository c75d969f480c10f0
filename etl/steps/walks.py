"""The step that builds a graph from its edges, and gives node2vec walks over it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import PrivateAttr

from etl.accounting import RowAudit, RowAuditor, total_audit
from etl.errors import InputError
from etl.features.ledger import Ledger
from etl.graph.adjacency import AdjacencyFile
from etl.graph.arcs import Graph, build_adjacency
from etl.graph.names import EdgeRules, EdgeRun, EdgeRunWriter, number_nodes
from etl.shuffle.context import RunTasks
from etl.sources.base import Format, Part, Probe, Records, Request
from etl.sources.edges.format import COMMENT, Edges, Walks
from etl.sources.listing import SourceFile
from etl.sources.units import UNIT_ROWS, FileRange, Unit, read_unit
from etl.steps.base import Rows, Step, StepContext, StepResult
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.filesystems import Options as StorageOptions
from etl.storage.manifest import Accounts

_COLUMN = "walk"
_CHUNK_BYTES, _UNIT_BYTES = 512 << 10, 64 << 20
_MOST_WALKS = 1 << 40
# A task holds the visits of each node up to three times while it adds them up, and the fit holds the names too.
_NODE_BYTES = 36
# Walks belong to no file, so renaming or splitting the files changes no byte of a shard.
_WALKS = SourceFile("walks", "walks", "train", 0, "")


class WalkReader(Format):
    """Generates walks over a staged adjacency. Parts count walks: first node 0's, then node 1's, and so on."""

    walks: Walks
    seed: int
    nodes: int
    _adjacency: AdjacencyFile = PrivateAttr()

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return False

    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        row_bytes, count = 4 * self.walks.length, self.nodes * self.walks.per_node
        part_count = -(-count // min(UNIT_ROWS, part_bytes // row_bytes))
        cuts = [count * number // part_count for number in range(part_count + 1)]
        parts = [Part(start, stop, (stop - start) * row_bytes, stop - start) for start, stop in pairwise(cuts)]
        return Probe(_schema(self.walks), parts)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        # Imported on use, since it loads numba.
        from etl.graph.sampling import walk

        walks, graph = self.walks, tuple(self._adjacency.mapped())
        rows = max(1, min(request.chunk_rows, request.chunk_bytes // (4 * walks.length)))
        for first in range(parts[0].start, parts[-1].stop, rows):
            out = np.empty((min(rows, parts[-1].stop - first), walks.length), np.int32)
            walk(graph, walks.directed, 1 / walks.p, 1 / walks.q, np.uint64(self.seed), walks.per_node, first, out)
            yield Records(pa.RecordBatch.from_arrays([to_arrow(out)], [_COLUMN]), np.arange(first, first + len(out)))


class WalksStep(Step):
    id_columns = (_COLUMN,)
    row_unit = "walks"

    def __init__(self, walks: Walks) -> None:
        self.walks = walks

    @classmethod
    def for_source(cls, source: Format) -> Self | None:
        return cls(source.walks) if isinstance(source, Edges) else None

    def schema(self, inputs: pa.Schema) -> pa.Schema:
        return _schema(self.walks)

    def run(self, rows: Rows, context: StepContext, run_tasks: RunTasks) -> StepResult:
        walks = self.walks
        rules = EdgeRules(
            walks.directed, walks.self_loops == "keep", walks.duplicates == "sum", walks.p != 1 or walks.q != 1
        )
        tasks = [partial(_stage_edges, rows.format, rows.schema, unit, rules, context) for unit in rows.units]
        staged = run_tasks("read edges", tasks)
        runs = [run for unit_runs, _ in staged for run in unit_runs]
        audit = total_audit([unit_audit for _, unit_audit in staged])
        notes = _layout_notes(rows.units)
        if not (edges := sum(run.edges for run in runs)):
            lines = [f"  {count:,} filtered: {reason}" for reason, count in audit.accounts.filtered.items()]
            lines += [f"  rejected: {reason} ({example})" for reason, example in audit.examples.items()]
            raise InputError("\n".join([f"The graph is empty: no edges are left. {notes[0]}", *lines]))

        name_ranges = number_nodes(runs, context, run_tasks)
        names = [name_range.names for name_range in name_ranges]
        names_bytes = sum(file.size_bytes for file in names)
        graph = build_adjacency(runs, name_ranges, rules, context, run_tasks)
        count = graph.nodes * walks.per_node
        if count > _MOST_WALKS or names_bytes >= 2**31:
            finding = f"{count:,} walks are more than 2**40" if count > _MOST_WALKS else "their names pass 2 GiB"
            raise InputError(f"The graph has {graph.nodes:,} nodes, and {finding}, which is the most a dataset holds.")
        accounts = Accounts(
            read=edges,
            kept=graph.edges,
            filtered={"duplicate edge, merged": edges - graph.edges},
            counters={"nodes": graph.nodes, "self-loops kept": graph.self_loops, "dead ends": graph.dead_ends},
        )
        size = f"{graph.nodes:,} nodes and {graph.edges:,} {'directed' if walks.directed else 'undirected'} edges"
        return StepResult(
            rows=self._walks_over(graph, context.seed),
            audit=total_audit([audit, RowAudit(accounts, (), {}, {})]),
            stored_bytes=count * walks.length * 4,
            vocabularies={_COLUMN: names},
            mapped_bytes=graph.file.size_bytes,
            task_bytes=graph.nodes * _NODE_BYTES + 2 * names_bytes,
            release=graph.file.release,
            notes=[*notes, f"The graph has {size}. The largest degree is {graph.largest_degree:,}."],
        )

    def _walks_over(self, graph: Graph, seed: int) -> Rows:
        reader = WalkReader(walks=self.walks, seed=seed, nodes=graph.nodes)
        reader._adjacency = graph.file
        probe = reader.probe(_WALKS, _UNIT_BYTES, {})
        units = [Unit([FileRange(0, _WALKS, [part])], part.size_bytes, part.stop - part.start) for part in probe.parts]
        return Rows(reader, probe.schema, units)


def _schema(walks: Walks) -> pa.Schema:
    return pa.schema({_COLUMN: pa.list_(pa.int32(), walks.length)})


def _stage_edges(
    source: Format, schema: pa.Schema, unit: Unit, rules: EdgeRules, context: StepContext
) -> tuple[list[EdgeRun], RowAudit]:
    """Write a unit's edges as runs. The audit leaves out the edges in the runs, which may yet prove duplicates."""
    files = {file_range.number: str(file_range.file) for file_range in unit.ranges}
    auditor, counters = RowAuditor(context.pending, source, files.__getitem__), Counter[str]()
    writer = EdgeRunWriter(context.staging, rules, context.task_bytes)
    request = Request(schema, _CHUNK_BYTES, storage_options=context.storage_options)
    for chunk in read_unit(source, unit, request):
        sources, targets, *weights = chunk.rows.columns
        ledger = Ledger(len(sources))
        for reason, filtered in writer.add(sources, targets, to_numpy(weights[0]) if weights else None).items():
            ledger.filter(filtered, reason)
        bad = [(number, record) for number, record in chunk.bad if record.reason != COMMENT]
        counters[COMMENT] += len(chunk.bad) - len(bad)
        auditor.enter(replace(chunk, bad=bad), ledger, final=False)
    return writer.close(), total_audit([auditor.close(), RowAudit(Accounts(counters=counters), (), {}, {})])


def _layout_notes(units: Sequence[Unit]) -> list[str]:
    """Tell the user how each file was read, since some of the layout is guessed."""
    files: dict[str, dict[str, None]] = {}
    for file_range in (file_range for unit in units for file_range in unit.ranges):
        layout, _ = file_range.parts[0].detail
        files.setdefault(str(layout), {})[str(file_range.file)] = None
    return [
        f"{first} and {len(rest):,} more were {how}" if rest else f"{first} was {how}"
        for how, (first, *rest) in files.items()
    ]
