"""Compare a channel across groups of rows: a histogram or the top values, and each distance from the first group."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil, floor, log10

import numpy as np

from etl.report.columns.channels import UNKNOWN, Channel, Name
from etl.report.columns.readings import Numbers, Reading, Values
from etl.report.figures import shortened
from etl.storage.records import Record

_MAX_BINS = 40
# This share at either end is counted in the first or the last bin, so that a few outliers do not set the axis.
_TAIL = 0.005
_LOG_STEPS = (1, 1.5, 2, 3, 5, 7)
_SHOWN, _SHOWN_IN_ORDER = 8, 12
# As in the check `drift`: so many of the commonest values on either side are compared, and the others as one.
_COMPARED = 25
_NOTABLE, _BEYOND_CHANCE = 0.1, 3


class Spread(Record):
    min: float
    median: float
    mean: float
    max: float


class Histogram(Record):
    edges: list[float]
    """Bin i is from `edges[i]` up to `edges[i + 1]`. The first and the last also hold whatever lies beyond."""
    whole: bool
    """Whether each bin is one whole number."""
    logarithmic: bool
    shares: dict[str, list[float]]
    spreads: dict[str, Spread]


class TopValue(Record):
    value: str
    reserved: bool
    shares: dict[str, float]
    training_count: int | None
    """The exact count in the training split, from the vocabulary."""


class Distance(Record):
    moved: float
    """The share of the rows that would have to change their bin or value for the two to agree."""
    notable: bool
    """Whether `moved` is a tenth or more, and three times what chance gives with this many rows."""


class Distribution(Record):
    """The distribution of one channel. The mappings are keyed by split or, in `drift`, by version."""

    feature: str
    name: str
    unit: str
    histogram: Histogram | None = None
    heads: tuple[TopValue, ...] = ()
    others: dict[str, float] = {}  # noqa: RUF012  (pydantic copies defaults)
    unknown: dict[str, float] = {}  # noqa: RUF012
    ids: int | None = None
    source: str | None = None
    """The source's column, if it comes from just one."""
    missing: float | None = None
    """The share of all kept records without a value in the source column. It is exact."""
    is_text: bool = False
    distances: dict[str, Distance]
    """Each group's distance from the first group."""


def distribution(channel: Channel, readings: Mapping[str, Reading], missing: float | None = None) -> Distribution:
    """Compare `readings`, which must be all `Numbers` or all `Values`."""
    numbers = {name: reading for name, reading in readings.items() if isinstance(reading, Numbers)}
    values = {name: reading for name, reading in readings.items() if isinstance(reading, Values)}
    result = Distribution(
        feature=channel.column.feature,
        name=channel.name,
        unit=channel.unit,
        ids=channel.ids,
        source=channel.source,
        missing=missing,
        is_text=channel.is_text,
        distances=_distances(readings),
    )
    if numbers:
        return result.model_copy(update={"histogram": histogram(numbers, even=channel.unit == "time")})
    heads = _top_values(channel, values)
    others = {name: max(0.0, round(1 - sum(head.shares[name] for head in heads), 9)) for name in values}
    unknown = {name: reading.shares.get(Name(UNKNOWN, reserved=True), 0.0) for name, reading in values.items()}
    others = others if any(others.values()) else {}
    unknown = unknown if channel.reserved_below > 2 else {}
    return result.model_copy(update={"heads": heads, "others": others, "unknown": unknown})


def histogram(
    groups: Mapping[str, Numbers], *, even: bool = False, tail: float = _TAIL, bins: int = _MAX_BINS
) -> Histogram:
    """Bin the groups on one axis. With `even`, the bins are equally wide however long the tail."""
    first = next(iter(groups.values()))
    low = min(group.quantile(tail) for group in groups.values())
    high = max(group.quantile(1 - tail) for group in groups.values())
    # One fractional value is allowed, since it may be the mean that replaces missing values.
    arrays = [group.values for group in groups.values()]
    whole = all(np.count_nonzero(values != values.round()) <= (1 if len(values) > 2 else 0) for values in arrays)
    logarithmic = not even and low >= 0 and first.quantile(0.75) - low < (high - low) / 8 and high > whole * _MAX_BINS
    smallest = min(values[values > 0].min(initial=high) for values in arrays)
    edges = _log_edges(low, smallest, high, whole) if logarithmic else _linear_edges(low, high, whole, bins)
    return Histogram(
        edges=edges,
        whole=whole and all(b - a == 1 for a, b in pairwise(edges)),
        logarithmic=logarithmic,
        shares={name: _binned(group, edges[1:-1]).tolist() for name, group in groups.items()},
        spreads={
            name: Spread(
                min=group.values[0],
                median=group.quantile(0.5),
                mean=np.average(group.values, weights=group.weights),
                max=group.values[-1],
            )
            for name, group in groups.items()
        },
    )


