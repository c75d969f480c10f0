"""Target encoding: each value as the mean target of the training rows that have it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.errors import InputError
from etl.features.base import Assets, ColumnsFeature, Encoder, Fitted, Summary, Traits, existing_column
from etl.features.categories.base import ValueEncoder, value_type
from etl.features.folds import TABLE, OutOfFoldEncoder, sums_type
from etl.features.ledger import Ledger
from etl.options import Count, OptionError, Real
from etl.parsing.typed import is_number
from etl.storage.arrays import to_arrow, to_numpy, validity
from etl.storage.records import table_from_bytes
from etl.vocabulary.table import hashes_of
from etl.vocabulary.values import canonical_text, composed

_FIELDS = ["keys", "target", "fold"]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class TargetMean(ColumnsFeature):
    """Replace each value by the mean target of its training rows, as float32. Training rows get it out of fold."""

    traits = Traits(categorical=True, identity=True)
    type: Literal["target_mean"]
    target: str
    """The column of numbers or booleans to take the mean of."""
    folds: Annotated[Count, Field(ge=2, le=20)] = 5
    """A training row is in one of so many folds, and gets the mean over the others."""
    smooth: Annotated[Real, Field(ge=0)] = 20
    """The mean of all rows counts as so many more rows of each value."""
    min_count: Count = 1
    """A value with fewer training rows gets the mean of all rows, and takes no memory."""
    refit_after: Annotated[Real, Field(ge=0, lt=1)] = 0
    """Later builds keep the means until this share of the training rows has changed. Fitting them again rebuilds
    every segment."""

    def inputs(self, available: Sequence[str]) -> list[str]:
        if self.target in (self.column, *(self.columns or ())):
            raise OptionError(self.input_key, f"`{self.target}` is the `target`, so its mean would give it away.")
        existing_column("target", self.target, available)
        return [*super().inputs([name for name in available if name != self.target]), self.target]

    def outputs(self, columns: Sequence[str]) -> list[tuple[str, ...]]:
        return super().outputs(columns[:-1])

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        *fields, target = inputs
        for field in fields:
            value_type(self.input_key, field)
        if not _holds_numbers(target.type):
            raise OptionError(
                "target",
                f"column `{target.name}` holds {target.type}, not numbers or booleans. For one class, make a column "
                f"with `derive`, as in `is_yes: {target.name} = 'yes'`.",
            )
        return TargetMeanEncoder(name, inputs, self, assets.get(TABLE))


class TargetMeanEncoder(ValueEncoder, OutOfFoldEncoder):
    """A value's key is a 64-bit hash of its column's number and its text. The fold `folds` stands for none."""

    needs = replace(ValueEncoder.needs, statistics=True)
    as_text = True

    def __init__(self, name: str, inputs: pa.Schema, options: TargetMean, table: bytes | None) -> None:
        super().__init__(name, inputs)
        self.options, self.folds, self.target = options, options.folds, options.target
        self._keys, self._means = np.zeros(0, np.uint64), np.zeros((0, self.folds + 1), np.float32)
        if table is not None:
            for fitted in table_from_bytes(table).combine_chunks().to_batches():
                self._keys, self._means = map(to_numpy, fitted.columns)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        *columns, target = rows.columns
        texts = [composed(canonical_text(column)) for column in columns]
        keys = [_hashed(hashes_of(text) + np.uint64(2 * j) + validity(text)) for j, text in enumerate(texts)]
        targets = np.full(rows.num_rows, np.nan)
        # `transform` needs no target, and may give it as text.
        if _holds_numbers(target.type):
            numbers = to_numpy(target.cast(pa.float64(), safe=False))
            targets = np.where(validity(target) & np.isfinite(numbers), numbers, np.nan)
        parts = np.stack(keys, axis=1), targets, np.full(rows.num_rows, self.folds, np.uint8)
        return pa.StructArray.from_arrays(list(map(to_arrow, parts)), _FIELDS)

    def with_folds(self, prepared: pa.Array, folds: np.ndarray) -> pa.Array:
        return pa.StructArray.from_arrays([*prepared.flatten()[:2], to_arrow(folds.astype(np.uint8))], _FIELDS)

    def summarize(self, prepared: pa.Array) -> Summary:
        keys, targets, folds = self._counted(prepared)
        rows = _hashed(_hashed(keys.sum(axis=1, dtype=np.uint64) ^ _hashed(targets + 0.0)) + folds.astype(np.uint64))
        return {
            "count": np.bincount(folds, minlength=self.folds),
            "total": np.bincount(folds, targets, self.folds).astype(np.float64),
            # The same for the same training rows, in whatever order and segments.
            "checksum": rows.sum(keepdims=True, dtype=np.uint64),
        }

    def merge(self, first: Summary, second: Summary) -> Summary:
        return {key: values + second[key] for key, values in first.items()}

    def fit(self, summary: Summary) -> dict[str, Any]:
        counts, totals = (_out_of_fold(summary[key][None])[0] for key in ("count", "total"))
        *by_fold, mean = means = totals / np.maximum(counts, 1)
        if not (np.abs(means) <= _FLOAT32_MAX).all():
            raise InputError(f"Feature `{self.name}`: the mean of `{self.options.target}` is too large for float32.")
        return {
            "count": int(counts[-1]),
            "mean": float(mean),
            "fold_means": list(map(float, by_fold)),
            "checksum": _checksum(summary),
            "rows_since_fit": 0,
        }

    def kept_state(self, state: dict[str, Any], every_row: Summary, new_rows: Summary | None) -> dict[str, Any] | None:
        if _checksum(every_row) == state["checksum"]:
            return state
        added = state["rows_since_fit"] + (int(new_rows["count"].sum()) if new_rows else 0)
        changed = max(added, state["count"] + added - int(every_row["count"].sum()))
        return state | {"rows_since_fit": added} if changed < self.options.refit_after * state["count"] else None

    def sums(self, prepared: pa.Array) -> np.ndarray:
        keys, targets, folds = self._counted(prepared)
        distinct, places = np.unique(keys.reshape(-1), return_inverse=True)
        cells = places * self.folds + np.repeat(folds, keys.shape[1])
        sums = np.zeros(len(distinct), sums_type(self.folds))
        sums["key"] = distinct
        for name, weights in (("count", None), ("total", np.repeat(targets, keys.shape[1]))):
            sums[name] = np.bincount(cells, weights, len(distinct) * self.folds).reshape(-1, self.folds)
        return sums

    def table(self, sums: np.ndarray, state: dict[str, Any]) -> pa.RecordBatch:
        sums = sums[sums["count"].sum(axis=1) >= self.options.min_count]
        priors, smooth = _priors(state), float(self.options.smooth)
        counts, totals = _out_of_fold(sums["count"]), _out_of_fold(sums["total"])
        with np.errstate(invalid="ignore"):
            means = np.where(counts > 0, (totals + smooth * priors) / (counts + smooth), priors)
        means = np.clip(means, -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
        return pa.RecordBatch.from_arrays([to_arrow(sums["key"]), to_arrow(means)], ["key", "means"])

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        keys, _, folds = map(to_numpy, prepared.flatten())
        folds = np.broadcast_to(folds[:, None], keys.shape)
        means = _priors(fitted.state).astype(np.float32)[folds]
        if len(self._keys):
            places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
            means = np.where(self._keys[places] == keys, self._means[places, folds], means)
        return {self.name: to_arrow(means if self.options.column is None else means[:, 0])}

    def notes(self, fitted: Fitted) -> list[str]:
        empty = f"Feature `{self.name}`: no training row has a value in `{self.options.target}`."
        return [] if fitted.state["count"] else [empty]

    def _counted(self, prepared: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the keys, targets and folds of the training rows that have a target."""
        keys, targets, folds = map(to_numpy, prepared.flatten())
        counted = (folds < self.folds) & (targets == targets)
        return keys[counted], targets[counted], folds[counted].astype(np.int64)


def _hashed(words: np.ndarray) -> np.ndarray:
    return hashes_of(to_arrow(words))


def _out_of_fold(by_fold: np.ndarray) -> np.ndarray:
    """Sum each row without each fold in turn, and then whole. Subtracting would leave the fold's rounding error."""
    zeros = np.zeros((len(by_fold), 1))
    before = np.cumsum(np.hstack([zeros, by_fold]), axis=1)
    after = np.cumsum(np.hstack([zeros, zeros, by_fold[:, :0:-1]]), axis=1)[:, ::-1]
    return before + after


def _priors(state: dict[str, Any]) -> np.ndarray:
    return np.array([*state["fold_means"], state["mean"]])


def _checksum(summary: Summary) -> str:
    return f"{int(summary['checksum'][0]):016x}"


def _holds_numbers(kind: pa.DataType) -> bool:
    return is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind)
