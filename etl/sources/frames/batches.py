"""Recognise the kinds of frame, and stream each as Arrow batches of plain types."""

import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.sources.copied.pieces import BATCH_BYTES
from etl.sources.frames.pandas_columns import pandas_columns
from etl.sources.schema import plain_type

_CLASSES = {"DataFrame", "LazyFrame", "Dataset", "IterableDataset", "Scanner"}
_LIBRARIES = ("pandas", "polars", "dask", "datasets", "pyarrow")
_MOST_ROWS, _DATASET_ROWS = 1 << 16, 256
_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
# The kinds of Python value that a column may hold. One that fits none is a kind of its own.
_KINDS: dict[str, Any] = {
    "text": str | os.PathLike | UUID,
    "booleans": bool | np.bool_,
    "decimals": Decimal,
    "numbers": Number,
    "times": datetime,
    "dates": date,
    "lists": list | tuple | set | np.ndarray,
    "mappings": Mapping,
}


def library_of(value: Any) -> str | None:
    """The library whose frame this is, or None if it is no frame."""
    for kind in type(value).__mro__:
        if kind.__name__ in _CLASSES and (library := kind.__module__.partition(".")[0]) in _LIBRARIES:
            return library
    return "arrow" if hasattr(type(value), "__arrow_c_stream__") else None


def batches_of(frame: Any) -> Iterator[pa.RecordBatch]:
    """At least one batch, and all with one schema. A Dask frame is read by partition, and not here."""
    schema, tables = None, _READERS[library_of(frame) or "arrow"](frame)
    for table in (pa.table(table) if isinstance(table, pa.RecordBatch) else table for table in tables):
        if schema is None:
            schema = pa.schema((field.name, plain_type(field.type)) for field in table.schema)
            _check(schema)
            yield pa.RecordBatch.from_pylist([], schema)
        for rows in table.to_batches(_rows_within(table.nbytes, len(table))):
            yield pa.RecordBatch.from_arrays([_plain(rows[field.name], field) for field in schema], schema=schema)


def class_names(frame: Any) -> dict[str, list[str]]:
    """By column of a Hugging Face dataset: what its numbers stand for."""
    features = (frame.features or {}) if library_of(frame) == "datasets" else {}
    found = {name: getattr(feature, "feature", feature) for name, feature in features.items()}
    return {name: list(feature.names) for name, feature in found.items() if type(feature).__name__ == "ClassLabel"}


def _rows_within(size_bytes: int, rows: int) -> int:
    return max(1, min(_MOST_ROWS, BATCH_BYTES * rows // max(size_bytes, 1)))


def _check(schema: pa.Schema) -> None:
    if not len(schema):
        raise InputError("the frame has no columns and no rows.")
    for name in (name for name in schema.names if len(schema.get_all_field_indices(name)) > 1):
        raise InputError(f"two columns are named `{name}`.")
    for field in schema:
        if any(word in str(field.type) for word in ("_union<", "_interval", "struct<>", "run_end_encoded<")):
            raise InputError(f"column `{field.name}` holds {field.type}, which cannot be read. Convert or drop it.")


def _plain(values: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return values.cast(field.type)
    except _ARROW_ERRORS as error:
        raise InputError(f"column `{field.name}` cannot be read as {field.type}: {error}") from None


def _arrow(frame: Any) -> Iterable[pa.Table | pa.RecordBatch]:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        yield frame
        return
    frame = frame.scanner(batch_readahead=1, fragment_readahead=1) if hasattr(frame, "scanner") else frame
    frame = frame.to_reader() if hasattr(frame, "to_reader") else frame
    try:
        reader = frame if isinstance(frame, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(frame)
    except pa.ArrowInvalid:
        raise InputError(f"a {type(frame).__name__} is no table. Make it one, as with `to_frame()`.") from None
    count = 0
    yield reader.schema.empty_table()
    for rows in reader:
        count += len(rows)
        yield rows
    if reader is frame and not count:
        raise InputError("the reader gives no rows. One can be read only once, so make another for each call.")


def _polars(frame: Any) -> Iterable[pa.Table]:
    schema = frame.collect_schema()
    for name in (name for name, kind in schema.items() if kind.is_object()):
        raise InputError(f"column `{name}` holds Python objects. Convert or drop it.")
    yield frame.lazy().clear().collect().to_arrow()
    if hasattr(frame, "collect_batches"):
        yield from (part.to_arrow() for part in frame.collect_batches())
    else:
        yield from (part.to_arrow() for part in frame.iter_slices(_rows_within(frame.estimated_size(), len(frame))))


def _dataset(frame: Any) -> Iterable[pa.Table]:
    """The dataset's own iterator follows what `filter`, `select` and `shuffle` have chosen, and its table does not."""
    chosen = getattr(frame, "format", {})
    if chosen.get("type") == "custom":
        raise InputError("the dataset has a transform, which would be lost. Apply it with `map`.")
    labels = [name for name in class_names(frame) if not hasattr(frame.features[name], "feature")]
    if frame.features:
        yield frame.features.arrow_schema.empty_table()
    for table in frame.with_format("arrow").iter(_DATASET_ROWS):
        for name in labels:
            # A row without a label has -1.
            known = pc.if_else(pc.less(table[name], 0), None, table[name])
            table = table.set_column(table.schema.get_field_index(name), name, known)
        yield table


def _pandas(frame: Any) -> Iterable[pa.Table]:
    columns = [(name, series()) for name, series in pandas_columns(frame)]
    names, types = [name for name, _ in columns], [_object_type(*column) for column in columns]
    start, step = 0, 64
    while not start or start < len(frame):
        parts = (series.iloc[start : start + step] for _, series in columns)
        table = pa.table([_converted(*column) for column in zip(names, parts, types, strict=True)], names)
        yield table
        start, step = start + step, min(32 * step, _rows_within(table.nbytes, len(table)))


def _object_type(name: str, series: Any) -> pa.DataType | None:
    """The type of a column of Python values, from all of them. Text among other plain values makes all text."""
    if series.dtype != object:
        return None
    values = series.dropna().to_numpy()
    kinds = {
        next((kind for kind, classes in _KINDS.items() if issubclass(found, classes)), found.__name__)
        for found in set(map(type, values))
    }
    if "times" in kinds and len({value.tzinfo is None for value in values if isinstance(value, datetime)}) > 1:
        kinds.add("times with a zone")
    if "text" in kinds and kinds <= _KINDS.keys() - {"lists", "mappings"}:
        return pa.string()
    if len(kinds) > 1:
        raise InputError(f"column `{name}` mixes {' and '.join(sorted(kinds))}. Convert or drop it.")
    try:
        return pa.infer_type(values, from_pandas=True)
    except _ARROW_ERRORS as error:
        raise _unreadable(name, error) from None


def _converted(name: str, series: Any, kind: pa.DataType | None) -> pa.Array:
    if kind == pa.null():
        return pa.nulls(len(series))
    try:
        if kind == pa.string():
            return pa.array(list(map(str, series)), kind, mask=series.isna().to_numpy())
        return pa.array(series, kind, from_pandas=True)
    except _ARROW_ERRORS as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"column `{name}` cannot be read: {str(error)[:200]}. Convert or drop it.")


_READERS = {"arrow": _arrow, "pyarrow": _arrow, "polars": _polars, "datasets": _dataset, "pandas": _pandas}
