"""Documents as code points, so that a kernel finds any character by its index, and a length by subtracting."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from etl.compiled import compile_borrowing, read_only
from etl.curation.quality.characters import (
    CODE_POINTS,
    DETACHED,
    LINE_BREAK,
    SPACE,
    TERMINAL,
    UNPUNCTUATED,
    describe,
    kinds_by_point,
)
from etl.vocabulary.values import as_bytes

# So much text stays in the processor's cache from one pass over it to the next.
_BATCH_BYTES = 128 << 10
# A loop over so many characters, if it has no branch, takes only a few vector instructions.
_BLOCK = 64
_LAST_POINT = np.int64(CODE_POINTS - 1)
NEWLINE, _RETURN, DOT = map(ord, "\n\r.")


@dataclass(frozen=True)
class Documents:
    points: np.ndarray
    offsets: np.ndarray
    """Document i has the code points `offsets[i]` to `offsets[i + 1]`."""
    kinds: np.ndarray
    """By code point, the bits of `characters`."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to_arrow(self) -> pa.Array:
        data, offsets = np.empty(4 * self.offsets[-1], np.uint8), np.zeros(len(self.offsets), np.int32)
        _encode(self.points, self.offsets, data, offsets)
        return pa.Array.from_buffers(
            pa.string(), len(self), [None, *map(pa.py_buffer, (offsets, data[: offsets[-1]].copy()))]
        )


def in_batches(texts: pa.Array) -> Iterator[Documents]:
    """A few documents at a time, or a long one alone, without the returns of Windows. They must be valid UTF-8."""
    data, offsets = as_bytes(texts.fill_null("") if texts.null_count else texts)
    offsets, first = offsets.astype(np.int64), 0
    while first < len(texts):
        stop = max(first + 1, int(offsets.searchsorted(offsets[first] + _BATCH_BYTES, "right")) - 1)
        points, ends = np.empty(offsets[stop] - offsets[first], np.int32), np.zeros(stop - first + 1, np.int64)
        if _decode(read_only(data), offsets[first : stop + 1], kinds_by_point(), points, ends):
            describe(points[: ends[-1]])
        yield Documents(points, ends, kinds_by_point())
        first = stop


@compile_borrowing
def _decode(data: np.ndarray, offsets: np.ndarray, kinds: np.ndarray, points: np.ndarray, ends: np.ndarray) -> bool:
    """Returns whether there is a code point that `kinds` lacks."""
    size, unknown = 0, False
    for row in range(len(offsets) - 1):
        at, end = offsets[row], offsets[row + 1]
        while at < end:
            stop, bits = min(at + _BLOCK, end), np.uint8(0)
            for step in range(np.uint64(stop - at)):
                byte = points[np.uint64(size) + step] = data[np.uint64(at) + step]
                bits = np.uint8(bits | (byte > 127) | (byte == _RETURN))
            if not bits:
                size, at = size + stop - at, stop
            while at < stop:
                point, at = np.int64(data[np.uint64(at)]), at + 1
                if point > 127:
                    following = min(end, at + (1 if point < 0xE0 else 2 if point < 0xF0 else 3))
                    point &= 0x3F >> following - at
                    while at < following:
                        point, at = min(point << 6 | data[np.uint64(at)] & 0x3F, _LAST_POINT), at + 1
                    unknown |= kinds[np.uint64(point)] == 0
                elif point == _RETURN and at < end and data[at] == NEWLINE:
                    continue
                points[np.uint64(size)], size = point, size + 1
        ends[row + 1] = size
    return unknown


@compile_borrowing
def _encode(points: np.ndarray, offsets: np.ndarray, data: np.ndarray, ends: np.ndarray) -> None:
    size = 0
    for row in range(len(offsets) - 1):
        for point in points[offsets[row] : offsets[row + 1]]:
            if point < 0x80:
                data[np.uint64(size)] = point
            else:
                more = 1 if point < 0x800 else 2 if point < 0x10000 else 3
                data[size] = 0xFF80 >> more & 0xFF | point >> 6 * more
                for later in range(more - 1, -1, -1):
                    size += 1
                    data[size] = 0x80 | point >> 6 * later & 0x3F
            size += 1
        ends[row + 1] = size


@compile_borrowing
def stripped(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and kinds[points[start]] & SPACE:
        start += 1
    while start < stop and kinds[points[stop - 1]] & SPACE:
        stop -= 1
    return start, stop


@compile_borrowing
def line_end(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    """The next place at which `str.splitlines` would cut."""
    while start < stop:
        end, found = min(start + _BLOCK, stop), np.int32(0)
        for at in range(np.uint64(start), np.uint64(end)):
            found = np.int32(found | (points[at] < 32) | (points[at] == 0x85) | (points[at] | 1 == 0x2029))
        while found and start < end:
            if kinds[np.uint32(points[np.uint64(start)])] & LINE_BREAK:
                return start
            start += 1
        start = end
    return start


@compile_borrowing
def occurrences(points: np.ndarray, start: int, stop: int, point: int) -> int:
    count = 0
    for at in range(np.uint64(start), np.uint64(stop)):
        count += points[at] == point
    return count


@compile_borrowing
def ends_in_dots(points: np.ndarray, start: int, stop: int) -> bool:
    return stop - start > 2 and points[stop - 1] == points[stop - 2] == points[stop - 3] == DOT


@compile_borrowing
def ends_sentence(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> bool:
    """Whether a line ends in any script's full stop, or in a Chinese one and a quotation mark. Thai needs none."""
    if stop - start > 1 and kinds[points[stop - 1]] & DETACHED and points[stop - 2] > 127:
        stop -= kinds[points[stop - 2]] & TERMINAL != 0
    return start < stop and kinds[points[stop - 1]] & (TERMINAL | UNPUNCTUATED) != 0
