"""The base of the categorical encoders, which treat values of any type as names."""

from decimal import Decimal
from typing import Any

import pyarrow as pa

from etl.features.base import Needs
from etl.features.ids import IdEncoder
from etl.features.lists import is_list, items_of
from etl.features.protocols import Coerces
from etl.options import OptionError
from etl.parsing.typed import is_number, read_as
from etl.storage.arrays import as_lists
from etl.vocabulary.values import canonical, canonical_text, canonical_type


def value_type(key: str, field: pa.Field) -> pa.DataType:
    kind = canonical_type(field.type)
    if kind is None:
        raise OptionError(key, f"column `{field.name}` holds {field.type}, not single values. `type: copy` keeps it.")
    return kind


class ValueEncoder(IdEncoder, Coerces):
    needs = Needs(statistics=False, stores_input_types=False)
    # Whether `prepare` turns values into text, so that their type affects only their formatting.
    as_text = False

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if is_list(kind):
            if not (is_list(values.type) or pa.types.is_null(values.type)):
                raise pa.ArrowInvalid("not a list")
            items, lengths = items_of(values)
            return as_lists(self.conform(items, kind.value_type), lengths)
        if values.type.num_fields:
            raise pa.ArrowInvalid("not a single value")
        if pa.types.is_null(kind) or (pa.types.is_string(kind) and not pa.types.is_binary(values.type)):
            return canonical_text(values)
        if self.as_text and pa.types.is_integer(kind) and values.type != pa.bool_():
            return canonical_text(values)
        if values.type == pa.string():
            values = read_as(values, kind if not is_number(kind) else canonical_type(kind))
        if pa.types.is_floating(values.type):
            values = canonical(values)
        return values.cast(kind if pa.types.is_floating(kind) else canonical_type(kind))

    def cannot_hold(self, values: pa.Array, kind: pa.DataType) -> list[int]:
        if self.as_text or not (pa.types.is_integer(kind) and is_number(values.type)):
            return []
        low, high = (0, 2**64) if kind == pa.uint64() else (-(2**63), 2**63)
        return [row for row, value in enumerate(values.to_pylist()) if _outside(value, low, high)]


def _outside(value: Any, low: int, high: int) -> bool:
    """Return whether `value` is present but is not an integer from `low` up to `high`."""
    if value is None or Decimal(value).is_nan():
        return False
    return not low <= value < high or value != int(value)
