"""The canonical form of a value, in which equal values have equal bytes: 1 and 1.0, 0.0 and -0.0, NaN and null."""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.compiled import read_only
from etl.storage.arrays import offsets_of, to_arrow, to_numpy

_EMPTY = np.frombuffer(b"", np.uint8)
# Composing changes no character below U+0300, whose UTF-8 starts with this byte.
_FIRST_COMBINING_BYTE = 0xCC


def canonical_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the type that values of `kind` are compared in, or None for lists, structs and the like."""
    if pa.types.is_null(kind):
        return pa.string()
    if pa.types.is_integer(kind):
        return kind if kind == pa.uint64() else pa.int64()
    if pa.types.is_floating(kind):
        return pa.float64()
    tests = (pa.types.is_string, pa.types.is_binary, pa.types.is_fixed_size_binary, pa.types.is_boolean)
    if pa.types.is_decimal(kind) or any(test(kind) for test in tests):
        return kind
    return kind if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else None


def canonical(values: pa.Array) -> pa.Array:
    """Cast `values` to their canonical type. A dictionary array is left unchanged."""
    if pa.types.is_dictionary(values.type):
        return values
    values = values.cast(canonical_type(values.type))
    if not pa.types.is_floating(values.type):
        return values
    numbers = to_numpy(values) + 0.0
    present = pc.and_kleene(pc.is_valid(values), to_arrow(numbers == numbers))
    return pa.Array.from_buffers(pa.float64(), len(values), [present.buffers()[1], pa.py_buffer(numbers)])


def canonical_text(values: pa.Array) -> pa.Array:
    """Return `values` as text that stays the same if the column is later widened or arrives as text."""
    values = canonical(values)
    kind = values.type
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return values.cast(pa.binary())
    if pa.types.is_floating(kind):
        numbers = to_numpy(values)
        whole = to_arrow((numbers == np.trunc(numbers)) & (np.abs(numbers) < 2.0**63))
        return pc.if_else(whole, values.cast(pa.int64(), safe=False).cast(pa.string()), values.cast(pa.string()))
    if pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp(kind.unit))
    text = values.cast(pa.string())
    if pa.types.is_decimal(kind) or pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        return pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    return text


def composed(values: pa.Array) -> pa.Array:
    """Return text in Unicode's form NFC, where `e` with a combining accent is `é`. If none changes, `values` itself."""
    if pa.types.is_dictionary(values.type):
        dictionary = values.dictionary
        changed = composed(dictionary)
        return values if changed is dictionary else pa.DictionaryArray.from_arrays(values.indices, changed)
    if not pa.types.is_string(values.type) or not len(values):
        return values
    data, offsets = as_bytes(values)
    if data[offsets[0] : offsets[-1]].max(initial=0) < _FIRST_COMBINING_BYTE:
        return values
    encoded = pc.dictionary_encode(values)
    # Arrow does not check that the strings of a file are valid UTF-8.
    texts, errors = encoded.dictionary.cast(pa.binary()).to_pylist(), "surrogateescape"
    changed = [unicodedata.normalize("NFC", text.decode(errors=errors)).encode(errors=errors) for text in texts]
    return values if changed == texts else pa.array(changed, pa.binary()).view(pa.string()).take(encoded.indices)


def as_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return canonical values as read-only bytes, and the int32 offsets between them."""
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    if pa.types.is_string(values.type) or pa.types.is_binary(values.type):
        offsets, buffer = offsets_of(values), values.buffers()[2]
    else:
        offsets = np.arange(values.offset, values.offset + len(values) + 1, dtype=np.int32) * values.type.byte_width
        buffer = values.buffers()[1]
    data = np.frombuffer(buffer, np.uint8) if buffer else _EMPTY
    return read_only(data), read_only(offsets)


def from_bytes(data: np.ndarray, offsets: np.ndarray, kind: pa.DataType) -> pa.Array:
    """The inverse of `as_bytes`, for values without nulls."""
    count = len(offsets) - 1
    if pa.types.is_boolean(kind):
        return to_arrow(data[:count].astype(np.bool_))
    if pa.types.is_string(kind) or pa.types.is_binary(kind):
        return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(data)])


def to_python(values: pa.Array) -> list[Any]:
    """Return `values` as a user would write them: a whole number is an int, whatever its column's type."""
    items = values.to_pylist()
    if pa.types.is_floating(values.type):
        return [int(value) if value is not None and value.is_integer() else value for value in items]
    return items
