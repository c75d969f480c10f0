"""Read any range of a file in a zip archive, without unpacking it to a disk.

Deflate can only be read from its start. So a process saves the state of the decompressor at intervals, and a read
goes on from the last state before it.
"""

import struct
import threading
import zipfile
import zlib
from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from etl.errors import InputError
from etl.sources.range_file import LARGEST_READ_BYTES, RangeFile, fetch
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options

_HEADER = struct.Struct("<4s22x2H")
_STEP_BYTES, _INPUT_BYTES, _FIRST_READ_BYTES = 1 << 20, 16 << 10, 64 << 10
# Each takes about 50 KiB.
_CHECKPOINTS = 128
# A larger member that is not compressed is read like a plain file, since its checksum would need all of it.
_MOST_CHECKED_BYTES = 16 << 20
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz", 98: "PPMd"}


@dataclass(frozen=True)
class Member:
    archive: SourceFile
    name: str
    offset: int
    """Where its header starts in the archive."""
    stored_bytes: int
    size_bytes: int
    method: int
    crc: int
    is_encrypted: bool
    sheet: str = ""
    """The name of the sheet, if this is the part of a workbook that holds one."""

    def check_readable(self) -> None:
        if self.is_encrypted:
            raise InputError(f"{self.archive}: `{self.name}` is encrypted. Unpack the archive with its password.")
        if self.method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            method = _METHODS.get(self.method, f"method {self.method}")
            raise InputError(
                f"{self.archive}: `{self.name}` is compressed with {method}, and only Deflate is read. Unpack it."
            )

    def read(self, start: int, end: int, options: Options) -> bytes:
        self.check_readable()
        return (_kept_reader if self.size_bytes > _STEP_BYTES else _Reader)(self).read(start, end, options)

    def damaged(self, finding: str) -> InputError:
        return InputError(f"{self.archive}: the archive is damaged, since `{self.name}` {finding}. Copy it again.")


@dataclass
class _State:
    inflater: Any
    used: int = 0
    """The stored bytes that have been taken."""
    position: int = 0
    crc: int = 0

    def copy(self) -> "_State":
        return replace(self, inflater=self.inflater and self.inflater.copy())


class _Reader:
    def __init__(self, member: Member) -> None:
        self._member, self._lock = member, threading.Lock()
        self._archive, self._data_offset = RangeFile(member.archive, {}), 0
        inflater = zlib.decompressobj(-zlib.MAX_WBITS) if member.method == zipfile.ZIP_DEFLATED else None
        self._checkpoints, self._recent = [_State(inflater)], deque[_State](maxlen=8)
        self._interval = max(_STEP_BYTES, member.size_bytes // _CHECKPOINTS)

    def read(self, start: int, end: int, options: Options) -> bytes:
        member = self._member
        with self._lock:
            self._archive.options = options
            self._data_offset = self._data_offset or self._find_data(end)
            if member.method == zipfile.ZIP_DEFLATED or member.size_bytes <= _MOST_CHECKED_BYTES:
                return self._unpacked(start, end)
        return fetch(member.archive, self._data_offset + start, end - start, options)

    def _find_data(self, wanted_bytes: int) -> int:
        """A small member comes with its header, in one request."""
        member = self._member
        ahead_bytes = min(member.stored_bytes, max(wanted_bytes, _INPUT_BYTES), _STEP_BYTES) + 1024
        header = self._archive.view(member.offset, _HEADER.size, ahead_bytes) if member.offset >= 0 else b""
        if len(header) < _HEADER.size or header[:4] != b"PK\3\4":
            raise member.damaged("is not where its list of files says")
        return member.offset + _HEADER.size + sum(_HEADER.unpack(header)[1:])

    def _unpacked(self, start: int, end: int) -> bytes:
        earlier = (state for state in (*self._checkpoints, *self._recent) if state.position <= start)
        state, blocks = max(earlier, key=lambda state: state.position).copy(), []
        while state.position < start:
            self._advance(state, start)
        while state.position < end:
            blocks.append(self._advance(state, end))
        if end == self._member.size_bytes and state.crc != self._member.crc:
            raise self._member.damaged("does not match its checksum")
        self._recent.append(state)
        return b"".join(blocks)

    def _advance(self, state: _State, stop: int) -> bytes:
        """Unpack some more bytes, none of them beyond `stop`."""
        most, left = min(stop - state.position, _STEP_BYTES), self._member.stored_bytes - state.used
        size = min(left, _INPUT_BYTES if state.inflater else most)
        ahead_bytes = min(max(state.used, _FIRST_READ_BYTES), LARGEST_READ_BYTES, left - size)
        stored = self._archive.view(self._data_offset + state.used, size, ahead_bytes)
        try:
            data = state.inflater.decompress(stored, most) if state.inflater else bytes(stored)
        except zlib.error:
            raise self._member.damaged("cannot be decompressed") from None
        if not data and (not len(stored) or state.inflater.eof):
            raise self._member.damaged("ends early")
        state.used += len(stored) - len(state.inflater.unconsumed_tail if state.inflater else b"")
        state.position, state.crc = state.position + len(data), zlib.crc32(data, state.crc)
        if state.position >= self._checkpoints[-1].position + self._interval:
            self._checkpoints.append(state.copy())
        return data


_kept_reader = lru_cache(maxsize=2)(_Reader)
