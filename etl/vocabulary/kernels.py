"""Compiled loops of the value table.

A value is known by its length and one 64-bit word. Up to 8 bytes, the word is the value itself. A longer value's
word is a hash, and a match is confirmed on the bytes, so two different values never share an id.
"""

import numpy as np

from etl.compiled import compile_now
from etl.intrinsics import load_word, prefetch, store_word

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_ONE = np.uint64(1)
# How many values ahead a slot is fetched, to overlap the cache misses of a large table.
_AHEAD, _ROWS_AHEAD = 48, 4
# A table of so few ids stays in the cache, and fetching ahead would only cost time.
_CACHED_IDS = 1 << 13


@compile_now
def mix(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@compile_now
def digest(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's word and hash. Splits by a column depend on this hash, so it must never change."""
    words = np.empty(len(offsets) - 1, np.uint64)
    hashes = np.empty(len(words), np.uint64)
    for i in range(len(words)):
        start, end = np.int64(offsets[i]), np.int64(offsets[i + 1])
        word = np.uint64(0)
        if end - start > 8:
            for at in range(start, end - 8, 8):
                word = mix(word + load_word(data, at) + _GOLDEN)
            word += load_word(data, end - 8)
        elif end > start and start + 8 <= len(data):
            word = load_word(data, start) & (~np.uint64(0) >> np.uint64(64 - 8 * (end - start)))
        else:
            for at in range(start, end):
                word |= np.uint64(data[at]) << np.uint64(8 * (at - start))
        words[i] = word
        hashes[i] = mix(word + np.uint64(end - start) * _GOLDEN)
    return words, hashes


@compile_now
def number(
    data: np.ndarray,
    offsets: np.ndarray,
    present: np.ndarray,
    words: np.ndarray,
    hashes: np.ndarray,
    slots: np.ndarray,
    heap: np.ndarray,
    ends: np.ndarray,
    size: int,
    insert: bool,
    first: int,
    ids: np.ndarray,
) -> tuple[int, int]:
    """Give ids to the values from `first` on: 0 for a null, and -1 for a new value unless `insert`.

    A slot is two words: the value's word, then its length and id. Value n is `heap[ends[n - 1]:ends[n]]`.
    Returns where it stopped, which is early if `ends` or `heap` is full, and the new number of values.
    """
    mask = np.uint64(len(slots) - 2)
    for i in range(max(first, 0), len(words)):
        prefetch(slots, hashes[np.uint64(min(i + _AHEAD, len(words) - 1))] & mask)
        if not present[i]:
            ids[i] = 0
            continue
        start = np.int64(offsets[i])
        length = offsets[i + 1] - start
        at = hashes[i] & mask
        tag = slots[at + _ONE]
        while tag != 0:
            if slots[at] == words[i] and tag >> _HALF == np.uint64(length):
                if length <= 8:
                    break
                # The words are equal, so the last eight bytes are if those before them are.
                stored, differs = np.int64(ends[(tag & _LOW) - _ONE]), np.uint64(0)
                for k in range(0, length - 8, 8):
                    differs |= load_word(heap, stored + k) ^ load_word(data, start + k)
                if differs == 0:
                    break
            at = (at + np.uint64(2)) & mask
            tag = slots[at + _ONE]
        if tag != 0:
            ids[i] = tag & _LOW
        elif not insert:
            ids[i] = -1
        else:
            end = np.int64(ends[np.uint64(size)])
            if size + 1 == len(ends) or end + length > len(heap):
                return i, size
            if length <= 8 and end + 8 <= len(heap):
                store_word(heap, end, words[i])
            else:
                for k in range(length):
                    heap[np.uint64(end + k)] = data[np.uint64(start + k)]
            size += 1
            ends[np.uint64(size)] = end + length
            slots[at] = words[i]
            slots[at + _ONE] = np.uint64(length) << _HALF | np.uint64(size)
            ids[i] = size
    return len(words), size


@compile_now
def find_one(value: bytes, slots: np.ndarray, heap: np.ndarray, ends: np.ndarray, size: int) -> int:
    data, offsets, ids = np.frombuffer(value, np.uint8), np.array([0, len(value)], np.int32), np.empty(1, np.int32)
    words, hashes = digest(data, offsets)
    number(data, offsets, np.ones(1, np.bool_), words, hashes, slots, heap, ends, size, False, 0, ids)
    return ids[0]


@compile_now
def add_counts(ids: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(ids)):
        if len(counts) > 4 * _CACHED_IDS:
            prefetch(counts, np.uint64(ids[np.uint64(min(i + _AHEAD, len(ids) - 1))]))
        counts[np.uint32(ids[i])] += weights[i]


@compile_now
def translate(ids: np.ndarray, starts: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Look column j of `ids` up in the map that begins at `starts[j]`."""
    result, large, count = np.empty_like(ids), np.empty(len(starts), np.uint64), 0
    for j in range(len(starts)):
        if len(ids) and ids[:_AHEAD, j].max() > _CACHED_IDS:
            large[count], count = j, count + 1
    rows_ahead = max(_ROWS_AHEAD, _AHEAD // max(count, 1))
    for i in range(len(ids)):
        ahead = np.uint64(min(i + rows_ahead, len(ids) - 1))
        for k in range(count):
            prefetch(maps, np.uint64(starts[large[k]] + ids[ahead, large[k]]))
        for j in range(len(starts)):
            result[i, j] = maps[np.uint64(starts[j] + ids[i, j])]
    return result


@compile_now
def rehash(old: np.ndarray, slots: np.ndarray) -> None:
    mask = np.uint64(len(slots) - 2)
    for i in range(0, len(old), 2):
        if old[i + 1] != 0:
            at = mix(old[i] + (old[i + 1] >> _HALF) * _GOLDEN) & mask
            while slots[at + _ONE] != 0:
                at = (at + np.uint64(2)) & mask
            slots[at] = old[i]
            slots[at + _ONE] = old[i + 1]
