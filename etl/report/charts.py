"""Lay out a histogram in the coordinates of its SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from etl.report.columns.distribution import Histogram
from etl.report.figures import brief, figure, percent

_MARGIN, _TOP, _AXIS = 14, 14, 18
_CHARACTER = 6.2


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    height: float
    title: str


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    floor: int
    top: str
    """The share at which the vertical axis ends."""
    group: str
    bars: list[Bar]
    """The first `group`, as bars."""
    outlines: dict[str, str]
    """The other groups, each as the points of a line."""
    ticks: list[tuple[float, str]]
    marks: list[float]


def chart(histogram: Histogram, unit: str, width: int, height: int, marks: Sequence[float] = ()) -> Chart:
    """Lay out `histogram` with equally wide bins. `marks` are values at which to draw a vertical line."""
    edges, count, floor = histogram.edges, len(histogram.edges) - 1, height - _AXIS
    step = min((width - 2 * _MARGIN) / count, width / 6)
    xs = [round((width - step * count) / 2 + step * n, 1) for n in range(count + 1)]
    top = max(max(shares) for shares in histogram.shares.values())

    def y(share: float) -> float:
        # A bin that is not empty gets a visible height.
        return round(floor - max(share / top * (floor - _TOP), 0.8 * (share > 0)), 1)

    (_, first), *others = histogram.shares.items()
    bars = [
        Bar(xs[n], y(share), round(step - 1, 1), round(floor - y(share), 1), _title(histogram, unit, n))
        for n, share in enumerate(first)
    ]
    outlines = {
        name: " ".join(f"{a},{y(share)} {b},{y(share)}" for (a, b), share in zip(pairwise(xs), shares, strict=True))
        for name, shares in others
    }
    positions = [x + step / 2 for x in xs[:-1]] if histogram.whole else xs
    # A bucket holds its edge, so where a bin is one length, the line comes after it.
    inside = [mark + histogram.whole for mark in marks if edges[0] <= mark <= edges[-1]]
    lines = np.interp(inside, edges, xs).round(1).tolist()
    ticks = _ticks(histogram, unit, positions, step, width)
    return Chart(width, height, floor, percent(top), next(iter(histogram.shares)), bars, outlines, ticks, lines)


def _ticks(histogram: Histogram, unit: str, positions: list[float], step: float, width: int) -> list[tuple[float, str]]:
    edges = histogram.edges
    labels = [
        figure(edge, unit)[5:16] if unit == "time" and edges[-1] - edges[0] < 5e5 else brief(edge, unit)
        for edge in edges
    ]
    label_width = max(map(len, labels)) * _CHARACTER + 10
    every = next((interval for interval in (1, 2, 5, 10, 20, 50) if interval * step >= label_width), len(edges))
    # Round values are those at a multiple of the ticks' distance.
    shift = 0 if histogram.logarithmic else round(edges[0] / (edges[1] - edges[0]))
    ticks = [(round(x, 1), labels[n]) for n, x in enumerate(positions) if (n + shift) % every == 0]
    return [(x, label) for x, label in ticks if 0 <= x - len(label) * _CHARACTER / 2 <= width - len(label) * _CHARACTER]


def _title(histogram: Histogram, unit: str, n: int) -> str:
    low, high = histogram.edges[n : n + 2]
    if n == 0:
        low = min(low, *(spread.min for spread in histogram.spreads.values()))
    if n == len(histogram.edges) - 2:
        high = max(high, *(spread.max for spread in histogram.spreads.values()))
    span = figure(low, unit) if histogram.whole and high - low == 1 else f"{figure(low, unit)} to {figure(high, unit)}"
    return f"{span}: " + ", ".join(f"{name} {percent(shares[n])}" for name, shares in histogram.shares.items())
