"""The aggregate functions, each computed for many windows `values[lo:hi]` at once, in near linear time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.joins.sums import condensed, exact_product, running_totals, window_sums
from etl.parsing.floats import widen_floats
from etl.parsing.typed import is_number
from etl.storage.arrays import as_lists, safe_to_take, to_arrow, to_numpy, with_validity
from etl.vocabulary.values import canonical, canonical_type, composed

SUMS = ("sum", "avg", "stddev")
# These keep missing values, so that several columns of one history stay aligned.
_BY_POSITION = ("first", "last", "list")
_NONE = np.zeros(0)


class Summary(NamedTuple):
    """Stands in for consecutive values that lie wholly within every window."""

    taken: int
    """How many of them the function takes."""
    values: pa.Array
    """As few values as give the same result."""
    squares: np.ndarray = _NONE
    """For `stddev`: numbers that add up to the sum of their squares."""


def result_type(function: str, kind: pa.DataType) -> pa.DataType:
    """The type that `function` gives. Raises ValueError, naming what it needs, if it cannot take this type."""
    if function in SUMS:
        if not (is_number(kind) or kind in (pa.bool_(), pa.null())):
            raise ValueError("numbers")
        return pa.float64()
    if function in ("distinct", "min", "max") and canonical_type(kind) is None:
        raise ValueError("single values")
    return pa.int64() if function in ("count", "distinct") else pa.list_(kind) if function == "list" else kind


def aggregate(
    function: str, values: pa.Array, lo: np.ndarray, hi: np.ndarray, between: Summary | None = None, at: int = 0
) -> pa.Array:
    """The function of each window. No window may lie strictly within another, which holds for windows of time.

    With `between`, every window also holds the values that it stands for, whose place is before `values[at]`.
    """
    if function not in _BY_POSITION:
        first = int(lo.min(initial=len(values)))
        values, present = _present(function, values[first : max(first, int(hi.max(initial=0)))])
        lo, hi, at = lo - first, hi - first, at - first
        if present is not None:
            places = running_totals(present)
            lo, hi, at = places[lo], places[hi], int(places[at]) if between else 0
    counts = hi - lo + (between.taken if between else 0)
    if function == "count":
        return to_arrow(counts)
    if function in SUMS:
        return _moment(function, to_numpy(values), lo, hi, counts, between)
    if between:
        values, hi = pa.concat_arrays([values[:at], between.values, values[at:]]), hi + len(between.values)
    if function == "list":
        sizes = hi - lo
        return as_lists(take(values, np.repeat(hi - np.cumsum(sizes), sizes) + np.arange(sizes.sum())), sizes)
    if function == "distinct":
        return to_arrow(_distinct_counts(values, lo, hi))
    if function in ("min", "max"):
        return _extremes(function, values, lo, hi)
    return take(values, lo if function == "first" else hi - 1, hi > lo)


def summarize(function: str, values: pa.Array) -> Summary:
    if function not in _BY_POSITION:
        values = _present(function, values)[0]
    squares = np.concatenate(exact_product(*[to_numpy(values)] * 2)) if function == "stddev" else _NONE
    return merged(function, [Summary(len(values), values, squares)])


def merged(function: str, parts: Sequence[Summary]) -> Summary:
    """The summary of consecutive parts."""
    count, values = sum(part.taken for part in parts), pa.concat_arrays([part.values for part in parts])
    if function in SUMS:
        squares = condensed(np.concatenate([part.squares for part in parts]))
        return Summary(count, to_arrow(condensed(to_numpy(values))), squares)
    if function == "count":
        values = take(values, np.zeros(0, np.int64))
    elif function == "distinct":
        values = pc.unique(values)
    elif function != "list" and len(values):
        values = aggregate(function, values, np.array([0]), np.array([len(values)]))
    return Summary(count, values)


def take(values: pa.Array, indices: np.ndarray, present: np.ndarray | None = None) -> pa.Array:
    """The values at `indices`, and null where not `present`."""
    picks = to_arrow(indices) if present is None else with_validity(to_arrow(indices), present)
    return safe_to_take(values).take(picks)


def _present(function: str, values: pa.Array) -> tuple[pa.Array, np.ndarray | None]:
    """The values that are not missing, as the function compares them, and which they are unless that is all."""
    if function in SUMS:
        values = widen_floats(values) if pa.types.is_decimal(values.type) else values.cast(pa.float64(), safe=False)
    elif function == "distinct":
        values = composed(canonical(values))
    missing = pc.is_null(values, nan_is_null=True)
    if not missing.true_count:
        return values, None
    return safe_to_take(values).filter(pc.invert(missing)), ~to_numpy(missing)


def _moment(
    function: str, numbers: np.ndarray, lo: np.ndarray, hi: np.ndarray, counts: np.ndarray, between: Summary | None
) -> pa.Array:
    total, n = window_sums([numbers], lo, hi, to_numpy(between.values) if between else _NONE), counts.astype(np.float64)
    with np.errstate(all="ignore"):
        if function == "stddev":
            squares = window_sums(exact_product(numbers, numbers), lo, hi, between.squares if between else _NONE)
            first, second = exact_product(n, squares.high), exact_product(total.high, total.high)
            small = (first.low - second.low) + (n * squares.low - 2 * total.high * total.low)
            spread = (first.high - second.high) + small
            # What lies below the precision of the terms is rounding, and equal values must give exactly 0.
            result = np.sqrt(np.where(spread <= first.high * 2.0**-100, 0, spread) / (n * (n - 1)))
        else:
            result = (total.high + total.low) / (n if function == "avg" else 1)
    present = (counts > (function == "stddev")) & ~np.isnan(result)
    return with_validity(to_arrow(np.where(present, result, 0)), present)


def _extremes(function: str, values: pa.Array, lo: np.ndarray, hi: np.ndarray) -> pa.Array:
    """Each window is covered by two ranges whose length is a power of two, and those double from round to round."""
    kind, pick = values.type, np.minimum if function == "min" else np.maximum
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_timestamp(kind):
        order, best = None, to_numpy(values)
    else:
        order = to_numpy(pc.sort_indices(values)).astype(np.int64)
        best = np.empty_like(order)
        best[order] = np.arange(len(order))
    rounds, result = np.frexp(hi - lo)[1] - 1, np.zeros(len(lo), best.dtype)
    for number in range(rounds.max(initial=-1) + 1):
        best = pick(best[: -(1 << number - 1)], best[1 << number - 1 :]) if number else best
        chosen = np.flatnonzero(rounds == number)
        result[chosen] = pick(best[lo[chosen]], best[hi[chosen] - (1 << number)])
    if order is not None:
        return take(values.take(to_arrow(order)), result, hi > lo)
    # Adding zero turns -0.0 into 0.0, so it does not matter which of the two was met first.
    return with_validity(to_arrow(result + result.dtype.type(0)), hi > lo).view(kind)


def _distinct_counts(values: pa.Array, lo: np.ndarray, hi: np.ndarray) -> np.ndarray:
    """A value counts in the windows that hold it and not its previous occurrence. In order, those are consecutive."""
    codes = to_numpy(pc.dictionary_encode(values).indices)
    by_code, previous, places = np.argsort(codes, kind="stable"), np.full(len(codes), -1), np.arange(len(codes))
    repeats = codes[by_code[1:]] == codes[by_code[:-1]]
    previous[by_code[1:][repeats]] = by_code[:-1][repeats]
    filled = np.flatnonzero(hi > lo)
    windows = filled[np.lexsort((hi[filled], lo[filled]))]
    starts, stops = lo[windows], hi[windows]
    first = np.maximum(starts.searchsorted(previous, "right"), stops.searchsorted(places, "right"))
    end = starts.searchsorted(places, "right")
    begun, ended = (np.bincount(edge[first < end], minlength=len(windows) + 1) for edge in (first, end))
    counts = np.zeros(len(lo), np.int64)
    counts[windows] = np.cumsum(begun - ended)[:-1]
    return counts
