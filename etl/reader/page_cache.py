"""Reading what the system holds in memory, which takes less time than handing the read to another thread."""

import os

import pyarrow as pa

# So many reads in a row must come from memory before the next is expected to.
_STREAK = 8


class PageCache:
    """Reads that never wait for a disk. Only Linux has them, and not on network mounts."""

    def __init__(self) -> None:
        self._works, self._hits = hasattr(os, "RWF_NOWAIT"), 0

    @property
    def is_warm(self) -> bool:
        return self._works and self._hits >= _STREAK

    def read(self, path: str, start: int, size_bytes: int) -> pa.Buffer | None:
        """A range of a file, if all of it is in memory. The usual read is left to report any fault."""
        return buffer if self._works and self.fill(buffer := pa.allocate_buffer(size_bytes), path, start) else None

    def fill(self, buffer: pa.Buffer, path: str, start: int) -> bool:
        """Read a range into a buffer of its size, and return whether all of it was in memory."""
        count = -1
        try:
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                count = os.preadv(file, [buffer], start, os.RWF_NOWAIT)
            finally:
                os.close(file)
        except OSError as error:
            self._works = isinstance(error, BlockingIOError)
        self._hits = self._hits + 1 if count == len(buffer) else 0
        return count == len(buffer)
