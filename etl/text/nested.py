"""Nested Arrow values as Python's lists and dicts."""

from itertools import pairwise
from typing import Any

import pyarrow as pa

from etl.storage.arrays import offsets_of, validity


def to_python(array: pa.Array) -> list[Any]:
    """As `to_pylist`, but without the null keys that a struct gives each value for the keys of the others."""
    kind = array.type
    values: list[Any]
    if pa.types.is_struct(kind):
        names, fields = [field.name for field in kind], array.flatten()
        rows = zip(*map(to_python, fields), strict=True) if fields else [()] * len(array)
        if any(field.null_count for field in fields):
            values = [{key: item for key, item in zip(names, row, strict=True) if item is not None} for row in rows]
        else:
            values = [dict(zip(names, row, strict=False)) for row in rows]
    elif pa.types.is_list(kind) or pa.types.is_map(kind):
        offsets = offsets_of(array)
        items = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        listed = to_python(items)
        values = [listed[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
        if pa.types.is_map(kind):
            values = [{pair["key"]: pair.get("value") for pair in pairs} for pairs in values]
    else:
        return array.to_pylist()
    if array.null_count:
        return [value if present else None for value, present in zip(values, validity(array), strict=True)]
    return values


def pairs_of_texts(array: pa.Array, first: str, second: str) -> list[tuple[list[str], list[str]]] | None:
    """For lists of structs with just these two fields of text and no nulls: each row's values of either field."""
    if not pa.types.is_list(array.type) or array.null_count:
        return None
    kind, offsets = array.type.value_type, offsets_of(array)
    if not pa.types.is_struct(kind) or {field.name: field.type for field in kind} != dict.fromkeys(
        (first, second), pa.string()
    ):
        return None
    items = array.values.slice(offsets[0], offsets[-1] - offsets[0])
    fields = dict(zip((field.name for field in kind), items.flatten(), strict=True))
    if any(field.null_count for field in fields.values()):
        return None
    try:
        left, right = fields[first].to_pylist(), fields[second].to_pylist()
    except UnicodeDecodeError:
        return None
    return [(left[start:end], right[start:end]) for start, end in pairwise((offsets - offsets[0]).tolist())]
