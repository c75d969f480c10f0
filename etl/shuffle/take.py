"""Take rows by index from many batches, faster than concatenating them and calling Arrow's `take`."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.shuffle.sizes import fixed_bytes
from etl.storage.arrays import holds_nulls, offsets_of, to_arrow, to_numpy

# Arrow concatenates narrower columns, or fewer rows, in less time than a kernel takes to load.
_WIDE_BYTES, _MANY_ROWS = 32, 1 << 12
_LONG_BYTES, _IMAGE_BYTES = 4 << 10, 8 << 10
# The Python layers of `pc.take` cost more than taking a page of numbers does.
_TAKE = pc.get_function("array_take")


class RowBuffer:
    """Batches whose rows are taken as if they were concatenated. Wide numeric columns are not copied first."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        """Empties `batches`, so that each column is freed as it is copied."""
        self.schema = batches[0].schema
        counts = np.array([len(rows) for rows in batches])
        columns = [[rows.column(i) for rows in batches] for i in range(len(self.schema))]
        batches.clear()
        self._columns = [_concatenated(columns.pop(0), counts) for _ in self.schema]
        # The batch that each row is in, for the columns that need it.
        needed = not all(isinstance(column, pa.Array | _ShortLists) for column in self._columns)
        self._owners = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts if needed else 0)

    def column(self, name: str) -> np.ndarray:
        """A column of scalar numbers, as NumPy."""
        return to_numpy(self._columns[self.schema.get_field_index(name)])

    def take(self, indices: np.ndarray) -> pa.RecordBatch:
        """Return byte for byte what Arrow's `take` gives."""
        picks, owners = to_arrow(indices), self._owners.take(indices if len(self._owners) else []).astype(np.uint32)
        columns = [
            _TAKE.call([column, picks]) if isinstance(column, pa.Array) else column.take(owners, indices)
            for column in self._columns
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


class _WideRows:
    def __init__(self, parts: Sequence[pa.Array], counts: np.ndarray) -> None:
        self._kind, self._parts = parts[0].type, [row_bytes_of(part) for part in parts]
        self._row_bytes = self._parts[0].shape[1]
        addresses = np.array([part.ctypes.data for part in self._parts], np.int64)
        self._origins = addresses - (np.cumsum(counts) - counts) * self._row_bytes

    def take(self, owners: np.ndarray, indices: np.ndarray) -> pa.Array:
        from etl.shuffle.kernels import gather

        data = np.empty(len(indices) * self._row_bytes, np.uint8)
        gather(self._origins, owners, indices, self._row_bytes, data)
        return from_row_bytes(data, self._kind, len(indices))


class _LongLists:
    """Lists of numbers that are long or few, each copied straight from its batch."""

    def __init__(self, kind: pa.DataType, items: list[np.ndarray], lengths: np.ndarray) -> None:
        self._kind, self._items, self._lengths = kind, items, lengths
        sizes = np.array([len(part) for part in items])
        self._starts, self._origins = np.cumsum(lengths) - lengths, np.cumsum(sizes) - sizes

    def take(self, owners: np.ndarray, indices: np.ndarray) -> pa.Array:
        starts, lengths = self._starts[indices] - self._origins[owners], self._lengths[indices]
        spans = zip(owners.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        items = np.concatenate([self._items[0][:0], *(self._items[owner][start:stop] for owner, start, stop in spans)])
        return _lists(self._kind, items, lengths)


class _ShortLists:
    """Many short lists of numbers, copied by a kernel, because Arrow would take them item by item."""

    def __init__(self, kind: pa.DataType, items: list[np.ndarray], lengths: list[np.ndarray]) -> None:
        self._kind, self._items, self._lengths = kind, items, np.concatenate(lengths)
        self._item_bytes = items[0].itemsize * math.prod(items[0].shape[1:])
        self._addresses = np.concatenate(
            [
                part.ctypes.data + (np.cumsum(own, dtype=np.int64) - own) * self._item_bytes
                for part, own in zip(items, lengths, strict=True)
            ]
        )

    def take(self, owners: np.ndarray, indices: np.ndarray) -> pa.Array:
        from etl.shuffle.kernels import gather_spans

        lengths = self._lengths[indices]
        sizes = lengths.astype(np.int64) * self._item_bytes
        data = np.empty(sizes.sum(), np.uint8)
        gather_spans(self._addresses[indices], sizes, data)
        return _lists(self._kind, data.view(self._items[0].dtype).reshape(-1, *self._items[0].shape[1:]), lengths)


def _lists(kind: pa.DataType, items: np.ndarray, lengths: np.ndarray) -> pa.Array:
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
    if offsets[-1] >> 31:
        raise pa.ArrowCapacityError("a batch of lists passes 2**31 items")
    return pa.ListArray.from_arrays(
        to_arrow(offsets.astype(np.int32)), to_arrow(items).view(kind.value_type), type=kind
    )


def leaf_type(kind: pa.DataType) -> pa.DataType | None:
    """The number type in a numeric type or in fixed-size lists of one. None for any other type."""
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return kind if pa.types.is_integer(kind) or pa.types.is_floating(kind) else None


def row_bytes_of(column: pa.Array) -> np.ndarray:
    """View a column that has a `leaf_type`, as `[rows, bytes]`."""
    values = to_numpy(column)
    return values.reshape(len(column), math.prod(values.shape[1:])).view(np.uint8)


def from_row_bytes(data: np.ndarray, kind: pa.DataType, count: int) -> pa.Array:
    if not pa.types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(data)])
    return pa.Array.from_buffers(
        kind, count, [None], children=[from_row_bytes(data, kind.value_type, count * kind.list_size)]
    )


def _concatenated(parts: list[pa.Array], counts: np.ndarray) -> pa.Array | _WideRows | _LongLists | _ShortLists:
    kind = parts[0].type
    if leaf_type(kind) and fixed_bytes([kind]) >= _WIDE_BYTES:
        # Arrow takes a list's items one by one, which is slow for rows as wide as images, however few.
        worthwhile = counts.sum() >= _MANY_ROWS or fixed_bytes([kind]) >= _IMAGE_BYTES
        if worthwhile and not any(map(holds_nulls, parts)):
            return _WideRows(parts, counts)
    elif pa.types.is_list(kind) and (leaf_type(kind.value_type) or kind.value_type == pa.bool_()):
        items = [part.flatten() for part in parts]
        size_bytes = sum(map(len, items)) * fixed_bytes([kind.value_type])
        if size_bytes and not any(part.null_count for part in parts) and not any(map(holds_nulls, items)):
            numbers, lengths = list(map(to_numpy, items)), [np.diff(offsets_of(part)) for part in parts]
            if counts.sum() < _MANY_ROWS or size_bytes >= _LONG_BYTES * counts.sum():
                return _LongLists(kind, numbers, np.concatenate(lengths))
            return _ShortLists(kind, numbers, lengths)
    return pa.concat_arrays(parts)
