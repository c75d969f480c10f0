"""Putting the words that order rows in order."""

import numpy as np

from etl.compiled import read_only
from etl.shuffle.keys import groups_of

# Fewer words are sorted sooner than a kernel is loaded.
_MANY_WORDS = 1 << 14


def stable_order(words: np.ndarray) -> np.ndarray:
    """A stable argsort."""
    if len(words) < _MANY_WORDS:
        return np.argsort(words, kind="stable")
    groups = groups_of(words).astype(np.uint16)
    if groups.min() == groups.max():
        return _order_in_group(words)
    order = np.argsort(groups, kind="stable")
    for own in np.split(order, 1 + np.flatnonzero(np.diff(groups[order]))):
        own[:] = own[stable_order(words[own])]
    return order


def _order_in_group(words: np.ndarray) -> np.ndarray:
    """Keys are hashes, so they are spread evenly over whatever range of them is at hand."""
    from etl.shuffle.kernels import order_of_spread

    return order if len(order := order_of_spread(read_only(words))) else np.argsort(words, kind="stable")
