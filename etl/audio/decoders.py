"""Read a segment of an audio file in blocks, with libsndfile or with FFmpeg."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from etl.audio.request import BLOCK_VALUES, BadAudio, Block, DecodeRequest, check_rate
from etl.errors import require

TRUNCATED = "truncated audio", "the file is cut off before the end that it declares"
# FFmpeg also reads playlists, which would make it open other files and addresses.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,shn,tta,"
    "voc,w64,wav,wv"
)
# Containers that declare a duration, and the seconds by which a codec's delay can leave a whole track short of it.
_DURATION_SLACK_S = {"flac": 0.001, "wv": 0.001, "tta": 0.001, "ape": 0.001, "caf": 0.25, "mov": 0.25, "matroska": 0.25}
# Decoders need some of what comes before a sample. Opus, which needs the most, has long settled after this.
_LEAD_S = 1.0
# An Ogg page has up to 255 packets, and a Vorbis packet up to 4,096 frames.
_OGG_PAGE_FRAMES = 255 * 4096


class Unsupported(Exception):
    """libsndfile could not read the file. FFmpeg may."""


class _FileView:
    """A file from `start` on, without the name by which a decoder would guess its format."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self.read, self._file, self._start = file.read, file, start
        file.seek(start)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset if whence else offset + self._start, whence) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start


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
        source = _FileView(file, start)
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
        settled = frame - round(_LEAD_S * reader.samplerate)
        position = max(0, min(frame, reader.frames - _OGG_PAGE_FRAMES) if reader.subtype == "VORBIS" else settled)
    elif not (reader.can_seek() or wanted.legacy):
        position = 0
    if position:
        reader.seek(position)
    step = BLOCK_VALUES // reader.channels
    for skipped in range(position, frame, step):
        reader.read(min(step, frame - skipped), "float32")


def ffmpeg_blocks(file: BinaryIO, start: int, wanted: DecodeRequest) -> Iterator[Block]:
    """The wanted segment of the first audio track, whose container starts at byte `start`. Raises BadAudio."""
    av = require("av", "audio")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        with av.open(_FileView(file, start), "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise BadAudio("undecodable audio", "it has no audio track that can be decoded")
            yield from _track_blocks(container, container.streams.audio[0], wanted)
    except av.FFmpegError as error:
        raise BadAudio("undecodable audio", f"neither libsndfile nor FFmpeg reads it ({error.strerror})") from None


def _track_blocks(container: Any, track: Any, wanted: DecodeRequest) -> Iterator[Block]:
    origin = track.start_time or 0
    # Where the next frame starts. After a seek, only the frame's time stamp tells.
    position_s: float | None = 0.0
    # Matroska's time stamps are whole milliseconds, which cannot place a sample. In Ogg they are wrong after a seek.
    exact_stamps = track.time_base and 1 / track.time_base >= track.sample_rate
    if wanted.offset_s > 2 * _LEAD_S and exact_stamps and (container.format.name != "ogg" or wanted.legacy):
        container.seek(origin + int((wanted.offset_s - _LEAD_S) / track.time_base), stream=track)
        position_s = None
    frame = None
    for frame in container.decode(track):
        rate = frame.sample_rate
        check_rate(rate)
        if position_s is None:
            position_s = float(((frame.pts or 0) - origin) * track.time_base)
        first, count = wanted.frames(rate)
        at = round(position_s * rate)
        if first - frame.samples < at < first + count:
            yield _float_frames(frame)[max(0, first - at) : int(min(frame.samples, first + count - at))], rate
        if at + frame.samples >= first + count:
            return
        position_s = (at + frame.samples) / rate
    if frame is not None and frame.time is not None and not wanted.legacy:
        slack_s = _DURATION_SLACK_S.get(container.format.name.partition(",")[0])
        if slack_s and frame.time + frame.samples / frame.sample_rate + slack_s < _declared_s(container, track):
            raise BadAudio(*TRUNCATED)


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
