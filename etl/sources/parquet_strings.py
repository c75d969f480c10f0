"""String columns of a small Parquet row group through Polars, which decodes them in a third of pyarrow's time.

It is only a short cut. Whatever Polars cannot read, pyarrow reads or explains.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.compiled import read_only
from etl.sources.base import Request
from etl.storage.arrays import to_arrow, validity

# Polars parses the footer for every row group, and takes 16 bytes a value beside the pages.
_MOST_COLUMN_CHUNKS, _VALUE_BYTES = 4096, 16
_CHUNKS_OF_ROOM = 3
# A page's header begins with three numbers. A fourth is a checksum, which Polars would not verify.
_WITHOUT_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]", re.S)


class Strings:
    def __init__(self, frame: Any) -> None:
        import polars as pl

        self.names: list[str] = frame.columns
        self._columns = [own.rechunk().to_arrow(compat_level=pl.CompatLevel.newest()) for own in frame]
        self.size_bytes = sum(int(_views(own)[:, 0].sum(dtype=np.int64)) + 4 * len(own) for own in self._columns)

    def arrays(self, first: int, count: int) -> list[pa.Array]:
        return [plain_strings(own.slice(first, count)) for own in self._columns]


def plain_strings(column: pa.Array) -> pa.Array:
    """A column of string views as one of strings."""
    from etl.sources.view_kernels import bytes_of_views, offsets_of_views

    views, present = _views(column), validity(column)
    offsets = offsets_of_views(views, present)
    if offsets[-1] >> 31:
        raise pa.ArrowCapacityError("a batch of strings passes 2 GiB")
    data = bytes_of_views(views, np.array([own.address for own in column.buffers()[2:]], np.int64), offsets)
    mask = to_arrow(present).buffers()[1] if column.null_count else None
    buffers = [mask, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(column), buffers, column.null_count)


def _views(column: pa.Array) -> np.ndarray:
    views = np.frombuffer(column.buffers()[1], np.int32, 4 * len(column), _VALUE_BYTES * column.offset)
    return read_only(views.reshape(-1, 4))


def read_strings(
    path: str,
    reader: pq.ParquetFile,
    handle: pa.NativeFile,
    number: int,
    first: int,
    names: list[str],
    request: Request,
) -> Strings | None:
    """As many of these columns of a row group as fit in a few chunks' memory. Its rows begin at `first`."""
    metadata, group = reader.metadata, reader.metadata.row_group(number)
    few = metadata.num_row_groups * metadata.num_columns <= _MOST_COLUMN_CHUNKS
    if not few or request.may_stop:
        return None
    texts = {field.name for field in reader.schema_arrow if field.type in (pa.string(), pa.large_string())} & set(names)
    # To Polars, a name that starts so is a pattern.
    texts -= {name for name in texts if name.startswith("^")}
    chosen, room = [], _CHUNKS_OF_ROOM * request.chunk_bytes
    for chunk in (own for own in map(group.column, range(group.num_columns)) if own.path_in_schema in texts):
        needed = chunk.total_uncompressed_size + _VALUE_BYTES * group.num_rows
        if needed <= room and _WITHOUT_CHECKSUM.match(handle.read_at(32, chunk.data_page_offset)):
            chosen.append(chunk.path_in_schema)
            room -= needed
    return _read(path, chosen, first, group.num_rows) if chosen else None


def _read(path: str, names: list[str], first: int, count: int) -> Strings | None:
    import polars as pl

    try:
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        frame = scan.select(names).slice(first, count).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, TypeError):
        return None
    return Strings(frame) if len(frame) == count and set(frame.dtypes) == {pl.String} else None
