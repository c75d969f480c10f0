"""Read a segment of an audio file in blocks, with libsndfile or with FFmpeg."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from etl.audio.playhead import FileView, Frames
from etl.audio.request import BLOCK_VALUES, LEAD_S, TRUNCATED, BadAudio, Block, DecodeRequest, check_rate
from etl.errors import require

# FFmpeg also reads playlists, which would make it open other files and addresses.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,shn,tta,"
    "voc,w64,wav,wv"
)
# Containers that declare a duration, and the seconds by which a codec's delay can leave a whole track short of it.
_DURATION_SLACK_S = {"flac": 0.001, "wv": 0.001, "tta": 0.001, "ape": 0.001, "caf": 0.25, "mov": 0.25, "matroska": 0.25}
# FFmpeg seeks in an MP3 by reading all that comes before, so a segment this near is decoded on from the last.
_MP3_REACH_S = 120.0
# An Ogg page has up to 255 packets, and a Vorbis packet up to 4,096 frames.
_OGG_PAGE_FRAMES = 255 * 4096


class Unsupported(Exception):
    """libsndfile could not read the file. FFmpeg may."""


@cache
def _sound_file() -> Callable[..., Any]:
    class Forward(require("soundfile", "audio").SoundFile):  # type: ignore[misc]
        """soundfile seeks after every read of a seekable file, which makes a FLAC decoder search it again."""

        def seekable(self) -> bool:
            return False

        def can_seek(self) -> bool:
            return bool(super().seekable())

    return Forward


def soundfile_blocks(file: BinaryIO, start: int, wanted: DecodeRequest) -> Iterator[Block]:
    """The wanted segment of the audio whose header is at byte `start`. Raises Unsupported and BadAudio."""
    errors = require("soundfile", "audio").SoundFileError
    file.seek(0)
    # By name, libsndfile reads without calling back into Python.
    source = getattr(file, "name", file)
    # These suffixes make libsndfile take anything at all for audio without a header.
    if start or (isinstance(source, str) and source.lower().endswith((".raw", ".au", ".snd", ".vox", ".gsm", ".mp3"))):
        source = FileView(file, start)
    try:
        with _sound_file()(source) as reader:
            if not reader.frames or reader.format == "MP3":
                raise Unsupported
            rate, channels = reader.samplerate, reader.channels
            check_rate(rate)
            first, left = wanted.frames(rate)
            if first >= reader.frames:
                return
            if first:
                _seek(reader, first, wanted)
            unmixed = channels == 1 or isinstance(wanted.channel, int)
            exact = reader.subtype == "PCM_16" and rate == wanted.rate and unmixed
            left = min(left, reader.frames - first)
            while left:
                asked = int(min(left, BLOCK_VALUES // channels))
                frames = reader.read(asked, "int16" if exact else "float32", always_2d=True)
                if len(frames) < asked and reader.format == "FLAC":
                    # The file is cut off, or its header has no length. FFmpeg tells the two apart.
                    raise Unsupported
                yield frames, rate
                left = left - asked if len(frames) == asked else 0
    except errors:
        raise Unsupported from None


def _seek(reader: Any, frame: int, wanted: DecodeRequest) -> None:
    position = frame
    if reader.format == "OGG" and not wanted.legacy:
        # libsndfile misplaces a seek into the last page of Vorbis, and gives Opus too little time to settle.
        settled = frame - round(LEAD_S * reader.samplerate)
        position = max(0, min(frame, reader.frames - _OGG_PAGE_FRAMES) if reader.subtype == "VORBIS" else settled)
    elif not (reader.can_seek() or wanted.legacy):
        position = 0
    if position:
        reader.seek(position)
    step = BLOCK_VALUES // reader.channels
    for skipped in range(position, frame, step):
        reader.read(min(step, frame - skipped), "float32")


def ffmpeg_frames(file: FileView, wanted: DecodeRequest) -> Generator[Frames, None, None]:
    """The first audio track, from before the wanted segment to its end. Raises BadAudio."""
    av = require("av", "audio")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise BadAudio("undecodable audio", "it has no audio track that can be decoded")
            yield from _track_frames(container, container.streams.audio[0], wanted)
    except av.FFmpegError as error:
        raise BadAudio("undecodable audio", f"neither libsndfile nor FFmpeg reads it ({error.strerror})") from None


def _track_frames(container: Any, track: Any, wanted: DecodeRequest) -> Iterator[Frames]:
    origin = track.start_time or 0
    # Where the next frame starts. After a seek, only the frame's time stamp tells.
    position_s: float | None = 0.0
    # Matroska's time stamps are whole milliseconds, which cannot place a sample. In Ogg they are wrong after a seek.
    exact_stamps = track.time_base and 1 / track.time_base >= track.sample_rate
    seeks = exact_stamps and (container.format.name != "ogg" or wanted.legacy)
    reach_s = (_MP3_REACH_S if container.format.name == "mp3" else -math.inf) if seeks else math.inf
    if wanted.offset_s > 2 * LEAD_S and seeks:
        container.seek(origin + int((wanted.offset_s - LEAD_S) / track.time_base), stream=track)
        position_s = None
    frame = None
    is_checked = container.format.name == "flac" and not wanted.legacy
    frames = (
        _flac_frames(container, track, None if position_s is None else 0) if is_checked else container.decode(track)
    )
    for frame in frames:
        rate = frame.sample_rate
        check_rate(rate)
        if position_s is None:
            position_s = float(((frame.pts or 0) - origin) * track.time_base)
        yield Frames(position_s, rate, frame.samples, _float_frames, frame, reach_s)
        position_s = (round(position_s * rate) + frame.samples) / rate
    if frame is not None and frame.time is not None and not wanted.legacy:
        slack_s = _DURATION_SLACK_S.get(container.format.name.partition(",")[0])
        if slack_s and frame.time + frame.samples / frame.sample_rate + slack_s < _declared_s(container, track):
            raise BadAudio(*TRUNCATED)


def _flac_frames(container: Any, track: Any, due: int | None) -> Iterator[Any]:
    """By itself, FFmpeg decodes a frame whatever its checksum, and passes over one whose header is damaged.

    `due` is the sample at which the first frame must begin, if that is known.
    """
    track.codec_context.options, track.codec_context.thread_count = {"err_detect": "crccheck+explode"}, 1
    for frame in container.decode(track):
        if due not in (None, frame.pts):
            raise BadAudio("undecodable audio", "a frame is damaged")
        due = frame.pts + frame.samples
        yield frame


def _declared_s(container: Any, track: Any) -> float:
    if track.duration:
        return float(track.duration * track.time_base)
    # A video may go on after its audio has ended.
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _float_frames(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    half = np.float32(2.0 ** (8 * values.dtype.itemsize - 1))
    return (values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / half
