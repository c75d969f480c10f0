"""Write a large file past the page cache.

A shard is synced to disk and not read again by the build. Passing it through the cache would cost more processor time
than making it does.
"""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_PIECE_BYTES, _ALIGNMENT = 2 << 20, 4 << 10


class DirectFile:
    """A new file, which a thread writes piece by piece. At most `buffer_bytes` wait for the disk."""

    def __init__(self, path: Path, buffer_bytes: int) -> None:
        self._file = path.open("xb", buffering=0)
        self._pool, self._writes = ThreadPoolExecutor(1), deque[Future[np.ndarray]]()
        self._most_writes = max(1, buffer_bytes // _PIECE_BYTES - 1)
        self._piece, self._filled = _aligned_piece(), 0

    def fileno(self) -> int:
        return self._file.fileno()

    def write(self, data: Any) -> int:
        left = whole = np.frombuffer(data, np.uint8)
        while len(left):
            count = min(len(left), _PIECE_BYTES - self._filled)
            self._piece[self._filled : self._filled + count], left = left[:count], left[count:]
            self._filled += count
            if self._filled == _PIECE_BYTES:
                self._writes.append(self._pool.submit(self._write, self._piece, direct=True))
                reuses = self._writes[0].done() or len(self._writes) > self._most_writes
                self._piece, self._filled = self._writes.popleft().result() if reuses else _aligned_piece(), 0
        return len(whole)

    def flush(self) -> None:
        """End the writing. The last piece is short, so it must go through the cache."""
        while self._writes:
            self._writes.popleft().result()
        self._write(self._piece[: self._filled], direct=False)
        self._filled = 0

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._file.close()

    def _write(self, piece: np.ndarray, *, direct: bool) -> np.ndarray:
        import fcntl

        # Where the system or the mount has no such mode, the piece goes through the cache.
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0) * direct)
        written = 0
        while written < len(piece):
            written += self._file.write(piece[written:].data)
        return piece


def _aligned_piece() -> np.ndarray:
    room = np.empty(_PIECE_BYTES + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:_PIECE_BYTES]
