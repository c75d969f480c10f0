"""Read a channel from sampled rows, as weighted numbers or as the share of each named value."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.reader.collate import Rows
from etl.report.columns.channels import MISSING, Channel, Name
from etl.report.sampling import BlockSample
from etl.storage.arrays import to_numpy
from etl.storage.columns import UNTRAINED, Column

_MAX_OBJECTS = 500
_LARGEST = 1e150
_NULL_BOOLEAN = 2
_BOOLEANS = {0: Name("False"), 1: Name("True"), _NULL_BOOLEAN: Name(MISSING, reserved=True)}


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray
    """The distinct finite values, in ascending order."""
    weights: np.ndarray
    rows: int

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray, rows: int) -> "Numbers":
        if values.dtype.kind == "u" and values.itemsize <= 2:
            totals = np.bincount(values, weights)
            return cls(np.flatnonzero(totals), totals[totals > 0], rows)
        distinct, inverse = np.unique(values, return_inverse=True)
        finite = np.isfinite(distinct)
        return cls(distinct[finite], np.bincount(inverse, weights, len(distinct))[finite], rows)

    def quantile(self, level: float) -> float:
        """Return the smallest value with the share `level` of the weight at or below it."""
        cumulative = np.cumsum(self.weights)
        return float(self.values[min(int(cumulative.searchsorted(level * cumulative[-1])), len(cumulative) - 1)])


@dataclass(frozen=True)
class Values:
    shares: dict[Name, float]
    """The shares of the most frequent values, in the order of their ids. The other values make up the rest of 1."""
    rows: int


Reading = Numbers | Values


class DecodedSample:
    """Sampled rows, decoded one column at a time."""

    def __init__(self, sample: BlockSample, columns: Mapping[str, Column]) -> None:
        self.sample, self._columns = sample, columns
        self._last: tuple[str, Rows] | None = None

    def rows(self, name: str) -> Rows:
        if self._last is None or self._last[0] != name:
            self._last = name, Rows(self.sample.blocks, [self._columns[name]])
        return self._last[1]

    def series(self, channel: Channel) -> tuple[np.ndarray, np.ndarray]:
        """Return the channel's values, and the weight of each."""
        column, weights = channel.column, self.sample.weights
        name = column.documents if channel.kind == "length" and column.documents else column.name
        rows = self.rows(name)
        if channel.kind == "length" and not column.documents:
            return rows.lengths[name] / (column.rate or 1), weights
        if channel.kind == "brightness":
            return np.array([image.mean() for image in rows.values[name]]), weights
        if channel.kind == "variety":
            ordered = np.sort(positions_of(rows.values[name], None), axis=1)
            return ((np.diff(ordered, axis=1, prepend=column.pad) != 0) & (ordered != column.pad)).sum(axis=1), weights
        weights = np.repeat(weights, rows.lengths[name]) if name in rows.lengths else weights
        table = positions_of(with_gaps(rows, name), channel.position)
        values, weights = table.reshape(-1), np.repeat(weights, table.shape[1])
        if column.pad == UNTRAINED and column.layout == "ragged":
            return values[values != UNTRAINED], weights[values != UNTRAINED]
        if column.dtype == "bool":
            return np.nan_to_num(values, nan=_NULL_BOOLEAN), weights
        return _as_seconds(values), weights


def with_gaps(rows: Rows, name: str) -> Any:
    """A column's values, with NaN where a batch has a fixed value for a null integer."""
    return np.where(rows.nulls[name], np.nan, rows.values[name]) if name in rows.nulls else rows.values[name]


def positions_of(values: np.ndarray, position: int | None) -> np.ndarray:
    """Return `values` as `[items, positions]`, with one position or all."""
    table = values.reshape(len(values), int(np.prod(values.shape[1:])))
    return table if position is None else table[:, position : position + 1]


