"""Keep the ids that an earlier version gave to nodes, so that embeddings stay valid as the graph changes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.graph.staged import Span, write_arrays
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes
from etl.storage.store import Store
from etl.vocabulary.table import ValueTable


class KeptIds(NamedTuple):
    names: FileRef
    """By id: the earlier nodes, also those that have left, and then the new ones."""
    nodes: int
    ids: Span
    """The int32 id of each node of the adjacency, and then -1."""


def keep_ids(staging: Store, names: Sequence[FileRef], dataset: Store, earlier: FileRef, expected: int) -> KeptIds:
    """`names` list the nodes of the adjacency in its order. About `expected` ids are made room for."""
    table = ValueTable(pa.string())
    table.reserve(expected, 0)

    def added(store: Store, file: FileRef) -> list[np.ndarray]:
        return [table.add(part) - 1 for part in table_from_bytes(get(store, file)).column("value").chunks]

    added(dataset, earlier)
    ids = np.concatenate([*(part for file in names for part in added(staging, file)), [-1]], dtype=np.int32)
    listed = table_to_bytes(pa.RecordBatch.from_arrays([table.values()], ["value"]))
    [span] = write_arrays(staging, "ids", [ids])
    return KeptIds(put(staging, "graph/names", ".arrow", listed, durable=False), table.size, span)
