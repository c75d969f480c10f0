"""The step that builds a graph from its edges, and gives node2vec walks over it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import pyarrow as pa

from etl.accounting import RowAudit, RowAuditor, total_audit
from etl.errors import InputError
from etl.features.ledger import Ledger
from etl.graph.arcs import build_adjacency
from etl.graph.earlier_ids import keep_ids
from etl.graph.edge_runs import (
    EdgeRules,
    EdgeRun,
    EdgeRunWriter,
)
from etl.graph.names import number_nodes
from etl.shuffle.context import RunTasks
from etl.sources.base import Format, Request
from etl.sources.chunks import read_unit
from etl.sources.edges.format import COMMENT, Edges, Holdout, Walks
from etl.sources.units import Unit
from etl.steps.base import Rows, Step, StepContext, StepResult
from etl.steps.holdout import hold_out
from etl.steps.pairs import HeldOutPairs, held_out_pairs
from etl.steps.walk_rows import WALK_COLUMN, walk_rows, walk_schema
from etl.storage.arrays import to_numpy
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef
from etl.storage.store import checksum

_CHUNK_BYTES = 512 << 10
_MOST_WALKS = 1 << 40
# A task holds the visits of each node up to three times while it adds them up, and the fit holds the names too.
_NODE_BYTES = 36
# A later build has the nodes of both versions in a hash table.
_KEPT_NODE_BYTES = 60


class WalksStep(Step):
    id_columns = (WALK_COLUMN,)

    def __init__(self, walks: Walks, holdout: Holdout | None = None) -> None:
        self.walks, self.holdout = walks, holdout
        self.row_unit = "walks and pairs" if holdout else "walks"
        self.splits = tuple(holdout.shares) if holdout else ()

    @classmethod
    def for_source(cls, source: Format) -> Self | None:
        return cls(source.walks, source.holdout) if isinstance(source, Edges) else None

    def schema(self, inputs: pa.Schema) -> pa.Schema:
        return walk_schema(self.walks, self.holdout is not None)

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
        divided = self.holdout and hold_out(runs, name_ranges, self.holdout.shares, walks.directed, context, run_tasks)
        graph = build_adjacency(divided.walked if divided else runs, name_ranges, rules, context, run_tasks)
        count = graph.nodes * walks.per_node
        if count > _MOST_WALKS or names_bytes >= 2**31:
            finding = f"{count:,} walks are more than 2**40" if count > _MOST_WALKS else "their names pass 2 GiB"
            raise InputError(f"The graph has {graph.nodes:,} nodes, and {finding}, which is the most a dataset holds.")
        held = HeldOutPairs()
        if divided and self.holdout:
            held = held_out_pairs(divided, graph, name_ranges, self.holdout, walks.directed, context, run_tasks)
        distinct = graph.edges + held.edges
        counters = {"nodes": graph.nodes, "self-loops kept": graph.self_loops, "dead ends": graph.dead_ends}
        accounts = Accounts(
            read=edges,
            kept=distinct,
            filtered={"duplicate edge, merged": edges - distinct},
            counters=counters | held.counters,
        )
        size = f"{graph.nodes:,} nodes and {distinct:,} {'directed' if walks.directed else 'undirected'} edges"
        state = divided.spared if divided else None
        ids, task_bytes = None, graph.nodes * _NODE_BYTES + 2 * names_bytes
        if earlier := context.earlier_ids.get(WALK_COLUMN):
            expected = max(earlier.values, graph.nodes) * 9 // 8
            task = partial(keep_ids, context.staging, names, earlier.store, earlier.file, expected)
            [kept] = run_tasks("keep ids", [task])
            ids, names, task_bytes = kept.ids, [kept.names], kept.nodes * _KEPT_NODE_BYTES + 3 * kept.names.size_bytes
        made = walk_rows(walks, graph, held.spans, ids, context.seed, _stamp(rows.units, state))
        return StepResult(
            rows=made,
            audit=total_audit([audit, RowAudit(accounts, (), {}, {})]),
            stored_bytes=sum(unit.size_bytes for unit in made.units),
            vocabularies={WALK_COLUMN: names},
            mapped_bytes=graph.file.size_bytes,
            task_bytes=task_bytes,
            release=graph.file.release,
            notes=[*notes, f"The graph has {size}. The largest degree is {graph.largest_degree:,}.", *held.notes],
            state=state,
        )


def _stamp(edges: Sequence[Unit], spared: FileRef | None) -> str:
    """Changes with the graph, so that a rerun takes no walks that an interrupted build made of other edges."""
    files = dict.fromkeys(file_range.file for unit in edges for file_range in unit.ranges)
    versions = [(str(file), file.size_bytes, file.stamp, file.ctime_ns) for file in files]
    return checksum(repr([versions, spared and spared.checksum]).encode())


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
