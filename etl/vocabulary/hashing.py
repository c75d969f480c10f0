"""MurmurHash3 for hashed ids. The hash is a well-known one, so that a server in any language can compute it."""

import numpy as np
import pyarrow as pa

from etl.compiled import kernel
from etl.storage.arrays import to_numpy
from etl.vocabulary.values import as_bytes, canonical_text


def hash_buckets(values: pa.Array, count: int, seed: int = 0) -> np.ndarray:
    """MurmurHash3 (x86, 32 bits, unsigned) of each value's canonical text in UTF-8, modulo `count`.

    The result for a null is undefined.
    """
    if pa.types.is_dictionary(values.type):
        known = np.append(hash_buckets(values.dictionary, count, seed), np.int32(0))
        return known[to_numpy(values.indices.fill_null(0))]
    return (_murmur3(*as_bytes(canonical_text(values)), seed) % count).astype(np.int32)


@kernel
def _murmur3(data: np.ndarray, offsets: np.ndarray, seed: int) -> np.ndarray:
    low = 0xFFFFFFFF
    hashes = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(hashes)):
        start, end, state = int(offsets[i]), int(offsets[i + 1]), seed
        for at in range(start, end, 4):
            word = 0
            for k in range(min(4, end - at)):
                word |= int(data[at + k]) << 8 * k
            word = word * 0xCC9E2D51 & low
            state ^= ((word << 15 | word >> 17) & low) * 0x1B873593 & low
            if at + 4 <= end:
                state = ((state << 13 | state >> 19) & low) * 5 + 0xE6546B64 & low
        state ^= end - start
        state = (state ^ state >> 16) * 0x85EBCA6B & low
        state = (state ^ state >> 13) * 0xC2B2AE35 & low
        hashes[i] = state ^ state >> 16
    return hashes
