"""Decode Parquet row groups in batches of a bounded size."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.base import Request
from etl.sources.parquet.footer import Chunks, Footer
from etl.sources.parquet.times import int96_unit
from etl.storage.arrays import to_numpy

# The total size of the read buffers, and the bounds for each column.
_BUFFERS_BYTES, _SMALLEST_BUFFER, _LARGEST_BUFFER = 16 << 20, 16 << 10, 1 << 20
# A dictionary's few bytes can decode to very many, so the first batch is small and sizes the next ones.
_FIRST_ROWS, _GROWTH = 64, 32
# Compiled loops and dictionary arrays pay off only in a row group with at least this many rows.
_MANY_ROWS = 1 << 15
# Each batch carries a copy of its dictionary, so only a small one pays.
_DICTIONARY_BYTES = 128 << 10


def open_reader(handle: pa.NativeFile, metadata: pq.FileMetaData | None = None, **settings: Any) -> pq.ParquetFile:
    # With pre-buffering, or without a `buffer_size`, pyarrow loads each column of a row group whole.
    open_file = partial(pq.ParquetFile, handle, pre_buffer=False, page_checksum_verification=True, **settings)
    reader = open_file(metadata=metadata, coerce_int96_timestamp_unit="us")
    unit = int96_unit(reader.metadata)
    return reader if unit == "us" else open_file(metadata=reader.metadata, coerce_int96_timestamp_unit=unit)


class Decoder:
    """Decodes `columns`, one row group at a time."""

    def __init__(
        self, handle: pa.NativeFile, reader: pq.ParquetFile, footer: Footer, columns: list[str], request: Request
    ) -> None:
        self._handle, self._footer, self._metadata = handle, footer, reader.metadata
        self._columns, self._request = columns, request
        self._limit, self._is_flat = _FIRST_ROWS, not any(kind.num_fields for kind in reader.schema_arrow.types)
        self._reader, self._settings = reader, (0, list[str]())

    def batches(self, number: int) -> Iterator[pa.RecordBatch]:
        """The rows of row group `number`."""
        group, request = self._metadata.row_group(number), self._request
        is_long = group.num_rows >= _MANY_ROWS
        chunks = self._footer.chunks(number) if is_long or group.total_byte_size >= _LARGEST_BUFFER else {}
        buffer_bytes = _buffer_bytes(group, request)
        encoded = _dictionary_columns(chunks, request.dictionaries) if is_long else []
        if self._settings != (buffer_bytes, encoded):
            self._settings = buffer_bytes, encoded
            self._reader = open_reader(self._handle, self._metadata, buffer_size=buffer_bytes, read_dictionary=encoded)
        decoded = {}
        if is_long and not request.may_stop:
            from etl.sources.parquet.columns import read_columns

            decoded = read_columns(self._reader, self._handle, chunks, group.num_rows, encoded, request)
        columns = [name for name in self._columns if name not in decoded]
        # The row group's average row size caps a batch too, in case its rows are larger than those seen so far.
        size_bytes = _size_bytes(group, chunks, decoded)
        most = _rows_within(request, size_bytes + sum(own.size_bytes for own in decoded.values()), group.num_rows)
        if self._is_flat:
            # Without lists, no value is larger than its column.
            row_bytes = size_bytes + sum(own.longest_bytes for own in decoded.values())
            self._limit = max(self._limit, request.chunk_bytes // max(row_bytes, 1))
        batches = self._reader.iter_batches(min(self._limit, most), [number], columns, use_threads=False)
        for rows in batches if columns else self._without_columns(group.num_rows, most):
            _check_indices(rows)
            if decoded:
                arrays = [column.take(len(rows)) for column in decoded.values()]
                rows = pa.RecordBatch.from_arrays([*rows.columns, *arrays], [*rows.schema.names, *decoded])
            fitting = _rows_within(request, rows.get_total_buffer_size(), rows.num_rows)
            self._limit = min(self._limit * _GROWTH, fitting)
            self._reader.reader.set_batch_size(min(self._limit, most))
            yield rows

    def _without_columns(self, rows: int, most: int) -> Iterator[pa.RecordBatch]:
        """With no column to read, pyarrow would keep to the size of its first batch."""
        while count := min(self._limit, most, rows):
            rows -= count
            yield pa.RecordBatch.from_arrays([pa.nulls(count)], [""]).select([])


def _buffer_bytes(group: pq.RowGroupMetaData, request: Request) -> int:
    if group.total_byte_size <= _LARGEST_BUFFER and group.num_rows < _MANY_ROWS:
        return 0
    return min(_LARGEST_BUFFER, max(_SMALLEST_BUFFER, _BUFFERS_BYTES // len(request.schema)))


def _dictionary_columns(chunks: Chunks, allowed: frozenset[str]) -> list[str]:
    """The string columns that are stored as a small dictionary and indices, and are twice as fast to read as such."""
    return [
        chunk.path_in_schema
        for chunk in chunks.values()
        if chunk.path_in_schema in allowed
        and chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset < _DICTIONARY_BYTES
        # Plain pages take at least four bytes a value.
        and chunk.total_uncompressed_size < 3 * chunk.num_values
    ]


def _size_bytes(group: pq.RowGroupMetaData, chunks: Chunks, decoded: Collection[str]) -> int:
    """Of the columns that are left to pyarrow."""
    if group.total_byte_size < _LARGEST_BUFFER:
        return group.total_byte_size
    return sum(chunk.total_uncompressed_size for chunk in chunks.values() if chunk.path_in_schema not in decoded)


def _rows_within(request: Request, size_bytes: int, rows: int) -> int:
    return max(1, min(request.chunk_rows, request.chunk_bytes * rows // max(size_bytes, 1)))


def _check_indices(rows: pa.RecordBatch) -> None:
    """Dictionary indices come straight from the file, and compiled code will follow them."""
    for number, kind in enumerate(rows.schema.types):
        if isinstance(kind, pa.DictionaryType):
            column = rows.column(number)
            indices = to_numpy(column.indices, f"u{kind.index_type.byte_width}")
            # The index under a null is undefined, so a large index only calls for the full check.
            if indices.max(initial=0) >= len(column.dictionary):
                column.validate(full=True)
