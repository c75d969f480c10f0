"""How many bytes a row takes, as a function of its values alone: the same however rows are batched."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from etl.storage.arrays import offsets_of


def fixed_bytes(kinds: Iterable[pa.DataType]) -> int:
    """The bytes that every row of these types takes. A boolean counts as the byte that it takes in a batch."""
    return sum(map(_fixed, kinds))


def variable_bytes(arrays: Iterable[pa.Array]) -> np.ndarray | None:
    """Each row's bytes beyond `fixed_bytes`, or None if all the types have a fixed size."""
    parts = [part for part in map(_variable, arrays) if part is not None]
    return np.sum(parts, axis=0) if parts else None


def _fixed(kind: pa.DataType) -> int:
    if pa.types.is_fixed_size_list(kind):
        return kind.list_size * _fixed(kind.value_type)
    if pa.types.is_struct(kind):
        return fixed_bytes(field.type for field in kind)
    if _has_offsets(kind):
        return 4
    return 0 if pa.types.is_null(kind) else max(1, kind.bit_width // 8)


def _variable(array: pa.Array) -> np.ndarray | None:
    kind = array.type
    if pa.types.is_struct(kind):
        return variable_bytes(array.field(i) for i in range(kind.num_fields))
    if pa.types.is_fixed_size_list(kind):
        inner = _variable(array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size))
        return None if inner is None else inner.reshape(len(array), kind.list_size).sum(axis=1)
    if not _has_offsets(kind):
        return None
    offsets = offsets_of(array).astype(np.int64)
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return np.diff(offsets)
    items = array.values.slice(offsets[0], offsets[-1] - offsets[0])
    sizes = np.diff(offsets) * _fixed(items.type)
    if (inner := _variable(items)) is not None:
        sizes += np.diff(np.concatenate([[0], np.cumsum(inner)])[offsets - offsets[0]])
    return sizes


def _has_offsets(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_map(kind) or pa.types.is_string(kind) or pa.types.is_binary(kind)
