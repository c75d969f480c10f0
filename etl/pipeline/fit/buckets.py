"""Length buckets whose edges give the least padding."""

from collections.abc import Mapping

import numpy as np

from etl.compiled import kernel
from etl.features.base import Summary
from etl.pipeline.prepare.summaries import LENGTHS, PAIRS, histogram
from etl.spec.bucket import Bucket
from etl.storage.buckets import Buckets


def fit_buckets(wanted: Bucket, summaries: Mapping[str, Summary]) -> Buckets:
    def edges_of(histogram: Summary, most: int) -> tuple[int, ...]:
        return tuple(best_edges(histogram["length"], histogram["count"], most))

    if len(wanted.names) == 1:
        return Buckets(column=wanted.feature, edges=edges_of(summaries[LENGTHS], wanted.counts[0]))
    (first, second), counts = np.divmod(summaries[PAIRS]["length"], 1 << 32), summaries[PAIRS]["count"]
    edges = edges_of(histogram(first, counts), wanted.counts[0])
    ranges = np.split(np.arange(len(first)), np.searchsorted(first, edges, "right"))
    within = tuple(edges_of(histogram(second[rows], counts[rows]), wanted.counts[1]) for rows in ranges)
    return Buckets(column=wanted.feature, edges=edges, second_column=wanted.names[1], second_edges=within)


def best_edges(lengths: np.ndarray, counts: np.ndarray, buckets: int) -> list[int]:
    """The longest length in each bucket but the last, for the least padding. `lengths` are distinct and ascending."""
    buckets = min(buckets, len(lengths))
    if buckets < 2:
        return []
    before = np.concatenate([[0], np.cumsum(counts)])
    lengths = lengths.astype(np.int64)
    cost = np.concatenate([[0], lengths * before[1:]])
    choices = np.zeros((buckets, len(lengths) + 1), np.int32)
    for made in range(1, buckets):
        cost = _add_bucket(lengths, before, cost, made, choices[made])
    # From the last bucket back: how many distinct lengths lie before each.
    cuts = [len(lengths)]
    for made in range(buckets - 1, 0, -1):
        cuts.append(choices[made, cuts[-1]])
    return [int(lengths[cut - 1]) for cut in reversed(cuts[1:])]


@kernel
def _add_bucket(lengths: np.ndarray, before: np.ndarray, cost: np.ndarray, made: int, choice: np.ndarray) -> np.ndarray:
    """`cost[n]` is the least padded size of the first n lengths in `made` buckets. Returns that for one more.

    The best start of the new bucket never falls as n grows, so solving the middle n halves the search on each side.
    """
    best = np.zeros_like(cost)
    todo = [(made + 1, len(lengths), made, len(lengths) - 1)]
    while todo:
        low, high, earliest, latest = todo.pop()
        if low <= high:
            n, chosen = (low + high) // 2, earliest
            for start in range(earliest, min(latest, n - 1) + 1):
                size = cost[start] + lengths[n - 1] * (before[n] - before[start])
                if start == earliest or size < best[n]:
                    best[n], chosen = size, start
            choice[n] = chosen
            todo.append((low, n - 1, earliest, chosen))
            todo.append((n + 1, high, chosen, latest))
    return best
