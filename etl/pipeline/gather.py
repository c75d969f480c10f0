"""Taking rows by index, from one batch or from many."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.pipeline.sizes import fixed_bytes
from etl.storage.arrays import holds_nulls, offsets_of, to_arrow, to_numpy

# Narrower columns, or fewer rows, are joined sooner than a kernel is loaded.
_WIDE_BYTES, _MANY_ROWS = 32, 1 << 12
# Called so, it skips the layers of Python that take longer than a piece's worth of numbers.
_TAKE = pc.get_function("array_take")


class Pile:
    """Batches whose rows are taken as if they were joined. Wide columns of numbers stay where they are."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        """It empties `batches`, so that each column is freed as it is copied."""
        self.schema = batches[0].schema
        counts = np.array([len(rows) for rows in batches])
        columns = [[rows.column(i) for rows in batches] for i in range(len(self.schema))]
        batches.clear()
        self._columns = [_held(columns.pop(0), counts) for _ in self.schema]
        scattered = any(isinstance(own, _Scattered) for own in self._columns)
        self._owners = np.repeat(np.arange(len(counts), dtype=np.uint32), counts * scattered)

    def column(self, name: str) -> np.ndarray:
        """One of single numbers."""
        return to_numpy(self._columns[self.schema.get_field_index(name)])

    def take(self, indices: np.ndarray) -> pa.RecordBatch:
        """Byte for byte what Arrow's `take` gives."""
        picks, owners = to_arrow(indices), self._owners[indices] if len(self._owners) else self._owners
        columns = [
            own.take(owners, indices) if isinstance(own, _Scattered) else _take(own, picks) for own in self._columns
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


class _Scattered:
    def __init__(self, parts: Sequence[pa.Array], counts: np.ndarray) -> None:
        self._kind, self._parts = parts[0].type, [row_bytes_of(part) for part in parts]
        self._row_bytes = self._parts[0].shape[1]
        addresses = np.array([part.ctypes.data for part in self._parts], np.int64)
        self._origins = addresses - (np.cumsum(counts) - counts) * self._row_bytes

    def take(self, owners: np.ndarray, indices: np.ndarray) -> pa.Array:
        from etl.pipeline.row_kernels import gather

        return from_row_bytes(gather(self._origins, owners, indices, self._row_bytes), self._kind, len(indices))


def leaf_type(kind: pa.DataType) -> pa.DataType | None:
    """Of numbers, or fixed-size lists of them: the type of one number."""
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return kind if pa.types.is_integer(kind) or pa.types.is_floating(kind) else None


def row_bytes_of(column: pa.Array) -> np.ndarray:
    """A column that has a `leaf_type`, as `[rows, bytes]`."""
    values = to_numpy(column)
    return values.reshape(len(column), math.prod(values.shape[1:])).view(np.uint8)


def from_row_bytes(data: np.ndarray, kind: pa.DataType, count: int) -> pa.Array:
    if not pa.types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(data)])
    return pa.Array.from_buffers(
        kind, count, [None], children=[from_row_bytes(data, kind.value_type, count * kind.list_size)]
    )


def _held(parts: list[pa.Array], counts: np.ndarray) -> pa.Array | _Scattered:
    wide = leaf_type(parts[0].type) and fixed_bytes([parts[0].type]) >= _WIDE_BYTES
    if wide and counts.sum() >= _MANY_ROWS and not any(map(holds_nulls, parts)):
        return _Scattered(parts, counts)
    return pa.concat_arrays(parts)


def _take(column: pa.Array, picks: pa.Array) -> pa.Array:
    return _take_lists(column, picks) if len(picks) and _holds_numbers(column) else _TAKE.call([column, picks])


def _holds_numbers(column: pa.Array) -> bool:
    if not pa.types.is_list(column.type) or column.null_count:
        return False
    return bool(leaf_type(column.type.value_type)) and len(column.values) > 0 and not holds_nulls(column.values)


def _take_lists(column: pa.Array, picks: pa.Array) -> pa.Array:
    """By way of a view of each list as one string of bytes. Arrow goes item by item, which for a clip is slow."""
    items = to_numpy(column.values)
    item_bytes = items[0].nbytes
    if not item_bytes:
        return column.take(picks)
    bounds = pa.py_buffer(offsets_of(column).astype(np.int64) * item_bytes)
    taken = pa.Array.from_buffers(pa.large_binary(), len(column), [None, bounds, pa.py_buffer(items)]).take(picks)
    offsets = offsets_of(taken) // item_bytes
    values = np.frombuffer(taken.buffers()[2] or b"", items.dtype, int(offsets[-1]) * items[0].size)
    flat = to_arrow(values.reshape(-1, *items.shape[1:])).view(column.type.value_type)
    return pa.ListArray.from_arrays(to_arrow(offsets.astype(np.int32)), flat, type=column.type)
