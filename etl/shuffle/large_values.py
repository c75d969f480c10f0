"""Stage large values, such as clips and images, in files of their own, so that the sort moves only their places.

A value is then written once and read once, however often its row is regrouped and merged. Each is read by itself,
which suits a disk and not a bucket.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

from etl.shuffle.runs import LARGE_BYTES
from etl.shuffle.sizes import fixed_bytes, variable_bytes
from etl.shuffle.staged import read_staged_into, read_staged_soon
from etl.shuffle.take import from_row_bytes, leaf_type, row_bytes_of
from etl.storage.arrays import offsets_of, pooled, to_arrow, to_numpy
from etl.storage.draft import Draft
from etl.storage.records import FileRef
from etl.storage.store import Store


class ValueWriter(ExitStack):
    """Writes the values of some columns, which hold no nulls. Leaving the context discards what was not flushed."""

    def __init__(self, staging: Store, columns: Sequence[str]) -> None:
        super().__init__()
        self._staging, self._columns = staging, columns
        self._draft: Draft | None = None
        self._number = 0

    def with_places(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Replace each large value in `staged_rows` by its file's number, its offset and its size."""
        if not self._columns or not rows.num_rows:
            return rows
        if (sizes := variable_bytes(map(rows.column, self._columns))) is not None:
            rows = rows.append_column(LARGE_BYTES, to_arrow(sizes))
        for name in self._columns:
            rows = rows.set_column(rows.schema.get_field_index(name), name, self._write(rows.column(name)))
        return rows

    def flush(self) -> tuple[FileRef, ...]:
        """Publish the values written so far."""
        draft, self._draft = self._draft, None
        if draft is None:
            return ()
        draft.publish(_path(self._number), durable=False)
        return (FileRef(path=_path(self._number), size_bytes=draft.size_bytes, checksum=draft.checksum),)

    def _write(self, values: pa.Array) -> pa.Array:
        if pa.types.is_struct(values.type):
            return pa.StructArray.from_arrays(list(map(self._write, values.flatten())), values.type.names)
        if not _is_large(values.type):
            return values
        if self._draft is None:
            # A new name for every attempt, as a run has.
            self._draft, self._number = self.enter_context(self._staging.draft("runs")), secrets.randbits(63)
        data, offsets = _to_bytes(values)
        starts = self._draft.size_bytes + offsets[:-1]
        self._draft.write(data)
        return to_arrow(np.column_stack([np.full(len(values), self._number), starts, np.diff(offsets)]))


def read_values(staging: Store, places: pa.Array, kind: pa.DataType) -> pa.Array:
    """The column of type `kind` that a `ValueWriter` replaced by `places`."""
    if pa.types.is_struct(kind):
        fields = [read_values(staging, places.field(field.name), field.type) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind))
    if not _is_large(kind):
        return places
    table = to_numpy(places)
    offsets = np.append(0, np.cumsum(table[:, 2]))
    data = pooled((int(offsets[-1]),), np.uint8)
    for (number, start, size_bytes), at in zip(table.tolist(), offsets[:-1].tolist(), strict=True):
        read_staged_into(staging, _path(number), start, data[at : at + size_bytes])
    return _from_bytes(data, offsets, kind)


def _path(number: int) -> str:
    return f"runs/values-{number:016x}"


def _is_large(kind: pa.DataType) -> bool:
    is_numbers = pa.types.is_list(kind) and leaf_type(kind.value_type) is not None
    return is_numbers or pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind)


def _to_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A view of the values as bytes, and the offsets of the rows in it."""
    if pa.types.is_fixed_size_binary(values.type):
        offsets = (values.offset + np.arange(len(values) + 1)) * values.type.byte_width
    else:
        offsets = offsets_of(values).astype(np.int64)
    if pa.types.is_list(values.type):
        items = row_bytes_of(values.flatten())
        return items.reshape(-1), (offsets - offsets[0]) * items.shape[1]
    return np.frombuffer(values.buffers()[-1] or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _from_bytes(data: np.ndarray, offsets: np.ndarray, kind: pa.DataType) -> pa.Array:
    if pa.types.is_fixed_size_binary(kind):
        return pa.Array.from_buffers(kind, len(offsets) - 1, [None, pa.py_buffer(data)])
    is_list = pa.types.is_list(kind)
    item_offsets = to_arrow(offsets // (fixed_bytes([kind.value_type]) if is_list else 1)).cast(pa.int32())
    if is_list:
        items = from_row_bytes(data, kind.value_type, item_offsets[-1].as_py())
        return pa.ListArray.from_arrays(item_offsets, items, type=kind)
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, item_offsets.buffers()[1], pa.py_buffer(data)])


def read_ahead(
    staging: Store, blocks: Iterable[pa.RecordBatch], kinds: Mapping[str, pa.DataType], count: int
) -> Iterator[pa.RecordBatch]:
    """Yield each block once the disk has been asked for the values of `count` more. `kinds` are the large columns'.

    The values lie scattered, so the system cannot foresee them.
    """
    waiting = deque[pa.RecordBatch]()
    for block in blocks:
        for number, start, size_bytes in (own for name, kind in kinds.items() for own in _places(block[name], kind)):
            read_staged_soon(staging, _path(number), start, size_bytes)
        waiting.append(block)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _places(column: pa.Array, kind: pa.DataType) -> list[list[int]]:
    if pa.types.is_struct(kind):
        return [place for field in kind for place in _places(column.field(field.name), field.type)]
    return to_numpy(column).tolist() if _is_large(kind) else []
