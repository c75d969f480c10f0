"""Convert JSON values to Arrow columns, never changing a value to make it fit.

Numbers, booleans and lists of one kind of value get their own types. A field that holds objects, or values of several
kinds, is text: strings as they are, and the rest as JSON, which keeps the order of keys and tells absent from null.
A bare NaN or Infinity, which Python writes for a missing number, is missing wherever the other values are not numbers.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Any, Literal

import pyarrow as pa
from pydantic_core import to_json

from etl.sources.nested import DEEPEST
from etl.storage.arrays import from_values

_NONE = type(None)
_FEW_VALUES = 8192

Kind = Literal[
    "text",
    "object",
    "boolean",
    "list",
    "float",
    "not finite",
    "integer",
    "negative",
    "over 53 bits",
    "over 63 bits",
    "over 64 bits",
]
# The kinds of value that a field holds, each with its depth within lists. Two samples merge by union.
Kinds = frozenset[tuple[int, Kind]]

_KIND_BY_CLASS: dict[type, Kind] = {str: "text", dict: "object", bool: "boolean", list: "list", int: "integer"}
_KIND_BY_TYPE: dict[pa.DataType, Kind] = {pa.string(): "text", pa.bool_(): "boolean", pa.float64(): "float"}
_INTEGERS: frozenset[Kind] = frozenset({"integer", "negative", "over 53 bits", "over 63 bits"})


def parents_of(names: Iterable[str]) -> list[str]:
    """The keys that may hold the objects in which these dotted names are fields."""
    return sorted({name[:at] for name in names for at, letter in enumerate(name) if letter == "."})


def unnest(records: Sequence[dict[str, Any]], keys: Collection[str] | None) -> None:
    """Add the fields of nested objects to each record, by dotted name. If `keys` is None, every object is used."""
    for record in records if keys is None or keys else ():
        waiting = [(key, record.get(key), 1) for key in (record if keys is None else keys)]
        for name, value, depth in waiting:
            if type(value) is dict and depth <= DEEPEST:
                waiting += [(f"{name}.{key}", inner, depth + 1) for key, inner in value.items()]
            if depth > 1:
                record.setdefault(name, value)


def kinds_of(values: Sequence[Any]) -> Kinds:
    kinds: set[tuple[int, Kind]] = set()
    depth = 0
    while values:
        classes = set(map(type, values))
        found = {kind for python_class, kind in _KIND_BY_CLASS.items() if python_class in classes}
        if float in classes:
            found.add("float" if any(type(v) is float and math.isfinite(v) for v in values) else "not finite")
        if int in classes:
            found |= _integer_kinds(values if len(classes) == 1 else [v for v in values if type(v) is int])
        kinds.update((depth, kind) for kind in found)
        values = list(chain.from_iterable(v for v in values if type(v) is list)) if list in classes else ()
        depth += 1
    return frozenset(kinds)


def kinds_of_type(kind: pa.DataType, depth: int = 0) -> Kinds:
    """The fewest kinds of value that give this type."""
    if pa.types.is_list(kind):
        return kinds_of_type(kind.value_type, depth + 1) | {(depth, "list")}
    if pa.types.is_integer(kind):
        return frozenset({(depth, "over 63 bits" if kind == pa.uint64() else "integer")})
    return frozenset({(depth, _KIND_BY_TYPE[kind])} if kind in _KIND_BY_TYPE else ())


def exact_type(kinds: Kinds) -> pa.DataType | None:
    """The type that holds these kinds exactly. None if only text does, which no further value can change."""
    depth = 0
    while (found := {kind for level, kind in kinds if level == depth}) - {"not finite"} == {"list"}:
        depth += 1
    if (result := _scalar_type(found)) is None:
        return None
    for _ in range(depth):
        result = pa.list_(result)
    return result


def type_for(kinds: Kinds) -> pa.DataType:
    inner = kind = exact_type(kinds)
    while inner is not None and pa.types.is_list(inner):
        inner = inner.value_type
    # Empty lists say nothing of what a later one may hold.
    return pa.string() if kind is None or (inner == pa.null() and inner != kind) else kind


def type_of(values: Sequence[Any]) -> pa.DataType:
    return type_for(kinds_of(values))


def column_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array | None:
    """The values as an Arrow array, or None unless `kind` holds every value exactly."""
    if not (_suits(values, kind) or _suits(values := [_without_nan(value, kind) for value in values], kind)):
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
    if type(value) is float and not math.isfinite(value):
        return None
    # 1 and 1.0 are one value.
    return to_json(int(value) if type(value) is float and value.is_integer() else value, inf_nan_mode="null").decode()


def _integer_kinds(values: Sequence[int]) -> set[Kind]:
    low, high = min(values), max(values)
    tests: dict[Kind, bool] = {
        "negative": low < 0,
        "over 53 bits": max(-low, high) > 2**53,
        "over 63 bits": high >= 2**63,
        "over 64 bits": low < -(2**63) or high >= 2**64,
    }
    return {kind for kind, holds in tests.items() if holds}


def _scalar_type(found: set[Kind]) -> pa.DataType | None:
    if not found:
        return pa.null()
    if found <= {"integer", "negative", "float", "not finite"} and not found <= _INTEGERS:
        return pa.float64()
    found = found - {"not finite"}
    if found <= _INTEGERS:
        return pa.int64() if "over 63 bits" not in found else None if "negative" in found else pa.uint64()
    return pa.string() if found == {"text"} else pa.bool_() if found == {"boolean"} else None


def _without_nan(value: Any, kind: pa.DataType) -> Any:
    if type(value) is list and pa.types.is_list(kind):
        return [_without_nan(item, kind.value_type) for item in value]
    if type(value) is not float or math.isfinite(value) or pa.types.is_floating(kind):
        return value
    # Among integers, infinity is a number that does not fit.
    return value if pa.types.is_integer(kind) and math.isinf(value) else None


def _few_and_plain(values: Sequence[Any], kind: pa.DataType) -> bool:
    """Whether to bypass `pa.array`, which is quicker per value but takes a third of a second to import pandas."""
    if len(values) > _FEW_VALUES:
        return False
    # Only pyarrow refuses a whole number that a float cannot hold.
    return kind in (pa.string(), pa.int64()) or (kind == pa.float64() and int not in map(type, values))


def _suits(values: Sequence[Any], kind: pa.DataType) -> bool:
    """Whether the values' classes suit `kind`. pyarrow would cut 1.5 to 1, read true as 1.0 and split a string."""
    kinds = set(map(type, values)) - {_NONE}
    if pa.types.is_list(kind):
        return kinds <= {list} and _suits(list(chain.from_iterable(filter(None, values))), kind.value_type)
    if pa.types.is_integer(kind) and float in kinds:
        return kinds <= {int, float} and all(value.is_integer() for value in values if type(value) is float)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return kinds <= {int, float}
    return kinds <= ({bool} if pa.types.is_boolean(kind) else {str} if pa.types.is_string(kind) else set())
