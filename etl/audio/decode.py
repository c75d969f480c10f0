"""From a file in any common format to mono samples at one rate, a block at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from etl.errors import require

_BLOCK_VALUES = 1 << 18
# A damaged header can claim any rate, and the resampler's memory follows the ratio.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
# FFmpeg also reads playlists, which would make it open other files and addresses.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,shn,tta,"
    "voc,w64,wav,wv"
)
# Decoders need some of what comes before a sample. Opus, which needs the most, has long settled after this.
_LEAD_S = 1.0


class BadAudio(Exception):
    """`reason` is one of a few fixed phrases."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class TooLong(Exception):
    """Decoding stopped at the limit."""


class _Unread(Exception):
    """soundfile could not read the file. FFmpeg may."""


@dataclass(frozen=True)
class Wanted:
    rate: int
    channel: int | None
    """None is the mean of all."""
    most_samples: int
    offset_s: float = 0.0
    duration_s: float | None = None

    def frames(self, rate: int) -> tuple[int, float]:
        """The first frame wanted of a file at this rate, and how many."""
        return round(self.offset_s * rate), math.inf if self.duration_s is None else round(self.duration_s * rate)


# Frames by channels, and their rate.
Block = tuple[np.ndarray, int]


def decode(file: BinaryIO, wanted: Wanted) -> np.ndarray:
    """The samples: int16 where the file's own need no change, otherwise float32. Raises BadAudio and TooLong."""
    head = file.read(4)
    if not head:
        raise BadAudio("empty audio", "the file has 0 bytes")
    # libsndfile guesses the length of an MP3 from its first frames, and never reads past its guess.
    if not (head.startswith(b"ID3") or head[0] == 0xFF):
        file.seek(0)
        try:
            return _joined(_soundfile_blocks(file, wanted), wanted)
        except _Unread:
            pass
    file.seek(0)
    return _joined(_ffmpeg_blocks(file, wanted), wanted)


def from_samples(samples: np.ndarray, rate: int, wanted: Wanted) -> np.ndarray:
    """As `decode`, for mono float32 samples that are in memory."""
    _check_rate(rate)
    first, count = wanted.frames(rate)
    chosen = samples[first : int(min(first + count, len(samples))), None]
    starts = range(0, len(chosen), _BLOCK_VALUES)
    return _joined(((chosen[start : start + _BLOCK_VALUES], rate) for start in starts), wanted)


def _joined(blocks: Iterable[Block], wanted: Wanted) -> np.ndarray:
    parts, count = [], 0
    for part in _resampled(((_mono(frames, wanted.channel), rate) for frames, rate in blocks), wanted.rate):
        parts.append(part)
        if (count := count + len(part)) > wanted.most_samples:
            raise TooLong
    if not count:
        raise BadAudio("empty audio", f"no samples from {wanted.offset_s:g} s on" if wanted.offset_s else "no samples")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _mono(frames: np.ndarray, channel: int | None) -> np.ndarray:
    channels = frames.shape[1]
    if channel is not None and channel >= channels:
        raise BadAudio("missing channel", f"it has {channels} channel{'s' * (channels > 1)}, numbered from 0")
    if frames.dtype.kind == "f" and not np.isfinite(frames).all():
        raise BadAudio("undecodable audio", "it has samples that are NaN or infinite")
    if channel is None and channels > 1:
        return sum(frames[:, i] / np.float32(channels) for i in range(channels))  # type: ignore[return-value]
    return np.ascontiguousarray(frames[:, channel or 0])


def _resampled(blocks: Iterable[Block], target: int) -> Iterator[np.ndarray]:
    """The rate may change on the way, as where two files were joined."""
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


def _check_rate(rate: int) -> None:
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise BadAudio("undecodable audio", f"its sample rate is {rate} Hz")


@cache
def _sound_file() -> Callable[..., Any]:
    class Forward(require("soundfile", "audio").SoundFile):  # type: ignore[misc]
        """soundfile seeks after every read of a seekable file, which makes a FLAC decoder search it again."""

        def seekable(self) -> bool:
            return False

    return Forward


def _soundfile_blocks(file: BinaryIO, wanted: Wanted) -> Iterator[Block]:
    errors = require("soundfile", "audio").SoundFileError
    # By name, libsndfile reads without calling back into Python.
    source = getattr(file, "name", file)
    if isinstance(source, str) and source.lower().endswith((".raw", ".au", ".snd", ".vox", ".gsm", ".mp3")):
        # These names make it take anything at all for audio without a header.
        source = _Nameless(file)
    try:
        with _sound_file()(source) as sound:
            if not sound.frames or sound.format == "MP3":
                raise _Unread
            rate, channels = sound.samplerate, sound.channels
            _check_rate(rate)
            first, left = wanted.frames(rate)
            if first >= sound.frames:
                return
            if first:
                sound.seek(first)
            exact = sound.subtype == "PCM_16" and rate == wanted.rate and (channels == 1 or wanted.channel is not None)
            left = min(left, sound.frames - first)
            while left:
                asked = int(min(left, _BLOCK_VALUES // channels))
                frames = sound.read(asked, "int16" if exact else "float32", always_2d=True)
                yield frames, rate
                left = left - asked if len(frames) == asked else 0
    except errors:
        raise _Unread from None


class _Nameless:
    def __init__(self, file: BinaryIO) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _ffmpeg_blocks(file: BinaryIO, wanted: Wanted) -> Iterator[Block]:
    av = require("av", "audio")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(_Nameless(file), "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise BadAudio("undecodable audio", "it has no audio track that can be decoded")
            yield from _track_blocks(container, container.streams.audio[0], wanted)
    except av.FFmpegError as error:
        raise BadAudio("undecodable audio", f"neither libsndfile nor FFmpeg reads it ({error.strerror})") from None


def _track_blocks(container: Any, track: Any, wanted: Wanted) -> Iterator[Block]:
    origin = track.start_time or 0
    # Where the next frame starts. After a seek, only its own time stamp tells.
    position_s: float | None = 0.0
    # Matroska's time stamps are whole milliseconds, which cannot place a sample.
    if wanted.offset_s > 2 * _LEAD_S and track.time_base and 1 / track.time_base >= track.sample_rate:
        container.seek(origin + int((wanted.offset_s - _LEAD_S) / track.time_base), stream=track)
        position_s = None
    for frame in container.decode(track):
        rate = frame.sample_rate
        _check_rate(rate)
        if position_s is None:
            position_s = float(((frame.pts or 0) - origin) * track.time_base)
        first, count = wanted.frames(rate)
        at = round(position_s * rate)
        if at >= first + count:
            return
        if at + frame.samples > first:
            yield _float_frames(frame)[max(0, first - at) : int(min(frame.samples, first + count - at))], rate
        position_s = (at + frame.samples) / rate


def _float_frames(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    half = np.float32(2.0 ** (8 * values.dtype.itemsize - 1))
    return (values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / half
