"""Graphs given as lists of edges. The rows are node2vec walks, made after a set-up job has built the adjacency."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PrivateAttr, model_validator

from etl.errors import InputError, listed
from etl.graph.adjacency import AdjacencyFile
from etl.graph.arcs import Graph, build_adjacency
from etl.graph.edges import DUPLICATE, EdgeRules
from etl.graph.names import EdgeRun, RunWriter, number_nodes
from etl.options import Count, OptionError, Options, Real
from etl.sources.base import BadRecord, Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.derived import Derived, DerivingFormat
from etl.sources.edges.columns import EdgeColumns, Layout
from etl.sources.edges.files import EdgeFile, is_parquet
from etl.sources.lines.decoded import Encoding, TextFormat
from etl.sources.lines.file import suffix_of
from etl.sources.listing import SourceFile
from etl.sources.units import UNIT_ROWS, FileRange, Unit
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import Options as StorageOptions
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef, get, put
from etl.storage.site import Site
from etl.storage.store import Store

Bias = Annotated[Real, Field(ge=1e-100, le=1e100)]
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


class Walks(Options):
    length: Annotated[Count, Field(ge=2, le=1 << 16)] = 80
    """Nodes in a walk, the first included."""
    per_node: Count = 10
    """Walks that start at each node."""
    p: Bias = 1.0
    """The return parameter: the step back to the previous node is weighted by 1/p."""
    q: Bias = 1.0
    """The in-out parameter: a step to a node that is no neighbour of the previous one is weighted by 1/q."""
    directed: bool = False
    """Whether an edge leads only from its source to its target."""
    weighted: bool | None = None
    """Whether to use weights. By default they are used if the files clearly have them."""
    duplicates: Literal["max", "sum"] = "max"
    """An edge listed several times becomes one, with the largest of its weights or their sum. No weight counts as 1."""
    self_loops: Literal["keep", "drop"] = "keep"
    """What becomes of an edge from a node to itself. The node stays either way."""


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


class Edges(EdgeColumns, TextFormat, DerivingFormat):
    """A graph as text or Parquet with one edge a record. Its rows are walks, in the column `walk`."""

    id_columns: ClassVar[tuple[str, ...]] = (_COLUMN,)
    row_unit: ClassVar[str] = "walks"
    position_unit: ClassVar[str] = "row"

    walks: Walks = Walks()
    """The graph's kind, and how it is walked."""

    _adjacency: AdjacencyFile = PrivateAttr()
    _seed: int = PrivateAttr()

    @model_validator(mode="after")
    def _weights_wanted(self) -> Self:
        if self.weight_column is not None and self.walks.weighted is False:
            raise OptionError("weight_column", "it would be ignored, since `walks` has `weighted: false`.")
        return self

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return all(suffix_of(file) in ("edgelist", "edges", "edg") for file in files)

    def select(self, files: list[SourceFile], storage_options: StorageOptions) -> list[SourceFile]:
        if others := sorted({file.split for file in files} - {_WALKS.split}):
            raise InputError(
                f"A graph has one source, and this one also has {listed(others)}. List only the edges to be walked; "
                "`split` can then divide the walks."
            )
        return files

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions & (_ROW - 1), np.where(positions & _ROW, "row", "line").tolist()

    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        return self.probe_all([file], Probing(part_bytes, storage_options))[0]

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        options = probing.storage_options
        binary = for_each_file("plan", partial(is_parquet, options=options), files, probing)
        texts = [file for file, is_binary in zip(files, binary, strict=True) if not is_binary]
        encodings = dict(zip((file.uri for file in texts), self.find_encodings(texts, probing), strict=True))
        return for_each_file("plan", partial(self._probe, encodings, probing.part_bytes, options), files, probing)

    def _probe(
        self, encodings: dict[str, Encoding], part_bytes: int, options: StorageOptions, file: SourceFile
    ) -> Probe:
        encoding = encodings.get(file.uri, Encoding())
        parts = EdgeFile(file, self, self.walks.weighted, options, encoding.name).parts(part_bytes)
        schema = pa.schema({_COLUMN: pa.list_(pa.int32(), self.walks.length)})
        return Probe(schema, [part._replace(detail=encoding.name) for part in parts], notes=encoding.notes)

    def set_up(self, units: list[Unit], seed: int, storage_options: StorageOptions, site: Site) -> Derived:
        walks = self.walks
        rules = EdgeRules(
            walks.directed, walks.self_loops == "keep", walks.duplicates == "sum", walks.p != 1 or walks.q != 1
        )
        tasks = [partial(_stage, self, unit, rules, storage_options, site.staging, site.task_bytes) for unit in units]
        staged = site.run("read edges", tasks)
        ranges = [file_range for own, _, _ in staged for file_range in own]
        runs = [run for _, own, _ in staged for run in own]
        filtered = sum((own for _, _, own in staged), Counter[str]())
        bad = _bad_records(ranges, site.staging)
        _check_weights_agree(ranges)
        if not any(run.edges for run in runs):
            raise InputError(self._no_edges(ranges, bad, filtered))

        ranges = number_nodes(runs, site)
        names_bytes = sum(own.names.size_bytes for own in ranges)
        graph = build_adjacency(runs, ranges, rules, site)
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
        walker = self.model_copy()
        walker._adjacency, walker._seed = graph.file, seed
        return Derived(
            format=walker,
            units=self._units(count),
            accounts=Accounts(
                read=sum(file_range.records for file_range in ranges),
                kept=graph.edges,
                filtered=filtered,
                counters=counters,
            ),
            stored_bytes=count * walks.length * 4,
            records=records,
            bad=bad,
            vocabularies={_COLUMN: [own.names for own in ranges]},
            mapped_bytes=graph.file.size_bytes,
            task_bytes=graph.nodes * _NODE_BYTES + 2 * names_bytes,
            release=graph.file.release,
            notes=self._notes(ranges, graph),
        )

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
            [position], [unit] = self.places(np.array([first.position]))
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
