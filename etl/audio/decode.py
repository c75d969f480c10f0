"""Decode a file in any common format to mono samples at one rate, a block at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import BinaryIO

import numpy as np

from etl.audio.decoders import Unsupported, ffmpeg_frames, soundfile_blocks
from etl.audio.headers import has_several_ogg_streams, id3_bytes, is_shortened, is_truncated
from etl.audio.playhead import Playhead
from etl.audio.request import (
    BLOCK_VALUES,
    TRUNCATED,
    BadAudio,
    Block,
    ChannelsCancel,
    DecodeRequest,
    TooLong,
    check_rate,
    rounding_s,
)
from etl.errors import require

# The sum of unrelated channels has all their energy. With less than this share of it, they are out of phase.
_CANCELLED_ENERGY = 0.1


def decode(file: BinaryIO, wanted: DecodeRequest, playhead: Playhead | None = None) -> np.ndarray:
    """Decode the wanted samples: int16 if the file's samples need no change, otherwise float32.

    The segments of one file may share a `playhead`, which their caller closes.
    Raises BadAudio, TooLong and ChannelsCancel.
    """
    file.seek(0)
    if not (head := file.read(4)):
        raise BadAudio("empty audio", "the file has 0 bytes")
    start = id3_bytes(file) if head.startswith(b"ID3") else 0
    with ExitStack() as stack:
        samples = _decode_any(file, start, wanted, playhead or stack.enter_context(closing(Playhead())))
    # A segment that a truncated file still holds in full is good.
    reached_end = wanted.duration_s is None or len(samples) + 1 < wanted.duration_s * wanted.rate
    if reached_end and not wanted.legacy and is_truncated(file, start):
        raise BadAudio(*TRUNCATED)
    return _check_duration(samples, wanted)


def from_samples(frames: np.ndarray, rate: int, wanted: DecodeRequest) -> np.ndarray:
    """As `decode`, for float32 frames by channels that are in memory."""
    check_rate(rate)
    first, count = wanted.frames(rate)
    chosen = frames[first : int(min(first + count, len(frames)))]
    blocks = ((chosen[start : start + BLOCK_VALUES], rate) for start in range(0, len(chosen), BLOCK_VALUES))
    return _check_duration(_collect(blocks, wanted), wanted)


def _decode_any(file: BinaryIO, start: int, wanted: DecodeRequest, playhead: Playhead) -> np.ndarray:
    file.seek(start)
    magic = file.read(4)
    if magic == b"NIST" and not wanted.legacy and is_shortened(file, start):
        # Imported on use, since it loads numba.
        from etl.audio.shorten import shorten_frames

        return _collect(playhead.blocks(shorten_frames, file, start, wanted), wanted)
    if magic == b"fLaC" and wanted.among_many and not start:
        from etl.audio.flac import flac_blocks

        if blocks := flac_blocks(file, wanted):
            return _collect(blocks, wanted)
    if magic == b"OggS" and not wanted.legacy and has_several_ogg_streams(file, start):
        # libsndfile stops after the first stream.
        return _collect(playhead.blocks(ffmpeg_frames, file, start, wanted), wanted)
    # libsndfile guesses the length of an MP3 from its first frames, and never reads past its guess.
    if not magic.startswith(b"\xff") and (not start or magic in (b"RIFF", b"RIFX", b"RF64", b"FORM", b".snd", b"NIST")):
        try:
            return _collect(soundfile_blocks(file, start, wanted), wanted)
        except Unsupported:
            return _collect(playhead.blocks(ffmpeg_frames, file, start, wanted), wanted)
    # FFmpeg knows the tags of MP3, AAC and FLAC, and finds the encoder's delay in them.
    return _collect(playhead.blocks(ffmpeg_frames, file, 0, wanted), wanted)


def _check_duration(samples: np.ndarray, wanted: DecodeRequest) -> np.ndarray:
    found_s, duration_s = len(samples) / wanted.rate, wanted.duration_s
    if duration_s and found_s < duration_s - rounding_s(duration_s) and not wanted.legacy:
        detail = f"the row asks for {duration_s:g} s from {wanted.offset_s:g} s on, and only {found_s:g} s are there"
        raise BadAudio("segment past the end", detail)
    return samples


def _collect(blocks: Iterable[Block], wanted: DecodeRequest) -> np.ndarray:
    parts, count = [], 0
    for part in _resampled(_mono(blocks, wanted), wanted.rate):
        parts.append(part)
        if (count := count + len(part)) > wanted.most_samples:
            raise TooLong
    if not count:
        raise BadAudio("empty audio", f"no samples from {wanted.offset_s:g} s on" if wanted.offset_s else "no samples")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _mono(blocks: Iterable[Block], wanted: DecodeRequest) -> Iterator[Block]:
    """The wanted channel or mean of each block. Raises ChannelsCancel after the last."""
    energies: defaultdict[int, float] = defaultdict(float)
    energy_of_sum = 0.0
    for frames, rate in blocks:
        chosen = _chosen_channels(frames.shape[1], wanted)
        if frames.dtype.kind == "f" and not np.isfinite(frames).all():
            raise BadAudio("undecodable audio", "it has samples that are NaN or infinite")
        if len(chosen) == 1:
            yield np.ascontiguousarray(frames[:, chosen[0]]), rate
            continue
        shares = [frames[:, channel] / np.float32(len(chosen)) for channel in chosen]
        mean = sum(shares[1:], shares[0])
        for channel, share in zip(chosen, shares, strict=True):
            energies[channel] += _energy(share)
        energy_of_sum += _energy(mean)
        yield mean, rate
    if energy_of_sum < _CANCELLED_ENERGY * sum(energies.values()) and not wanted.legacy:
        raise ChannelsCancel(max(energies, key=energies.__getitem__))


def _energy(samples: np.ndarray) -> float:
    return float(np.einsum("i,i", samples, samples))


def _chosen_channels(count: int, wanted: DecodeRequest) -> tuple[int, ...]:
    if wanted.channel is None or (count == 1 and wanted.mono_matches):
        return tuple(range(count))
    chosen = (wanted.channel,) if isinstance(wanted.channel, int) else wanted.channel
    if max(chosen) >= count:
        raise BadAudio("missing channel", f"it has {count} channel{'s' if count > 1 else ''}, numbered from 0")
    return chosen


def _resampled(blocks: Iterable[Block], target: int) -> Iterator[np.ndarray]:
    """Resample blocks to `target`. Their rate may change midway, as where two files were joined."""
    stream, current = None, target
    for samples, rate in blocks:
        if rate != current:
            if stream is not None:
                yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
            stream = None if rate == target else require("soxr", "audio").ResampleStream(rate, target, 1, quality="HQ")
            current = rate
        yield samples if stream is None else stream.resample_chunk(samples)
    if stream is not None:
        yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
