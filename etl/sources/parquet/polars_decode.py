"""Decode the strings and numbers of a small Parquet row group with Polars, in under half of pyarrow's time.

`read_columns` is only a fast path: pyarrow reads the columns that it leaves out, and reports any damage.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.compiled import read_only
from etl.sources.base import Request
from etl.storage.arrays import to_arrow, validity

# Polars parses the footer for every row group, and takes 16 bytes a value beside the pages.
_MOST_COLUMN_CHUNKS, _VALUE_BYTES = 4096, 16
_CHUNKS_OF_ROOM = 5
_NUMBERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64())
# The types that are worth decoding with Polars, and the type that it gives for each.
_POLARS_TYPES = {kind: kind for kind in _NUMBERS} | dict.fromkeys((pa.string(), pa.large_string()), pa.string_view())
# A page's header begins with three numbers. A fourth is a checksum, which Polars would not verify.
_WITHOUT_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]", re.S)


def copy_slice(column: pa.Array, first: int, count: int) -> pa.Array:
    """Copy rows of a column, so that no batch keeps the row group in memory. String views become plain strings."""
    column = column.slice(first, count)
    if not pa.types.is_string_view(column.type):
        return pa.concat_arrays([column])
    from etl.sources.parquet.view_kernels import INLINE_BYTES, copy_views

    views, present = _views(column), validity(column)
    if (size_bytes := int(views[:, 0].view(np.uint32).sum(dtype=np.int64))) >> 31:
        raise pa.ArrowCapacityError("a batch of strings passes 2 GiB")
    offsets, data = np.zeros(len(views) + 1, np.int32), np.empty(size_bytes + INLINE_BYTES, np.uint8)
    copy_views(views, present, np.array([buffer.address for buffer in column.buffers()[2:]], np.int64), offsets, data)
    mask = to_arrow(present).buffers()[1] if column.null_count else None
    buffers = [mask, pa.py_buffer(offsets), pa.py_buffer(data[: offsets[-1]])]
    return pa.Array.from_buffers(pa.string(), len(column), buffers, column.null_count)


def decoded_bytes(column: pa.Array) -> int:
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
) -> dict[str, pa.Array]:
    """Decode as many of `names` as fit in a few chunks' memory. Row group `number` begins at row `first`."""
    metadata, group = reader.metadata, reader.metadata.row_group(number)
    if metadata.num_row_groups * metadata.num_columns > _MOST_COLUMN_CHUNKS or request.may_stop:
        return {}
    # To Polars, a name that starts with ^ is a pattern.
    wanted = {name for name in names if not name.startswith("^")}
    kinds = {field.name: _POLARS_TYPES.get(field.type) for field in reader.schema_arrow if field.name in wanted}
    chunks = [chunk for chunk in map(group.column, range(group.num_columns)) if kinds.get(chunk.path_in_schema)]
    chosen, room = {}, _CHUNKS_OF_ROOM * request.chunk_bytes
    # Strings come first, since they gain the most.
    for chunk in sorted(chunks, key=lambda chunk: kinds[chunk.path_in_schema] != pa.string_view()):
        kind: pa.DataType = kinds[chunk.path_in_schema]
        text_bytes = chunk.total_uncompressed_size + _VALUE_BYTES * group.num_rows
        needed = text_bytes if kind == pa.string_view() else kind.byte_width * group.num_rows
        if needed <= room and _WITHOUT_CHECKSUM.match(handle.read_at(32, chunk.data_page_offset)):
            chosen[chunk.path_in_schema] = kind
            room -= needed
    return _read(path, chosen, first, group.num_rows) if chosen else {}


def _read(path: str, types: dict[str, pa.DataType], first: int, count: int) -> dict[str, pa.Array]:
    import polars as pl

    try:
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        frame = scan.select(list(types)).slice(first, count).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, TypeError):
        return {}
    columns = {series.name: series.rechunk().to_arrow(compat_level=pl.CompatLevel.newest()) for series in frame}
    return columns if len(frame) == count and all(columns[name].type == types[name] for name in types) else {}
