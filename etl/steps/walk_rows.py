"""The rows that a graph gives: walks, which are generated as they are read, and held-out pairs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pydantic import PrivateAttr

from etl.graph.adjacency import AdjacencyFile
from etl.graph.arcs import Graph
from etl.graph.staged import Span, read_array
from etl.sources.base import Format, Part, Probe, Records, Request
from etl.sources.edges.format import Walks
from etl.sources.listing import SourceFile
from etl.sources.units import UNIT_ROWS, FileRange, Unit
from etl.steps.base import Rows
from etl.steps.pairs import ROW_BYTES
from etl.storage.arrays import to_arrow
from etl.storage.columns import UNTRAINED
from etl.storage.filesystems import Options as StorageOptions

WALK_COLUMN = "walk"
_UNIT_BYTES = 64 << 20
# Walks belong to no file, so renaming or splitting the files changes no byte of a shard.
_WALKS = "walks"


class WalkReader(Format):
    """Generates walks over a staged adjacency. Parts count walks: first node 0's, then node 1's, and so on.

    The file of a held-out split gives that split's staged pairs.
    """

    walks: Walks
    seed: int
    nodes: int
    _adjacency: AdjacencyFile = PrivateAttr()
    _pairs: dict[str, Span] = PrivateAttr()
    _ids: Span | None = PrivateAttr()

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return False

    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        row_bytes, count = 4 * self.walks.length, self.nodes * self.walks.per_node
        if file.split in self._pairs:
            count = self._pairs[file.split].size_bytes // ROW_BYTES
        part_count = -(-count // min(UNIT_ROWS, part_bytes // row_bytes))
        cuts = [count * number // part_count for number in range(part_count + 1)]
        parts = [Part(start, stop, (stop - start) * row_bytes, stop - start) for start, stop in pairwise(cuts)]
        return Probe(walk_schema(self.walks, bool(self._pairs)), parts)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        # Imported on use, since it loads numba.
        from etl.graph.sampling import walk

        walks, staging = self.walks, self._adjacency.staging
        graph = () if file.split in self._pairs else tuple(self._adjacency.mapped())
        ids = read_array(staging, self._ids, np.int32) if self._ids else None
        rows = max(1, min(request.chunk_rows, request.chunk_bytes // (4 * walks.length)))
        for first in range(parts[0].start, parts[-1].stop, rows):
            out = np.empty((min(rows, parts[-1].stop - first), walks.length), np.int32)
            if staged := self._pairs.get(file.split):
                out[:], span = -1, Span(staged.path, first * ROW_BYTES, len(out) * ROW_BYTES)
                pairs = read_array(staging, span, np.int32).reshape(-1, 3)
            else:
                walk(graph, walks.directed, 1 / walks.p, 1 / walks.q, np.uint64(self.seed), walks.per_node, first, out)
                pairs = np.broadcast_to(np.array([-1, -1, UNTRAINED], np.int32), (len(out), 3))
            columns = [out, pairs[:, :2].copy(), pairs[:, 2].astype(np.int8)] if self._pairs else [out]
            if ids is not None:
                columns[:2] = [ids[nodes] for nodes in columns[:2]]
            batch = pa.RecordBatch.from_arrays(
                list(map(to_arrow, columns)), walk_schema(walks, bool(self._pairs)).names
            )
            yield Records(batch, np.arange(first, first + len(out)))


def walk_rows(walks: Walks, graph: Graph, pairs: dict[str, Span], ids: Span | None, seed: int, stamp: str) -> Rows:
    """The walks, and the staged `pairs` of each held-out split, as units of files that exist only by name.

    `ids` maps the nodes of the adjacency to the ids that are stored, if those differ.
    """
    reader = WalkReader(walks=walks, seed=seed, nodes=graph.nodes)
    reader._adjacency, reader._pairs, reader._ids = graph.file, pairs, ids
    names = {"train": _WALKS} | {split: f"{split} pairs" for split in pairs}
    files = [SourceFile(name, name, split, 0, stamp) for split, name in names.items()]
    units = [
        Unit([FileRange(number, file, [part])], part.size_bytes, part.stop - part.start)
        for number, file in enumerate(files)
        for part in reader.probe(file, _UNIT_BYTES, {}).parts
    ]
    return Rows(reader, walk_schema(walks, bool(pairs)), units)


def walk_schema(walks: Walks, has_pairs: bool) -> pa.Schema:
    pairs = {"pair": pa.list_(pa.int32(), 2), "label": pa.int8()} if has_pairs else {}
    return pa.schema({WALK_COLUMN: pa.list_(pa.int32(), walks.length), **pairs})
