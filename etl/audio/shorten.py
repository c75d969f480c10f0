"""Decode SPHERE files whose samples are compressed with Shorten. FFmpeg reads none in µ-law, as telephone corpora are.

Shorten predicts each sample of a block from those before it, and stores the errors as Rice codes. It cannot seek.
"""

import math
import re
from collections.abc import Generator
from typing import Any

import numpy as np

from etl.audio.playhead import FileView, Frames
from etl.audio.request import BLOCK_VALUES, TRUNCATED, BadAudio, DecodeRequest, check_rate
from etl.compiled import compile_now

_MAGIC = b"ajkg"
_OLD_MU_LAW, _MU_LAW, _PCM_TYPES = 0, 8, (3, 5)
# The commands below _QUIT give a block, and are the order of the polynomial that predicts it.
_QUIT, _BLOCK_SIZE, _SHIFT, _LINEAR, _SILENCE = range(4, 9)
_MORE, _DONE, _DAMAGED = range(3)
_MAX_CHANNELS, _MAX_BLOCK, _MAX_ORDER = 16, 1 << 14, 64
_READ_BYTES = 256 << 10
# Widens a constant or a byte, so that each function is compiled for one type.
_whole: Any = np.int64
_STATE = np.dtype([(name, np.int64) for name in ("bit", "version", "type", "block", "shift", "means", "status")])


