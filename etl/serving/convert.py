"""Convert a caller's rows, in any supported form, to the Arrow columns that a build would have read."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import InputError, listed
from etl.features.protocols import Coerces
from etl.parsing.amounts import NumberFormat
from etl.parsing.floats import needs_widening, widen_floats
from etl.parsing.typed import is_number
from etl.serving.text_parser import TextParser, keys_in_other_case
from etl.sources.frames.pandas_columns import interval_text, pandas_columns
from etl.sources.nested import inner_values, root_of
from etl.sources.schema import plain_type

_CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)
# By the name of its class: what a build makes of such a value.
_PANDAS_VALUES: dict[str, Callable[[Any], Any]] = {
    "NAType": lambda value: None,
    "NaTType": lambda value: None,
    "Interval": interval_text,
    "Period": lambda value: value.to_timestamp(),
}


def columns_of(
    rows: Any, wanted: Collection[str], any_case: Mapping[str, str]
) -> tuple[dict[str, Any], int, list[str]]:
    """Return the `wanted` columns that are present, as lists or arrays, the row count, and all keys of the rows."""
    if isinstance(rows, Mapping):
        rows = [rows]
    if isinstance(rows, pa.Table | pa.RecordBatch):
        names, column = rows.column_names, rows.column
    elif hasattr(rows, "get_column"):  # Polars
        names, column = rows.columns, lambda name: rows.get_column(name).to_arrow()
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):
        series = dict(pandas_columns(rows))
        names, column = list(series), lambda name: _from_pandas(series[name]())
    elif isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        column = lambda name: [plain_value(row.get(name)) for row in rows]  # noqa: E731
    else:
        raise InputError(
            f"transform takes a dict, a list of dicts, or a pandas, Polars or Arrow table, not {type(rows).__name__}."
        )
    known = set(names)
    given = {name: column(key) for name, key in keys_in_other_case(names, wanted, any_case).items()}
    for name in wanted:
        if (root := root_of(name, known)) is not None:
            values = column(root) if root == name else _inner(column(root), name[len(root) + 1 :])
            if values is not None:
                given[name] = values
    return given, len(rows), list(map(str, names))


def plain_value(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if from_pandas := _PANDAS_VALUES.get(type(value).__name__):
        return from_pandas(value)
    return os.fspath(value) if hasattr(value, "__fspath__") else value


def convert(
    coercion: Coerces, field: pa.Field, given: Any, count: int, parser: TextParser | None
) -> tuple[pa.Array, list[int]]:
    """Return the column as the encoder takes it, and the rows whose value does not fit the column's type."""
    if given is None:
        return coercion.conform(pa.nulls(count, field.type), field.type), []
    if isinstance(given, list):
        if not pa.types.is_floating(field.type):
            # pandas uses NaN for a missing value in a column of any type.
            given = [None if type(value) is float and value != value else value for value in given]
        if parser:
            given = list(map(parser.value, given))
        if (converted := coercion.from_python(given, field.type)) is not None:
            return converted, []
    try:
        return _conformed(coercion, field, _as_array(given, field.type), parser)
    except _CONVERSION_ERRORS:
        # Values of mixed types, or a bad one: go row by row.
        values = given if isinstance(given, list) else given.to_pylist()
    parts, unknown_rows = [], []
    for row, value in enumerate(values):
        try:
            part, unknown = _conformed(coercion, field, _as_array([value], field.type), parser)
        except _CONVERSION_ERRORS:
            raise InputError(
                f"Row {row}: column `{field.name}` held {field.type}, and {value!r:.80} is not that."
            ) from None
        parts.append(part)
        unknown_rows += [row] * len(unknown)
    kinds = {part.type for part in parts if not part.null_count} or {parts[0].type}
    if len(kinds) > 1:
        raise InputError(
            f"Column `{field.name}` mixes {listed(sorted(map(str, kinds)))}. Give every row the same kind."
        )
    return pa.concat_arrays([pa.nulls(1, *kinds) if part.null_count else part for part in parts]), unknown_rows


def _from_pandas(series: Any) -> Any:
    if series.dtype == object:
        return list(map(plain_value, series))
    return pa.array(series, from_pandas=True)


def _inner(values: Any, path: str) -> Any:
    if not isinstance(values, list):
        return inner_values(_as_array(values, pa.null()), path)

    def within(value: Any, path: str) -> Any:
        if isinstance(value, list | tuple | np.ndarray):
            return [within(item, path) for item in value]
        if not isinstance(value, Mapping) or (key := root_of(path, value)) is None:
            return None
        return plain_value(value[key]) if key == path else within(value[key], path[len(key) + 1 :])

    found = [within(value, path) for value in values]
    return found if any(value is not None for value in found) else None


def _as_array(given: Any, kind: pa.DataType) -> pa.Array:
    if isinstance(given, pa.ChunkedArray):
        given = given.combine_chunks()
    if isinstance(given, pa.Array):
        return _decoded(given)
    # Only the type can tell a map from a list of pairs, or hold an integer of 2**63 or more.
    exact = pa.types.is_map(kind) or (kind == pa.uint64() and all(type(value) is int for value in given))
    # Left to guess, Arrow would cut pandas' nanoseconds off.
    if kind == pa.duration("ns") or (pa.types.is_timestamp(kind) and kind.unit == "ns"):
        exact = all(isinstance(value, datetime | timedelta | None) for value in given)
    if not exact and len({type(value) for value in given} - {type(None)}) > 1:
        raise pa.ArrowTypeError("mixed types")
    return pa.array(given, kind if exact else None)


def _decoded(values: pa.Array) -> pa.Array:
    """Remove dictionary and extension encodings, as the build does."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _decoded(values.dictionary).take(values.indices)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(values.storage)
    return values if kind == plain_type(kind) else values.cast(plain_type(kind))


def _conformed(
    coercion: Coerces, field: pa.Field, values: pa.Array, parser: TextParser | None
) -> tuple[pa.Array, list[int]]:
    if parser:
        values = parser.values(values)
        if not coercion.reads_numbers:
            parser.check_codes(values)
    if is_number(values.type) and (number_format := NumberFormat.of(field)):
        # Features and rules read this column as the source wrote it.
        texts = [None if n is None or n != n else number_format.write(n) for n in values.to_pylist()]
        values = pa.array(texts, pa.string())
    if values.null_count == len(values):
        values = pa.nulls(len(values), field.type)
    if unknown_rows := coercion.cannot_hold(values, field.type):
        # Any placeholder will do, since the ids of these rows are overwritten.
        numbers = values.to_pylist()
        for row in unknown_rows:
            numbers[row] = 0
        values = pa.array(numbers, values.type)
    return coercion.conform(values, field.type), unknown_rows


def widened(field: pa.Field, values: Any) -> Any:
    """Narrow floats for a float64 column, widened as a build does when it reads a float32 file beside others."""
    if field.type == pa.float64() and needs_widening(getattr(values, "type", pa.null())):
        return widen_floats(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values)
    return values
