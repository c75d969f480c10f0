"""Fit the scaling of one numeric column, apply it, and invert it."""

from abc import ABC
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.features.base import ColumnsFeature
from etl.features.numbers import curves
from etl.features.numbers.quantiles import Sketch
from etl.options import OptionError, Real

FIXED_TRANSFORMS = {"log1p": (np.log1p, np.expm1), "log": (np.log, np.exp), "sqrt": (np.sqrt, np.square)}
_QUANTILE_LEVELS = 1000
# Values that differ by no more than this share of their size differ by rounding alone. float32 has few digits to spare.
_ROUNDING, _FLOAT32_ROUNDING = 16 * float(np.finfo(np.float64).eps), 2 * float(np.finfo(np.float32).eps)

Level = Annotated[Real, Field(ge=0, le=1)]
State = Mapping[str, Any]


class Scaling(ColumnsFeature, ABC):
    clip: tuple[Real | None, Real | None] = (None, None)
    """Lower and upper bounds on the raw scale; null leaves a side open."""
    clip_quantiles: tuple[Level, Level] | None = None
    """Clip at these quantiles of the training values, such as `[0.01, 0.99]`."""
    transform: Literal["none", "log1p", "log", "sqrt", "yeo-johnson", "box-cox"] = "none"
    """The last two fit their power to the training values."""
    scale: Literal["standard", "minmax", "robust", "quantile", "quantile_normal", "none"] = "standard"
    """`quantile` makes the training values uniform from 0 to 1, and `quantile_normal` normal."""

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        for key, (low, high) in (("clip", self.clip), ("clip_quantiles", self.clip_quantiles or (0, 1))):
            if low is not None and high is not None and low > high:
                raise OptionError(key, f"the lower bound {low:g} is above the upper bound {high:g}.")
        return self

    @property
    def reshapes(self) -> bool:
        """Whether a fitted function comes before the scaler, whose statistics then come from the sketch."""
        return self.clip_quantiles is not None or self.transform in curves.POWERS

    @property
    def by_quantiles(self) -> bool:
        return self.scale in ("quantile", "quantile_normal")

    def fitted(self, measured: State, sketch: Sketch | None, fill: str, kind: pa.DataType) -> dict[str, Any]:
        """Fit the state of a column of type `kind`.

        `measured` has `count`, `mean`, `std`, `min` and `max`. `fill` names what replaces a missing value.
        """
        # Integers and decimals are not rounded, so the least difference between them is real.
        rounded = pa.types.is_floating(kind)
        state, constant = dict(measured), rounded and self._is_constant(measured, kind)
        if sketch is not None and constant:
            highest = np.full_like(sketch.high, measured["max"])
            sketch = replace(sketch, low=highest, high=highest)
        if sketch is not None and self.reshapes:
            sketch = self._fit_shape(state, sketch)
        scales = {"standard": (state["mean"], state["std"]), "minmax": (state["min"], state["max"] - state["min"])}
        if sketch is not None:
            (first, median, third), error = sketch.quantiles(np.array([0.25, 0.5, 0.75]))
            scales["robust"] = (float(median), float(third - first))
            if self.by_quantiles:
                knots, knot_error = sketch.quantiles(np.linspace(0, 1, max(1, min(_QUANTILE_LEVELS, state["count"]))))
                state["quantiles"], error = knots.tolist(), max(error, knot_error)
            state |= {"median": float(median), "quantile_error": max(error, state.get("quantile_error", 0))}
        center, spread = scales.get(self.scale, (0.0, 1.0))
        if constant or spread <= rounded * _ROUNDING * abs(center):
            spread = 1.0
        return state | {"fill": state[fill], "center": center, "spread": spread}

    def reshaped(self, values: np.ndarray, state: State) -> np.ndarray:
        if self.clip_quantiles:
            values = np.clip(values, state["low"], state["high"])
        return curves.POWERS[self.transform][0](values, state["power"]) if self.transform in curves.POWERS else values

    def ranked(self, values: np.ndarray, state: State) -> np.ndarray:
        knots = np.asarray(state["quantiles"])
        if knots[0] == knots[-1] and self.scale == "quantile_normal":
            return np.zeros(len(values))
        levels = curves.levels_of(values, knots)
        return curves.normal_quantiles(levels) if self.scale == "quantile_normal" else levels

    def unscaled(self, values: np.ndarray, state: State) -> np.ndarray:
        """Map scaled values back to the raw scale. Clipped values stay clipped."""
        if self.by_quantiles:
            levels = curves.normal_levels(values) if self.scale == "quantile_normal" else values
            values = np.interp(levels, np.linspace(0, 1, len(state["quantiles"])), state["quantiles"])
        else:
            values = values * state["spread"] + state["center"]
        if self.transform in curves.POWERS:
            return curves.POWERS[self.transform][1](values, state["power"])
        return FIXED_TRANSFORMS[self.transform][1](values) if self.transform in FIXED_TRANSFORMS else values

    def _is_constant(self, measured: State, kind: pa.DataType) -> bool:
        """Whether the raw values differ by rounding alone, as 0.3 and 0.1 + 0.2 do."""
        ends = np.array([measured["min"], measured["max"]])
        low, high = FIXED_TRANSFORMS[self.transform][1](ends) if self.transform in FIXED_TRANSFORMS else ends
        return bool(high - low <= (_FLOAT32_ROUNDING if kind == pa.float32() else _ROUNDING) * abs(high) < np.inf)

    def _fit_shape(self, state: dict[str, Any], sketch: Sketch) -> Sketch:
        """Put the clip bounds, the power and the new statistics in `state`, and return the reshaped sketch."""
        if self.clip_quantiles:
            bounds, state["quantile_error"] = sketch.quantiles(np.array(self.clip_quantiles))
            state["low"], state["high"] = bounds.tolist()
            sketch = replace(sketch, low=np.clip(sketch.low, *bounds), high=np.clip(sketch.high, *bounds))
        if self.transform in curves.POWERS:
            state["power"] = curves.best_power(self.transform, (sketch.low + sketch.high) / 2, sketch.count)
            sketch = replace(sketch, low=self.reshaped(sketch.low, state), high=self.reshaped(sketch.high, state))
        state["moment_error"] = 0.0
        if state["count"]:
            # Each value is taken to be at the middle of its bin, and so is off by half the bin's width at most.
            state["mean"], state["std"] = curves.weighted_moments((sketch.low + sketch.high) / 2, sketch.count)
            state["min"], state["max"] = float(sketch.low[0]), float(sketch.high[-1])
            mean_square = np.average((sketch.high - sketch.low) ** 2, weights=sketch.count)
            state["moment_error"] = float(np.sqrt(mean_square) / 2)
        return sketch
