"""An index of the n-grams of test items, and the search for them in other texts.

An item of at least `ngram` words is found by any run of so many. A shorter one is found as a whole, anywhere in a
text. One of under `min_words`, such as `yes`, would be found in most texts, so it matches only a text that is no more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.compiled import kernel, read_only
from etl.curation.words import Words
from etl.storage.arrays import to_arrow, to_numpy

# Raised when a release would match other rows, which rebuilds them.
VERSION = 1
NO_MATCH = np.iinfo(np.int32).max
# The memory that an entry takes while the index is sorted.
BUILDING_BYTES = 40
_FACTOR = 0x9E3779B97F4A7C15
# The first words of each short item are an entry too, with this added, so that few places are tried at each length.
_OPENING = 0x5851F42D4C957F2D


class Lengths(NamedTuple):
    ngram: int
    min_words: int


def entries_of(items: Words, lengths: Lengths) -> np.ndarray:
    """The distinct keys by which these items are found."""
    keys = np.empty(len(items.hashes) + len(items.offsets), np.uint64)
    return np.unique(keys[: _entries(read_only(items.hashes), read_only(items.offsets), *lengths, keys)])


class NgramIndex:
    """Sorted keys, each with the number of the first benchmark that has it."""

    def __init__(self, table: pa.RecordBatch) -> None:
        self.table, self._keys, self._owners = table, to_numpy(table["key"]), to_numpy(table["benchmark"])
        # A bit for each prefix of a key. Few are set, so most n-grams need no search.
        self._shift = 64 - max(16, (16 * len(self._keys)).bit_length())
        self._bits = np.zeros(1 << 61 - self._shift, np.uint8)
        _set_bits(self._keys, self._shift, self._bits)

    @staticmethod
    def table_of(entries: Sequence[tuple[int, np.ndarray]]) -> pa.RecordBatch:
        """From benchmarks' numbers, in rising order, each with some of its keys."""
        keys = np.concatenate([own for _, own in entries])
        owners = np.repeat(np.array([number for number, _ in entries], np.int32), [len(own) for _, own in entries])
        order = np.argsort(keys, kind="stable")
        keys, owners = keys[order], owners[order]
        del order
        first = np.append(True, keys[1:] != keys[:-1])
        return pa.RecordBatch.from_arrays([to_arrow(keys[first]), to_arrow(owners[first])], ["key", "benchmark"])

    @property
    def size_bytes(self) -> int:
        return self._keys.nbytes + self._owners.nbytes + self._bits.nbytes

    def search(self, texts: Words, lengths: Lengths) -> np.ndarray:
        """For each text, the lowest number of a benchmark that it matches, or NO_MATCH."""
        found = np.full(len(texts.offsets) - 1, NO_MATCH, np.int32)
        words = read_only(texts.hashes), read_only(texts.offsets)
        _search(*words, *lengths, self._keys, self._owners, self._bits, self._shift, found)
        return found


@kernel
def _entries(words: np.ndarray, offsets: np.ndarray, ngram: int, min_words: int, keys: np.ndarray) -> int:
    count = 0
    for item in range(len(offsets) - 1):
        size = min(ngram, offsets[item + 1] - offsets[item])
        for start in range(offsets[item], offsets[item + 1] - max(size, 1) + 1):
            key = np.uint64(0)
            for length in range(1, size + 1):
                key = key * np.uint64(_FACTOR) + words[start + length - 1]
                if length == min_words and size < ngram:
                    keys[count], count = key + np.uint64(_OPENING), count + 1
            keys[count], count = key, count + 1
    return count


@kernel
def _set_bits(keys: np.ndarray, shift: int, bits: np.ndarray) -> None:
    for key in keys:
        place = np.int64(key >> np.uint64(shift))
        bits[place >> 3] |= 1 << (place & 7)


@kernel
def _search(
    words: np.ndarray,
    offsets: np.ndarray,
    ngram: int,
    min_words: int,
    keys: np.ndarray,
    owners: np.ndarray,
    bits: np.ndarray,
    shift: int,
    found: np.ndarray,
) -> None:
    def owner(key: np.uint64) -> int:
        place, low, size = key >> np.uint64(shift), 0, len(keys)
        if not bits[place >> np.uint64(3)] >> (place & np.uint64(7)) & np.uint64(1):
            return NO_MATCH
        while size > 1:
            low += size // 2 * (keys[low + size // 2] <= key)
            size -= size // 2
        return owners[low] if keys[low] == key else NO_MATCH

    factor, long_factor, short_factor = np.uint64(_FACTOR), np.uint64(1), np.uint64(1)
    for length in range(ngram):
        long_factor *= factor
        short_factor *= factor if length < min_words else np.uint64(1)
    for row in range(len(found)):
        first, stop, best = offsets[row], offsets[row + 1], NO_MATCH
        # The keys of the last `ngram` words, and of the last `min_words`.
        long = short = np.uint64(0)
        for at in range(first, stop):
            long = (
                long * factor + words[at] - (words[at - ngram] * long_factor if at - first >= ngram else np.uint64(0))
            )
            short = short * factor + words[at]
            short -= words[at - min_words] * short_factor if at - first >= min_words else np.uint64(0)
            if at - first + 1 >= ngram or (at == stop - 1 and stop - first < min_words):
                best = min(best, owner(long))
            if at - first + 1 >= min_words and owner(short + np.uint64(_OPENING)) < best:
                key = short
                for later in range(at + 1, min(stop, at + ngram - min_words) + 1):
                    best = min(best, owner(key))
                    key = key * factor + words[min(later, stop - 1)]
        found[row] = best
