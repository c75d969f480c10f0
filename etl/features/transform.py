"""Encoding raw rows with a fitted state, exactly as the build encoded its own."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import InputError, listed, suggest
from etl.features.base import Encoder
from etl.features.chunk import finish_rows, prepare_rows
from etl.features.ledger import Ledger
from etl.features.state import FittedState
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.store import Store
from etl.vocabulary.ids import Vocabulary, final_ids, refused_rows

Row = Mapping[str, Any]

_CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)


class Transformer:
    def __init__(self, state: FittedState, store: Store) -> None:
        self._encoders = [feature.encoder(name, store) for name, feature in state.features.items()]
        self._fitted = {name: feature.fitted for name, feature in state.features.items()}
        self._vocabularies = {
            encoder.name: [
                Vocabulary(rule, file.read(store))
                for rule, file in zip(encoder.vocabularies, state.features[encoder.name].vocabularies, strict=True)
            ]
            for encoder in self._encoders
            if encoder.vocabularies
        }

    def __call__(
        self, rows: Row | Sequence[Row] | pa.Table | pa.RecordBatch, features: Sequence[str] | None = None
    ) -> pa.RecordBatch:
        """The rows as they would be stored. A column that is absent is missing in every row."""
        given, count = _columns(rows)
        encoders = [
            encoder
            for encoder in self._encoders
            if (features is None or encoder.name in features)
            and not (encoder.optional and count and given.keys().isdisjoint(encoder.inputs.names))
        ]
        self._check_names(given, count)
        inputs, unknown = {}, {}
        for encoder in encoders:
            converted = [_convert(encoder, field, given.get(field.name), count) for field in encoder.inputs]
            inputs[encoder.name] = pa.RecordBatch.from_arrays([values for values, _ in converted], encoder.inputs.names)
            unknown[encoder.name] = [misfits for _, misfits in converted]

        ledger = Ledger(count, filters=False)
        prepared = prepare_rows(encoders, inputs, ledger)
        if ledger.rejections:
            first = min(ledger.rejections, key=lambda rejection: rejection.rows[0])
            details = first.details()
            raise _rejected(first.rows[0], first.reason, details if isinstance(details, str) else details[0])
        arrays = dict(prepared.arrays)
        for encoder in encoders:
            if encoder.vocabularies:
                arrays[encoder.name] = self._ids(encoder, arrays[encoder.name], unknown[encoder.name], prepared.records)
        columns = finish_rows(encoders, arrays, self._fitted)
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def _ids(self, encoder: Encoder, values: pa.Array, unknown: list[list[int]], records: np.ndarray) -> pa.Array:
        ids = final_ids(values, self._vocabularies[encoder.name])
        if any(unknown):
            matrix = to_numpy(ids).copy()
            for number, (rule, rows) in enumerate(zip(encoder.vocabularies, unknown, strict=True)):
                matrix[np.isin(records, rows), number] = rule.unknown_id
            ids = to_arrow(matrix)
        for number, rule in enumerate(encoder.vocabularies):
            if rule.unknown_id < 0 and len(refused := refused_rows(ids, number)):
                raise _rejected(records[refused[0]], rule.refusal, f"no training row had this value of `{rule.name}`")
        return ids

    def _check_names(self, given: Mapping[str, Any], count: int) -> None:
        """Other keys are ignored, as other columns were. But a row with no known key at all is surely a mistake."""
        names = list(dict.fromkeys(name for encoder in self._encoders for name in encoder.inputs.names))
        if count and given and given.keys().isdisjoint(names):
            key = str(next(iter(given)))
            raise InputError(
                f"The rows have none of the dataset's columns, only {listed(list(given))}. {suggest(key, names)}"
            )


def _columns(rows: Any) -> tuple[Mapping[str, Any], int]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return dict(zip(rows.column_names, rows.columns, strict=True)), rows.num_rows
    if isinstance(rows, Mapping):
        rows = [rows]
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"transform takes a dict, a list of dicts or an Arrow table, not {type(rows).__name__}.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [_plain(row.get(name)) for row in rows] for name in names}, len(rows)


def _plain(value: Any) -> Any:
    return os.fspath(value) if hasattr(value, "__fspath__") else value


def _convert(encoder: Encoder, field: pa.Field, given: Any, count: int) -> tuple[pa.Array, list[int]]:
    """The column as the encoder takes it, and the rows whose value no column of its type could have held."""
    if given is None:
        return encoder.conform(pa.nulls(count, field.type), field.type), []
    if isinstance(given, list) and (own := encoder.from_python(given, field.type)) is not None:
        return own, []
    try:
        return _conformed(encoder, field, _as_array(given, field.type))
    except _CONVERSION_ERRORS:
        # Values of mixed types, or a bad one: go row by row.
        values = given if isinstance(given, list) else given.to_pylist()
    parts, misfits = [], []
    for row, value in enumerate(values):
        try:
            part, misfit = _conformed(encoder, field, _as_array([value], field.type))
        except _CONVERSION_ERRORS:
            raise InputError(
                f"Row {row}: column `{field.name}` held {field.type}, and {value!r:.80} is not that."
            ) from None
        parts.append(part)
        misfits += [row] * len(misfit)
    if len({part.type for part in parts}) > 1:
        kinds = listed(sorted({str(part.type) for part in parts}))
        raise InputError(f"Column `{field.name}` mixes {kinds}. Give every row the same kind of value.")
    return pa.concat_arrays(parts), misfits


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
    """The values less what only concerns their encoding, as the build saw them."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _decoded(values.dictionary).take(values.indices)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(values.storage)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return values.cast(pa.string())
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return values.cast(pa.binary())
    return values


def _conformed(encoder: Encoder, field: pa.Field, values: pa.Array) -> tuple[pa.Array, list[int]]:
    if misfits := encoder.cannot_hold(values, field.type):
        # Any value will do in their place, since their ids are overwritten.
        listed_values = values.to_pylist()
        for row in misfits:
            listed_values[row] = 0
        values = pa.array(listed_values, values.type)
    return encoder.conform(values, field.type), misfits


def _rejected(row: int, reason: str, detail: str) -> InputError:
    return InputError(f"Row {row} would be rejected by a build: {reason}" + (f" ({detail})." if detail else "."))