def _linear_edges(low: float, high: float, whole: bool, bins: int) -> list[float]:
    """Return equally spaced edges, whose step is 1, 2, 2.5 or 5 times a power of ten."""
    smallest = max((high - low) / (bins - 1), max(abs(low), abs(high)) * 1e-9, float(whole or low == high), 1e-150)
    power = 10.0 ** floor(log10(smallest))
    factors = (1, 2, 2.5, 5, 10) if power >= 10 else (1, 2, 5, 10)
    step = next(factor * power for factor in factors if factor * power >= smallest)
    return [float(f"{n * step:.12g}") for n in range(floor(low / step), floor(high / step) + 2)]


def _log_edges(low: float, smallest: float, high: float, whole: bool) -> list[float]:
    """Return logarithmically spaced edges. `smallest` is the smallest value above zero."""
    start = max(low, min(smallest, high / 10), max(1, high / 1e20) if whole else high / 1e4)
    powers = range(floor(log10(start)), ceil(log10(high)) + 2)
    steps = _LOG_STEPS if len(powers) < 10 else (1,)
    marks = [float(f"{step}e{power}") for power in powers for step in steps]
    marks = [mark for mark in marks if not whole or mark.is_integer()]
    first, last = np.searchsorted(marks, [start, high], "right")
    edges = marks[max(0, first - 1) : last + 1]
    return [0.0, *edges] if low < edges[0] else edges


def _binned(numbers: Numbers, inner: Sequence[float]) -> np.ndarray:
    bins = np.searchsorted(inner, numbers.values, "right")
    return np.bincount(bins, numbers.weights, len(inner) + 1) / numbers.weights.sum()


def _top_values(channel: Channel, groups: Mapping[str, Values]) -> tuple[TopValue, ...]:
    # A value's count differs between versions, so they are matched without it.
    shares = {group: _by_text(reading) for group, reading in groups.items()}
    names = {name[:2]: name for reading in groups.values() for name in reading.shares}
    present = [key for key in names if any(by_value.get(key) for by_value in shares.values())]
    chosen = [key for key in present if not key[1]]
    if not (channel.in_order and len(chosen) <= _SHOWN_IN_ORDER):
        first = next(iter(shares.values()))
        chosen = sorted(chosen, key=lambda key: -max(by_value.get(key, 0) for by_value in shares.values()))
        chosen = chosen if len(chosen) <= _SHOWN_IN_ORDER else chosen[:_SHOWN]
        chosen.sort(key=lambda key: -first.get(key, 0))
    return tuple(
        TopValue(
            value=shortened(key[0], 120),
            reserved=key[1],
            shares={group: by_value.get(key, 0.0) for group, by_value in shares.items()},
            training_count=names[key].training_count,
        )
        for key in [*chosen, *(key for key in present if key[1])]
    )


def _by_text(values: Values) -> dict[tuple[str, bool], float]:
    return {(name.text, name.reserved): share for name, share in values.shares.items()}


def _distances(readings: Mapping[str, Reading]) -> dict[str, Distance]:
    (_, first), *others = readings.items()
    distances = {}
    for name, other in others:
        if isinstance(first, Numbers) and isinstance(other, Numbers):
            expected, actual = (_binned(reading, _comparison_edges(first, other)) for reading in (first, other))
        else:
            assert isinstance(first, Values)
            assert isinstance(other, Values)
            sides = [_by_text(first), _by_text(other)]
            keys = {key for side in sides for key in sorted(side, key=side.__getitem__, reverse=True)[:_COMPARED]}
            listed = [[side.get(key, 0.0) for key in sorted(keys)] for side in sides]
            expected, actual = (np.array([*side, max(0.0, 1 - sum(side))]) for side in listed)
        both = np.clip((expected * first.rows + actual * other.rows) / (first.rows + other.rows), 0, 1)
        # The expected distance between two samples of one distribution.
        chance = np.sqrt(both * (1 - both) * (1 / first.rows + 1 / other.rows) / (2 * np.pi)).sum()
        moved = float(np.abs(actual - expected).sum() / 2)
        distances[name] = Distance(moved=moved, notable=bool(moved >= max(_NOTABLE, _BEYOND_CHANCE * chance)))
    return distances


def _comparison_edges(first: Numbers, other: Numbers) -> list[float]:
    """Return edges on both sides of ten quantiles of each reading, so that a frequent value gets a bin to itself.

    The edges keep a small margin, since two fits round one raw value to results that differ in their last digits.
    """
    marks = np.unique([reading.quantile(level / 20) for reading in (first, other) for level in range(1, 20, 2)])
    margin = max(float(marks[-1] - marks[0]) * 1e-5, float(np.spacing(np.abs(marks).max())))
    return sorted({*(marks - margin).tolist(), *(marks + margin).tolist()})
