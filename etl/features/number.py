"""Numbers: filled, clipped, transformed and scaled to float32."""

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from etl.compiled import kernel
from etl.errors import InputError, listed
from etl.features import moments
from etl.features.base import Assets, ColumnsFeature, Encoder, Fitted, Summary
from etl.features.ledger import Ledger
from etl.features.quantiles import Sketch
from etl.options import OptionError, Real
from etl.storage.arrays import to_arrow, to_numpy, validity

_TRANSFORMS = {"log1p": np.log1p, "log": np.log, "sqrt": np.sqrt}
_QUANTILE_LEVELS = 1000
# A sketch's bins: this many a column, unless the feature is so wide that they would pass the total.
_MOST_BINS, _FEWEST_BINS, _TOTAL_BINS = 1 << 16, 1 << 10, 1 << 20
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Number(ColumnsFeature):
    """Scale numeric columns to float32."""

    type: Literal["number"]
    missing: Literal["mean", "median", "drop"] | Real = "mean"
    """What replaces a missing value: a constant on the raw scale, or a statistic. `drop` filters the row out."""
    clip: tuple[Real | None, Real | None] = (None, None)
    """Lower and upper bounds on the raw scale; null leaves a side open."""
    transform: Literal["none", "log1p", "log", "sqrt"] = "none"
    scale: Literal["standard", "minmax", "robust", "quantile", "none"] = "standard"

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        low, high = self.clip
        if low is not None and high is not None and low > high:
            raise OptionError("clip", f"the lower bound {low:g} is above the upper bound {high:g}.")
        return self

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
        for field in inputs:
            if not any(test(field.type) for test in tests):
                raise OptionError(
                    self.input_key,
                    f"column `{field.name}` holds {field.type}, not numbers. Use `type: category` or `type: copy`.",
                )
        return NumberEncoder(name, inputs, self)


