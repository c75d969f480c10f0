"""The compiled loops that cut unquoted text into cells, and read columns of those.

`text` has a line feed before its first line and after its last, and then PADDING bytes. `marks` has the offset of each
line feed and delimiter, so cell `n` lies between marks `n` and `n + 1`. Cells are short and of random lengths, so
the loops avoid branching on them.
"""

import numpy as np

from etl.compiled import compile_borrowing
from etl.intrinsics import copy_from, count_bits, equal_bytes, load_word, lowest_bit

PADDING, SLACK = 64, 16
# A float holds every integer of so many characters, and two words hold its digits.
INTEGER_CHARACTERS = 15
# The rows whose text stays in the nearest cache while one column after another is read.
TILE_ROWS = 64

# An unsigned index spares numba its check for negative ones.
_u = np.uint64
_ZEROS, _HIGH_HALVES, _SIXES = _u(0x3030303030303030), _u(0xF0F0F0F0F0F0F0F0), _u(0x0606060606060606)


@compile_borrowing
def find_marks(text: np.ndarray, delimiter: int, width: int, marks: np.ndarray) -> int:
    """The number of rows, or 0 unless each has `width` cells and some visible ASCII character in them."""
    count = lines = 0
    for at in range(0, len(text) - PADDING, 64):
        feeds = equal_bytes(text, at, 10)
        found = feeds | equal_bytes(text, at, delimiter)
        lines += count_bits(feeds)
        place, count = count, count + count_bits(found)
        while found:
            for step in range(12):
                marks[_u(place + step)] = at + lowest_bit(found)
                found &= found - _u(1)
            place += 12
    if count - 1 != (lines - 1) * width:
        return 0
    for cell in range(0, count - 1, width):
        at, end = marks[cell] + 1, marks[cell + width]
        while at < end and (text[at] == delimiter or not 32 < text[at] < 127):
            at += 1
        if at == end or text[end] != 10:
            return 0
    return lines - 1


@compile_borrowing
def measure_texts(
    text: np.ndarray,
    marks: np.ndarray,
    width: int,
    columns: np.ndarray,
    tables: np.ndarray,
    offsets: np.ndarray,
    present: np.ndarray,
    matches: np.ndarray,
) -> None:
    """Fill in the offsets of each column's strings, and note the bits of `tables` that some cell matches.

    The two tables are indexed by a cell's first and last byte. Bit `n` matches a cell of `n` bytes if both have it, and
    bit 0 any cell if either has it.
    """
    rows, firsts, lasts = present.shape[1], tables[0], tables[1]
    for top in range(0, rows, TILE_ROWS):
        for n in range(len(columns)):
            own, ends, filled = marks[columns[n] :], offsets[n], present[n]
            size, both, either = ends[top], _u(0), _u(0)
            for row in range(top, min(top + TILE_ROWS, rows)):
                start, end = own[_u(row * width)] + 1, own[_u(row * width + 1)]
                first, last = firsts[text[_u(start)]], lasts[text[_u(end - 1)]]
                both |= first & last & (_u(1) << _u(min(end - start, 63)))
                either |= (first | last) & _u(end > start)
                size += end - start
                ends[_u(row + 1)], filled[_u(row)] = size, end > start
            matches[n] |= (both & ~_u(1)) | either


@compile_borrowing
def copy_texts(
    text: np.ndarray, marks: np.ndarray, width: int, columns: np.ndarray, places: np.ndarray, data: np.ndarray
) -> None:
    """Copy each column's cells to its place in `data`. A copy of a fixed size is quickest, so SLACK bytes follow."""
    rows, address = len(marks) // width, np.int64(text.ctypes.data)
    for top in range(0, rows, TILE_ROWS):
        for n in range(len(columns)):
            own, at = marks[columns[n] :], places[n]
            for row in range(top, min(top + TILE_ROWS, rows)):
                start, end = own[_u(row * width)] + 1, own[_u(row * width + 1)]
                copy_from(data, at, address + start, SLACK)
                if end - start > SLACK:
                    copy_from(data, at, address + start, end - start)
                at += end - start
            places[n] = at


@compile_borrowing
def read_integers(
    text: np.ndarray,
    marks: np.ndarray,
    width: int,
    columns: np.ndarray,
    values: np.ndarray,
    present: np.ndarray,
    failed: np.ndarray,
    room: np.ndarray,
) -> None:
    """A column has `failed` unless each cell is empty, or a short integer without a plus sign or a leading zero.

    A tile's cells are first gathered in `room`, of 3 by TILE_ROWS words, so that they can be parsed several at a time.
    """
    rows, heads, tails, lengths = present.shape[1], room[0], room[1], room[2]
    for top in range(0, rows, TILE_ROWS):
        for n in range(len(columns)):
            count = 0 if failed[n] else min(TILE_ROWS, rows - top)
            own, numbers, filled = marks[top * width + columns[n] :], values[n][top:], present[n][top:]
            for row in range(count):
                start, end = own[_u(row * width)] + 1, own[_u(row * width + 1)]
                heads[row], tails[row] = load_word(text, start), load_word(text, max(start, end - 8))
                lengths[row] = end - start
            wrong = 0
            for row in range(count):
                length, negative = np.int64(lengths[row]), np.int64(heads[row] & _u(255) == 45)
                unsigned = _u(negative * (45 ^ 48))
                high, stray = _eight_digits(heads[row] ^ unsigned, min(max(length - 8, 0), 8))
                low, other = _eight_digits(tails[row] ^ (unsigned * _u(length <= 8)), min(length, 8))
                zero_first = heads[row] >> _u(8 * negative) & _u(255) == 48
                wrong |= stray | other | (length > INTEGER_CHARACTERS) | (negative & (length == 1))
                wrong |= zero_first & (length > 1 + negative)
                numbers[row], filled[row] = np.int64(high * _u(10**8) + low) * (1 - 2 * negative), length > 0
            failed[n] |= wrong


@compile_borrowing
def _eight_digits(word: np.uint64, count: int) -> tuple[np.uint64, np.bool_]:
    """The number in the first `count` bytes of a word, and whether any of them is no digit."""
    # The digits move to the end of the word, and are then added up in pairs, fours and eights.
    shift = _u(32 - 4 * count)
    word = (word ^ _ZEROS) << shift << shift
    stray = (word | (word + _SIXES)) & _HIGH_HALVES != 0
    word = (word * _u(10 << 8 | 1) >> _u(8)) & _u(0x00FF00FF00FF00FF)
    word = (word * _u(100 << 16 | 1) >> _u(16)) & _u(0x0000FFFF0000FFFF)
    return word * _u(10_000 << 32 | 1) >> _u(32), stray
