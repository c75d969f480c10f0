"""Count, mean, spread and range of each column, over the values that are present."""

from typing import Any

import numpy as np

from etl.compiled import kernel, read_only
from etl.features.base import Summary

KEYS = ("count", "mean", "squares", "min", "max")
_LINE_VALUES = 512


def measure(values: np.ndarray) -> Summary:
    """Return the moments of a `[rows, columns]` array, in which NaN is missing. `squares` is taken about the mean."""
    flat, shape = read_only(values).reshape(-1), (rows_a_line(values), values.shape[1])
    counts, sums, lows, highs, squares = (np.full(shape, start) for start in (0.0, 0.0, np.inf, -np.inf, 0.0))
    _add_up(flat, *(line.reshape(-1) for line in (counts, sums, lows, highs)))
    count, low, high = counts.sum(axis=0), lows.min(axis=0), highs.max(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.where(low == high, low, sums.sum(axis=0) / np.maximum(count, 1))
        _add_squares(flat, np.tile(mean, shape[0]), squares.reshape(-1))
        return dict(zip(KEYS, (count, mean, squares.sum(axis=0), low, high), strict=True))


def rows_a_line(values: np.ndarray) -> int:
    """How many rows a kernel takes as one line. A loop over only a few columns would not be vectorised."""
    return max(1, min(len(values), _LINE_VALUES // values.shape[1]))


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
def _add_up(values: np.ndarray, counts: np.ndarray, sums: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    for first in range(0, len(values), len(sums)):
        for j in range(len(sums) if first + len(sums) <= len(values) else len(values) - first):
            value = values[np.uint64(first + j)]
            counts[j] += 1.0 if value == value else 0.0
            sums[j] += value if value == value else 0.0
            lows[j] = value if value < lows[j] else lows[j]
            highs[j] = value if value > highs[j] else highs[j]


@kernel
def _add_squares(values: np.ndarray, means: np.ndarray, squares: np.ndarray) -> None:
    for first in range(0, len(values), len(means)):
        for j in range(len(means) if first + len(means) <= len(values) else len(values) - first):
            deviation = values[np.uint64(first + j)] - means[j]
            squares[j] += deviation * deviation if deviation == deviation else 0.0
