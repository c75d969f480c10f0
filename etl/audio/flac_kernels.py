"""Compiled loops that decode the frames of mono 16-bit FLAC, as RFC 9639 defines them.

Reading a residual and predicting a sample each wait on the one before. In one loop, a processor does both at once.
"""

from typing import Any

import numpy as np

from etl.compiled import compile_borrowing
from etl.intrinsics import leading_zeros, load_word, swap_bytes

# The highest order of predictor that `flac -8` uses. So many samples must come before the output's first.
HISTORY = 12
# The bytes that must follow the data. Between two checks of its position, the decoder reads fewer.
PADDING_BYTES = 64
_FIXED_PREDICTORS = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])
_FAILED = -1
# An unsigned index spares numba its check for negative ones.
_u: Any = np.uint64
_int64: Any = np.int64


def crc_tables() -> np.ndarray:
    """`[n, byte]` is the CRC-16 of that byte followed by n zeros."""
    crcs, tables = np.arange(256) << 8, []
    for _ in range(8):
        for _ in range(8):
            crcs = (crcs << 1 ^ 0x8005 * (crcs >> 15)) & 0xFFFF
        tables.append(crcs)
    return np.array(tables, np.uint16)


@compile_borrowing
def _crc(data: np.ndarray, start: int, stop: int, tables: np.ndarray) -> int:
    crc = 0
    while start + 8 <= stop:
        word, crc = _int64(swap_bytes(load_word(data, start))) ^ crc << 48, 0
        for n in range(8):
            crc ^= tables[n, word >> 8 * n & 255]
        start += 8
    for at in range(start, stop):
        crc = crc << 8 & 0xFFFF ^ tables[0, crc >> 8 ^ data[at]]
    return crc


@compile_borrowing
def _signed(data: np.ndarray, bit: int, count: int) -> int:
    return _int64(swap_bytes(load_word(data, bit >> 3))) << (bit & 7) >> 64 - count


@compile_borrowing
def _partition(
    data: np.ndarray, bit: int, rice: int, weights: np.ndarray, shift: int, out: np.ndarray, start: int, stop: int
) -> int:
    """Add the Rice-coded residuals from `bit` on to the predictions. Returns the bit after them."""
    at, end = bit >> 3, len(data) - PADDING_BYTES + 8
    # The next `held` bits are at the top of `bits`, and those after them start at the byte `at`.
    bits, held = swap_bytes(load_word(data, at)) << _u(bit & 7), 56 - (bit & 7)
    at += 7
    last, beyond, is_long = _int64(out[start - 1]), 0, (weights[8] | weights[9] | weights[10] | weights[11]) != 0
    for i in range(start, stop):
        high = 0
        while True:
            if at > end:
                return _FAILED
            bits |= swap_bytes(load_word(data, at)) >> _u(held)
            at, held = at + (63 - held >> 3), held | 56
            if bits >> _u(40):
                break
            bits, held, high = bits << _u(24), held - 24, high + 24
        zeros = leading_zeros(bits)
        size = zeros + 1 + rice
        # These bits start with the 1 that ends the zeros.
        folded = _int64(bits >> _u(64 - size)) + (high + zeros - 1 << rice)
        bits, held = bits << _u(size), held - size
        total = 0
        if is_long:
            for tap in range(8, HISTORY):
                total += weights[tap] * out[_u(i - 1 - tap)]
        for tap in range(7, 0, -1):
            total += weights[_u(tap)] * out[_u(i - 1 - tap)]
        last = (total + weights[0] * last >> shift) + (folded >> 1 ^ -(folded & 1))
        out[_u(i)], beyond = last, beyond | last + 32768
    return _FAILED if beyond >> 16 else 8 * at - held


@compile_borrowing
def _subframe(data: np.ndarray, bit: int, weights: np.ndarray, out: np.ndarray, start: int, stop: int) -> int:
    """Fill `out[start:stop]`. Returns the bit after the subframe."""
    head, end = _int64(data[bit >> 3]), 8 * (len(data) - PADDING_BYTES)
    kind, bit = head >> 1, bit + 8
    # The samples that are stored as they are: one if all are equal, all, or as many as the predictor's order.
    plain = 1 if kind == 0 else stop - start if kind == 1 else kind - 8 if kind < 32 else kind - 31
    if head & 1 or bit + 16 * plain > end or (kind > 1 and not (8 <= kind <= 12 or 32 <= kind < 32 + HISTORY)):
        return _FAILED
    if plain > stop - start:
        return _FAILED
    for i in range(plain if kind else stop - start):
        out[start + i] = _signed(data, bit + 16 * min(i, plain - 1), 16)
    bit += 16 * plain
    if kind < 2:
        return bit
    precision = shift = 0
    if kind >= 32:
        precision, shift, bit = (_signed(data, bit, 4) & 15) + 1, _signed(data, bit + 4, 5), bit + 9
    for tap in range(HISTORY):
        weights[tap] = 0
        if tap < plain:
            weights[tap] = _signed(data, bit, precision) if precision else _FIXED_PREDICTORS[plain, tap]
            bit += precision
    method, halvings, bit = _signed(data, bit, 2), _signed(data, bit + 2, 4) & 15, bit + 6
    length = stop - start >> halvings
    if method < 0 or precision == 16 or shift < 0 or length < plain or length << halvings != stop - start:
        return _FAILED
    escape = (16 << method) - 1
    for first in range(start, stop, length):
        rice = _signed(data, bit, 4 + method) & escape if 0 <= bit <= end else escape
        if rice == escape:
            return _FAILED
        bit = _partition(data, bit + 4 + method, rice, weights, shift, out, max(first, start + plain), first + length)
    return bit if bit <= end else _FAILED


@compile_borrowing
def decode_frames(data: np.ndarray, at: int, tables: np.ndarray, weights: np.ndarray, out: np.ndarray) -> bool:
    """Fill `out[HISTORY:]` from the frames at byte `at`. False if one is damaged, or uses a rare part of the format."""
    filled, frames, end = HISTORY, 0, len(data) - PADDING_BYTES
    while filled < len(out):
        if at >= end or data[at] != 0xFF or data[at + 1] >> 1 != 0x7C or data[at + 3] & 0xF7:
            return False
        size_code, rate_code = _int64(data[at + 2]) >> 4, _int64(data[at + 2]) & 15
        # The number of the frame or of its first sample, coded as UTF-8 codes a character.
        ones = min(7, leading_zeros(~(_u(data[at + 4]) << _u(56))))
        number, bit = _int64(data[at + 4]) & 127 >> ones, 8 * (at + 5)
        for _ in range(ones - 1):
            number, bit = number << 6 | data[bit >> 3] & 63, bit + 8
        size = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
        if 6 <= size_code <= 7:
            count = 8 * (size_code - 5)
            size, bit = (_signed(data, bit, count) & (1 << count) - 1) + 1, bit + count
        # Any sample rate, and a CRC of the header, which the frame's own covers too.
        bit += 8 + (8 if rate_code == 12 else 16 if rate_code > 12 else 0)
        in_turn = number == (filled - HISTORY if data[at + 1] & 1 else frames)
        if not in_turn or size_code == 0 or rate_code == 15 or filled + size > len(out):
            return False
        bit = _subframe(data, bit, weights, out, filled, filled + size)
        stop = (bit + 7 >> 3) + 2
        if bit == _FAILED or stop > end or _crc(data, at, stop, tables):
            return False
        at, filled, frames = stop, filled + size, frames + 1
    return True
