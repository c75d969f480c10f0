"""Compiled loops that gather and compress staged rows. Their callers make the arrays, which saves compiling."""

import numpy as np

from etl.compiled import compile_borrowing, compile_inline
from etl.intrinsics import copy_from, load_word, prefetch_address, store_word

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_AHEAD, _LINE_BYTES = 16, 64
_PIECE_BYTES, _SHORT_BYTES = 32, 512


@compile_inline
def prefetch_span(address: int, size_bytes: int) -> None:
    """Begin to fetch the first lines of a span. The processor follows a longer one by itself."""
    step = 0
    while step < size_bytes and step < 3 * _LINE_BYTES:
        prefetch_address(address + step)
        step += _LINE_BYTES
    prefetch_address(address + size_bytes - 1)


@compile_borrowing
def gather(origins: np.ndarray, owners: np.ndarray, indices: np.ndarray, row_bytes: int, data: np.ndarray) -> None:
    """Copy the rows `indices`. Row n is at address `origins[batch] + n * row_bytes`, and `owners` gives its batch.

    Copies of a fixed size need no call. So a short row is copied in pieces, of which the last overlaps the one before.
    """
    for i in range(len(indices)):
        if i + _AHEAD < len(indices):
            prefetch_span(origins[owners[i + _AHEAD]] + indices[i + _AHEAD] * row_bytes, row_bytes)
        at, address = i * row_bytes, origins[owners[i]] + indices[i] * row_bytes
        if _PIECE_BYTES <= row_bytes <= _SHORT_BYTES:
            done = 0
            while done < row_bytes - _PIECE_BYTES:
                copy_from(data, at + done, address + done, _PIECE_BYTES)
                done += _PIECE_BYTES
            copy_from(data, at + row_bytes - _PIECE_BYTES, address + row_bytes - _PIECE_BYTES, _PIECE_BYTES)
        else:
            copy_from(data, at, address, row_bytes)


@compile_borrowing
def gather_spans(addresses: np.ndarray, sizes: np.ndarray, data: np.ndarray) -> None:
    """Copy so many bytes from each address, one span after another."""
    at = 0
    for i in range(len(sizes)):
        if i + _AHEAD < len(sizes):
            prefetch_span(addresses[i + _AHEAD], sizes[i + _AHEAD])
        copy_from(data, at, addresses[i], sizes[i])
        at += sizes[i]


@compile_borrowing
def mark_differences(data: np.ndarray, line: np.ndarray, differences: np.ndarray) -> None:
    """Cut `data` into lines, and set each bit of `differences` in which one of them differs from `line`."""
    for first in range(0, len(data), len(line)):
        for j in range(len(line) if first + len(line) <= len(data) else len(data) - first):
            differences[j] |= data[np.uint64(first + j)] ^ line[j]


@compile_borrowing
def squeeze(data: np.ndarray, row_bytes: int, starts: np.ndarray, sizes: np.ndarray, kept: np.ndarray) -> None:
    """Keep some ranges of each row, of eight bytes at most. Each word copied overwrites the last one's excess."""
    at, row = 0, 0
    while row + row_bytes + 8 <= len(data):
        for k in range(len(starts)):
            store_word(kept, at, load_word(data, row + starts[k]))
            at += sizes[k]
        row += row_bytes
    # A whole word would reach past the end.
    while row < len(data):
        for k in range(len(starts)):
            copy_from(kept, at, np.int64(data.ctypes.data) + row + starts[k], sizes[k])
            at += sizes[k]
        row += row_bytes


@compile_borrowing
def restore(kept: np.ndarray, row_bytes: int, ranges: np.ndarray, data: np.ndarray) -> None:
    """The inverse of `squeeze`. Both arrays of bytes end with a word to spare.

    A row of `ranges` is a word to write: its start, how many bytes it takes from `kept`, their mask, and its others.
    """
    at, row = 0, 0
    while row + 8 < len(data):
        for k in range(len(ranges)):
            store_word(
                data, row + ranges[k, 0], load_word(kept, at) & np.uint64(ranges[k, 2]) | np.uint64(ranges[k, 3])
            )
            at += ranges[k, 1]
        row += row_bytes


@compile_borrowing
def dictionary_encode(values: np.ndarray, table: np.ndarray, distinct: np.ndarray, codes: np.ndarray) -> int:
    """Number the unsigned `values` from 1, and return how many differ, or 0 if `distinct` has no room for them.

    `table` is a hash table of zeros, whose size is a power of two.
    """
    count, mask = 0, np.uint64(len(table) - 1)
    for i in range(len(values)):
        word = np.uint64(values[i])
        at = (word ^ word >> np.uint64(32)) * _GOLDEN >> np.uint64(40) & mask
        while table[at] and distinct[table[at]] != values[i]:
            at = (at + np.uint64(1)) & mask
        if not table[at]:
            count += 1
            if count == len(distinct):
                return 0
            table[at], distinct[count] = count, values[i]
        codes[i] = table[at]
    return count


@compile_borrowing
def dictionary_decode(distinct: np.ndarray, codes: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(codes)):
        values[i] = distinct[codes[i] if codes[i] < len(distinct) else np.uint16(0)]
