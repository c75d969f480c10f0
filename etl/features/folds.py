"""Encoders that fit the target's sums for each value, and encode a training row without the rows of its own fold."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa

from etl.features.base import Encoder, Summary

# The asset that holds the fitted rows of `OutOfFoldEncoder.table`, as an Arrow file.
TABLE = "means"


def sums_type(folds: int) -> np.dtype:
    """A value's key, and for each fold the number of its training rows and the sum of their targets."""
    return np.dtype([("key", "<u8"), ("count", "<f8", (folds,)), ("total", "<f8", (folds,))])


def added_up(parts: list[np.ndarray]) -> np.ndarray:
    """Return one entry of `sums_type` for each key, in the order of the keys. Sums follow the order of `parts`."""
    entries = np.concatenate(parts)
    if not len(entries):
        return entries
    entries = entries.take(np.argsort(entries["key"], kind="stable"))
    starts = np.flatnonzero(np.append(True, entries["key"][1:] != entries["key"][:-1]))
    summed = entries.take(starts)
    for name in ("count", "total"):
        summed[name] = np.add.reduceat(entries[name], starts)
    return summed


class OutOfFoldEncoder(Encoder):
    """The pipeline adds up its sums through the store, and gives it the fitted table as the asset `TABLE`."""

    folds: int
    target: str
    """The input column that only the fit reads."""

    @abstractmethod
    def with_folds(self, prepared: pa.Array, folds: np.ndarray) -> pa.Array:
        """Put each row in its fold. The number `self.folds` stands for none, which is where `prepare` puts all."""

    @abstractmethod
    def sums(self, prepared: pa.Array) -> np.ndarray:
        """Return the sums of the rows that are in a fold, as `added_up` gives them."""

    @abstractmethod
    def table(self, sums: np.ndarray, state: dict[str, Any]) -> pa.RecordBatch:
        """Return the rows of the fitted table for these complete sums. `state` comes from `fit`."""

    @abstractmethod
    def kept_state(self, state: dict[str, Any], every_row: Summary, new_rows: Summary | None) -> dict[str, Any] | None:
        """Return the state with which an earlier fit serves on, or None if the training rows have changed too much."""
