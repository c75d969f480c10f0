"""From JSON values to Arrow columns, never changing a value to make it fit.

Numbers, booleans and lists of one kind of value get their own types. A field that holds objects, or values of several
kinds, is text: strings as they are, and the rest as JSON, which keeps the order of keys and tells absent from null.
"""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from etl.sources.nested import DEEPEST
from etl.storage.arrays import from_values

_NONE = type(None)
_FEW_VALUES = 1024


def spread_objects(records: Sequence[dict[str, Any]], keys: Collection[str] | None) -> None:
    """Give the records the fields of their objects by dotted name: under these keys, or under all."""
    for record in records if keys is None or keys else ():
        waiting = [(key, record.get(key), 1) for key in (record if keys is None else keys)]
        for name, value, depth in waiting:
            if type(value) is dict and depth <= DEEPEST:
                waiting += [(f"{name}.{key}", inner, depth + 1) for key, inner in value.items()]
            if depth > 1:
                record.setdefault(name, value)


def type_of(values: Sequence[Any]) -> pa.DataType:
    kind = _exact_type(values)
    inner = kind
    while inner is not None and pa.types.is_list(inner):
        inner = inner.value_type
    # Empty lists say nothing of what a later one may hold.
    return pa.string() if kind is None or (inner == pa.null() and inner != kind) else kind


def column_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array | None:
    """None unless the type holds every value exactly."""
    if not _suits(values, kind):
        return None
    try:
        if pa.types.is_integer(kind):
            values = [int(value) if type(value) is float else value for value in values]
        return from_values(values, kind) if _few_and_plain(values, kind) else pa.array(values, kind)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, UnicodeError):
        return None


def as_text(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value
    # 1 and 1.0 are one value.
    return to_json(int(value) if type(value) is float and value.is_integer() else value).decode()


def _exact_type(values: Sequence[Any]) -> pa.DataType | None:
    kinds = set(map(type, values)) - {_NONE}
    if kinds == {list}:
        inner = _exact_type(list(chain.from_iterable(filter(None, values))))
        return None if inner is None else pa.list_(inner)
    if kinds and kinds <= {int, float}:
        whole = [value for value in values if type(value) is int] or [0]
        low, high = min(whole), max(whole)
        if float in kinds:
            return pa.float64() if max(-low, high) <= 2**53 else None
        if low >= -(2**63) and high < 2**63:
            return pa.int64()
        return pa.uint64() if low >= 0 and high < 2**64 else None
    plain = {frozenset[type](): pa.null(), frozenset({str}): pa.string(), frozenset({bool}): pa.bool_()}
    return plain.get(frozenset(kinds))


def _few_and_plain(values: Sequence[Any], kind: pa.DataType) -> bool:
    """pyarrow is quicker by the value, but first takes a third of a second to import pandas."""
    if len(values) > _FEW_VALUES:
        return False
    # Only pyarrow refuses a whole number that a float cannot hold.
    return kind in (pa.string(), pa.int64()) or (kind == pa.float64() and int not in map(type, values))


def _suits(values: Sequence[Any], kind: pa.DataType) -> bool:
    """pyarrow would cut 1.5 to 1, read true as 1.0, and take a string for a list of letters."""
    kinds = set(map(type, values)) - {_NONE}
    if pa.types.is_list(kind):
        return kinds <= {list} and _suits(list(chain.from_iterable(filter(None, values))), kind.value_type)
    if pa.types.is_integer(kind) and float in kinds:
        return kinds <= {int, float} and all(value.is_integer() for value in values if type(value) is float)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return kinds <= {int, float}
    return kinds <= ({bool} if pa.types.is_boolean(kind) else {str} if pa.types.is_string(kind) else set())
