"""Replacing a column's values by others."""

from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from etl.features.ledger import Ledger
from etl.spelling.typed import is_number, read_as
from etl.storage.arrays import to_numpy
from etl.vocabulary.values import canonical, canonical_type

Scalar = bool | int | float | str | None


class ValueMap:
    """Values that it does not list stay. If the new ones are of another kind, they cannot, and their rows are rejected.

    Raises ValueError if the mapping does not suit the column.
    """

    def __init__(self, field: pa.Field, mapping: Mapping[str, Scalar]) -> None:
        self._name = field.name
        self._old = listed_values(field, list(mapping))
        if len(pc.unique(self._old)) < len(self._old):
            raise ValueError("two of the keys are the same value")
        kind, self._new = self._old.type, _column(list(mapping.values()), self._old.type)
        self._keeps = self._new.type in (kind, pa.null()) or (is_number(kind) and is_number(self._new.type))
        widens = self._keeps and self._new.type == pa.float64()
        self.type = kind if self._keeps and not widens else self._new.type

    def __call__(self, values: pa.Array, ledger: Ledger) -> pa.Array:
        values = canonical(values)
        places = pc.index_in(values, self._old)
        mapped = self._new.cast(self.type).take(places)
        if self._keeps:
            return pc.if_else(places.is_valid(), mapped, values.cast(self.type, safe=False))
        unlisted = to_numpy(pc.and_(places.is_null(), values.is_valid()))
        ledger.reject(unlisted, "unmapped value", lambda row: f"`{self._name}` holds `{str(values[row])[:80]}`")
        return mapped


def listed_values(field: pa.Field, texts: list[str]) -> pa.Array:
    """Values that a spec lists for a column, in its canonical type. Raises ValueError."""
    if (kind := canonical_type(field.type)) is None:
        raise ValueError(f"column `{field.name}` holds {field.type}, not single values")
    for text in texts:
        try:
            read_as(pa.array([text]), kind)
        except pa.ArrowException:
            raise ValueError(f"column `{field.name}` holds {field.type}, and `{text}` is not that") from None
    return canonical(read_as(pa.array(texts, pa.string()), kind))


def _column(values: list[Scalar], old: pa.DataType) -> pa.Array:
    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    if str in kinds and old != pa.string():
        # The spec keeps `1.50` and `2024-01-31` as they are spelled.
        with suppress(pa.ArrowException):
            texts = pa.array([None if value is None else str(value) for value in values], pa.string())
            return read_as(texts, pa.float64() if is_number(old) else old)
    if len(kinds) > 1:
        raise ValueError("the new values must be all text, all numbers or all booleans")
    return pa.array(values)
