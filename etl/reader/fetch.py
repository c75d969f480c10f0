"""Getting verified blocks from the store: concurrent range requests, retries, time-outs and the disk cache."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import tenacity
import xxhash

from etl.errors import DatasetError, InputError, StoreError
from etl.reader.arguments import Count, Folder, Seconds, check_fields
from etl.reader.cache import DiskCache
from etl.reader.catalog import Catalog
from etl.reader.epoch.order import Block
from etl.reader.page_cache import PageCache
from etl.reader.stats import Stats
from etl.reader.threads import Workers
from etl.storage.filesystems import is_refusal
from etl.storage.manifest import Shard, Span
from etl.storage.shard import parse_block, parse_index, view_block

T = TypeVar("T")

# About 25 MB for shards of the usual size. A footer that is evicted is fetched again.
_KEPT_FOOTERS = 16_384
# Collating such rows leaves the GIL free for long enough.
_LONG_ROW_BYTES = 32 << 10
_BACKOFF_S = tenacity.wait_exponential(multiplier=0.1, max=10)


@dataclass(frozen=True, kw_only=True)
class Fetch:
    """How blocks are fetched. Nothing here changes a batch."""

    # Read this far ahead of the blocks in use. The default is 64 MiB for a bucket, and 16 or 32 MiB for a disk.
    ahead_bytes: Count | None = None
    # Requests in flight. The default is 16 for a bucket and 4 for a disk.
    concurrency: Count | None = None
    # Give up on a request after this long, retries included.
    timeout_s: Seconds = 120.0
    # Keep fetched blocks in this folder, up to this size.
    cache_dir: Folder | None = None
    cache_bytes: Count | None = None
    # With `follow`: wait this long for a build to start, or for its next heartbeat.
    silence_s: Seconds = 60.0

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.cache_dir is None) != (self.cache_bytes is None):
            raise InputError("A disk cache needs both `cache_dir` and `cache_bytes`, its size limit.")


class FetchState:
    """What is kept between passes. No thread, lock or connection is, so a reader can be forked and pickled."""

    def __init__(self, options: Fetch) -> None:
        self.options = options
        self.stats = Stats()
        self.cache = None if options.cache_dir is None else DiskCache(options.cache_dir, options.cache_bytes or 0)
        # For each footer's checksum, a row of offset, size and checksum for each block.
        self.footers: dict[str, np.ndarray] = {}


class _NotInMemoryError(Exception):
    """The read could hang, so it is left to a thread that can be given up on."""


class Fetcher:
    """Makes the requests of one pass over the data.

    Threads read ahead. While local blocks come from memory, several threads would only compete for the GIL. Blocks of
    short rows are then read by the thread that waits for them, and those of long rows by one other.
    """

    def __init__(self, catalog: Catalog, state: FetchState) -> None:
        self._store = catalog.store
        self._schema = catalog.schema
        self._state = state
        self._timeout_s = state.options.timeout_s
        self._workers = Workers(state.options.concurrency or (4 if self._store.is_local else 16))
        self._copier = Workers(1)
        self._has_long_rows = sum(own.size_bytes - _LONG_ROW_BYTES * own.rows for own in catalog.buckets) > 0
        on_disk = 32 << 20 if self._has_long_rows else 16 << 20
        self.ahead_bytes = state.options.ahead_bytes or (on_disk if self._store.is_local else 64 << 20)
        self._lock = threading.Lock()
        self._loading: dict[str, Future[np.ndarray]] = {}
        # A private generator: drawing from the global one would disturb a seeded trainer.
        self._jitter = random.Random()
        self._page_cache, self._waiter = PageCache(), threading.get_ident()
        self._deferred: WeakKeyDictionary[Future[pa.RecordBatch], Block] = WeakKeyDictionary()

    def request(self, block: Block) -> "Future[pa.RecordBatch]":
        request: Future[pa.RecordBatch] = Future()
        if not self._page_cache.is_warm or self._state.cache is not None:
            self._workers.submit(request, partial(self._block, block))
        elif self._has_long_rows:
            self._copier.submit(request, self._from_memory(block))
        else:
            self._deferred[request] = block
        return request

    def wait(self, block: Block, request: "Future[pa.RecordBatch]") -> pa.RecordBatch:
        """Return the block. Times out even where the read cannot be interrupted, as on a hung network mount."""
        if request in self._deferred:
            try:
                request.set_result(found := self._from_memory(block)())
                del self._deferred[request]
                return found
            except _NotInMemoryError:
                for deferred, own in list(self._deferred.items()):
                    self._workers.submit(deferred, partial(self._block, own))
                self._deferred.clear()
        while True:
            finished = self._workers.finished + self._copier.finished
            with suppress(TimeoutError):
                return request.result(self._timeout_s + 1)
            # The request may be queued behind others, so keep waiting while any of them finishes.
            if self._workers.finished + self._copier.finished == finished:
                raise self._timed_out(block.shard, f"block {block.number}", "no answer")

    def close(self) -> None:
        self._workers.close()
        self._copier.close()

    def _from_memory(self, block: Block) -> Callable[[], pa.RecordBatch]:
        """A call that gets a cached block and holds the GIL only briefly. It leaves any other case to `_block`."""
        if (footer := self._state.footers.get(block.shard.index.checksum)) is None:
            return partial(self._block, block)
        offset, size, digest = footer[block.number].tolist()
        # Many blocks of long rows are held at once. Arrow's pool, with its huge pages, is slow to grow by so much.
        data = pa.py_buffer(np.empty(size, np.uint8)) if self._has_long_rows else pa.allocate_buffer(size)
        path = self._store.uri(block.shard.path)

        def read() -> pa.RecordBatch:
            if not self._page_cache.fill(data, path, offset) or xxhash.xxh3_64_intdigest(data) != digest:
                return self._block(block)
            with self._lock:
                self._state.stats.requests += 1
                self._state.stats.fetched_bytes += size
            return view_block(data, *block, self._schema, self._store.place(block.shard.path))

        return read

    def _block(self, block: Block) -> pa.RecordBatch:
        shard, number = block
        if shard.blocks == 1:
            return self._only_block(shard)
        offset, size, digest = self._footer(shard)[number].tolist()
        span = Span(offset=offset, size_bytes=size, checksum=f"{digest:016x}")
        place = self._store.place(shard.path)
        return self._read(
            shard, span, f"block {number}", lambda data: parse_block(data, shard, number, span, self._schema, place)
        )

    def _only_block(self, shard: Shard) -> pa.RecordBatch:
        """One request fetches a small shard with its footer, which halves the wait for many small segments."""
        place = self._store.place(shard.path)

        def parse(data: Any) -> pa.RecordBatch:
            [span] = parse_index(data[shard.index.offset :][: shard.index.size_bytes], shard, place)
            return parse_block(data[span.offset :][: span.size_bytes], shard, 0, span, self._schema, place)

        return self._read(shard, Span(offset=0, size_bytes=shard.size_bytes, checksum=shard.checksum), "block 0", parse)

    def _footer(self, shard: Shard) -> np.ndarray:
        """Fetch a shard's footer once, however many of its blocks are wanted at the same time."""
        footers, key = self._state.footers, shard.index.checksum
        future: Future[np.ndarray] = Future()
        with self._lock:
            if (known := footers.get(key)) is not None:
                return known
            # The waiter's read ends at once or fails, so it neither waits for another's nor makes others wait.
            loading = future if threading.get_ident() == self._waiter else self._loading.setdefault(key, future)
        if loading is not future:
            return loading.result()
        try:
            place = self._store.place(shard.path)
            spans = self._read(shard, shard.index, "the footer", lambda data: parse_index(data, shard, place))
            footer = np.array([(span.offset, span.size_bytes, int(span.checksum, 16)) for span in spans], np.uint64)
        except BaseException as error:
            future.set_exception(error)
            raise
        with self._lock:
            if len(footers) >= _KEPT_FOOTERS:
                footers.popitem()
            footers[key] = footer
            self._loading.pop(key, None)
        future.set_result(footer)
        return footer

    def _read(self, shard: Shard, span: Span, what: str, parse: Callable[[Any], T]) -> T:
        """Read a range from the cache or the store, and return it parsed. `parse` verifies it."""
        cache, stats = self._state.cache, self._state.stats
        if cache is not None and (data := cache.get(span)) is not None:
            with self._lock:
                stats.cached_bytes += len(data)
            return parse(data)
        data = self._download(shard, span, what, is_retry=False)
        try:
            result = parse(data)
        except DatasetError:
            # The bytes may have been damaged in transit.
            data = self._download(shard, span, what, is_retry=True)
            result = parse(data)
        if cache is not None:
            cache.put(span, data)
        return result

    def _download(self, shard: Shard, span: Span, what: str, *, is_retry: bool) -> pa.Buffer:
        try:
            if self._store.is_local:
                return self._request_range(shard, span, self._timeout_s, is_retry)
            return self._request_with_retries(shard, span, is_retry)
        except FileNotFoundError:
            raise DatasetError(
                f"{self._store.place(shard.path)}: the shard is missing. Restore it, or build the dataset again."
            ) from None
        except StoreError as error:
            if self._store.is_local or is_refusal(error):
                self._check_size(shard)
                raise
            cause = str(error).removeprefix(f"{self._store.place(shard.path)}: ")
            raise self._timed_out(shard, what, cause) from error

    def _request_with_retries(self, shard: Shard, span: Span, is_retry: bool) -> pa.Buffer:
        """The store's driver retries too, so the limit is a deadline and not a number of attempts."""
        deadline = time.monotonic() + self._timeout_s
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, StoreError) and not is_refusal(error)),
            wait=lambda call: _BACKOFF_S(call) * self._jitter.uniform(0.5, 1),
            stop=tenacity.stop_before_delay(self._timeout_s),
            sleep=self._workers.sleep,
            reraise=True,
        ):
            first = attempt.retry_state.attempt_number == 1
            # A single lost request should not use up all the time.
            limit_s = self._timeout_s / 4 if first else max(deadline - time.monotonic(), 0.001)
            with attempt:
                data = self._request_range(shard, span, limit_s, is_retry or not first)
        return data

    def _request_range(self, shard: Shard, span: Span, limit_s: float, is_retry: bool) -> pa.Buffer:
        stats, store = self._state.stats, self._store
        data = self._page_cache.read(store.uri(shard.path), span.offset, span.size_bytes) if store.is_local else None
        if data is None and threading.get_ident() == self._waiter:
            raise _NotInMemoryError
        with self._lock:
            stats.requests += 1
            stats.retries += is_retry
        if data is None:
            data = store.read_buffer(shard.path, span.offset, span.size_bytes, timeout_s=limit_s)
        with self._lock:
            stats.fetched_bytes += len(data)
        return data

    def _check_size(self, shard: Shard) -> None:
        """Tell a cut-off shard from other refusals: a store refuses a range past the end of a file."""
        with suppress(StoreError, FileNotFoundError):
            if (size := self._store.size(shard.path)) != shard.size_bytes:
                raise DatasetError(
                    f"{self._store.place(shard.path)}: the shard is damaged or cut off "
                    f"(it has {size} bytes and the manifest says {shard.size_bytes})."
                ) from None

    def _timed_out(self, shard: Shard, what: str, cause: str) -> StoreError:
        return StoreError(
            f"{self._store.place(shard.path)}: timed out after {self._timeout_s:g} s reading {what} "
            f"({cause.rstrip('.')}). Check the store, or allow more time with `fetch=Fetch(timeout_s=...)`."
        )
