"""Taking rows by index. Arrow takes a list item by item, which for a clip is many times slower than copying it."""

import numpy as np
import pyarrow as pa

from etl.storage.arrays import holds_nulls, offsets_of, to_arrow, to_numpy


def take_rows(rows: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    """Byte for byte what `rows.take` gives."""
    picks = to_arrow(indices)
    if not len(indices) or not any(map(pa.types.is_list, rows.schema.types)):
        return rows.take(picks)
    columns = [_take_lists(column, picks) if _holds_numbers(column) else column.take(picks) for column in rows.columns]
    return pa.RecordBatch.from_arrays(columns, schema=rows.schema)


def _holds_numbers(column: pa.Array) -> bool:
    if not pa.types.is_list(column.type) or column.null_count:
        return False
    item = column.type.value_type
    while pa.types.is_fixed_size_list(item):
        item = item.value_type
    is_number = pa.types.is_integer(item) or pa.types.is_floating(item)
    return is_number and len(column.values) > 0 and not holds_nulls(column.values)


def _take_lists(column: pa.Array, picks: pa.Array) -> pa.Array:
    """By way of a view of each list as one string of bytes."""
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
