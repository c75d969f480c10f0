"""Prefetching: make requests to a bucket or a disk concurrently, before their answers are needed."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, TypeVar

Item = TypeVar("Item")
T = TypeVar("T")

_REQUESTS = 16
# Linux fetches little more than this for one call.
_ADVISED_BYTES = 1 << 20


def prefetched(fetch: Callable[[Item], T], items: Sequence[Item], sizes: Sequence[int], room_bytes: int) -> Iterator[T]:
    """`map(fetch, items)`, prefetching later items while their `sizes` fit in `room_bytes`. 0 starts no threads."""
    if not room_bytes or len(items) < 2:
        yield from map(fetch, items)
        return
    pool, waiting, sent = ThreadPoolExecutor(_REQUESTS), deque[Future[T]](), 0
    try:
        for number in range(len(items)):
            while sent < len(items) and len(waiting) < 4 * _REQUESTS and (not waiting or sizes[sent] <= room_bytes):
                waiting.append(pool.submit(fetch, items[sent]))
                room_bytes, sent = room_bytes - sizes[sent], sent + 1
            yield waiting.popleft().result()
            room_bytes += sizes[number]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_soon(file: IO[bytes], start: int, size_bytes: int) -> None:
    """Have the system fetch a range of a local file in the background, where it can."""
    with suppress(OSError, AttributeError):
        for at in range(start, start + size_bytes, _ADVISED_BYTES):
            os.posix_fadvise(file.fileno(), at, min(_ADVISED_BYTES, start + size_bytes - at), os.POSIX_FADV_WILLNEED)
