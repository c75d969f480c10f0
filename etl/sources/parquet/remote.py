"""Parquet files in a bucket. The wanted columns are copied to a sparse local file, a little ahead of their decoding."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow.parquet as pq

from etl.errors import StoreError
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

# More than this is streamed, so that the temporary folder need not hold a giant row group.
MOST_COPIED_BYTES = 256 << 20
_REQUESTS, _REQUEST_BYTES = 4, 4 << 20
# Fetching a gap of this size is quicker than another request.
_GAP_BYTES = 256 << 10
# Old writers left a page's header out of their chunk's size.
_SLACK_BYTES = 128

Range = tuple[int, int]


class Remote:
    """A remote file whose failures stay StoreErrors on their way through pyarrow, apart from damage to the file."""

    closed = False

    def __init__(self, file: SourceFile, options: Options) -> None:
        self._file, self._options, self._position = file, options, 0
        self._tail = b""

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data = self._file.read(self._position, self._position + size, self._options)
        self._position += len(data)
        if self._position == self._file.size_bytes and len(data) > len(self._tail):
            self._tail = data
        return data

    def footer(self, size_bytes: int) -> bytes:
        """With its length and the magic number after it. Most are known from the first read."""
        end = self._file.size_bytes
        known = len(self._tail) >= size_bytes + 8
        return self._tail if known else self._file.read(end - size_bytes - 8, end, self._options)

    def close(self) -> None:
        self.closed = True


def ranges_of(group: pq.RowGroupMetaData, columns: Collection[str]) -> list[Range]:
    """The requests for these top-level columns of a row group."""
    spans = []
    for chunk in map(group.column, range(group.num_columns)):
        parts = chunk.path_in_schema.split(".")
        if any(".".join(parts[: n + 1]) in columns for n in range(len(parts))):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
            spans.append((start, start + chunk.total_compressed_size + _SLACK_BYTES))
    joined: list[Range] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return [(at, min(at + _REQUEST_BYTES, end)) for start, end in joined for at in range(start, end, _REQUEST_BYTES)]


class Copy:
    def __init__(self, path: str, requests: list[list[Future[None]]]) -> None:
        self.path, self._requests = path, requests

    def wait(self, place: int) -> None:
        """Until the row group at this place among those asked for has arrived."""
        for request in self._requests[place]:
            request.result()


@contextmanager
def copied(file: SourceFile, options: Options, footer: bytes, groups: Sequence[list[Range]]) -> Iterator[Copy]:
    def put(data: bytes, at: int) -> None:
        try:
            while data:
                written = os.pwrite(local.fileno(), data, at)
                data, at = data[written:], at + written
        except OSError as error:
            raise StoreError(
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with more room."
            ) from None

    def fetch(start: int, end: int) -> None:
        data = file.read(start, end, options)
        if len(data) != max(0, min(end, file.size_bytes) - start):
            raise StoreError(f"{file}: the file changed while it was read, or its server ignores ranges.")
        put(data, start)

    # It has no name, so that nothing remains of it if the process is killed.
    with tempfile.TemporaryFile() as local:
        put(b"PAR1", 0)
        put(footer, file.size_bytes - len(footer))
        pool = ThreadPoolExecutor(_REQUESTS)
        try:
            yield Copy(f"/dev/fd/{local.fileno()}", [[pool.submit(fetch, *span) for span in own] for own in groups])
        finally:
            pool.shutdown(cancel_futures=True)
