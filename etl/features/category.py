"""Categories: an exact id for each frequent enough value."""

from decimal import Decimal
from typing import Any, Literal

import pyarrow as pa

from etl.errors import listed
from etl.features.base import Assets, ColumnsFeature, Encoder, Fitted
from etl.features.ledger import Ledger
from etl.options import Count, OptionError
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.values import canonical, canonical_text, canonical_type


class Category(ColumnsFeature):
    """Number the values of columns: 0 padding, 1 missing, 2 unknown or too rare, then from 3 by falling count."""

    type: Literal["category"]
    min_count: Count = 1
    """A value needs this many training rows to get an id."""
    max_size: Count | None = None
    """At most this many values of a column get an id: the most frequent."""

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        rules = [
            VocabularyRule(
                field.name, value_type(self.input_key, field), min_count=self.min_count, max_size=self.max_size
            )
            for field in inputs
        ]
        return CategoryEncoder(name, inputs, tuple(rules), flat=self.column is not None)


class CategoryEncoder(Encoder):
    reads_dictionaries = True

    def __init__(self, name: str, inputs: pa.Schema, rules: tuple[VocabularyRule, ...], *, flat: bool) -> None:
        super().__init__(name, inputs)
        self.vocabularies = rules
        self._flat = flat

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        return pa.StructArray.from_arrays([canonical(column) for column in rows.columns], rows.schema.names)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: prepared.flatten() if self._flat else prepared}

    def notes(self, fitted: Fitted) -> list[str]:
        pairs = zip(self.vocabularies, fitted.cardinalities, strict=True)
        empty = [rule.name for rule, cardinality in pairs if cardinality == rule.first_id]
        return [f"Feature `{self.name}`: no value earned an id in {listed(empty)}."] if empty else []

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if pa.types.is_null(kind) or (pa.types.is_string(kind) and not pa.types.is_binary(values.type)):
            return canonical_text(values)
        if pa.types.is_floating(values.type):
            values = canonical(values)
        return values.cast(kind if pa.types.is_floating(kind) else canonical_type(kind))

    def cannot_hold(self, values: pa.Array, kind: pa.DataType) -> list[int]:
        if not (pa.types.is_integer(kind) and _is_number(values.type)):
            return []
        low, high = (0, 2**64) if kind == pa.uint64() else (-(2**63), 2**63)
        return [row for row, value in enumerate(values.to_pylist()) if _outside(value, low, high)]


def value_type(key: str, field: pa.Field) -> pa.DataType:
    kind = canonical_type(field.type)
    if kind is None:
        raise OptionError(key, f"column `{field.name}` holds {field.type}, not single values. `type: copy` keeps it.")
    return kind


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _outside(value: Any, low: int, high: int) -> bool:
    """Whether a number is there, yet is no integer in the range."""
    if value is None or Decimal(value).is_nan():
        return False
    return not low <= value < high or value != int(value)