def shorten_frames(file: FileView, wanted: DecodeRequest) -> Generator[Frames, None, None]:
    """All the frames of the file, from its start. Raises BadAudio."""
    header = file.read(1024)
    size, rate = (re.search(pattern, header) for pattern in (rb"\n *(\d{4,6})\s", rb"\nsample_rate -\w+ (\d{1,9})"))
    file.seek(int(size[1]) if size else 0)
    if not rate or (magic := file.read(5)) not in (_MAGIC + b"\1", _MAGIC + b"\2"):
        raise BadAudio("undecodable audio", "its SPHERE header is not followed by Shorten of version 1 or 2")
    check_rate(hertz := int(rate[1]))
    data = file.read(_READ_BYTES)
    kind, channels, block, order, means, bit = _header(np.frombuffer(data, np.uint8))
    known = kind in (_OLD_MU_LAW, _MU_LAW, *_PCM_TYPES) and 0 < channels <= _MAX_CHANNELS
    if not (known and 0 < block <= _MAX_BLOCK and max(order, means) <= _MAX_ORDER):
        raise BadAudio("undecodable audio", "its Shorten stream is neither 16-bit nor µ-law, or is damaged")
    state = np.array([(bit, magic[-1], kind, block, 0, means, _MORE)], _STATE)
    history, recent_means = np.zeros((channels, max(3, order)), np.int64), np.zeros((channels, means), np.int64)
    # More than one block of each channel can take.
    margin, levels, position = 8 * channels * (block + _MAX_ORDER), _mu_law_levels(), 0
    while state["status"][0] == _MORE:
        data, state["bit"] = data[state["bit"][0] >> 3 :], state["bit"] & 7
        while len(data) < 2 * margin + _READ_BYTES and (more := file.read(_READ_BYTES)):
            data += more
        last_start = len(data) - margin if len(data) >= 2 * margin + _READ_BYTES else len(data)
        out = np.empty((max(block, BLOCK_VALUES // channels), channels), np.int16)
        count = _decode(np.frombuffer(data, np.uint8), last_start, state, history, recent_means, levels, out)
        if count:
            yield Frames(position / hertz, hertz, count, _scaled, out[:count], math.inf)
        position += count
    if state["status"][0] == _DAMAGED:
        is_cut = state["bit"][0] >= 8 * len(data)
        raise BadAudio(*TRUNCATED) if is_cut else BadAudio("undecodable audio", "its Shorten stream is damaged")


def _scaled(samples: np.ndarray) -> np.ndarray:
    return samples / np.float32(1 << 15)


def _mu_law_levels() -> np.ndarray:
    """By shift: the magnitudes that a block can hold. A shift of n keeps those whose 13 bits end in n zeros."""
    codes = np.arange(128)
    magnitudes, levels = ((codes % 16 * 8 + 132) << codes // 16) - 132, np.zeros((16, 128), np.int64)
    for shift, row in enumerate(levels):
        kept = magnitudes[(magnitudes >> 3) % (1 << shift) == 0]
        row[: len(kept)] = kept
    return levels


@compile_now
def _unsigned(data: np.ndarray, bit: int, width: int) -> tuple[int, int]:
    """A Rice code and the place after it: zeros that count the high part, a one, and `width` low bits."""
    value, end = 0, 8 * len(data)
    while bit < end and not data[bit >> 3] & (128 >> (bit & 7)):
        value, bit = value + 1, bit + 1
    if width > 32 or bit + width >= end:
        return 0, end + 1
    for place in range(bit + 1, bit + 1 + width):
        value = value << 1 | (_whole(data[place >> 3]) >> (7 - (place & 7)) & 1)
    return value, bit + 1 + width


@compile_now
def _signed(data: np.ndarray, bit: int, width: int) -> tuple[int, int]:
    value, bit = _unsigned(data, bit, width + 1)
    return (value >> 1) ^ -(value & 1), bit


@compile_now
def _number(data: np.ndarray, bit: int) -> tuple[int, int]:
    width, bit = _unsigned(data, bit, _whole(2))
    return _unsigned(data, bit, width)


@compile_now
def _header(data: np.ndarray) -> np.ndarray:
    """The type, the channels, the block size, the highest order, the means that are kept, and the next bit."""
    fields, bit = np.zeros(6, np.int64), _whole(0)
    for place in range(6):
        fields[place], bit = _number(data, bit)
    for _ in range(min(fields[5], len(data))):
        bit = _unsigned(data, bit, _whole(7))[1]
    fields[5] = bit
    return fields


@compile_now
def _rounded_mean(total: int, count: int, version: int) -> int:
    total += count // 2 if version > 1 else 0
    return total // count if total >= 0 else -(-total // count)


@compile_now
def _decode(
    data: np.ndarray, last_start: int, states: Any, history: np.ndarray, means: np.ndarray, levels: Any, out: np.ndarray
) -> int:
    """Decode blocks of all channels until `out` is full or byte `last_start` is passed. Returns the frames."""
    state, depth = states[0], history.shape[1]
    values, weights = np.empty(depth + state.block, np.int64), np.empty(depth, np.int64)
    bit, done, channel = state.bit, 0, 0
    while state.status == _MORE and (channel or (done + state.block <= len(out) and bit <= 8 * last_start)):
        command, bit = _unsigned(data, bit, _whole(2))
        valid, size = command <= _SILENCE, state.block
        if command == _QUIT:
            state.status = _DONE
        elif command == _BLOCK_SIZE:
            state.block, bit = _number(data, bit)
            valid = 0 < state.block <= size and not channel
        elif command == _SHIFT:
            state.shift, bit = _unsigned(data, bit, _whole(2))
            valid = state.shift <= 32
        elif valid:
            width, order, mean = 0, 0, 0
            scale = state.shift if state.version > 1 else 0
            if command != _SILENCE:
                width, bit = _unsigned(data, bit, _whole(3))
            if command == _LINEAR:
                order, bit = _unsigned(data, bit, _whole(2))
                valid, order = order <= depth, min(order, depth)
                for back in range(order):
                    weights[back], bit = _signed(data, bit, _whole(5))
            if state.means:
                mean = _rounded_mean(means[channel].sum(), state.means, state.version) >> scale
            for at in range(depth):
                values[at] = history[channel, at]
            total = 0
            for at in range(depth, depth + size):
                value = 0
                if command != _SILENCE:
                    value, bit = _signed(data, bit, width)
                if command == 0:
                    value += mean
                elif command == 1:
                    value += values[at - 1]
                elif command == 2:
                    value += 2 * values[at - 1] - values[at - 2]
                elif command == 3:
                    value += 3 * (values[at - 1] - values[at - 2]) + values[at - 3]
                elif command == _LINEAR:
                    predicted = 32 if state.version > 1 else 0
                    for back in range(order):
                        predicted += weights[back] * (values[at - 1 - back] - mean)
                    value += (predicted >> 5) + mean
                values[at], total = value, total + value
                if state.type == _MU_LAW or state.type == _OLD_MU_LAW:
                    # The old type has its negative zero at -128, and the new one at -1.
                    step = value if value >= 0 else -value - (state.type == _MU_LAW)
                    value = levels[min(state.shift, 15), step & 127] * (1 if value >= 0 else -1)
                else:
                    value <<= state.shift
                out[done + at - depth, channel] = value
            for at in range(depth):
                history[channel, at] = values[size + at]
            for at in range(state.means):
                is_last = at + 1 == state.means
                means[channel, at] = (
                    _rounded_mean(total, size, state.version) << scale if is_last else means[channel, at + 1]
                )
            channel = (channel + 1) % len(history)
            done += size if valid and not channel and bit <= 8 * len(data) else 0
        if not valid or bit > 8 * len(data):
            state.status = _DAMAGED
    state.bit = bit
    return done
