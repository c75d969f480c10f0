"""Decoding Parquet row groups in batches of a bounded size."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.base import Request
from etl.sources.parquet.polars_decode import read_columns
from etl.sources.parquet.times import int96_unit
from etl.storage.arrays import to_numpy

# Read buffers: shared out among the columns, within these bounds.
_BUFFERS_BYTES, _SMALLEST_BUFFER, _LARGEST_BUFFER = 16 << 20, 16 << 10, 1 << 20
# A dictionary's few bytes can decode to very many, so the first batch is small and the next follow what it showed.
_FIRST_ROWS, _GROWTH = 64, 32
# The short cuts pay only in a row group of so many rows.
_MANY_ROWS = 1 << 15
# Each batch carries a copy of its dictionary, so only a small one pays.
_DICTIONARY_BYTES = 128 << 10
# Without a buffer size, pyarrow loads each column of a row group whole. With pre-buffering it always does.
UNBUFFERED: dict[str, Any] = {
    "pre_buffer": False,
    "buffer_size": 0,
    "page_checksum_verification": True,
    "read_dictionary": [],
}


class Decoder:
    """Reads these columns of one row group after another. `path` is that of the file, or a copy, on a disk."""

    def __init__(
        self, handle: pa.NativeFile, path: str | None, reader: pq.ParquetFile, columns: list[str], request: Request
    ) -> None:
        self._handle, self._path, self._metadata = handle, path, reader.metadata
        self._columns, self._request = columns, request
        self._limit, self._is_flat = _FIRST_ROWS, not any(kind.num_fields for kind in reader.schema_arrow.types)
        self._reader, self._settings, self._int96_unit = reader, UNBUFFERED, int96_unit(reader.metadata)

    def batches(self, number: int, first: int) -> Iterator[pa.RecordBatch]:
        """The row group's rows begin at `first` in the file."""
        group, request, quick = self._metadata.row_group(number), self._request, None
        if (wanted := _settings(group, request)) != self._settings:
            self._settings = wanted
            self._reader = pq.ParquetFile(
                self._handle, metadata=self._metadata, coerce_int96_timestamp_unit=self._int96_unit, **wanted
            )
        if self._path and group.num_rows >= _MANY_ROWS:
            plain = [name for name in self._columns if name not in wanted["read_dictionary"]]
            quick = read_columns(self._path, self._reader, self._handle, number, first, plain, request)
        columns = [name for name in self._columns if not quick or name not in quick.names]
        # Where the row group is heavier than the rows seen so far, its own average holds.
        size_bytes = _size_bytes(group, columns) + (quick.size_bytes if quick else 0)
        most, done = _rows_within(request, size_bytes, group.num_rows), 0
        if self._is_flat:
            # Without lists, no row is larger than its row group.
            self._limit = max(self._limit, request.chunk_bytes // max(size_bytes, 1))
        batches = self._reader.iter_batches(min(self._limit, most), [number], columns, use_threads=False)
        for rows in batches if columns else self._without_columns(group.num_rows, most):
            if quick:
                arrays = [*rows.columns, *quick.arrays(done, len(rows))]
                rows = pa.RecordBatch.from_arrays(arrays, [*rows.schema.names, *quick.names])
            fitting = _rows_within(request, rows.get_total_buffer_size(), rows.num_rows)
            self._limit = min(self._limit * _GROWTH, fitting)
            self._reader.reader.set_batch_size(min(self._limit, most))
            _check_indices(rows)
            done += len(rows)
            yield rows

    def _without_columns(self, rows: int, most: int) -> Iterator[pa.RecordBatch]:
        """With no column to read, pyarrow would keep to the size of its first batch."""
        while count := min(self._limit, most, rows):
            rows -= count
            yield pa.RecordBatch.from_arrays([pa.nulls(count)], [""]).select([])


def _settings(group: pq.RowGroupMetaData, request: Request) -> dict[str, Any]:
    if group.total_byte_size <= _LARGEST_BUFFER and group.num_rows < _MANY_ROWS:
        return UNBUFFERED
    buffer_bytes = min(_LARGEST_BUFFER, max(_SMALLEST_BUFFER, _BUFFERS_BYTES // len(request.schema)))
    return UNBUFFERED | {
        "buffer_size": buffer_bytes,
        "read_dictionary": _dictionary_columns(group, request.dictionaries),
    }


def _dictionary_columns(group: pq.RowGroupMetaData, allowed: frozenset[str]) -> list[str]:
    """The string columns that are stored as a small dictionary and indices, and are twice as fast to read as such."""
    if group.num_rows < _MANY_ROWS:
        return []
    return [
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in allowed
        and chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset < _DICTIONARY_BYTES
        # Plain pages take at least four bytes a value.
        and chunk.total_uncompressed_size < 3 * chunk.num_values
    ]


def _size_bytes(group: pq.RowGroupMetaData, columns: list[str]) -> int:
    if group.total_byte_size < _LARGEST_BUFFER:
        return group.total_byte_size
    wanted = set(columns)
    chunks = map(group.column, range(group.num_columns))
    return sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if chunk.path_in_schema in wanted or chunk.path_in_schema.partition(".")[0] in wanted
    )


def _rows_within(request: Request, size_bytes: int, rows: int) -> int:
    return max(1, min(request.chunk_rows, request.chunk_bytes * rows // max(size_bytes, 1)))


def _check_indices(rows: pa.RecordBatch) -> None:
    """Dictionary indices come straight from the file, and compiled code will follow them."""
    for number, kind in enumerate(rows.schema.types):
        if isinstance(kind, pa.DictionaryType):
            column = rows.column(number)
            indices = to_numpy(column.indices, f"u{kind.index_type.byte_width}")
            # What lies under a null is undefined, so this quick look can only clear a column.
            if indices.max(initial=0) >= len(column.dictionary):
                column.validate(full=True)
