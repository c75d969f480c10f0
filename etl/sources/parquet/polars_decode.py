"""Strings and numbers of a small Parquet row group through Polars, which takes under half of pyarrow's time.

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
_CHUNKS_OF_ROOM = 5
_TEXTS = (pa.string(), pa.large_string())
_NUMBERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64())
# A page's header begins with three numbers. A fourth is a checksum, which Polars would not verify.
_WITHOUT_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]", re.S)


class Columns:
    def __init__(self, frame: Any) -> None:
        import polars as pl

        self.names: list[str] = frame.columns
        self._columns = [own.rechunk().to_arrow(compat_level=pl.CompatLevel.newest()) for own in frame]
        self.types = [pa.string() if pa.types.is_string_view(own.type) else own.type for own in self._columns]
        self.size_bytes = sum(map(_size_bytes, self._columns))

    def arrays(self, first: int, count: int) -> list[pa.Array]:
        """Copies, so that none keeps the row group in memory."""
        parts = [own.slice(first, count) for own in self._columns]
        return [plain_strings(own) if pa.types.is_string_view(own.type) else pa.concat_arrays([own]) for own in parts]


def plain_strings(column: pa.Array) -> pa.Array:
    """A column of string views as one of strings."""
    from etl.sources.parquet.view_kernels import bytes_of_views, offsets_of_views

    views, present = _views(column), validity(column)
    offsets = offsets_of_views(views, present)
    if offsets[-1] >> 31:
        raise pa.ArrowCapacityError("a batch of strings passes 2 GiB")
    data = bytes_of_views(views, np.array([own.address for own in column.buffers()[2:]], np.int64), offsets)
    mask = to_arrow(present).buffers()[1] if column.null_count else None
    buffers = [mask, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(column), buffers, column.null_count)


def _size_bytes(column: pa.Array) -> int:
    if not pa.types.is_string_view(column.type):
        return column.nbytes
    return int(_views(column)[:, 0].sum(dtype=np.int64)) + 4 * len(column)


def _views(column: pa.Array) -> np.ndarray:
    views = np.frombuffer(column.buffers()[1], np.int32, 4 * len(column), _VALUE_BYTES * column.offset)
    return read_only(views.reshape(-1, 4))


def read_columns(
    path: str,
    reader: pq.ParquetFile,
    handle: pa.NativeFile,
    number: int,
    first: int,
    names: list[str],
    request: Request,
) -> Columns | None:
    """As many of these columns of a row group as fit in a few chunks' memory. Its rows begin at `first`."""
    metadata, group = reader.metadata, reader.metadata.row_group(number)
    few = metadata.num_row_groups * metadata.num_columns <= _MOST_COLUMN_CHUNKS
    if not few or request.may_stop:
        return None
    # To Polars, a name that starts with ^ is a pattern.
    wanted = {name for name in names if not name.startswith("^")}
    kinds = {own.name: own.type for own in reader.schema_arrow if own.name in wanted and own.type in _TEXTS + _NUMBERS}
    chunks = [own for own in map(group.column, range(group.num_columns)) if own.path_in_schema in kinds]
    chosen, room = {}, _CHUNKS_OF_ROOM * request.chunk_bytes
    # Strings gain the most.
    for chunk in sorted(chunks, key=lambda own: kinds[own.path_in_schema] not in _TEXTS):
        kind = pa.string() if kinds[chunk.path_in_schema] in _TEXTS else kinds[chunk.path_in_schema]
        needed = (
            chunk.total_uncompressed_size + _VALUE_BYTES * group.num_rows
            if kind in _TEXTS
            else kind.byte_width * group.num_rows
        )
        if needed <= room and _WITHOUT_CHECKSUM.match(handle.read_at(32, chunk.data_page_offset)):
            chosen[chunk.path_in_schema] = kind
            room -= needed
    found = _read(path, list(chosen), first, group.num_rows) if chosen else None
    return found if found and found.types == list(chosen.values()) else None


def _read(path: str, names: list[str], first: int, count: int) -> Columns | None:
    import polars as pl

    try:
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        frame = scan.select(names).slice(first, count).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, TypeError):
        return None
    return Columns(frame) if len(frame) == count else None
