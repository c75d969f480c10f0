"""Keep a decoder open between the segments of one recording, where it cannot seek, or seeks only by reading."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from etl.audio.request import LEAD_S, BadAudio, Block, DecodeRequest

# How many frames are kept behind the playhead, for segments that overlap: 44 s at 48 kHz.
_KEPT_FRAMES = 1 << 21


class Frames(NamedTuple):
    """Consecutive frames, as a decoder gives them."""

    start_s: float
    rate: int
    length: int
    convert: Callable[[Any], np.ndarray]
    """Gives `data` as float32 frames by channels."""
    data: Any
    reach_s: float
    """How far ahead a segment may start and be decoded on from here. -inf where that would change its samples."""


class FileView:
    """A file from `start` on, with a position of its own, and without the name by which FFmpeg would guess a format."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self.file, self._start, self._position = file, start, 0

    def read(self, size: int = -1) -> bytes:
        self.file.seek(self._start + self._position)
        data = self.file.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = self.file.seek(0, whence) - self._start if whence == 2 else self._position * whence
        self._position = max(0, origin + offset)
        return self._position

    def tell(self) -> int:
        return self._position


Decoder = Callable[[FileView, DecodeRequest], Generator[Frames, None, None]]


class Playhead:
    """An open decoder and its last frames. Each segment has the samples that a new decoder would give."""

    def __init__(self) -> None:
        self._open: tuple[FileView, Generator[Frames, None, None]] | None = None
        self._kept: deque[Frames] = deque()
        self._kept_frames = 0
        self._failure: BadAudio | None = None

    def blocks(self, decoder: Decoder, file: BinaryIO, start: int, wanted: DecodeRequest) -> Iterator[Block]:
        """The wanted segment. Each call may bring another handle of the file. Raises BadAudio."""
        if self._open and self._reaches(wanted.offset_s):
            self._open[0].file = file
            blocks = self._segment(wanted)
            try:
                first = next(blocks, None)
            except BadAudio:
                # A seek may pass over the damage.
                if self._kept[-1].reach_s == math.inf:
                    raise
            else:
                yield from chain([first], blocks) if first else ()
                return
        self.close()
        view = FileView(file, start)
        self._open = view, decoder(view, wanted)
        yield from self._segment(wanted)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open, self._kept, self._kept_frames, self._failure = None, deque(), 0, None

    def _reaches(self, offset_s: float) -> bool:
        if not self._kept:
            return False
        oldest, newest = self._kept[0], self._kept[-1]
        # After a seek, a decoder's first frames are not yet right.
        settled_s = oldest.start_s and oldest.start_s + LEAD_S
        return settled_s <= offset_s <= newest.start_s + newest.reach_s

    def _segment(self, wanted: DecodeRequest) -> Iterator[Block]:
        for frames in chain(list(self._kept), self._decoded()):
            first, count = wanted.frames(frames.rate)
            at = round(frames.start_s * frames.rate)
            if first - frames.length < at < first + count:
                stop = int(min(frames.length, first + count - at))
                yield frames.convert(frames.data)[max(0, first - at) : stop], frames.rate
            if at + frames.length >= first + count:
                return

    def _decoded(self) -> Iterator[Frames]:
        assert self._open is not None
        if self._failure:
            raise BadAudio(self._failure.reason, self._failure.detail)
        try:
            for frames in self._open[1]:
                self._kept.append(frames)
                self._kept_frames += frames.length
                while self._kept_frames - self._kept[0].length >= _KEPT_FRAMES:
                    self._kept_frames -= self._kept.popleft().length
                yield frames
        except BadAudio as failure:
            self._failure = BadAudio(failure.reason, failure.detail)
            raise
