"""Copy the wanted columns of a remote Parquet file to a sparse local file, ahead of their decoding."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from etl.errors import StoreError
from etl.sources.listing import SourceFile
from etl.sources.parquet.footer import Chunks, start_of
from etl.storage.filesystems import Options

# More than this is streamed, so that the temporary folder need not hold a giant row group.
MOST_COPIED_BYTES = 256 << 20
_REQUESTS, _REQUEST_BYTES = 4, 4 << 20
# Fetching a gap of this size is quicker than another request.
_GAP_BYTES = 256 << 10
# Old writers left a page's header out of their chunk's size.
_SLACK_BYTES = 128

Range = tuple[int, int]


def column_ranges(chunks: Chunks) -> list[Range]:
    """The byte ranges to request for these columns of a row group."""
    spans = []
    for chunk in chunks.values():
        start = start_of(chunk)
        spans.append((start, start + chunk.total_compressed_size + _SLACK_BYTES))
    joined: list[Range] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return [(at, min(at + _REQUEST_BYTES, end)) for start, end in joined for at in range(start, end, _REQUEST_BYTES)]


@contextmanager
def local_copy(
    file: SourceFile, options: Options, footer: bytes, groups: Sequence[list[Range]]
) -> Iterator[tuple[str, list[list[Future[None]]]]]:
    """Yield the path of the copy, and for each row group the requests to wait for before reading it."""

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

    # The file has no name, so that nothing is left behind if the process is killed.
    with tempfile.TemporaryFile() as local:
        put(b"PAR1", 0)
        put(footer, file.size_bytes - len(footer))
        pool = ThreadPoolExecutor(_REQUESTS)
        try:
            yield f"/dev/fd/{local.fileno()}", [[pool.submit(fetch, *span) for span in spans] for spans in groups]
        finally:
            pool.shutdown(cancel_futures=True)
