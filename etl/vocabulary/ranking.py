"""Choosing the commonest values, and ordering them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.order import stable_order
from etl.vocabulary.values import as_bytes


def most_frequent(values: pa.Array, counts: np.ndarray, size: int) -> tuple[pa.Array, np.ndarray]:
    """Return the `size` most frequent values and their counts, in no order. In a tie, the lower values win."""
    if len(values) <= size or not size:
        return values[:size], counts[:size]
    threshold = np.partition(counts, -size)[-size]
    above, tied = np.flatnonzero(counts > threshold), np.flatnonzero(counts == threshold)
    if (room := size - len(above)) < len(tied):
        tied = tied[to_numpy(pc.partition_nth_indices(values.take(to_arrow(tied)), pivot=room))[:room]]
    picks = np.concatenate([above, tied])
    return values.take(to_arrow(picks)), counts[picks]


def rank_order(values: pa.Array, counts: np.ndarray) -> np.ndarray:
    """The order of falling count, and in a tie of rising value.

    Arrow is slow to compare strings, so it sorts only those that their counts and first eight bytes do not tell apart.
    """
    order, tied = np.arange(len(values)), np.ones(len(values), np.bool_)
    if values.type == pa.string() and len(values):
        heads = _heads(values)
        order = stable_order(heads)
        order = order[stable_order((counts.max() - counts[order]).astype(np.uint64))]
        same = (np.diff(heads[order]) == 0) & (np.diff(counts[order]) == 0)
        tied = np.append(same, False) | np.append(False, same)
    rest = pa.RecordBatch.from_arrays([values, to_arrow(counts)], ["value", "count"]).take(to_arrow(order[tied]))
    order[tied] = order[tied][to_numpy(pc.sort_indices(rest, [("count", "descending"), ("value", "ascending")]))]
    return order


def _heads(values: pa.Array) -> np.ndarray:
    """The first eight bytes of each string, filled up with zeros, as numbers that sort as the bytes do."""
    data, offsets = as_bytes(values)
    words = np.ndarray(len(data) + 1, ">u8", np.append(data, np.zeros(8, np.uint8)), strides=(1,))
    # NumPy gives 0 for a shift by 64.
    unused_bits = (64 - 8 * np.minimum(np.diff(offsets), 8)).astype(np.uint64)
    return words[offsets[:-1]].astype(np.uint64) >> unused_bits << unused_bits
