"""The step that builds a graph from its edges, and gives node2vec walks over it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import PrivateAttr

from etl.accounting import FileCounts, RowAudit, RowAuditor, total_audit
from etl.errors import InputError
from etl.graph.adjacency import AdjacencyFile
from etl.graph.arcs import Graph, build_adjacency
from etl.graph.edges import DUPLICATE, EdgeRules
from etl.graph.names import EdgeRun, RunWriter, number_nodes
from etl.sources.base import BadRecord, Format, Part, Probe, Records, Request
from etl.sources.edges.columns import Layout
from etl.sources.edges.files import EdgeFile
from etl.sources.edges.format import Edges, Walks
from etl.sources.listing import SourceFile
from etl.sources.units import UNIT_ROWS, FileRange, Unit
from etl.steps.base import Rows, RunTasks, Step, StepContext, StepResult
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import Options as StorageOptions
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef, get, put
from etl.storage.store import Store

_BadRecords = Callable[[], Iterator[tuple[int, list[BadRecord]]]]

_COLUMN = "walk"
_UNIT_BYTES = 64 << 20
_MOST_WALKS = 1 << 40
_BAD_RECORDS_A_FILE = 1 << 14
# Marks a bad record's position as a row of a Parquet file, since one source may have text files too.
_ROW = 1 << 38
# A task holds the visits of each node up to three times while it adds them up, and the fit holds the names too.
_NODE_BYTES = 36
# Walks belong to no file, so renaming or splitting the files changes no byte of a shard.
_WALKS = SourceFile("walks", "walks", "train", 0, "")


@dataclass
class _ReadStretch:
    number: int
    file: str
    layout: Layout
    lines: int = 0
    comments: int = 0
    records: int = 0
    """But for the bad ones."""
    bad: list[FileRef] = field(default_factory=list)


class _WalkReader(Format):
    walks: Walks
    _adjacency: AdjacencyFile = PrivateAttr()
    _seed: int = PrivateAttr()

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return False

    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        raise NotImplementedError

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        """Parts count walks: those of node 0, then those of node 1, and so on."""
        # Imported on use, since it loads numba.
        from etl.graph.sampling import walk

        walks, graph = self.walks, tuple(self._adjacency.mapped())
        rows = max(1, min(request.chunk_rows, request.chunk_bytes // (4 * walks.length)))
        for first in range(parts[0].start, parts[-1].stop, rows):
            out = np.empty((min(rows, parts[-1].stop - first), walks.length), np.int32)
            walk(graph, walks.directed, 1 / walks.p, 1 / walks.q, np.uint64(self._seed), walks.per_node, first, out)
            yield Records(pa.RecordBatch.from_arrays([to_arrow(out)], [_COLUMN]), np.arange(first, first + len(out)))


class WalksStep(Step):
    id_columns = (_COLUMN,)
    row_unit = "walks"

    def __init__(self, source: Edges) -> None:
        self.source, self.walks = source, source.walks

    @classmethod
    def for_source(cls, source: Format) -> Self | None:
        return cls(source) if isinstance(source, Edges) else None

    def schema(self, inputs: pa.Schema) -> pa.Schema:
        return pa.schema({_COLUMN: pa.list_(pa.int32(), self.walks.length)})

    def run(self, rows: Rows, context: StepContext, run_tasks: RunTasks) -> StepResult:
        walks, units, storage_options = self.walks, rows.units, context.storage_options
        site: Any = SimpleNamespace(staging=context.staging, task_bytes=context.task_bytes, run=run_tasks)
        rules = EdgeRules(
            walks.directed, walks.self_loops == "keep", walks.duplicates == "sum", walks.p != 1 or walks.q != 1
        )
        tasks = [
            partial(_stage, self.source, unit, rules, storage_options, site.staging, site.task_bytes) for unit in units
        ]
        staged = site.run("read edges", tasks)
        ranges = [file_range for own, _, _ in staged for file_range in own]
        runs = [run for _, own, _ in staged for run in own]
        filtered = sum((own for _, _, own in staged), Counter[str]())
        bad = _bad_records(ranges, site.staging)
        _check_weights_agree(ranges)
        if not any(run.edges for run in runs):
            raise InputError(self._no_edges(ranges, bad, filtered))

        name_ranges = number_nodes(runs, site)
        names_bytes = sum(own.names.size_bytes for own in name_ranges)
        graph = build_adjacency(runs, name_ranges, rules, site)
        count = graph.nodes * walks.per_node
        if count > _MOST_WALKS or names_bytes >= 2**31:
            finding = f"{count:,} walks are more than 2**40" if count > _MOST_WALKS else "their names pass 2 GiB"
            raise InputError(f"The graph has {graph.nodes:,} nodes, and {finding}, which is the most a dataset holds.")
        filtered[DUPLICATE] = sum(run.edges for run in runs) - graph.edges
        counters = {
            "nodes": graph.nodes,
            "self-loops kept": graph.self_loops,
            "dead ends": graph.dead_ends,
            "comment lines": sum(file_range.comments for file_range in ranges),
        }
        records = Counter[int]()
        for file_range in ranges:
            records[file_range.number] += file_range.records
        accounts = Accounts(read=records.total(), kept=graph.edges, filtered=filtered, counters=counters)
        names = {file_range.number: file_range.file for file_range in ranges}
        usable = {names[number]: FileCounts(count) for number, count in records.items()}
        rejected = run_tasks("list bad records", [partial(_reject, context, self.source, names, each) for each in bad])
        walker = _WalkReader(walks=walks)
        walker._adjacency, walker._seed = graph.file, context.seed
        return StepResult(
            rows=Rows(walker, self.schema(rows.schema), self._units(count)),
            audit=total_audit([RowAudit(accounts, (), {}, usable), *rejected]),
            stored_bytes=count * walks.length * 4,
            vocabularies={_COLUMN: [own.names for own in name_ranges]},
            mapped_bytes=graph.file.size_bytes,
            task_bytes=graph.nodes * _NODE_BYTES + 2 * names_bytes,
            release=graph.file.release,
            notes=self._notes(ranges, graph),
        )

    def _units(self, count: int) -> list[Unit]:
        row_bytes = 4 * self.walks.length
        pieces = -(-count // min(UNIT_ROWS, _UNIT_BYTES // row_bytes))
        spans = [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]
        parts = [Part(start, stop, (stop - start) * row_bytes, stop - start) for start, stop in spans]
        return [Unit([FileRange(0, _WALKS, [part])], part.size_bytes, part.stop - part.start) for part in parts]

    def _no_edges(self, ranges: list[_ReadStretch], bad: list[_BadRecords], filtered: Counter[str]) -> str:
        lines = [f"{ranges[0].file}: no edges are left. It was {ranges[0].layout}"]
        lines += [f"  {count:,} filtered: {reason}" for reason, count in filtered.items()]
        if bad:
            number, (first, *_) = next(bad[0]())
            [position], [unit] = self.source.places(np.array([first.position]))
            file = next(file_range.file for file_range in ranges if file_range.number == number)
            lines.append(f"  {file}, {unit} {position}: {first.reason}" + (f": {first.detail}" if first.detail else ""))
        return "\n".join(lines)

    def _notes(self, ranges: list[_ReadStretch], graph: Graph) -> list[str]:
        """How the files were read, since some of it is guessed, and what came of them."""
        files: dict[str, dict[str, None]] = {}
        for file_range in ranges:
            files.setdefault(str(file_range.layout), {})[file_range.file] = None
        notes = [
            f"{first} and {len(rest):,} more were {how}" if rest else f"{first} was {how}"
            for how, (first, *rest) in files.items()
        ]
        kind = "directed" if self.walks.directed else "undirected"
        size = f"{graph.nodes:,} nodes and {graph.edges:,} {kind} edges"
        return [*notes, f"The graph has {size}. The largest degree is {graph.largest_degree:,}."]


def _stage(
    source: Edges, unit: Unit, rules: EdgeRules, options: StorageOptions, staging: Store, task_bytes: int
) -> tuple[list[_ReadStretch], list[EdgeRun], Counter[str]]:
    writer, ranges = RunWriter(staging, rules, task_bytes), []
    for file_range in unit.ranges:
        file = EdgeFile(file_range.file, source, source.walks.weighted, options, file_range.parts[0].detail)
        if file.layout is None:
            raise InputError(f"{file_range.file}: the file changed during the build. Build again once it is complete.")
        ranges.append(tally := _ReadStretch(file_range.number, str(file_range.file), file.layout))
        _check_weights_agree([ranges[0], tally])
        bad: list[BadRecord] = []
        for read in file.read(file_range.parts):
            writer.add(read.edges)
            tally.lines += read.lines
            tally.comments += read.comments
            tally.records += len(read.edges.sources)
            bad += read.bad
            if len(bad) >= _BAD_RECORDS_A_FILE:
                tally.bad.append(_stage_bad(staging, bad))
                bad = []
        tally.bad += [_stage_bad(staging, bad)] if bad else []
    return ranges, writer.close(), writer.filtered


def _stage_bad(staging: Store, bad: list[BadRecord]) -> FileRef:
    return put(staging, "graph/bad", ".json", json.dumps(bad).encode(), durable=False)


def _bad_records(ranges: list[_ReadStretch], staging: Store) -> list[_BadRecords]:
    """A task counted lines from the start of its own stretch. Only now is it known how many came before."""
    lines = Counter[int]()
    readers: list[_BadRecords] = []
    for file_range in ranges:
        before = _ROW if file_range.layout.delimiter is None else lines[file_range.number]
        lines[file_range.number] += file_range.lines
        if file_range.bad:
            readers.append(partial(_read_bad, staging, file_range.number, before, file_range.bad))
    return readers


def _read_bad(staging: Store, number: int, before: int, refs: list[FileRef]) -> Iterator[tuple[int, list[BadRecord]]]:
    for ref in refs:
        yield number, [BadRecord(before + position, *rest) for position, *rest in json.loads(get(staging, ref))]


def _check_weights_agree(ranges: list[_ReadStretch]) -> None:
    files = {file_range.layout.weight is not None: file_range.file for file_range in ranges}
    if len(files) > 1:
        raise InputError(
            f"{files[True]} has weights and {files[False]} has none. Give both weights, or set `weighted: false` "
            "under `walks`."
        )


def _reject(context: StepContext, source: Format, names: dict[int, str], bad: _BadRecords) -> RowAudit:
    auditor, count = RowAuditor(context.pending, source, names.__getitem__), 0
    for number, records in bad():
        count += len(records)
        auditor.count_in_file(number, FileCounts(len(records)))
        auditor.reject_unparsed([(number, record) for record in records])
    audit = auditor.close()
    return audit._replace(accounts=audit.accounts.model_copy(update={"read": count}))
