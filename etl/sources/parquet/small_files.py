"""Probe and decode many tiny Parquet files with compiled loops.

A library spends over half a millisecond on a file of forty columns, however few its rows. This is only a fast path:
where it gives None, pyarrow reads the files, and reports any damage.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.base import Request
from etl.sources.nested import roots_of
from etl.sources.pandas_index import range_index
from etl.sources.parquet import page_headers, page_kernels
from etl.sources.parquet.page_kernels import BOOLEAN
from etl.sources.parquet.row_groups import open_reader
from etl.sources.parquet.thrift_kernels import ABSENT, DEEPEST, FAILED, field_keys, read_fields
from etl.sources.parquet.times import coarse_times
from etl.sources.parquet.value_kernels import SLACK, VARYING
from etl.storage.arrays import pooled, to_arrow

_MOST_COLUMNS, _PAGES_BYTES = 1024, 4 << 20
_CHUNK = (4, 1)
_KEYS = field_keys(_CHUNK, (2,), (4,), (4, 2), (4, 3), (*_CHUNK, 1), *((*_CHUNK, 3, n) for n in (4, 5, 7, 9, 11)))
_SCHEMA_END, _GROUPS_END, _SIZE, _ROWS, _OTHER_FILE, _CODEC, _VALUES, _STORED_SIZE, _PAGES, _DICTIONARY = range(1, 11)
_STORED = {
    "BOOLEAN": (BOOLEAN, pa.bool_()),
    "INT32": (4, pa.int32()),
    "INT64": (8, pa.int64()),
    "FLOAT": (4, pa.float32()),
    "DOUBLE": (8, pa.float64()),
    "BYTE_ARRAY": (VARYING, pa.binary()),
}
_NARROW = (pa.int8(), pa.int16(), pa.uint8(), pa.uint16())
_TEXT = {pa.string(): pa.string(), pa.large_string(): pa.string(), pa.binary(): pa.binary()}


class _Column(NamedTuple):
    leaf: int
    stored: str
    optional: bool
    kind: pa.DataType


class Layout(NamedTuple):
    """What files share whose footers differ only in their row group."""

    schema: pa.Schema
    leaves: int
    has_coarse_times: bool
    columns: dict[str, _Column]
    """Those that can be decoded here."""


class Footer(NamedTuple):
    """Of a file with one row group."""

    layout: Layout
    rows: int
    size_bytes: int
    fields: np.ndarray
    """A row for each column."""


@dataclass(frozen=True)
class _Sample:
    """A file, which is equal to any other that has the same layout."""

    outside_group: bytes
    rows: int | None
    data: bytes = field(compare=False)


def footer_of(data: bytes) -> Footer | None:
    end = len(data) - 8
    if not data.endswith(b"PAR1") or (start := end - int.from_bytes(data[end:-4], "little")) < 4:
        return None
    found, stack = np.empty((min(_MOST_COLUMNS, end - start) + 1, len(_KEYS)), np.int64), _stack()
    stop, leaves = read_fields(np.frombuffer(data, np.uint8), start, end, _KEYS, found, stack)
    schema_end, (groups_end, size_bytes, rows) = (
        int(found[0, _SCHEMA_END]),
        found[leaves, _GROUPS_END : _ROWS + 1].tolist(),
    )
    if stop != end or min(schema_end, groups_end, size_bytes, rows) <= 0:
        return None
    rest = data[groups_end:]
    # Whether pandas's range is the file's index depends on the number of rows.
    layout = _layout_of(_Sample(data[start:schema_end] + rest[:-8], rows if b'"range"' in rest else None, data))
    return Footer(layout, rows, size_bytes, found[:leaves].copy()) if layout and layout.leaves == leaves else None


@lru_cache(32)
def _layout_of(sample: _Sample) -> Layout | None:
    try:
        reader = open_reader(pa.BufferReader(sample.data))
        schema, leaves = reader.schema_arrow, list(reader.schema)
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        return None
    if range_index(schema, lambda: reader.metadata.num_rows) or len(set(schema.names)) < len(schema):
        return None
    kinds = {own.name: own.type for own in schema if not own.type.num_fields}
    columns = {
        leaf.path: _Column(number, leaf.physical_type, leaf.max_definition_level == 1, kinds[leaf.path])
        for number, leaf in enumerate(leaves)
        if leaf.path == leaf.name and leaf.path in kinds and _can_decode(leaf, kinds[leaf.path])
    }
    return Layout(schema.remove_metadata(), len(leaves), bool(coarse_times(schema)), columns)


def _can_decode(leaf: pq.ColumnSchema, kind: pa.DataType) -> bool:
    if leaf.physical_type not in _STORED or leaf.max_repetition_level:
        return False
    if leaf.physical_type == "BYTE_ARRAY":
        return any(kind == text for text in _TEXT)
    is_plain = pa.types.is_primitive(kind) and not pa.types.is_null(kind)
    return is_plain and (kind in _NARROW or kind.bit_width == _STORED[leaf.physical_type][1].bit_width)


def read_files(contents: Sequence[bytes], rows: Sequence[int], request: Request) -> pa.RecordBatch | None:
    """The requested columns of files that have them in one form, and so many `rows`, as one batch."""
    footers = list(filter(None, map(footer_of, contents)))
    if [footer.rows for footer in footers] != list(rows):
        return None
    layouts = list({id(footer.layout): footer.layout for footer in footers}.values())
    layout, names = layouts[0], roots_of(request.schema.names, set(layouts[0].schema.names))
    if not names or not layout.columns.keys() >= set(names) or any(other != layout for other in layouts):
        return None
    columns = [layout.columns[name] for name in names]
    chunks = _chunks(np.stack([footer.fields for footer in footers])[:, [own.leaf for own in columns]], contents, rows)
    if chunks is None:
        return None
    data, room = np.frombuffer(b"".join([*contents, bytes(SLACK)]), np.uint8), _room(max(rows))
    count, texts, arrays = sum(rows), pooled((request.chunk_bytes,), np.uint8), []
    for column, own in zip(columns, chunks, strict=True):
        width = _STORED[column.stored][0]
        values = texts if width == VARYING else pooled((count * width + SLACK,), np.uint8)
        offsets, present = np.zeros(count + 1, np.int32), np.empty(count, np.bool_)
        size = page_kernels.read_column(data, own, width, column.optional, room, values, offsets, present)
        if size == FAILED:
            return None
        arrays.append(_as_array(column, values[:size], offsets, present))
        texts = texts[size:] if width == VARYING else texts
    return pa.RecordBatch.from_arrays(arrays, names)


def _chunks(fields: np.ndarray, contents: Sequence[bytes], rows: Sequence[int]) -> np.ndarray | None:
    """By column and file: what `read_column` needs. None unless each lies within its file and has all its rows."""
    fields, sizes = fields.T, np.fromiter(map(len, contents), np.int64)
    starts = np.where(fields[_DICTIONARY] > 0, np.minimum(fields[_DICTIONARY], fields[_PAGES]), fields[_PAGES])
    ends = starts + fields[_STORED_SIZE]
    if not ((starts > 0) & (ends <= sizes) & (fields[_VALUES] == rows) & (fields[_OTHER_FILE] == ABSENT)).all():
        return None
    firsts = np.cumsum(sizes) - sizes
    return np.ascontiguousarray(np.stack([starts + firsts, ends + firsts, fields[_CODEC], fields[_VALUES]], axis=-1))


def _as_array(column: _Column, values: np.ndarray, offsets: np.ndarray, present: np.ndarray) -> pa.Array:
    width, stored = _STORED[column.stored]
    mask, data = (pa.py_buffer(bits) for bits in (np.packbits(present, bitorder="little"), values))
    if width == VARYING:
        return pa.Array.from_buffers(_TEXT[column.kind], len(present), [mask, pa.py_buffer(offsets), data])
    data = to_arrow(values.view(np.bool_)).buffers()[1] if width == BOOLEAN else data
    array = pa.Array.from_buffers(stored, len(present), [mask, data])
    return array.cast(column.kind, safe=False) if column.kind in _NARROW else array.view(column.kind)


def _stack() -> np.ndarray:
    return np.empty((DEEPEST, 3), np.int64)


def _room(rows: int) -> tuple[np.ndarray, ...]:
    keys, spans = page_headers.KEYS, np.empty((2 * rows, 2), np.int32)
    header, pages = np.empty((1, len(keys)), np.int64), pooled((_PAGES_BYTES,), np.uint8)
    return keys, header, _stack(), pages, spans, *np.empty((2, rows + SLACK), np.int32)
