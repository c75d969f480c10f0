"""The reader's random numbers. Saved states depend on every bit, so no library's generator is used."""

import numpy as np

_MASK = (1 << 64) - 1
# SplitMix64's constants.
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

# What a key is for, so that no two uses share one.
BLOCKS, SEGMENTS, WINDOW, CUT, STEP, POOL = range(6)


def derive(key: int, *parts: int) -> int:
    """A 64-bit key from another and some integers."""
    for part in parts:
        key = (key + (part + 1) * _GAMMA) & _MASK
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def fraction(key: int) -> float:
    """The key as a number in [0, 1)."""
    return (key >> 11) / (1 << 53)


def fractions(count: int, key: int) -> np.ndarray:
    """`fraction(derive(key, i))` for each i below `count`."""
    return (_draw(count, key) >> np.uint64(11)) / float(1 << 53)


def permutation(count: int, key: int) -> np.ndarray:
    """The numbers below `count`, in the order of `derive(key, i)`."""
    # With i in the low bits no two values tie, so every sorting algorithm agrees, and no slower argsort is needed.
    low = np.uint64((1 << count.bit_length()) - 1)
    values = _draw(count, key)
    values &= ~low
    values |= np.arange(count, dtype=np.uint64)
    values.sort()
    values &= low
    return values.view(np.int64)


def _draw(count: int, key: int) -> np.ndarray:
    values = np.arange(1, count + 1, dtype=np.uint64)
    values *= np.uint64(_GAMMA)
    values += np.uint64(key)
    values ^= values >> np.uint64(30)
    values *= np.uint64(_FIRST)
    values ^= values >> np.uint64(27)
    values *= np.uint64(_SECOND)
    values ^= values >> np.uint64(31)
    return values
