"""Decode the usual speech clip, a short mono 16-bit FLAC file, faster than libsndfile and to the same samples."""

import io
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from etl.audio.flac_kernels import HISTORY, PADDING_BYTES, crc_tables, decode_frames
from etl.audio.request import BLOCK_VALUES, Block, DecodeRequest, check_rate

# The file and its samples are held whole.
_MOST_SAMPLES, _MOST_BYTES = 1 << 22, 16 << 20
_MONO_16_BITS = 15
_CRC_TABLES = crc_tables()


def flac_blocks(file: BinaryIO, wanted: DecodeRequest) -> Iterator[Block] | None:
    """The blocks that `soundfile_blocks` gives. None for a file of another kind, a damaged one, or a short segment."""
    size_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(26)
    info = int.from_bytes(head[18:], "big")
    rate, layout, total = info >> 44, info >> 36 & 255, info & (1 << 36) - 1
    first, count = wanted.frames(rate)
    if head[4:8] not in (b"\0\0\0\x22", b"\x80\0\0\x22") or layout != _MONO_16_BITS or size_bytes > _MOST_BYTES:
        return None
    if first or not 0 < total <= min(_MOST_SAMPLES, 2 * count):
        return None
    data = b"".join([head, file.read(), bytes(PADDING_BYTES)])
    out = np.zeros(HISTORY + total, np.int16)
    if not decode_frames(
        np.frombuffer(data, np.uint8), _first_frame(data), _CRC_TABLES, np.zeros(HISTORY, np.int64), out
    ):
        return None
    check_rate(rate)
    samples = out[HISTORY : HISTORY + int(min(count, total)), None]
    if rate == wanted.rate:
        return iter([(samples, rate)])
    return (
        (samples[at : at + BLOCK_VALUES] / np.float32(1 << 15), rate) for at in range(0, len(samples), BLOCK_VALUES)
    )


def _first_frame(data: bytes) -> int:
    """The offset after the blocks of metadata."""
    at, is_last = 4, False
    while not is_last and at < len(data):
        is_last, at = data[at] >= 128, at + 4 + int.from_bytes(data[at + 1 : at + 4], "big")
    return at
