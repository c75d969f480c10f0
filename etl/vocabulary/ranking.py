"""Choosing the commonest values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import to_arrow, to_numpy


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
