"""The compiled loops that decode the pages of a flat Parquet column, across many small files.

They know what most writers write: pages that are plain or have a dictionary, uncompressed or in Snappy. Anything
else gives FAILED, as does damage. Every size comes from a file, so each is checked before it is used.
"""

from typing import Any

import numpy as np

from etl.compiled import compile_borrowing, compile_inline
from etl.intrinsics import copy_from, load_word, store_word
from etl.sources.parquet import page_headers as header
from etl.sources.parquet.thrift_kernels import ABSENT, FAILED, read_fields, read_varint
from etl.sources.parquet.value_kernels import SLACK, find_values, read_runs

# The width of values of one bit.
BOOLEAN = 1
UNCOMPRESSED, SNAPPY = 0, 1

# An unsigned index spares numba its check for negative ones.
_u = np.uint64
# A bare constant would have numba compile each function that it is passed to once more.
_i: Any = np.int64


@compile_inline
def _bits(data: np.ndarray, at: int, first: int, count: int) -> int:
    """Up to 32 bits, from bit `first` after the byte `at`."""
    return _i(load_word(data, at + (first >> 3)) >> _u(first & 7)) & ((1 << count) - 1)


@compile_borrowing
def _unsnap(data: np.ndarray, at: int, end: int, pages: np.ndarray, first: int, stop: int) -> bool:
    size, at = read_varint(data, at, end)
    to, address = first, _i(data.ctypes.data)
    while at < end:
        kind, length, at = data[_u(at)] & 3, (data[_u(at)] >> 2) + 1, at + 1
        if kind == 0:
            if length > 60:
                length, at = _bits(data, at, _i(0), 8 * (length - 60)) + 1, at + length - 60
            if at + length > end or to + length > stop:
                return False
            copy_from(pages, to, address + at, SLACK)
            if length > SLACK:
                copy_from(pages, to, address + at, length)
            at += length
        else:
            back, at = _bits(data, at, _i(0), 4 << kind), at + (1 << kind >> 1)
            if kind == 1:
                back, length = back | (length - 1) >> 3 << 8, ((length - 1) & 7) + 4
            if not 0 < back <= to - first or to + length > stop:
                return False
            done = 0
            while done < length:  # a copy may repeat its own output
                store_word(pages, to + done, load_word(pages, to + done - back))
                done += min(back, 8)
        to += length
    return at == end and to == stop and size == stop - first


@compile_borrowing
def read_column(
    data: np.ndarray,
    chunks: np.ndarray,
    width: int,
    optional: bool,
    room: tuple[np.ndarray, ...],
    values: np.ndarray,
    offsets: np.ndarray,
    present: np.ndarray,
) -> int:
    """Decode one column of each file into `values`, `offsets` and `present`. Returns the size of the values.

    `chunks` has, for each file, the column's start and end in `data`, its codec and its rows. `room` has the header's
    keys and fields, a stack, a buffer for pages, the spans of values, and the levels and the indices of a file's rows.
    """
    keys, found, stack, pages, spans, levels, indices = room
    fields, address, row, size = found[0], _i(pages.ctypes.data), _i(0), _i(0)
    for chunk in range(len(chunks)):
        at, end, codec, last_row = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2], row + chunks[chunk, 3]
        # The dictionary stays at the start of `pages`, and its entries at the start of `spans`.
        first = entries = _i(0)
        while row < last_row:
            at = read_fields(data, at, end, keys, found, stack)[0]
            start, stop, following = first, first + fields[header.SIZE], at + fields[header.STORED_SIZE]
            if (
                not 0 <= at <= following <= end
                or not start <= stop <= len(pages) - SLACK
                or fields[header.CHECKSUM] != ABSENT
            ):
                return FAILED
            # The levels, which tell the nulls, are compressed with the values only in a page of version 1.
            is_second = fields[header.TYPE] == header.SECOND_DATA_PAGE
            count, encoding, bare = fields[header.ROWS], fields[header.ENCODING], 0
            if is_second:
                count, encoding, bare = (
                    fields[header.SECOND_ROWS],
                    fields[header.SECOND_ENCODING],
                    fields[header.LEVELS_SIZE],
                )
            is_packed = codec != UNCOMPRESSED and not (is_second and fields[header.IS_COMPRESSED] == 0)
            copied = bare if is_packed else stop - start
            if not 0 <= bare <= copied <= min(following - at, stop - start):
                return FAILED
            copy_from(pages, start, _i(data.ctypes.data) + at, copied)
            if is_packed and not (codec == SNAPPY and _unsnap(data, at + bare, following, pages, start + bare, stop)):
                return FAILED
            at = following
            if fields[header.TYPE] == header.DICTIONARY_PAGE and first == 0 and width != BOOLEAN:
                first, entries, encoding = stop, fields[header.ENTRIES], fields[header.ENTRY_ENCODING]
                if encoding not in (header.PLAIN, header.PLAIN_DICTIONARY):
                    return FAILED
                if not find_values(pages, start, stop, width, entries, spans):
                    return FAILED
                continue
            if not (is_second or fields[header.TYPE] == header.DATA_PAGE) or not 0 < count <= last_row - row:
                return FAILED
            begin, start = start, start + bare
            if optional and not is_second:
                begin, start = start + 4, start + 4 + _bits(pages, start, _i(0), _i(32))
                if fields[header.LEVEL_ENCODING] != header.RUNS or start > stop:
                    return FAILED
            if optional and not read_runs(pages, begin, start, _i(1), count, levels):
                return FAILED
            filled = seen = _i(0)
            for n in range(count):
                level = levels[n] if optional else 1
                present[_u(row + n)], filled, seen = level == 1, filled + level, seen | level
            if seen > 1:
                return FAILED
            if width == BOOLEAN:
                if encoding == header.PLAIN and start + (filled + 7 >> 3) <= stop:
                    for n in range(filled):
                        indices[n] = _bits(pages, start, n, _i(1))
                elif encoding != header.RUNS or not read_runs(pages, start + 4, stop, _i(1), filled, indices):
                    return FAILED
                taken = 0
                for n in range(row, row + count):
                    values[n], taken = present[n] and indices[taken] != 0, taken + present[n]
                row = size = row + count
                continue
            if encoding == header.PLAIN and find_values(pages, start, stop, width, filled, spans[entries:]):
                known = entries + filled
                for n in range(filled):
                    indices[n] = entries + n
            elif encoding in (header.PLAIN_DICTIONARY, header.RUN_DICTIONARY):
                known = entries
                if not read_runs(pages, start + 1, stop, _i(pages[start]), filled, indices):
                    return FAILED
            else:
                return FAILED
            taken = 0
            for n in range(row, row + count):
                begin, length = 0, width
                if present[_u(n)]:
                    index = indices[_u(taken)]
                    if not 0 <= index < known:
                        return FAILED
                    begin, length, taken = spans[_u(index), 0], spans[_u(index), 1], taken + 1
                if size + length + SLACK > len(values):
                    return FAILED
                copy_from(values, size, address + begin, SLACK)
                if length > SLACK:
                    copy_from(values, size, address + begin, length)
                offsets[_u(n + 1)] = size = size + length
            row += count
    return size
