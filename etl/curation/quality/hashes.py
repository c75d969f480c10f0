"""A set of hashes, for finding stop words, and the repeated lines and n-grams of one document."""

import numpy as np

from etl.compiled import compile_borrowing, compile_inline

FACTOR = np.uint64(0x9E3779B97F4A7C15)
# Beyond a million distinct items in one document, some repeats go unseen.
_MOST_SLOTS, _MOST_PROBES = 1 << 21, 64


def empty_table() -> np.ndarray:
    """A table of the largest size. Pages that are not written take no memory."""
    return np.empty(_MOST_SLOTS, np.uint64)


@compile_borrowing
def cleared(table: np.ndarray, items: int) -> int:
    """Empty enough of the table for so many items, and return the number of slots."""
    size = 16
    while size < min(4 * items, len(table)):
        size *= 2
    for slot in range(size):
        table[slot] = 0
    return size


@compile_inline
def find(table: np.ndarray, size: int, key: np.uint64) -> tuple[np.uint64, np.uint64]:
    """The slot for a key, and what it holds if the key is there. No choice of keys makes this slow."""
    key = (key ^ key >> np.uint64(29)) * FACTOR | np.uint64(1)
    slot = key >> np.uint64(40) & np.uint64(size - 1)
    for _ in range(_MOST_PROBES):
        if table[slot] == key or table[slot] == 0:
            break
        slot = slot + np.uint64(1) & np.uint64(size - 1)
    return slot, key


@compile_inline
def enter(table: np.ndarray, size: int, key: np.uint64) -> tuple[np.uint64, bool]:
    """Put a key in the table. Returns its slot, and whether it was there."""
    slot, entry = find(table, size, key)
    seen, table[slot] = table[slot] == entry, entry
    return slot, seen


@compile_inline
def hash_of(points: np.ndarray, start: int, stop: int) -> np.uint64:
    key = np.uint64(1)
    for at in range(np.uint64(start), np.uint64(stop)):
        key = ((key << np.uint64(23) | key >> np.uint64(41)) ^ np.uint64(points[at])) * FACTOR
    return key
