"""Exact sums of many windows of floats, in linear time.

A difference of running float totals would let the rows before a window change its last bits, and one huge value
would spoil all later windows. So each number is cut into integer digits at fixed binary places, whose running totals
are exact. A sum then depends only on the values in its window: not on their order, nor on how the work was divided.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_BITS = 30
_MASK = (1 << _BITS) - 1


class Sums(NamedTuple):
    """Each sum is `high + low`, to about 100 bits."""

    high: np.ndarray
    low: np.ndarray


def window_sums(parts: Sequence[np.ndarray], lo: np.ndarray, hi: np.ndarray, shared: np.ndarray) -> Sums:
    """For each window, the sum of `part[lo:hi]` over all parts, and of all `shared`. No number may be NaN."""
    totals: dict[int, np.ndarray] = {}
    infinite = np.zeros(len(lo))
    ranges: list[tuple[np.ndarray, np.ndarray, np.ndarray | int]] = [(part, lo, hi) for part in parts]
    with np.errstate(all="ignore"):
        for numbers, start, stop in [*ranges, (shared, np.zeros_like(lo), len(shared))] if len(shared) else ranges:
            if not np.isfinite(numbers).all():
                for limit in (np.inf, -np.inf):
                    infinite += np.where(range_totals(numbers == limit, start, stop) > 0, limit, 0)
            for place, digits in _digits(numbers):
                totals[place] = totals.get(place, 0) + range_totals(digits, start, stop)
        high, low = _as_floats(totals, len(lo))
        return Sums(np.where(infinite == 0, high, infinite), np.where(np.isfinite(high) & (infinite == 0), low, 0))


def condensed(numbers: np.ndarray) -> np.ndarray:
    """A few floats that have exactly the sum of `numbers`."""
    totals = [(place, int(digits.sum())) for place, digits in _digits(numbers)]
    halves = [(total >> _BITS, _BITS * (place + 1)) for place, total in totals]
    halves += [(total & _MASK, _BITS * place) for place, total in totals]
    with np.errstate(over="ignore"):
        terms = [np.ldexp(float(digit), exponent) for digit, exponent in halves if digit]
    return np.concatenate([terms, np.unique(numbers[np.isinf(numbers)])])


def exact_product(first: np.ndarray, second: np.ndarray) -> Sums:
    """Dekker's product: the rounded result, and what the rounding lost."""
    with np.errstate(all="ignore"):
        (a, b), (c, d), product = _halves(first), _halves(second), first * second
        lost = ((a * c - product) + a * d + b * c) + b * d
    return Sums(product, np.where(np.isfinite(lost), lost, 0))


def range_totals(integers: np.ndarray, lo: np.ndarray, hi: np.ndarray | int) -> np.ndarray:
    running = running_totals(integers)
    return running[hi] - running[lo]


def running_totals(integers: np.ndarray) -> np.ndarray:
    """Entry n is the sum of the first n values."""
    running = np.zeros(len(integers) + 1, np.int64)
    np.cumsum(integers, out=running[1:])
    return running


def _halves(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = numbers * (2.0**27 + 1)
    high = scaled - (scaled - numbers)
    return high, numbers - high


def _digits(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The places at which any finite number has a digit, each with all numbers' digits there."""
    rest = np.where(np.isfinite(numbers), numbers, 0)
    while largest := max(rest.max(initial=0), -rest.min(initial=0)):
        place = (int(np.frexp(largest)[1]) - 1) // _BITS
        digits = np.trunc(_times_place(rest, -place))
        rest -= _times_place(digits, place)
        yield place, digits.astype(np.int64)


def _times_place(numbers: np.ndarray, place: int) -> np.ndarray:
    exponent = _BITS * place
    return numbers * 2.0**exponent if abs(exponent) < 1000 else np.ldexp(numbers.astype(np.float64), exponent)


def _as_floats(totals: dict[int, np.ndarray], count: int) -> Sums:
    high, low = np.zeros(count), np.zeros(count)
    if not totals:
        return Sums(high, low)
    places = range(min(totals), max(totals) + 2)
    carry = np.zeros(count, np.int64)
    for place in places:
        carry = (carry + totals.get(place, 0)) >> _BITS
    # A total has only one form as a sign and digits from 0 to _MASK, whichever places its terms had.
    signs, carry, digits = np.where(carry < 0, -1, 1), np.zeros(count, np.int64), []
    for place in places:
        carry = carry + signs * totals.get(place, 0)
        digits.append(carry if place == places[-1] else carry & _MASK)
        carry = carry >> _BITS
    for place, digit in zip(reversed(places), reversed(digits), strict=True):
        term = _times_place(digit, place)
        added = high + term
        high, low = added, low + (term - (added - high))
    return Sums(signs * high + 0.0, signs * low + 0.0)
