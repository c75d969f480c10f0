"""Columns passed through unchanged."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic_core import to_json

from etl.features.base import Assets, ColumnsFeature, Encoder, Fitted, Needs, Traits
from etl.features.ledger import Ledger
from etl.features.protocols import Coerces, Describes
from etl.options import OptionError
from etl.storage.arrays import to_arrow
from etl.storage.columns import UNTRAINED, Column, describe


class Copy(ColumnsFeature):
    """Keep columns as they are. Several must have one type, and become a fixed-size list."""

    traits = Traits(kind="copy")
    type: Literal["copy"]

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        first = inputs.field(0)
        for field in inputs:
            if field.type != first.type:
                raise OptionError(
                    "columns",
                    f"`{first.name}` holds {first.type} and `{field.name}` {field.type}, so they cannot be copied "
                    "into one array. Give each a feature of its own, or use `type: number` with `scale: none`.",
                )
        return CopyEncoder(name, inputs, flat=self.column is not None)


class CopyEncoder(Encoder, Coerces, Describes):
    needs = Needs(statistics=False, optional=True, nested=True)

    def __init__(self, name: str, inputs: pa.Schema, *, flat: bool) -> None:
        super().__init__(name, inputs)
        self._flat = flat

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array | None:
        if kind != pa.string() or not any(isinstance(value, dict | list) for value in values):
            return None
        return pa.array([v if v is None or isinstance(v, str) else to_json(v).decode() for v in values], kind)

    def encode_one(self, values: Sequence[Any], fitted: Fitted, _: Sequence[Any]) -> dict[str, Any] | None:
        [value, *others], kind = values, self.inputs.field(0).type
        if others or not self._flat or kind != pa.int64() or type(value) is not int or abs(value) >> 63:
            return None
        return {self.name: np.array([value], np.int64)}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        plain = describe(column.name, self.name, column.type)
        if self.name == "labels" and plain.dtype and np.dtype(plain.dtype).kind in "iu":
            return plain.model_copy(update={"dtype": "int64", "pad": UNTRAINED})
        return plain

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        for name, values in zip(rows.schema.names, rows.columns, strict=True):
            reject_invalid(name, values, ledger)
        if self._flat:
            return rows.column(0)
        by_row = np.arange(rows.num_columns * rows.num_rows).reshape(rows.num_columns, -1).T.ravel()
        return pa.FixedSizeListArray.from_arrays(
            pa.concat_arrays(rows.columns).take(to_arrow(by_row)), rows.num_columns
        )


def reject_invalid(name: str, values: pa.Array, ledger: Ledger) -> None:
    """Parquet readers do not validate text, and bytes that are not UTF-8 would only fail in the trainer."""
    if not _is_valid(values):
        bad = [not _is_valid(values.take(to_arrow(np.array([row])))) for row in range(len(values))]
        ledger.reject(np.array(bad), "invalid value", f"column `{name}` does not hold valid {values.type}")


def _is_valid(values: pa.Array) -> bool:
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
