"""Read a source file by range requests, from any store."""

import io
from typing import Any

from etl.errors import InputError, changed_during_build
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options

LARGEST_READ_BYTES = 4 << 20


def fetch(file: SourceFile, start: int, size: int, options: Options) -> bytes:
    """One request. The result is short only at the end of the file."""
    try:
        data = file.read(start, start + size, options)
    except FileNotFoundError:
        raise InputError(f"{file}: the file was removed during the build.") from None
    if len(data) < min(size, file.size_bytes - start):
        raise changed_during_build(file)
    return data


class RangeFile(io.RawIOBase):
    """A file object that buffers its last request. With `read_ahead`, requests grow as `read` advances."""

    def __init__(self, file: SourceFile, options: Options, position: int = 0, *, read_ahead: bool = False) -> None:
        self.file, self.options, self._position, self._read_ahead = file, options, position, read_ahead
        self._buffer_start, self._buffer = 0, b""

    def view(self, offset: int, size: int, ahead_bytes: int = 0) -> memoryview:
        """The bytes at `offset`. If they take a request, `ahead_bytes` more are fetched for later calls."""
        start, end = self._buffer_start, min(offset + size, self.file.size_bytes)
        if offset < start or end > start + len(self._buffer):
            kept = self._buffer[offset - start :] if start <= offset else b""
            more = fetch(self.file, offset + len(kept), size - len(kept) + ahead_bytes, self.options)
            self._buffer_start, self._buffer = offset, kept + more
        return memoryview(self._buffer)[offset - self._buffer_start :][:size]

    def read(self, size: int = -1) -> bytes:
        size = self.file.size_bytes if size < 0 else size
        ahead_bytes = max(0, min(self._position, LARGEST_READ_BYTES) - size) if self._read_ahead else 0
        data = self.view(self._position, size, ahead_bytes)
        self._position += len(data)
        # A large read fills the buffer exactly, and a copy would double its memory.
        return self._buffer if len(data) == len(self._buffer) else bytes(data)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.file.size_bytes)[whence]
        return self._position

    def readable(self) -> bool:
        return True
