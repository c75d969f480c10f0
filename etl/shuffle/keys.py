"""A row's key and place in the output. Stored datasets depend on these functions, so they must never change.

Rows are written in the order of a 64-bit sort word: their group (split and bucket) in the top 16 bits, then the top 48
bits of their key. Equal words keep the order of the source.
"""

import numpy as np
import xxhash

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BUCKET_BITS, KEY_BITS = 10, 48


def mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def salt(text: str, seed: int) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"), seed))


def derived_keys(parents: np.ndarray | np.uint64, numbers: np.ndarray) -> np.ndarray:
    """A key for each numbered child of a parent key, such as the rows of a file or the parts of a split record."""
    return mix(parents + (numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN)


def order_words(splits: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return splits.astype(np.uint64) << np.uint64(_BUCKET_BITS + KEY_BITS) | keys >> np.uint64(64 - KEY_BITS)


def with_buckets(words: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return words | buckets.astype(np.uint64) << np.uint64(KEY_BITS)


def groups_of(words: np.ndarray) -> np.ndarray:
    return (words >> np.uint64(KEY_BITS)).astype(np.int64)


def split_and_bucket(group: int) -> tuple[int, int]:
    return divmod(group, 1 << _BUCKET_BITS)


def draws(hashes: np.ndarray, purpose: np.uint64) -> np.ndarray:
    """A uniform number in [0, 1) for each key or hash. Draws with different `purpose` salts are independent."""
    return (mix(hashes ^ purpose) >> np.uint64(11)) * 2.0**-53
