"""Numbers: filled, clipped, transformed and scaled to float32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from etl.compiled import kernel, read_only
from etl.errors import InputError, listed
from etl.features.base import Assets, Encoder, Fitted, Summary, Traits
from etl.features.ledger import Ledger
from etl.features.lists import ListsFeature
from etl.features.numbers import moments
from etl.features.numbers.base import NumericEncoder, check_numbers, finite_rows, sketch_of
from etl.features.numbers.items import numeric_encoder
from etl.features.numbers.scaling import FIXED_TRANSFORMS, Scaling
from etl.features.protocols import plain_column
from etl.options import Real
from etl.parsing.floats import nearest
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.columns import Column

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Number(ListsFeature, Scaling):
    """Scale numeric columns, or the items of a column of lists, to float32."""

    traits = Traits(numeric="values")
    type: Literal["number"]
    missing: Literal["mean", "median", "keep", "drop"] | Real = "mean"
    """What replaces a missing value: a constant on the raw scale, or a statistic. `keep` leaves NaN, for tree models.
    `drop` filters the row out."""
    indicator: bool = False
    """Also give `<name>_missing`, which is 1 where a value was filled in."""

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        make = partial(NumberEncoder, name, options=self, missing=self.missing, indicator=self.indicator)
        return numeric_encoder(self, inputs, make)


class Target(Scaling):
    """A regression target, scaled as a number is. A row without one is rejected. `decode` scales predictions back."""

    traits = Traits(kind="target", numeric="values")
    type: Literal["target"]

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        check_numbers(self.input_key, inputs)
        return NumberEncoder(name, inputs, self, "reject")


class NumberEncoder(NumericEncoder):
    def __init__(
        self, name: str, inputs: pa.Schema, options: Scaling, missing: str | float, *, indicator: bool = False
    ) -> None:
        sketched = missing == "median" or options.scale == "robust" or options.by_quantiles or options.reshapes
        super().__init__(name, inputs, sketched=sketched)
        self.options, self._missing = options, missing
        self.needs = replace(self.needs, optional=options.traits.kind == "target")
        if options.scale == "none" and not options.reshapes and missing not in ("mean", "median"):
            self.needs = replace(self.needs, refit="never")
        self._indicator = f"{name}_missing" if indicator else None
        low, high = options.clip
        steps = (
            np.nan if isinstance(missing, str) else float(missing),
            -np.inf if low is None else float(low),
            np.inf if high is None else float(high),
        )
        # By column: the constant and the bounds, as the column would store them. Revision 1 took them as float64.
        kinds = inputs.types if options.state_revision > 1 else [pa.float64()] * len(inputs)
        self._fill_and_bounds = np.array([[nearest(step, kind) for step in steps] for kind in kinds])

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        values, absent = self._prepared(self.columns_of(rows))
        if self._missing in ("drop", "reject"):
            for name, is_missing in zip(rows.schema.names, np.isnan(values).T, strict=True):
                if self._missing == "drop":
                    ledger.filter(is_missing, f"missing {name}")
                else:
                    ledger.reject(
                        is_missing, "missing target", f"column `{name}` has no value that the transform takes"
                    )
        if absent is None:
            return to_arrow(values)
        return pa.StructArray.from_arrays([to_arrow(values), to_arrow(absent)], ["values", "absent"])

    def summarize(self, prepared: pa.Array) -> Summary:
        return super().summarize(prepared.field(0) if self._indicator else prepared)

    def fit(self, summary: Summary) -> dict[str, Any]:
        columns = []
        for j, (name, measured) in enumerate(self.measures(summary).items()):
            sketch = sketch_of(summary, j) if self._sketched else None
            fill = "median" if self._missing == "median" else "mean"
            with np.errstate(all="ignore"):
                columns.append(self.options.fitted(measured, sketch, fill, self.inputs.field(j).type))
            if not np.isfinite([columns[-1]["mean"], columns[-1]["std"]]).all():
                raise InputError(
                    f"Column `{name}` of feature `{self.name}` ranges from {measured['min']:g} to {measured['max']:g}, "
                    "too wide for its variance to be computed. Bound it with `clip`, or use `transform: log1p`."
                )
        return {key: [column[key] for column in columns] for key in columns[0]}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        absent = to_numpy(prepared.field(1)) if self._indicator else None
        finished = self._finished(to_numpy(prepared.field(0) if self._indicator else prepared), absent, fitted)
        return {name: to_arrow(values) for name, values in finished.items()}

    def encode_one(self, values: Sequence[Any], fitted: Fitted, _: Sequence[Any]) -> dict[str, np.ndarray] | None:
        if (columns := self.columns_of_one(values)) is None:
            return None
        row, absent = self._prepared(columns)
        if self._missing == "reject" and np.isnan(row).any():
            return None
        finished = self._finished(row, absent, fitted)
        return {name: column.astype(np.float32, copy=False) for name, column in finished.items()}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return plain_column(self, column).model_copy(update={"dtype": "float32"})

    def reserved_names(self, *, packed: bool) -> list[str]:
        return [self._indicator] if self._indicator else []

    def invert(self, values: np.ndarray, column: int, fitted: Fitted) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.options.unscaled(values, _column_state(fitted, column))

    def notes(self, fitted: Fitted) -> list[str]:
        empty = [name for name, count in zip(self.inputs.names, fitted.state["count"], strict=True) if not count]
        return [f"Feature `{self.name}`: no training row has a value in {listed(empty)}."] if empty else []

    def _prepared(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values as `[rows, columns]` and, with an indicator, a mask of those that are filled in."""
        absent, transform = np.isnan(columns).T if self._indicator else None, self.options.transform
        _fill_and_clip(columns, self._fill_and_bounds)
        if transform in FIXED_TRANSFORMS:
            with np.errstate(all="ignore"):
                FIXED_TRANSFORMS[transform][0](columns, out=columns)
        elif transform == "box-cox":
            columns[columns <= 0] = np.nan
        values = finite_rows(columns)
        return values, None if absent is None else (absent | np.isnan(values)).astype(np.uint8)

    def _finished(self, values: np.ndarray, absent: np.ndarray | None, fitted: Fitted) -> dict[str, np.ndarray]:
        options, state = self.options, fitted.arrays
        gaps = np.isnan(values) if self._missing == "keep" else None
        if options.reshapes or options.by_quantiles:
            values = values.copy()
            for j, column in enumerate(values.T):
                column_state = _column_state(fitted, j)
                with np.errstate(over="ignore"):
                    column[:] = options.reshaped(np.ascontiguousarray(column), column_state)
                if options.by_quantiles:
                    column[:] = options.ranked(np.where(column == column, column, column_state["fill"]), column_state)
        columns = {self.name: _scaled(values, state)}
        if gaps is not None:
            columns[self.name][gaps] = np.nan
        if self._indicator and absent is not None:
            columns[self._indicator] = absent
        return columns if options.column is None else {name: matrix[:, 0] for name, matrix in columns.items()}


