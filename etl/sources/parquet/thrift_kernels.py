"""The compiled loop that picks fields out of Thrift's compact encoding, as in Parquet's footers and page headers."""

import numpy as np

from etl.compiled import compile_borrowing, compile_inline

ABSENT = FAILED = -1
DEEPEST = 8
_TRUE, _FALSE, _BYTE, _SHORT, _LONG, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 6, 7, 8, 9, 12
MOST_FIELDS, _SCATTER = 64, 0x61C8864680B583EB


def field_keys(*paths: tuple[int, ...]) -> np.ndarray:
    """For `read_fields`. A path has the number of a field in each struct that leads to it; lists do not count."""
    return np.array([sum(field * MOST_FIELDS**n for n, field in enumerate(reversed(path))) for path in paths])


@compile_inline
def read_varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A number of up to 56 bits, or 0 for a longer one, and the place after it. That is beyond `end` if it is cut."""
    value = shift = 0
    while at < end:
        byte = data[np.uint64(at)]
        value, at, shift = value | int(byte & 127) << shift if shift < 56 else 0, at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, end + 1


@compile_borrowing
def read_fields(
    data: np.ndarray, at: int, end: int, keys: np.ndarray, found: np.ndarray, stack: np.ndarray
) -> tuple[int, int]:
    """Read the struct at `at`. Returns where it ends, or FAILED, and the last row of `found` that was written.

    For each key, `found` gets the field's value if it is an integer or a boolean, and the place where it ends if it is
    text, a list or a struct. A new row begins after each struct that has the first key. `stack` is DEEPEST by 3.
    """
    # In a struct, `left` is -1 and `last` the previous field's number. A list has so many items left, of kind `last`.
    depth, row, key, left, last = 0, 0, 0, -1, 0
    # A bit for each key, by which most other fields are told without a search.
    wanted = 0
    for n in range(len(keys)):
        found[0, n], wanted = ABSENT, wanted | 1 << (keys[n] * _SCATTER >> 58 & 63)
    while at < end:
        if left == 0 or (left < 0 and data[np.uint64(at)] == 0):
            at += left < 0
            if depth == 0:
                return at, row
            if left < 0 and key == keys[0]:
                if (row := row + 1) == len(found):
                    break
                for n in range(len(keys)):
                    found[row, n] = ABSENT
            own, value, depth = key, at, depth - 1
            key, left, last = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        else:
            if left > 0:
                own, kind, left = key, _BYTE if last in (_TRUE, _FALSE) else last, left - 1
            else:
                kind, step, at = data[np.uint64(at)] & 15, data[np.uint64(at)] >> 4, at + 1
                # Parquet's fields are numbered so closely that none needs the long form.
                if step == 0 or (last := last + step) >= MOST_FIELDS:
                    break
                own = key * MOST_FIELDS + last
            if kind in (_LIST, _STRUCT):
                if depth == DEEPEST or at == end:
                    break
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = key, left, last
                depth, key, left, last = depth + 1, own, -1, 0
                if kind == _LIST:
                    left, last, at = data[np.uint64(at)] >> 4, data[np.uint64(at)] & 15, at + 1
                    if left == 15:
                        left, at = read_varint(data, at, end)
                continue
            if _SHORT <= kind <= _LONG or kind == _BINARY:
                value, at = read_varint(data, at, end)
                at += value * (kind == _BINARY)
                value = at if kind == _BINARY else value >> 1 ^ -(value & 1)
            elif _TRUE <= kind <= _DOUBLE:
                value, at = kind == _TRUE, at + (kind == _BYTE) + 8 * (kind == _DOUBLE)
            else:
                break
        for n in range(len(keys) * (wanted >> (own * _SCATTER >> 58 & 63) & 1)):
            if keys[n] == own:
                found[row, n] = value
    return FAILED, row
