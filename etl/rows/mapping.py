"""The `map` rule, which replaces listed values of a column."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.ledger import Ledger
from etl.parsing.floats import EXACT_INTEGERS, NARROW_FLOATS, nearest, needs_widening, widen_floats
from etl.parsing.typed import is_number, read_as
from etl.storage.arrays import to_numpy
from etl.vocabulary.values import canonical, canonical_type, composed

Scalar = bool | int | float | str | None


class ValueMap:
    """Replace the listed values. Other values stay, or reject their rows if the new values are of another type.

    Raises ValueError if the mapping does not suit the column.
    """

    def __init__(self, field: pa.Field, mapping: Mapping[str, Scalar], revision: int) -> None:
        self._name, self._exact = field.name, revision > 1
        if not self._exact and field.type in NARROW_FLOATS:
            # Revision 1 compared the keys as float64.
            field = field.with_type(pa.float64())
        self._old = self._compared(listed_values(field, list(mapping)))
        if len(pc.unique(self._old)) < len(self._old):
            raise ValueError("two of the keys are the same value")
        kind, self._new = self._old.type, _column(list(mapping.values()), self._old.type)
        self._keeps = self._new.type in (kind, pa.null()) or (is_number(kind) and is_number(self._new.type))
        widens = self._keeps and self._new.type == pa.float64()
        self.type = kind if self._keeps and not widens else self._new.type
        try:
            self._new = self._new.cast(self.type)
        except pa.ArrowInvalid:
            raise ValueError(f"column `{field.name}` holds {field.type}, and a new value does not fit that") from None

    def __call__(self, values: pa.Array, ledger: Ledger) -> pa.Array:
        given, values = values, canonical(values)
        indices = pc.index_in(self._compared(values), self._old)
        mapped = self._new.take(indices)
        if self._keeps:
            kept = values.cast(self.type, safe=False)
            if self._exact and self.type == pa.float64() and given.type != self.type:
                kept = self._as_floats(given, kept, indices.is_null(), ledger)
            return pc.if_else(indices.is_valid(), mapped, kept)
        unlisted = to_numpy(pc.and_(indices.is_null(), values.is_valid()))
        ledger.reject(unlisted, "unmapped value", lambda row: f"`{self._name}` holds `{str(values[row])[:80]}`")
        return mapped

    def _compared(self, values: pa.Array) -> pa.Array:
        return composed(values) if self._exact else values

    def _as_floats(self, given: pa.Array, rounded: pa.Array, unmapped: pa.Array, ledger: Ledger) -> pa.Array:
        """Convert numbers to float64. A row is rejected if its integer is `unmapped` and float64 would change it."""
        if needs_widening(given.type):
            return canonical(widen_floats(given))
        large = pc.and_(unmapped, pc.greater_equal(pc.abs(rounded), float(EXACT_INTEGERS))).fill_null(False)
        changed = [row for row in np.flatnonzero(to_numpy(large)) if given[row].as_py() != rounded[row].as_py()]
        ledger.reject(
            np.array(changed, np.int64),
            "inexact value",
            lambda row: f"`{self._name}` holds {given[row]}, which the floats that `map` gives cannot hold",
        )
        return rounded


def listed_values(field: pa.Field, texts: list[str]) -> pa.Array:
    """Parse the values that a spec lists for a column, into the column's canonical type. Raises ValueError."""
    if (kind := canonical_type(field.type)) is None:
        raise ValueError(f"column `{field.name}` holds {field.type}, not single values")
    for text in texts:
        try:
            read_as(pa.array([text]), kind)
        except pa.ArrowException:
            raise ValueError(f"column `{field.name}` holds {field.type}, and `{text}` is not that") from None
    values = read_as(pa.array(texts, pa.string()), kind)
    if field.type in NARROW_FLOATS:
        values = pa.array([nearest(value, field.type) for value in values.to_pylist()], kind)
    return canonical(values)


def _column(values: list[Scalar], old: pa.DataType) -> pa.Array:
    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    if str in kinds and old != pa.string():
        # The spec keeps `1.50` and `2024-01-31` as text.
        with suppress(pa.ArrowException):
            texts = pa.array([None if value is None else str(value) for value in values], pa.string())
            return read_as(texts, pa.float64() if is_number(old) else old)
    if len(kinds) > 1:
        raise ValueError("the new values must be all text, all numbers or all booleans")
    try:
        return pa.array(values, old if old == pa.uint64() and {type(v) for v in values} <= {int, type(None)} else None)
    except (OverflowError, pa.ArrowInvalid):
        raise ValueError("a new value does not fit the column's type") from None
