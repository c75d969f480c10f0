"""Count, mean, spread and range of each column, over the values that are present."""

from typing import Any

import numpy as np

from etl.compiled import kernel
from etl.features.base import Summary

KEYS = ("count", "mean", "squares", "min", "max")


def measure(values: np.ndarray) -> Summary:
    """Return the moments of a `[rows, columns]` array, in which NaN is missing. `squares` is taken about the mean."""
    found = [np.full(values.shape[1], start) for start in (0.0, 0.0, 0.0, np.inf, -np.inf)]
    _measure(values, *found)
    return dict(zip(KEYS, found, strict=True))


def merge(first: Summary, second: Summary) -> Summary:
    """Merge moments by Chan's update, which stays accurate where the mean is large and the spread small."""
    count = first["count"] + second["count"]
    share = second["count"] / np.maximum(count, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        shift = second["mean"] - first["mean"]
        return {
            "count": count,
            "mean": first["mean"] + shift * share,
            "squares": first["squares"] + second["squares"] + (shift * first["count"]) * (shift * share),
            "min": np.minimum(first["min"], second["min"]),
            "max": np.maximum(first["max"], second["max"]),
        }


def of_column(summary: Summary, j: int) -> dict[str, Any]:
    """Return `count`, `mean`, `std`, `min` and `max` of column `j`. All are 0 for a column without values."""
    count = int(summary["count"][j])
    mean, low, high = (float(summary[key][j]) if count else 0.0 for key in ("mean", "min", "max"))
    deviation = float(np.sqrt(summary["squares"][j] / max(count, 1)))
    return {"count": count, "mean": mean, "std": deviation, "min": low, "max": high}


@kernel
def _measure(
    values: np.ndarray, count: np.ndarray, mean: np.ndarray, squares: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    rows, columns = values.shape
    for i in range(rows):
        for j in range(columns):
            value = values[i, j]
            count[j] += 1.0 if value == value else 0.0
            mean[j] += value if value == value else 0.0
            low[j] = value if value < low[j] else low[j]
            high[j] = value if value > high[j] else high[j]
    for j in range(columns):
        mean[j] = low[j] if low[j] == high[j] else mean[j] / (count[j] if count[j] else 1.0)
    for i in range(rows):
        for j in range(columns):
            deviation = values[i, j] - mean[j]
            squares[j] += deviation * deviation if deviation == deviation else 0.0
