"""Ask the disk for the large values of the next blocks. They lie scattered, so the system cannot foresee them."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import pyarrow as pa

from etl.shuffle.large_values import _is_large, _path
from etl.storage.ahead import read_soon
from etl.storage.arrays import to_numpy
from etl.storage.store import Store


def read_ahead(
    staging: Store, blocks: Iterable[pa.RecordBatch], kinds: Mapping[str, pa.DataType], count: int
) -> Iterator[pa.RecordBatch]:
    """Yield each block once the values of `count` more have been asked for. `kinds` are the large columns' types."""
    waiting = deque[pa.RecordBatch]()
    for block in blocks:
        for number, start, size_bytes in (own for name, kind in kinds.items() for own in _places(block[name], kind)):
            # A file that is gone is reported when it is read.
            with suppress(OSError), open(staging.uri(_path(number)), "rb", buffering=0) as file:  # noqa: PTH123
                read_soon(file, start, size_bytes)
        waiting.append(block)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _places(column: pa.Array, kind: pa.DataType) -> list[list[int]]:
    if pa.types.is_struct(kind):
        return [place for field in kind for place in _places(column.field(field.name), field.type)]
    return to_numpy(column).tolist() if _is_large(kind) else []