class NumberEncoder(Encoder):
    """Rows are staged as float64, with NaN for missing: float32 would lose a small spread around a large mean."""

    def __init__(self, name: str, inputs: pa.Schema, options: Number) -> None:
        super().__init__(name, inputs)
        self.options = options
        self._sketched = len(inputs) if options.missing == "median" or options.scale in ("robust", "quantile") else 0
        self._bins = min(_MOST_BINS, max(_FEWEST_BINS, _TOTAL_BINS // len(inputs)))

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        options = self.options
        constant = np.nan if isinstance(options.missing, str) else options.missing
        low, high = options.clip
        bounds = (-np.inf if low is None else low, np.inf if high is None else high)
        columns = np.empty((rows.num_columns, rows.num_rows))
        for values, out in zip(rows.columns, columns, strict=True):
            if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
                values = values.cast(pa.float64())
            with np.errstate(all="ignore"):
                out[:] = to_numpy(values)
                _fill_and_clip(out, validity(values), constant, *bounds)
                if options.transform != "none":
                    _TRANSFORMS[options.transform](out, out=out)
        if options.missing == "drop":
            for name, out in zip(rows.schema.names, columns, strict=True):
                ledger.filter(~np.isfinite(out), f"missing {name}")
        return to_arrow(_finite_rows(columns))

    def summarize(self, prepared: pa.Array) -> Summary:
        values = to_numpy(prepared)
        sketches = [Sketch.of(values[:, j], self._bins) for j in range(self._sketched)]
        return moments.measure(values) | _stored(sketches)

    def merge(self, first: Summary, second: Summary) -> Summary:
        sketches = [_sketch(first, j).merge(_sketch(second, j), self._bins) for j in range(self._sketched)]
        return moments.merge(first, second) | _stored(sketches)

    def fit(self, summary: Summary) -> dict[str, Any]:
        columns = [self._fit_column(summary, j) for j in range(len(self.inputs))]
        return {key: [column[key] for column in columns] for key in columns[0]}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        values, state = to_numpy(prepared), fitted.state
        fill, center, spread = (np.array(state[key], np.float64) for key in ("fill", "center", "spread"))
        if self.options.scale == "quantile":
            filled = np.where(values == values, values, fill)
            ranks = [_uniform(filled[:, j], np.array(knots)) for j, knots in enumerate(state["quantiles"])]
            scaled = np.stack(ranks, axis=1).astype(np.float32)
        else:
            scaled = _fill_and_scale(values, fill, center, spread)
        return {self.name: to_arrow(scaled if self.options.column is None else scaled[:, 0])}

    def notes(self, fitted: Fitted) -> list[str]:
        empty = [name for name, count in zip(self.inputs.names, fitted.state["count"], strict=True) if not count]
        return [f"Feature `{self.name}`: no training row has a value in {listed(empty)}."] if empty else []

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        # A float32 column rounded its values before the build saw them; an integer column may now get 1.5.
        if pa.types.is_decimal(values.type) and pa.types.is_decimal(kind):
            return values.cast(kind) if values.type.scale <= kind.scale else values
        if pa.types.is_temporal(values.type):
            raise pa.ArrowInvalid("a time is not a number")
        return values.cast(kind if pa.types.is_floating(kind) else pa.float64(), safe=False)

    def _fit_column(self, summary: Summary, j: int) -> dict[str, Any]:
        count = int(summary["count"][j])
        mean, low, high = (float(summary[key][j]) if count else 0.0 for key in ("mean", "min", "max"))
        deviation = float(np.sqrt(summary["squares"][j] / max(count, 1)))
        if not np.isfinite([mean, deviation]).all():
            raise InputError(
                f"Column `{self.inputs.names[j]}` of feature `{self.name}` ranges from {low:g} to {high:g}, too wide "
                "for its variance to be computed. Bound it with `clip`, or use `transform: log1p`."
            )
        state: dict[str, Any] = {"count": count, "mean": mean, "std": deviation, "min": low, "max": high}
        scales = {"standard": (mean, deviation), "minmax": (low, high - low)}
        if self._sketched:
            sketch = _sketch(summary, j)
            (first, median, third), error = sketch.quantiles(np.array([0.25, 0.5, 0.75]))
            scales["robust"] = (float(median), float(third - first))
            if self.options.scale == "quantile":
                knots, knot_error = sketch.quantiles(np.linspace(0, 1, max(1, min(_QUANTILE_LEVELS, count))))
                state["quantiles"], error = knots.tolist(), max(error, knot_error)
            state |= {"median": float(median), "quantile_error": error}
        center, spread = scales.get(self.options.scale, (0.0, 1.0))
        fill = state["median"] if self.options.missing == "median" else mean
        return state | {"fill": fill, "center": center, "spread": spread or 1.0}


def _stored(sketches: list[Sketch]) -> Summary:
    return {
        f"sketch.{j}.{key}": np.atleast_1d(value)
        for j, sketch in enumerate(sketches)
        for key, value in vars(sketch).items()
    }


def _sketch(summary: Summary, j: int) -> Sketch:
    low, high, count, dropped = (summary[f"sketch.{j}.{key}"] for key in ("low", "high", "count", "dropped_bits"))
    return Sketch(low, high, count, int(dropped[0]))


def _uniform(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Each value's level among the knots. A value that equals several gets the middle of their levels."""
    levels = np.linspace(0, 1, len(knots))
    ranks = (np.interp(values, knots, levels) - np.interp(-values, -knots[::-1], -levels[::-1])) / 2
    return np.where(values <= knots[0], 0.0, np.where(values >= knots[-1], 1.0, ranks))


@kernel
def _fill_and_clip(values: np.ndarray, present: np.ndarray, constant: float, low: float, high: float) -> None:
    for i in range(len(values)):
        value = values[i] if present[i] & (values[i] == values[i]) else constant
        value = low if value < low else value
        values[i] = high if value > high else value


@kernel
def _finite_rows(columns: np.ndarray) -> np.ndarray:
    """The transpose, with NaN for whatever is not finite."""
    rows = np.empty((columns.shape[1], columns.shape[0]))
    for i in range(columns.shape[1]):
        for j in range(columns.shape[0]):
            # Zero times a finite number is zero, and times any other is NaN.
            rows[i, j] = columns[j, i] + 0.0 * columns[j, i]
    return rows


@kernel
def _fill_and_scale(values: np.ndarray, fill: np.ndarray, center: np.ndarray, spread: np.ndarray) -> np.ndarray:
    scaled = np.empty(values.shape, np.float32)
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            value = ((values[i, j] if values[i, j] == values[i, j] else fill[j]) - center[j]) / spread[j]
            scaled[i, j] = min(max(value, -_FLOAT32_MAX), _FLOAT32_MAX)
    return scaled
