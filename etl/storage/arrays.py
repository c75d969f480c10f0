"""Views between Arrow and NumPy, without copies. Unlike pyarrow's own conversions, none here imports pandas."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_NUMBERS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
# By the id of the Arrow type, which is far quicker to look up than the type is to question.
_DTYPES = {pa.from_numpy_dtype(np.dtype(name)).id: np.dtype(name) for name in _NUMBERS}


def to_arrow(values: np.ndarray) -> pa.Array:
    """Numbers as an Arrow array; each axis after the first becomes a fixed-size list."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == np.bool_ else flat
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(data)])
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def columns_by_name(rows: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(rows.schema.names, rows.columns, strict=True))


def from_values(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`pa.array` for strings, bytes or numbers that the type holds exactly, and None. It copies them."""
    absent = None in values
    if kind in (pa.string(), pa.binary()):
        parts = (
            [value or b"" for value in values] if kind == pa.binary() else [(text or "").encode() for text in values]
        )
        offsets = np.append(0, np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts))))
        if offsets[-1] >> 31:
            raise pa.ArrowCapacityError("a batch of strings passes 2 GiB")
        buffers = [offsets.astype(np.int32), b"".join(parts)]
    else:
        numbers = [0 if value is None else value for value in values] if absent else values
        buffers = [np.array(numbers, _number_dtype(kind))]
    mask = to_arrow(np.array([value is not None for value in values])).buffers()[1] if absent else None
    return pa.Array.from_buffers(kind, len(values), [mask, *map(pa.py_buffer, buffers)])


def to_numpy(array: pa.Array, dtype: Any = None) -> np.ndarray:
    """Numbers, or fixed-size lists of them, as a read-only array. What lies under a null is undefined.

    `dtype` reads the same bytes as another type of the same width.
    """
    count, first = len(array), array.offset
    shape = [count]
    while isinstance(array, pa.FixedSizeListArray):
        shape.append(size := array.type.list_size)
        array = array.values
        count, first = count * size, first * size + array.offset
    if isinstance(array, pa.BooleanArray):
        return _bits(array.buffers()[1], first, count).reshape(shape)
    kind = np.dtype(dtype) if dtype else _number_dtype(array.type)
    if count == 0:
        return np.empty(shape, kind)
    values = np.ndarray(shape, kind, array.buffers()[1], first * kind.itemsize)
    values.setflags(write=False)
    return values


def pooled(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty` from Arrow's pool, which reuses memory where fresh bytes cost page faults."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize))


def as_lists(items: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(to_arrow(np.append(0, np.cumsum(lengths)).astype(np.int32)), items)


def validity(array: pa.Array) -> np.ndarray:
    """True where the array is not null."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count == 0)
    return _bits(array.buffers()[0], array.offset, len(array))


def with_validity(numbers: pa.Array, present: np.ndarray) -> pa.Array:
    """An array from `to_arrow`, with nulls where not `present`."""
    if present.all():
        return numbers
    return pa.Array.from_buffers(numbers.type, len(numbers), [to_arrow(present).buffers()[1], numbers.buffers()[1]])


def offsets_of(array: pa.Array) -> np.ndarray:
    """The `len + 1` offsets of a list, string or binary array."""
    kind = array.type
    large = pa.types.is_large_list(kind) or pa.types.is_large_string(kind) or pa.types.is_large_binary(kind)
    dtype = np.dtype(np.int64 if large else np.int32)
    if len(array) == 0:
        return np.zeros(1, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)


def has_matrices(kind: pa.DataType) -> bool:
    return str(kind).count("fixed_size_list") > 1


def safe_to_take(array: pa.Array) -> pa.Array:
    """Copy an array of nested fixed-size lists, since pyarrow's `take` and `filter` misread a slice of one."""
    return pa.concat_arrays([array]) if has_matrices(array.type) else array


def holds_nulls(array: pa.Array) -> bool:
    """Whether a column has a null that a batch would have to show. A null list is read as an empty one."""
    items = array.flatten() if type(array) in (pa.ListArray, pa.LargeListArray) else array
    while isinstance(items, pa.FixedSizeListArray) and not items.null_count:
        items = items.flatten() if items.values.null_count or items.values.type.num_fields else items.values
    return items.null_count > 0


def _bits(buffer: pa.Buffer | None, offset: int, count: int) -> np.ndarray:
    if count == 0:
        return np.zeros(0, np.bool_)
    packed = np.frombuffer(buffer, np.uint8)[offset // 8 :]  # type: ignore[arg-type]
    return np.unpackbits(packed, count=offset % 8 + count, bitorder="little")[offset % 8 :].view(np.bool_)


def _number_dtype(kind: pa.DataType) -> np.dtype:
    if (known := _DTYPES.get(kind.id)) is not None:
        return known
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}")
