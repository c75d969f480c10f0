"""Sort 64-bit words stably."""

import numpy as np

_FEW_WORDS = 1 << 9


def stable_order(words: np.ndarray) -> np.ndarray:
    """What `np.argsort(words, kind="stable")` gives, but faster.

    NumPy's plain sort is vectorised. So each row's number goes into the low bits of its word, and the words are sorted.
    """
    if len(words) < _FEW_WORDS:
        return np.argsort(words, kind="stable")
    low, number_bits = words.min(), (len(words) - 1).bit_length()
    dropped_bits = max(0, int(words.max() - low).bit_length() + number_bits - 64)
    packed = words - low
    is_exact = not int(np.bitwise_or.reduce(packed)) % (1 << dropped_bits)
    packed >>= np.uint64(dropped_bits)
    packed <<= np.uint64(number_bits)
    packed |= np.arange(len(words), dtype=np.uint64)
    packed.sort()
    tied = () if is_exact else np.flatnonzero(packed[1:] ^ packed[:-1] < 1 << number_bits)
    packed &= np.uint64((1 << number_bits) - 1)
    order = packed.view(np.int64)
    if len(tied):
        # Words that differ only in the dropped bits are still in the order of their rows.
        among = np.zeros(len(words), np.bool_)
        among[tied] = among[np.add(tied, 1)] = True
        rows = order[among]
        order[among] = rows[np.argsort(words[rows], kind="stable")]
    return order
