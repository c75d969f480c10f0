"""Readings of one channel, side by side: a histogram or the commonest values, and how far each is from the first."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil, floor, log10

import numpy as np

from etl.report.columns.channels import UNKNOWN, Channel, Name
from etl.report.columns.readings import Numbers, Reading, Values
from etl.report.figures import shortened
from etl.storage.records import Record

_MOST_BINS = 40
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


class Head(Record):
    value: str
    reserved: bool
    shares: dict[str, float]
    training_count: int | None
    """From the vocabulary, and exact."""


class Distance(Record):
    moved: float
    """The share of the rows that would have to change their bin or value for the two to agree."""
    notable: bool
    """Whether that is a tenth or more, and three times what chance gives with so few rows."""


class Distribution(Record):
    """Its mappings are by split, or in `drift` by version."""

    feature: str
    name: str
    unit: str
    histogram: Histogram | None = None
    heads: tuple[Head, ...] = ()
    others: dict[str, float] = {}  # noqa: RUF012  (pydantic copies defaults)
    unknown: dict[str, float] = {}  # noqa: RUF012
    ids: int | None = None
    source: str | None = None
    """The source's column, if it comes from just one."""
    missing: float | None = None
    """The share of all kept records without a value in the source column. It is exact."""
    is_text: bool = False
    distances: dict[str, Distance]
    """From the first group."""


def distribution(channel: Channel, readings: Mapping[str, Reading], missing: float | None = None) -> Distribution:
    """`readings` are all of one kind."""
    numbers = {name: own for name, own in readings.items() if isinstance(own, Numbers)}
    values = {name: own for name, own in readings.items() if isinstance(own, Values)}
    plain = Distribution(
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
        return plain.model_copy(update={"histogram": histogram(numbers, even=channel.unit == "time")})
    heads = _heads(channel, values)
    others = {name: max(0.0, round(1 - sum(head.shares[name] for head in heads), 9)) for name in values}
    unknown = {name: own.shares.get(Name(UNKNOWN, reserved=True), 0.0) for name, own in values.items()}
    has_unknown = channel.reserved_below > 2
    return plain.model_copy(
        update={
            "heads": heads,
            "others": others if any(others.values()) else {},
            "unknown": unknown if has_unknown else {},
        }
    )


def histogram(
    groups: Mapping[str, Numbers], *, even: bool = False, tail: float = _TAIL, bins: int = _MOST_BINS
) -> Histogram:
    """With `even`, the bins are equally wide however long the tail."""
    first = next(iter(groups.values()))
    low = min(own.quantile(tail) for own in groups.values())
    high = max(own.quantile(1 - tail) for own in groups.values())
    # All but one, which may be the mean that stands for missing values.
    whole = all(np.count_nonzero(own.values != own.values.round()) <= (len(own.values) > 2) for own in groups.values())
    logarithmic = not even and low >= 0 and first.quantile(0.75) - low < (high - low) / 8 and high > whole * _MOST_BINS
    least = min(own.values[own.values > 0].min(initial=high) for own in groups.values())
    edges = _rising(low, least, high, whole) if logarithmic else _even(low, high, whole, bins)
    return Histogram(
        edges=edges,
        whole=whole and all(b - a == 1 for a, b in pairwise(edges)),
        logarithmic=logarithmic,
        shares={name: _binned(own, edges[1:-1]).tolist() for name, own in groups.items()},
        spreads={
            name: Spread(
                min=own.values[0],
                median=own.quantile(0.5),
                mean=np.average(own.values, weights=own.weights),
                max=own.values[-1],
            )
            for name, own in groups.items()
        },
    )


def _even(low: float, high: float, whole: bool, bins: int) -> list[float]:
    """Multiples of 1, 2, 2.5 or 5 times a power of ten."""
    least = max((high - low) / (bins - 1), max(abs(low), abs(high)) * 1e-9, float(whole or low == high), 1e-150)
    power = 10.0 ** floor(log10(least))
    step = next(own * power for own in (1, 2, 2.5, 5, 10) if own * power >= least and (own != 2.5 or power >= 10))
    return [float(f"{n * step:.12g}") for n in range(floor(low / step), floor(high / step) + 2)]


def _rising(low: float, least: float, high: float, whole: bool) -> list[float]:
    """`least` is the least value above zero."""
    start = max(low, min(least, high / 10), max(1, high / 1e20) if whole else high / 1e4)
    powers = range(floor(log10(start)), ceil(log10(high)) + 2)
    steps = _LOG_STEPS if len(powers) < 10 else (1,)
    marks = [float(f"{step}e{power}") for power in powers for step in steps]
    marks = [mark for mark in marks if not whole or mark.is_integer()]
    first, last = np.searchsorted(marks, [start, high], "right")
    return [0.0] * (low < marks[max(0, first - 1)]) + marks[max(0, first - 1) : last + 1]


def _binned(numbers: Numbers, inner: Sequence[float]) -> np.ndarray:
    bins = np.searchsorted(inner, numbers.values, "right")
    return np.bincount(bins, numbers.weights, len(inner) + 1) / numbers.weights.sum()


def _heads(channel: Channel, groups: Mapping[str, Values]) -> tuple[Head, ...]:
    # A value's count differs between versions, so they are matched without it.
    shares = {group: _by_text(own) for group, own in groups.items()}
    names = {name[:2]: name for own in groups.values() for name in own.shares}
    present = [key for key in names if any(own.get(key) for own in shares.values())]
    chosen = [key for key in present if not key[1]]
    if not (channel.in_order and len(chosen) <= _SHOWN_IN_ORDER):
        first = next(iter(shares.values()))
        chosen = sorted(chosen, key=lambda key: -max(own.get(key, 0) for own in shares.values()))
        chosen = sorted(
            chosen[: _SHOWN_IN_ORDER if len(chosen) <= _SHOWN_IN_ORDER else _SHOWN], key=lambda key: -first.get(key, 0)
        )
    return tuple(
        Head(
            value=shortened(key[0], 120),
            reserved=key[1],
            shares={group: own.get(key, 0.0) for group, own in shares.items()},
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
            then, now = (_binned(own, _cuts(first, other)) for own in (first, other))
        else:
            assert isinstance(first, Values)
            assert isinstance(other, Values)
            sides = [_by_text(first), _by_text(other)]
            keys = {key for own in sides for key in sorted(own, key=own.__getitem__, reverse=True)[:_COMPARED]}
            listed = [[own.get(key, 0.0) for key in sorted(keys)] for own in sides]
            then, now = (np.array([*own, max(0.0, 1 - sum(own))]) for own in listed)
        both = np.clip((then * first.rows + now * other.rows) / (first.rows + other.rows), 0, 1)
        # The expected distance between two samples of one distribution.
        chance = np.sqrt(both * (1 - both) * (1 / first.rows + 1 / other.rows) / (2 * np.pi)).sum()
        moved = float(np.abs(now - then).sum() / 2)
        distances[name] = Distance(moved=moved, notable=bool(moved >= max(_NOTABLE, _BEYOND_CHANCE * chance)))
    return distances


def _cuts(first: Numbers, other: Numbers) -> list[float]:
    """On either side of ten quantiles of each, so that a value which many rows have is a bin of its own.

    They keep a little off it, since two fits round one raw value to two that differ in their last digits.
    """
    marks = np.unique([own.quantile(level / 20) for own in (first, other) for level in range(1, 20, 2)])
    margin = max(float(marks[-1] - marks[0]) * 1e-5, float(np.spacing(np.abs(marks).max())))
    return sorted({*(marks - margin).tolist(), *(marks + margin).tolist()})
