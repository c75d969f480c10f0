"""The compiled loops that read the values in a Parquet page. Every size comes from a file, so each is checked."""

from typing import Any

import numpy as np

from etl.compiled import compile_borrowing
from etl.intrinsics import copy_from, load_word, prefetch_address, store_word
from etl.sources.parquet.thrift_kernels import read_varint

# Copies and loads of a fixed size are quickest, so every buffer ends with spare bytes.
SLACK = 16
# A string is fetched this many values ahead, and its span twice as many.
AHEAD = 16
# The width of values that come after their length.
VARYING = 0

# An unsigned index spares numba its check for negative ones.
_u = np.uint64
# A bare constant would have numba compile each function that it is passed to once more.
_i: Any = np.int64
_EACH_BYTE, _OWN_BITS, _CARRIES = _u(0x0101010101010101), _u(0x8040201008040201), _u(0x7F7F7F7F7F7F7F7F)


@compile_borrowing
def read_runs(pages: np.ndarray, at: int, end: int, bits: int, count: int, numbers: np.ndarray) -> bool:
    """Each run is one number repeated, or groups of eight numbers of so many bits. `numbers` has room for 8 more.

    The runs must end with the bytes, and only groups may hold more than `count`: damage mostly shifts all that follow.
    """
    done, mask = 0, _u((1 << (bits & 31)) - 1)
    while done < count:
        header, at = read_varint(pages, at, end)
        packed = header & 1
        run = min(header >> 1 << 3 * packed, count - done)
        following = at + ((header >> 1) * bits if packed else bits + 7 >> 3)
        if run == 0 or bits > 31 or following > end or (not packed and run < header >> 1):
            return False
        stop = done + run
        if not packed:
            value = load_word(pages, at) & _u((1 << (bits + 7 & ~7)) - 1)
            while done < stop:
                numbers[_u(done)], done = value, done + 1
        bit = 8 * at
        while done < stop:
            if bits <= 14:  # one word holds four
                word = load_word(pages, bit >> 3) >> _u(bit & 7)
                for n in range(4):
                    numbers[_u(done + n)] = word >> _u(n * bits) & mask
                bit, done = bit + 4 * bits, done + 4
            else:
                numbers[_u(done)] = load_word(pages, bit >> 3) >> _u(bit & 7) & mask
                bit, done = bit + bits, done + 1
        at, done = following, stop
    return at == end


@compile_borrowing
def read_flags(pages: np.ndarray, at: int, end: int, count: int, flags: np.ndarray, first: int) -> bool:
    """As `read_runs` for numbers of one bit, into the bytes of `flags` from `first` on."""
    done, last = first, first + count
    while done < last:
        header, at = read_varint(pages, at, end)
        packed = header & 1
        run = min(header >> 1 << 3 * packed, last - done)
        size = header >> 1 if packed else 1
        if run == 0 or at + size > end or (not packed and (pages[_u(at)] > 1 or run < header >> 1)):
            return False
        n = 0
        while n < run:
            bits = _u(pages[_u(at + (n >> 3))]) if packed else _u(255) * _u(pages[_u(at)])
            store_word(flags, done + n, ((bits * _EACH_BYTE & _OWN_BITS) + _CARRIES) >> _u(7) & _EACH_BYTE)
            n += 8
        at, done = at + size, done + run
    return at == end


@compile_borrowing
def find_values(pages: np.ndarray, at: int, end: int, width: int, count: int, spans: np.ndarray) -> bool:
    """Note the start and the length of each plain value. They must end with the bytes."""
    if not 0 <= count <= len(spans):
        return False
    for n in range(count):
        length = width
        if width == VARYING:
            length, at = _i(load_word(pages, at) & _u(0xFFFFFFFF)), at + 4
        spans[n, 0], spans[n, 1], at = at, length, at + length
        if at > end:
            return False
    return at == end


@compile_borrowing
def place_numbers(entries: np.ndarray, indices: np.ndarray, present: np.ndarray, values: np.ndarray) -> None:
    """Give each row that is `present` the entry of the next index. One index is to spare."""
    taken = _u(0)
    for i in range(len(values)):
        values[i] = entries[np.uint32(indices[taken])] * present[i]
        taken += _u(present[i])


@compile_borrowing
def place_strings(
    pages: np.ndarray,
    spans: np.ndarray,
    indices: np.ndarray,
    present: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
) -> None:
    """As `place_numbers`, for entries that are spans of `pages`. `2 * AHEAD` more indices are to spare.

    Each copy overwrites the excess of the last.
    """
    address, taken, end = _i(pages.ctypes.data), _u(0), _i(0)
    for i in range(len(present)):
        prefetch_address(_i(spans.ctypes.data) + 8 * indices[taken + _u(2 * AHEAD)])
        prefetch_address(address + spans[np.uint32(indices[taken + _u(AHEAD)]), 0])
        index = np.uint32(indices[taken])
        start, length = address + spans[index, 0], _i(spans[index, 1] * present[i])
        copy_from(data, end, start, SLACK)
        if length > SLACK:
            copy_from(data, end, start, length)
        taken, end = taken + _u(present[i]), end + length
        offsets[i + 1] = end
