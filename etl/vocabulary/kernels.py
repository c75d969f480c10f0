"""Compiled loops of the value table.

A value is known by its length and one 64-bit word. Up to 8 bytes, the word is the value itself. A longer value's
word is a hash, and a match is confirmed on the bytes, so two different values never share an id.
"""

from typing import Any

import numpy as np

from etl.compiled import compile_borrowing, compile_inline
from etl.intrinsics import copy_from, load_int32, load_word, prefetch, prefetch_address, store_word

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW = np.uint64(0xFFFFFFFF)
_i: Any = np.int64
_HALF = np.uint64(32)
_ONE, _TWO = np.uint64(1), np.uint64(2)
# How many values ahead a slot is fetched, to overlap the cache misses of a large table.
_AHEAD = 32
# Values are hashed and looked up so many at a time, which stay in the nearest cache.
BLOCK = 512
_ROWS_AHEAD = 4


@compile_borrowing
def mix(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@compile_inline
def word_of(data: np.ndarray, start: int, length: int) -> np.uint64:
    word = np.uint64(0)
    if np.uint64(length - 1) < np.uint64(8) and start + 8 <= len(data):
        return load_word(data, start) & (~word >> np.uint64(64 - 8 * length))
    at = start
    if length <= 8:
        while at < start + length:
            word |= np.uint64(data[np.uint64(at)]) << np.uint64(8 * (at - start))
            at += 1
        return word
    while at < start + length - 8:
        word = mix(word + load_word(data, at) + _GOLDEN)
        at += 8
    return word + load_word(data, start + length - 8)


@compile_borrowing
def digest(data: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    """Fill in each value's hash. Splits by a column depend on it, so it must never change."""
    for i in range(len(hashes)):
        length = np.int64(offsets[i + 1] - offsets[i])
        hashes[i] = mix(word_of(data, np.int64(offsets[i]), length) + np.uint64(length) * _GOLDEN)


@compile_inline
def first_slot(word: np.uint64, length: np.uint64, words: int) -> np.uint64:
    """Where the search for a value begins, in a table of so many words. It takes the low half of the value's hash."""
    return (mix(word + length * _GOLDEN) & _LOW) * np.uint64(words >> 1) >> _HALF << _ONE


@compile_borrowing
def number(
    data: np.ndarray,
    offsets: np.ndarray,
    present: np.ndarray,
    slots: np.ndarray,
    heap: np.ndarray,
    ends: np.ndarray,
    size: int,
    insert: bool,
    room: np.ndarray,
    ids: np.ndarray,
) -> tuple[int, int]:
    """Give ids to the values: 0 for a null, and -1 for a new value unless `insert`.

    A slot is two words: the value's word, then its length and id. Value n is `heap[ends[n - 1]:ends[n]]`. `room` is 3
    by `BLOCK` words. Returns where it stopped, which is early if `ends` or `heap` is full, and the table's new size.
    """
    for first in range(0, len(ids), BLOCK):
        # The rows of `room` get each value's word, its first slot, and a list of the values that need a search.
        count, others = BLOCK if first + BLOCK < len(ids) else len(ids) - first, 0
        for n in range(count):
            start = np.int64(offsets[np.uint64(first + n)])
            room[0, n] = word_of(data, start, offsets[np.uint64(first + n + 1)] - start)
        for n in range(count):
            length = offsets[np.uint64(first + n + 1)] - offsets[np.uint64(first + n)]
            room[1, n] = first_slot(room[0, n], np.uint64(length), len(slots))
        # Nulls, and short values that are in their first slot, get their ids without a branch.
        for n in range(-_AHEAD, count):
            if n + _AHEAD < count:
                prefetch(slots, room[1, np.uint64(n + _AHEAD)])
            if n >= 0:
                i, word, at = np.uint64(first + n), room[0, np.uint64(n)], room[1, np.uint64(n)]
                tag, length = slots[at + _ONE], offsets[i + _ONE] - offsets[i]
                is_found = (slots[at] == word) & (tag >> _HALF == np.uint64(length)) & (length > 0) & (length <= 8)
                ids[i], room[2, np.uint64(others)] = (tag & _LOW) * np.uint64(present[i]), n
                others += present[i] > is_found
        for other in range(others):
            word, at, i = room[0, room[2, other]], room[1, room[2, other]], room[2, other] + np.uint64(first)
            start = np.int64(offsets[i])
            length = offsets[i + _ONE] - start
            tag = slots[at + _ONE]
            while tag != 0:
                if slots[at] == word and tag >> _HALF == np.uint64(length):
                    if length <= 8:
                        break
                    # The words are equal, so the last eight bytes are if those before them are.
                    stored, k = np.int64(ends[(tag & _LOW) - _ONE]), 0
                    while k < length - 8 and load_word(heap, stored + k) == load_word(data, start + k):
                        k += 8
                    if k >= length - 8:
                        break
                at = at + _TWO if at + _TWO < np.uint64(len(slots)) else np.uint64(0)
                tag = slots[at + _ONE]
            if tag != 0:
                ids[i] = tag & _LOW
            elif not insert:
                ids[i] = -1
            else:
                end = np.int64(ends[np.uint64(size)])
                if size + 1 == len(ends) or end + length + 8 > len(heap):
                    return _i(i), size
                if length <= 8:
                    store_word(heap, end, word)
                else:
                    copy_from(heap, end, np.int64(data.ctypes.data) + start, length)
                size += 1
                ends[np.uint64(size)] = end + length
                slots[at] = word
                slots[at + _ONE] = np.uint64(length) << _HALF | np.uint64(size)
                ids[i] = size
    return len(ids), size


@compile_borrowing
def add_counts(ids: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(ids)):
        counts[np.uint32(ids[i])] += weights[i]


@compile_borrowing
def expand(indices: np.ndarray, present: np.ndarray, known: np.ndarray, ids: np.ndarray) -> None:
    """Fill `ids` for a dictionary array from the `known` ids of its dictionary."""
    for i in range(len(indices)):
        ids[i] = known[np.uint32(indices[i] * present[i])] * present[i]


@compile_borrowing
def interleave(columns: np.ndarray, rows: np.ndarray) -> None:
    """Transpose `columns` into `rows`. NumPy is several times slower on rows this short."""
    for i in range(len(rows)):
        for j in range(len(columns)):
            rows[i, j] = columns[j, i]


@compile_borrowing
def translate(ids: np.ndarray, maps: np.ndarray, large: np.ndarray, result: np.ndarray) -> None:
    """Look column j of `ids` up in the int32 array at address `maps[j]`. The `large` columns are fetched ahead."""
    rows_ahead = _ROWS_AHEAD + _AHEAD // (len(large) + 1)
    for i in range(len(ids)):
        if i + rows_ahead < len(ids):
            for k in range(len(large)):
                prefetch_address(maps[large[k]] + 4 * ids[np.uint64(i + rows_ahead), large[k]])
        for j in range(len(maps)):
            result[i, j] = load_int32(maps[j] + 4 * ids[i, j])


@compile_borrowing
def rehash(old: np.ndarray, slots: np.ndarray) -> None:
    for i in range(0, len(old), 2):
        if old[i + 1] != 0:
            at = first_slot(old[i], old[i + 1] >> _HALF, len(slots))
            while slots[at + _ONE] != 0:
                at = at + _TWO if at + _TWO < np.uint64(len(slots)) else np.uint64(0)
            slots[at] = old[i]
            slots[at + _ONE] = old[i + 1]