def _column_state(fitted: Fitted, j: int) -> dict[str, Any]:
    return {key: values[j] for key, values in fitted.arrays.items()}


@kernel
def _fill_and_clip(columns: np.ndarray, steps: np.ndarray) -> None:
    for j in range(len(columns)):
        constant, low, high = steps[j, 0], steps[j, 1], steps[j, 2]
        for i in range(columns.shape[1]):
            value = columns[j, i] if columns[j, i] == columns[j, i] else constant
            value = low if value < low else value
            columns[j, i] = high if value > high else value


def _scaled(values: np.ndarray, state: Mapping[str, np.ndarray]) -> np.ndarray:
    constants = np.tile([state["fill"], state["center"], state["spread"]], moments.rows_a_line(values))
    scaled = np.empty(values.shape, np.float32)
    _fill_and_scale(read_only(values).reshape(-1), constants, scaled.reshape(-1))
    return scaled


@kernel
def _fill_and_scale(values: np.ndarray, constants: np.ndarray, scaled: np.ndarray) -> None:
    width = constants.shape[1]
    for first in range(0, len(values), width):
        for j in range(width if first + width <= len(values) else len(values) - first):
            at = np.uint64(first + j)
            value = ((values[at] if values[at] == values[at] else constants[0, j]) - constants[1, j]) / constants[2, j]
            value = -_FLOAT32_MAX if value < -_FLOAT32_MAX else value
            scaled[at] = _FLOAT32_MAX if value > _FLOAT32_MAX else value
