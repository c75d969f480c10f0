"""What a channel holds in drawn rows: weighted numbers, or the shares of values by name."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.reader.collate import Rows
from etl.report.columns.channels import MISSING, Channel, Name
from etl.report.draw import Draw
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column

_MOST_OBJECTS = 500
_LARGEST = 1e150


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray
    """Finite, and ascending."""
    weights: np.ndarray
    rows: int

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray, rows: int) -> "Numbers":
        if values.dtype.kind == "u" and values.itemsize <= 2:
            totals = np.bincount(values, weights)
            return cls(np.flatnonzero(totals), totals[totals > 0], rows)
        distinct, places = np.unique(values, return_inverse=True)
        finite = np.isfinite(distinct)
        return cls(distinct[finite], np.bincount(places, weights, len(distinct))[finite], rows)

    def quantile(self, level: float) -> float:
        """The least value with that share of the weight at or below it."""
        upto = np.cumsum(self.weights)
        return float(self.values[min(int(upto.searchsorted(level * upto[-1])), len(upto) - 1)])


@dataclass(frozen=True)
class Values:
    shares: dict[Name, float]
    """Of the commonest values, in the order of their ids. The others have what is left of 1."""
    rows: int


Reading = Numbers | Values


class Drawn:
    """A draw's rows, decoded a column at a time."""

    def __init__(self, draw: Draw, columns: Mapping[str, Column]) -> None:
        self.draw, self._columns = draw, columns
        self._last: tuple[str, Rows] | None = None

    def rows(self, name: str) -> Rows:
        if self._last is None or self._last[0] != name:
            self._last = name, Rows(self.draw.blocks, [self._columns[name]])
        return self._last[1]

    def series(self, channel: Channel) -> tuple[np.ndarray, np.ndarray]:
        """Its values, and each one's weight."""
        column, weights = channel.column, self.draw.weights
        name = column.documents if channel.kind == "length" and column.documents else column.name
        rows = self.rows(name)
        if channel.kind == "length" and not column.documents:
            return rows.lengths[name] / (column.rate or 1), weights
        if channel.kind == "variety":
            ordered = np.sort(places_of(rows.values[name], None), axis=1)
            return ((np.diff(ordered, axis=1, prepend=column.pad) != 0) & (ordered != column.pad)).sum(axis=1), weights
        weights = np.repeat(weights, rows.lengths[name]) if name in rows.lengths else weights
        values = places_of(rows.values[name], channel.place)
        return _as_seconds(values.reshape(-1)), np.repeat(weights, values.shape[1])


def places_of(values: np.ndarray, place: int | None) -> np.ndarray:
    """`[items, places]`, with one place or all."""
    table = values.reshape(len(values), int(np.prod(values.shape[1:])))
    return table if place is None else table[:, place : place + 1]


def read(channel: Channel, groups: Mapping[str, Drawn]) -> dict[str, Reading]:
    """For each group of rows that has any value in the channel."""
    groups = {name: own for name, own in groups.items() if own.draw.blocks}
    if channel.kind == "objects":
        found = {name: _objects(own.rows(channel.column.name), channel, own.draw) for name, own in groups.items()}
        return {name: own for name, own in found.items() if own and (isinstance(own, Values) or len(own.values))}
    series = {name: Numbers.of(*own.series(channel), len(own.draw.weights)) for name, own in groups.items()}
    series = {name: own for name, own in series.items() if len(own.values)}
    if channel.kind == "ids":
        return _by_name(channel, series)
    if channel.column.dtype == "bool" and channel.kind == "numbers":
        return {name: _values(own, {0: Name("False"), 1: Name("True")}) for name, own in series.items()}
    return {name: Numbers.of(on_raw_scale(channel, own.values), own.weights, own.rows) for name, own in series.items()}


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
    """Of times and durations. Other values stay."""
    if values.dtype.kind not in "mM":
        return values
    return (values - np.datetime64(0, "s") if values.dtype.kind == "M" else values) / np.timedelta64(1, "s")


def _by_name(channel: Channel, series: Mapping[str, Numbers]) -> dict[str, Reading]:
    assert channel.names is not None
    wanted: set[int] = set()
    for own in series.values():
        wanted.update(own.values[np.argsort(-own.weights, kind="stable")[: channel.most_named]].tolist())
        wanted.update(own.values[own.values < channel.reserved_below].tolist())
    names = dict(zip(sorted(wanted), channel.names(sorted(wanted)), strict=True))
    return {group: _values(own, names) for group, own in series.items()}


def _values(counted: Numbers, names: Mapping[int, Name]) -> Values:
    shares = dict.fromkeys(names.values(), 0.0)
    for number, share in zip(counted.values.tolist(), (counted.weights / counted.weights.sum()).tolist(), strict=True):
        if number in names:
            shares[names[number]] += share
    return Values(shares, counted.rows)


def _objects(rows: Rows, channel: Channel, draw: Draw) -> Reading | None:
    """Structs, lists and bytes have no distribution to show."""
    array, count = rows.values[channel.column.name], len(draw.weights)
    if pa.types.is_integer(array.type) or pa.types.is_decimal(array.type):
        values = to_numpy(array.cast(pa.float64(), safe=False).fill_null(np.nan))
        return Numbers.of(values, draw.weights, count)
    if array.type not in (pa.string(), pa.large_string(), pa.bool_()):
        return None
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    counted = Numbers.of(to_numpy(encoded.indices), draw.weights, count)
    top = counted.values[np.argsort(-counted.weights, kind="stable")[:_MOST_OBJECTS]].tolist()
    texts = (encoded.dictionary[number].as_py() for number in top)
    names = [Name(MISSING, reserved=True) if text is None else Name(str(text)) for text in texts]
    return _values(counted, dict(zip(top, names, strict=True)))
