"""The base of the numeric encoders, which read their columns as one matrix and summarize it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from etl.compiled import kernel
from etl.errors import InputError
from etl.features.base import Encoder, Needs, Summary
from etl.features.numbers import moments
from etl.features.numbers.quantiles import Sketch
from etl.features.protocols import Coerces
from etl.options import OptionError
from etl.parsing.amounts import NumberFormat
from etl.parsing.typed import is_number, read_as
from etl.storage.arrays import to_numpy, validity

# A column's sketch gets the maximum of bins, unless the feature is so wide that it would exceed the total.
_MAX_BINS, _MIN_BINS, _TOTAL_BINS = 1 << 16, 1 << 10, 1 << 20
_PYTHON_NUMBERS = {int, float, bool, type(None)}


def check_numbers(key: str, inputs: pa.Schema) -> None:
    for field in inputs:
        if NumberFormat.of(field):
            continue
        if not (is_number(field.type) or pa.types.is_boolean(field.type) or pa.types.is_null(field.type)):
            other = "date" if pa.types.is_temporal(field.type) else "vector" if field.type.num_fields else "category"
            raise OptionError(
                key, f"column `{field.name}` holds {field.type}, not numbers. Use `type: {other}` or `type: copy`."
            )


class NumericEncoder(Encoder, Coerces):
    """Rows are staged as float64, with NaN for missing: float32 would lose a small spread around a large mean."""

    needs = Needs(stores_input_types=False)
    reads_numbers = True

    def __init__(self, name: str, inputs: pa.Schema, *, sketched: bool) -> None:
        super().__init__(name, inputs)
        self._sketched = len(inputs) if sketched else 0
        self._bins = min(_MAX_BINS, max(_MIN_BINS, _TOTAL_BINS // len(inputs)))
        self._formats = {field.name: found for field in inputs if (found := NumberFormat.of(field))}
        kinds = enumerate(inputs.types)
        self._narrow_floats = [(j, f"f{k.byte_width}") for j, k in kinds if k in (pa.float16(), pa.float32())]

    def columns_of(self, rows: pa.RecordBatch) -> np.ndarray:
        """Return `rows` as a `[columns, rows]` matrix, with NaN for a null."""
        columns = np.empty((rows.num_columns, rows.num_rows))
        for name, values, out in zip(rows.schema.names, rows.columns, columns, strict=True):
            if values.type == pa.string():
                values = self._numbers(name, values)
            if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
                values = values.cast(pa.float64())
            with np.errstate(all="ignore"):
                out[:] = to_numpy(values)
            if values.null_count:
                _nulls_to_nan(out, validity(values))
        return columns

    def _numbers(self, name: str, texts: pa.Array) -> pa.Array:
        numbers, invalid = self._formats[name].read(texts)
        # Planning has checked every value of a build, so this one was given to `transform`.
        if invalid.any():
            raise InputError(
                f"Column `{name}` held {self._formats[name]}, and `{texts[invalid.argmax()].as_py()[:80]}` is not "
                "in that format. Give it as a number."
            )
        return numbers

    def columns_of_one(self, values: Sequence[Any]) -> np.ndarray | None:
        """Return what `columns_of` gives for one row of Python numbers, or None for any other values."""
        if not _PYTHON_NUMBERS.issuperset(map(type, values)) or any(
            type(value) is int and abs(value) >> 53 for value in values
        ):
            return None
        row = np.array(values, np.float64)
        with np.errstate(over="ignore"):
            for j, dtype in self._narrow_floats:
                row[j] = row[j].astype(dtype)
        return row[:, None]

    def summarize(self, prepared: pa.Array) -> Summary:
        values = to_numpy(prepared)
        sketches = [Sketch.of(values[:, j], self._bins) for j in range(self._sketched)]
        return moments.measure(values) | _as_summary(sketches)

    def merge(self, first: Summary, second: Summary) -> Summary:
        sketches = [sketch_of(first, j).merge(sketch_of(second, j), self._bins) for j in range(self._sketched)]
        return moments.merge(first, second) | _as_summary(sketches)

    def measures(self, summary: Summary) -> dict[str, dict[str, Any]]:
        return {name: moments.of_column(summary, j) for j, name in enumerate(self.inputs.names)}

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        # A float32 column rounded its values before the build saw them; an integer column may now get 1.5.
        if pa.types.is_decimal(values.type) and pa.types.is_decimal(kind):
            return values.cast(kind) if values.type.scale <= kind.scale else values
        if pa.types.is_temporal(values.type):
            raise pa.ArrowInvalid("a time is not a number")
        if values.type == kind == pa.string():
            return values
        if values.type == pa.string():
            values = read_as(values, kind if pa.types.is_boolean(kind) else pa.float64())
        return values.cast(kind if pa.types.is_floating(kind) else pa.float64(), safe=False)


def sketch_of(summary: Summary, j: int) -> Sketch:
    low, high, count, dropped = (summary[f"sketch.{j}.{key}"] for key in ("low", "high", "count", "dropped_bits"))
    return Sketch(low, high, count, int(dropped[0]))


def _as_summary(sketches: list[Sketch]) -> Summary:
    return {
        f"sketch.{j}.{key}": np.atleast_1d(value)
        for j, sketch in enumerate(sketches)
        for key, value in vars(sketch).items()
    }


@kernel
def _nulls_to_nan(values: np.ndarray, present: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = values[i] if present[i] else np.nan


def finite_rows(columns: np.ndarray) -> np.ndarray:
    """Transpose `columns`, and replace infinities by NaN."""
    rows = np.empty(columns.shape[::-1])
    _transpose_finite(columns, rows)
    return rows


@kernel
def _transpose_finite(columns: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(rows)):
        for j in range(len(columns)):
            # Zero times a finite number is zero, and times any other is NaN.
            rows[i, j] = columns[j, i] + 0.0 * columns[j, i]
