"""Getting verified blocks from the store: concurrent range requests, retries, time-outs and the disk cache."""

import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from etl.errors import DatasetError, InputError, StoreError
from etl.reader.arguments import seconds, whole
from etl.reader.cache import DiskCache
from etl.reader.catalog import Catalog
from etl.reader.epoch.order import Block
from etl.reader.stats import Stats
from etl.reader.threads import Workers
from etl.storage.filesystems import is_refusal
from etl.storage.manifest import Shard, Span
from etl.storage.shard import parse_block, parse_index

T = TypeVar("T")

# About 25 MB for shards of the usual size. Past it, a footer is fetched again.
_KEPT_FOOTERS = 16_384
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0


@dataclass(frozen=True, kw_only=True)
class Fetch:
    """How blocks are fetched. Nothing here changes a batch."""

    # Read this far ahead of the blocks in use. The default is 64 MiB for a bucket and 16 MiB for a disk.
    ahead_bytes: int | None = None
    # Requests in flight. The default is 16 for a bucket and 4 for a disk.
    concurrency: int | None = None
    # Give up on a request after this long, retries included.
    timeout_s: float = 120.0
    # Keep fetched blocks in this folder, up to this size.
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int | None = None
    # With `follow`: wait this long for a build to start, or to give a sign of life.
    silence_s: float = 60.0

    def __post_init__(self) -> None:
        seconds("timeout_s", self.timeout_s)
        seconds("silence_s", self.silence_s)
        for name in ("ahead_bytes", "concurrency", "cache_bytes"):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name))
        if (self.cache_dir is None) != (self.cache_bytes is None):
            raise InputError("A disk cache needs both `cache_dir` and `cache_bytes`, its size limit.")


class Source:
    """What outlasts a pass. It holds no thread, lock or connection, so a reader can be forked and pickled."""

    def __init__(self, options: Fetch) -> None:
        self.options = options
        self.stats = Stats()
        self.cache = None if options.cache_dir is None else DiskCache(options.cache_dir, options.cache_bytes or 0)
        # For each footer's checksum, a row of offset, size and checksum for each block.
        self.footers: dict[str, np.ndarray] = {}


class Fetcher:
    """The requests of one pass."""

    def __init__(self, catalog: Catalog, source: Source) -> None:
        self._store = catalog.store
        self._schema = catalog.schema
        self._source = source
        self._timeout_s = source.options.timeout_s
        self._workers = Workers(source.options.concurrency or (4 if self._store.is_local else 16))
        self.ahead_bytes = source.options.ahead_bytes or (16 << 20 if self._store.is_local else 64 << 20)
        self._lock = threading.Lock()
        self._loading: dict[str, Future[np.ndarray]] = {}
        # Its own generator: drawing from the global one would disturb a seeded trainer.
        self._jitter = random.Random()

    def request(self, block: Block) -> "Future[pa.RecordBatch]":
        return self._workers.submit(partial(self._block, block))

    def wait(self, block: Block, request: "Future[pa.RecordBatch]") -> pa.RecordBatch:
        """The block, or a time-out even where the read cannot be interrupted, as on a hung network mount."""
        while True:
            finished = self._workers.finished
            with suppress(TimeoutError):
                return request.result(self._timeout_s + 1)
            # It may have been queued behind others, or have needed a footer first.
            if self._workers.finished == finished:
                raise self._timed_out(block.shard, f"block {block.number}", "no answer")

    def close(self) -> None:
        self._workers.close()

    def _block(self, block: Block) -> pa.RecordBatch:
        shard, number = block
        offset, size, digest = self._footer(shard)[number].tolist()
        span = Span(offset=offset, size_bytes=size, checksum=f"{digest:016x}")
        place = self._store.place(shard.path)
        return self._read(
            shard, span, f"block {number}", lambda data: parse_block(data, shard, number, span, self._schema, place)
        )

    def _footer(self, shard: Shard) -> np.ndarray:
        """Fetched once, however many of the shard's blocks are wanted at the same time."""
        footers, key = self._source.footers, shard.index.checksum
        mine: Future[np.ndarray] = Future()
        with self._lock:
            if (known := footers.get(key)) is not None:
                return known
            loading = self._loading.setdefault(key, mine)
        if loading is not mine:
            return loading.result()
        try:
            place = self._store.place(shard.path)
            spans = self._read(shard, shard.index, "the footer", lambda data: parse_index(data, shard, place))
            footer = np.array([(span.offset, span.size_bytes, int(span.checksum, 16)) for span in spans], np.uint64)
        except BaseException as error:
            mine.set_exception(error)
            raise
        with self._lock:
            if len(footers) >= _KEPT_FOOTERS:
                footers.popitem()
            footers[key] = footer
            del self._loading[key]
        mine.set_result(footer)
        return footer

    def _read(self, shard: Shard, span: Span, what: str, parse: Callable[[Any], T]) -> T:
        """A range that passes `parse`, which verifies it."""
        cache, stats = self._source.cache, self._source.stats
        if cache is not None and (data := cache.get(span)) is not None:
            with self._lock:
                stats.cached_bytes += len(data)
            return parse(data)
        data = self._download(shard, span, what, again=False)
        try:
            result = parse(data)
        except DatasetError:
            # Once more, in case it was damaged on the way.
            data = self._download(shard, span, what, again=True)
            result = parse(data)
        if cache is not None:
            cache.put(span, data)
        return result

    def _download(self, shard: Shard, span: Span, what: str, *, again: bool) -> Any:
        """The drivers retry too, so it is one deadline that bounds the whole, and not a count of attempts."""
        stats = self._source.stats
        deadline = time.monotonic() + self._timeout_s
        # A single lost request should not use up all the time.
        limit_s = self._timeout_s / 4
        for attempt in count():
            with self._lock:
                stats.requests += 1
                stats.retries += again or attempt > 0
            try:
                data = self._store.read_buffer(shard.path, span.offset, span.size_bytes, timeout_s=limit_s)
                break
            except FileNotFoundError:
                raise DatasetError(
                    f"{self._store.place(shard.path)}: the shard is missing. Restore it, or build the dataset again."
                ) from None
            except StoreError as error:
                if self._store.is_local or is_refusal(error):
                    self._check_size(shard)
                    raise
                pause_s = min(_FIRST_PAUSE_S * 2 ** min(attempt, 10), _LONGEST_PAUSE_S) * self._jitter.uniform(0.5, 1)
                limit_s = deadline - time.monotonic() - pause_s
                if limit_s <= 0 or self._workers.closed.wait(pause_s):
                    cause = str(error).removeprefix(f"{self._store.place(shard.path)}: ")
                    raise self._timed_out(shard, what, cause) from error
        with self._lock:
            stats.fetched_bytes += len(data)
        return data

    def _check_size(self, shard: Shard) -> None:
        """A store refuses a range that lies past the end of a file."""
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
