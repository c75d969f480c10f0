"""Serialise the pages of a run. Runs are most of what a build writes, so wide numeric columns are compressed.

Ids fill few of their bytes, and scaled counts take few distinct values. Leaving out the bytes that are the same in
every row, or dictionary-coding the values, halves such a page in a tenth of the time that LZ4 takes.

A page is a count of sections, their sizes, and the sections, each padded to eight bytes. The first is an Arrow
message of the plain columns. A compressed column has three: its number and method, a table, and its rows. In a column
of lists the items are compressed, and the offsets follow the method.
"""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from etl.shuffle.take import from_row_bytes, leaf_type, row_bytes_of
from etl.storage.arrays import holds_nulls, offsets_of, to_arrow

_BY_BYTES, _BY_CODES = 0, 1
# A smaller column saves less than the calls cost.
_MIN_BYTES = 64 << 10
_MIN_ROW_BYTES = 8
_MAX_KEPT, _FIRST_ROWS = 0.7, 256
_LINE_BYTES = 2 << 10
_VALUES_PER_CODE, _MAX_CODES = 6, (1 << 16) - 1


def page_to_bytes(rows: pa.RecordBatch) -> list[np.ndarray | pa.Buffer | bytes]:
    """Return the page as parts to write one after another, which saves joining them."""
    compressed = {number: parts for number, parts in enumerate(map(_compress, map(_items, rows.columns))) if parts}
    plain = rows.select([n for n in range(rows.num_columns) if n not in compressed]) if compressed else rows
    sections = [plain.serialize()]
    for number, (method, table, body) in compressed.items():
        offsets = offsets_of(rows.column(number)) if pa.types.is_list(rows.schema.types[number]) else np.zeros(1)
        sections += [np.concatenate([[number, method], offsets - offsets[0]]).astype(np.int32), table, body]
    sizes = [memoryview(section).nbytes for section in sections]
    parts: list[np.ndarray | pa.Buffer | bytes] = [np.array([len(sizes), *sizes], np.int64)]
    for section, size in zip(sections, sizes, strict=True):
        parts += [section, bytes(-size % 8)] if size % 8 else [section]
    return parts


def page_from_bytes(data: pa.Buffer, schema: pa.Schema) -> pa.RecordBatch:
    count = int(np.frombuffer(data, np.int64, 1)[0])
    sections, at = [], 8 + 8 * count
    for size in np.frombuffer(data, np.int64, count, 8).tolist():
        sections.append(data.slice(at, size))
        at += size + -size % 8
    if count == 1:
        return pa.ipc.read_record_batch(sections[0], schema)
    compressed = {}
    for head, table, body in zip(sections[1::3], sections[2::3], sections[3::3], strict=True):
        number, method = np.frombuffer(head, np.int32, 2).tolist()
        compressed[number] = np.frombuffer(head, np.int32, offset=8).copy(), (method, table, body)
    plain = pa.ipc.read_record_batch(sections[0], pa.schema(f for n, f in enumerate(schema) if n not in compressed))
    columns = plain.columns
    for number, (offsets, parts) in compressed.items():
        if pa.types.is_list(kind := schema.field(number).type):
            items = _decompress(kind.value_type, int(offsets[-1]), *parts)
            columns.insert(number, pa.ListArray.from_arrays(to_arrow(offsets), items, type=kind))
        else:
            columns.insert(number, _decompress(kind, plain.num_rows, *parts))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _items(column: pa.Array) -> pa.Array:
    is_plain_list = pa.types.is_list(column.type) and pa.types.is_integer(column.type.value_type)
    return column.flatten() if is_plain_list and not column.null_count else column


def _compress(column: pa.Array) -> tuple[int, np.ndarray, np.ndarray] | None:
    if column.get_total_buffer_size() < _MIN_BYTES or not (leaf := leaf_type(column.type)) or holds_nulls(column):
        return None
    if (rows := row_bytes_of(column)).size < _MIN_BYTES or rows.shape[1] < _MIN_ROW_BYTES:
        return None
    # The first rows tell whether enough of a float's bytes vary for codes to be shorter.
    if pa.types.is_floating(leaf) and _varying_bytes(rows[:_FIRST_ROWS]).mean() * leaf.byte_width > 3:
        distinct, codes = _dictionary_encode(rows.reshape(-1).view(f"u{leaf.byte_width}"))
        if len(distinct) > 1:
            return _BY_CODES, distinct, codes
    if (varying := _varying_bytes(rows)).mean() > _MAX_KEPT:
        return None
    from etl.shuffle.kernels import squeeze

    starts, sizes = _ranges(varying.tobytes())
    body = np.empty(len(rows) * np.count_nonzero(varying) + 8, np.uint8)
    squeeze(rows.reshape(-1), len(varying), starts, sizes, body)
    body[-8:] = 0
    return _BY_BYTES, np.concatenate([rows[0], varying]), body


def _decompress(kind: pa.DataType, count: int, method: int, table: pa.Buffer, body: pa.Buffer) -> pa.Array:
    from etl.shuffle import kernels

    if method == _BY_CODES:
        leaf = leaf_type(kind)
        assert leaf is not None
        distinct, codes = np.frombuffer(table, f"u{leaf.byte_width}"), np.frombuffer(body, np.uint16)
        values = np.empty(len(codes), distinct.dtype)
        kernels.dictionary_decode(distinct, codes, values)
        return from_row_bytes(values, kind, count)
    first, varying = np.frombuffer(table, np.uint8).reshape(2, -1)
    if body.size != count * np.count_nonzero(varying) + 8:
        raise pa.ArrowInvalid("a staged page does not hold the rows that it lists")
    starts, sizes = _ranges(varying.tobytes())
    masks = ~(np.int64(-1) << 8 * sizes)
    # The word that begins at each byte of the first row.
    words = np.ndarray(len(first), np.int64, first.tobytes() + bytes(8), strides=(1,))
    data = np.empty(count * len(first) + 8, np.uint8)
    ranges = np.stack([starts, sizes, masks, words[starts] & ~masks], axis=1)
    kernels.restore(np.frombuffer(body, np.uint8), len(first), ranges, data)
    return from_row_bytes(data[:-8], kind, count)


def _varying_bytes(rows: np.ndarray) -> np.ndarray:
    """For each byte of a row: whether any two rows differ in it."""
    from etl.shuffle.kernels import mark_differences

    # The loop is vectorised only over long lines, so the first row is repeated to make one.
    count = -(-_LINE_BYTES // rows.shape[1])
    differences = np.zeros((count, rows.shape[1]), np.uint8)
    mark_differences(rows.reshape(-1), np.tile(rows[0], count), differences.reshape(-1))
    return differences.max(axis=0) > 0


@lru_cache(64)
def _ranges(varying: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Cut a row into words that each begin with their varying bytes. Returns their starts, and how many those are."""
    words, start = [], 0
    while start < len(varying):
        word = varying[start : start + 8]
        rest = word.lstrip(b"\1")
        words.append((start, len(word) - len(rest)))
        start += len(word) - len(rest.lstrip(b"\0"))
    starts, sizes = np.array(words, np.int64).T.copy()
    return starts, sizes


def _dictionary_encode(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values after a zero, and each value's place there. If too many differ, only the zero."""
    from etl.shuffle.kernels import dictionary_encode

    most = min(_MAX_CODES, len(values) // _VALUES_PER_CODE)
    distinct, codes = np.zeros(most + 1, values.dtype), np.empty(len(values), np.uint16)
    count = dictionary_encode(values, np.zeros(4 << most.bit_length(), np.uint16), distinct, codes)
    return distinct[: count + 1], codes
