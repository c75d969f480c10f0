"""Choosing the commonest values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import to_arrow, to_numpy


def most_frequent(values: pa.Array, counts: np.ndarray, size: int) -> tuple[pa.Array, np.ndarray]:
    """So many of the distinct values, with their counts, in no order. Of equally frequent ones, the lower win."""
    if len(values) <= size or not size:
        return values[:size], counts[:size]
    least = np.partition(counts, -size)[-size]
    above, tied = np.flatnonzero(counts > least), np.flatnonzero(counts == least)
    if (room := size - len(above)) < len(tied):
        tied = tied[to_numpy(pc.partition_nth_indices(values.take(to_arrow(tied)), pivot=room))[:room]]
    picks = np.concatenate([above, tied])
    return values.take(to_arrow(picks)), counts[picks]