def read(channel: Channel, groups: Mapping[str, DecodedSample]) -> dict[str, Reading]:
    """Read `channel` in each group of rows that has a value in it."""
    groups = {name: group for name, group in groups.items() if group.sample.blocks}
    if channel.kind == "objects":
        found = {
            name: _objects(group.rows(channel.column.name), channel, group.sample) for name, group in groups.items()
        }
        return {name: reading for name, reading in found.items() if reading}
    series = {name: Numbers.of(*group.series(channel), len(group.sample.weights)) for name, group in groups.items()}
    series = {name: numbers for name, numbers in series.items() if len(numbers.values)}
    if channel.kind == "ids":
        return _by_name(channel, series)
    if channel.column.dtype == "bool" and channel.kind == "numbers":
        return {name: _values(numbers, _BOOLEANS) for name, numbers in series.items()}
    return {
        name: Numbers.of(on_raw_scale(channel, numbers.values), numbers.weights, numbers.rows)
        for name, numbers in series.items()
    }


def on_raw_scale(channel: Channel, values: np.ndarray) -> np.ndarray:
    values = _as_seconds(values).astype(np.float64)
    if channel.raw is not None:
        # float32 on the stored scale leaves a whole number a little off, which would put it in the bin below.
        raw = channel.raw(values)
        with np.errstate(all="ignore"):
            error = np.abs(channel.raw(values + (np.abs(values) + 1) * 2.0**-22) - raw)
            return np.clip(np.where(np.abs(raw - raw.round()) <= error, raw.round(), raw), -_LARGEST, _LARGEST)
    scale = 1 if channel.kind == "length" else channel.column.scale or 1
    return np.where(np.isfinite(values), np.clip(values * scale, -_LARGEST, _LARGEST), np.nan)


def _as_seconds(values: np.ndarray) -> np.ndarray:
    """Convert times and durations to seconds, and leave other values unchanged."""
    if values.dtype.kind not in "mM":
        return values
    return (values - np.datetime64(0, "s") if values.dtype.kind == "M" else values) / np.timedelta64(1, "s")


def _by_name(channel: Channel, series: Mapping[str, Numbers]) -> dict[str, Reading]:
    assert channel.names is not None
    wanted: set[int] = set()
    for numbers in series.values():
        wanted.update(numbers.values[np.argsort(-numbers.weights, kind="stable")[: channel.max_named]].tolist())
        wanted.update(numbers.values[numbers.values < channel.reserved_below].tolist())
    names = dict(zip(sorted(wanted), channel.names(sorted(wanted)), strict=True))
    return {group: _values(numbers, names) for group, numbers in series.items()}


def _values(counted: Numbers, names: Mapping[int, Name]) -> Values:
    shares = dict.fromkeys(names.values(), 0.0)
    for number, share in zip(counted.values.tolist(), (counted.weights / counted.weights.sum()).tolist(), strict=True):
        if number in names:
            shares[names[number]] += share
    return Values(shares, counted.rows)


def _objects(rows: Rows, channel: Channel, sample: BlockSample) -> Reading | None:
    """Read a column of objects. None for structs, lists and bytes, which have no distribution to show."""
    array, count = rows.values[channel.column.name], len(sample.weights)
    if pa.types.is_integer(array.type) or pa.types.is_decimal(array.type):
        values = to_numpy(array.cast(pa.float64(), safe=False).fill_null(np.nan))
        numbers = Numbers.of(values, sample.weights, count)
        return numbers if len(numbers.values) else None
    if array.type not in (pa.string(), pa.large_string(), pa.bool_()):
        return None
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    counted = Numbers.of(to_numpy(encoded.indices), sample.weights, count)
    top = counted.values[np.argsort(-counted.weights, kind="stable")[:_MAX_OBJECTS]].tolist()
    texts = (encoded.dictionary[number].as_py() for number in top)
    names = [Name(MISSING, reserved=True) if text is None else Name(str(text)) for text in texts]
    return _values(counted, dict(zip(top, names, strict=True)))
