"""A fast stable argsort of sort words."""

import numpy as np

from etl.compiled import read_only
from etl.shuffle.keys import groups_of

# NumPy sorts fewer words in less time than a kernel takes to load.
_MANY_WORDS = 1 << 14


def stable_order(words: np.ndarray) -> np.ndarray:
    if len(words) < _MANY_WORDS:
        return np.argsort(words, kind="stable")
    groups = groups_of(words).astype(np.uint16)
    if groups.min() == groups.max():
        from etl.shuffle.kernels import order_of_spread

        # Keys are hashes, so within a group they are spread evenly, unless many rows share one.
        order = order_of_spread(read_only(words))
        return order if len(order) else np.argsort(words, kind="stable")
    order = np.argsort(groups, kind="stable")
    for indices in np.split(order, 1 + np.flatnonzero(np.diff(groups[order]))):
        indices[:] = indices[stable_order(words[indices])]
    return order
