"""A disk cache of byte ranges, named by content, that any number of processes and datasets can share."""

import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from etl.errors import InputError
from etl.storage.manifest import Span
from etl.storage.store import checksum

_ENTRY = re.compile(r"[0-9a-f]{16}-\d+\.block")
# Evicting needs a listing of the folder, so it makes room for many entries at once.
_KEPT_SHARE = 0.9
_LOCK_WAIT_S = 2.0


class DiskCache:
    """Keeps its entries within `limit_bytes`, evicting the least recently used. Other files are left alone.

    Writers take turns under a file lock, which the kernel releases if its holder dies. Readers need no lock.
    """

    def __init__(self, folder: str | os.PathLike[str], limit_bytes: int) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._limit_bytes = limit_bytes
        self._warned = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{self._folder}: cannot be a cache ({error.strerror}). Choose another `cache_dir`."
            ) from None

    def get(self, span: Span) -> bytes | None:
        """Return the verified bytes, or None if the entry is absent or damaged."""
        path = self._path(span)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return data if checksum(data) == span.checksum else None

    def put(self, span: Span, data: Any) -> None:
        """Keep verified bytes if possible. Training goes on without a cache that is full, busy or read-only."""
        if span.size_bytes > self._limit_bytes:
            return
        try:
            with self._locked_usage() as usage:
                self._add(usage, self._path(span), data)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"{self._folder}: a block was not cached: {error.strerror or error}", stacklevel=1)

    def _add(self, usage: BinaryIO, path: Path, data: Any) -> None:
        # The total is written first, so it can only be too high. A listing corrects it before any eviction.
        recorded = usage.read().strip()
        used = int(recorded) if recorded.isdigit() else self._limit_bytes
        if used + len(data) > self._limit_bytes:
            used = self._make_room(len(data))
        os.pwrite(usage.fileno(), f"{used + len(data):20}".encode(), 0)
        incoming = self._folder / "etl-incoming"
        try:
            incoming.write_bytes(data)
            incoming.replace(path)
        except OSError:
            incoming.unlink(missing_ok=True)
            raise

    def _make_room(self, size_bytes: int) -> int:
        """Evict entries until `size_bytes` more fit. Returns the bytes that remain in use."""
        entries = []
        for entry in os.scandir(self._folder):
            if _ENTRY.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        used = sum(size for _, size, _ in entries)
        if used + size_bytes > self._limit_bytes:
            for _, size, name in sorted(entries):
                (self._folder / name).unlink(missing_ok=True)
                used -= size
                if used + size_bytes <= self._limit_bytes * _KEPT_SHARE:
                    break
        return used

    @contextmanager
    def _locked_usage(self) -> Iterator[BinaryIO]:
        """Open and lock the file that holds the total of bytes in use."""
        import fcntl

        with os.fdopen(os.open(self._folder / "etl-ledger", os.O_RDWR | os.O_CREAT, 0o666), "rb") as usage:
            deadline = time.monotonic() + _LOCK_WAIT_S
            while True:
                try:
                    fcntl.flock(usage, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError("another process is holding the cache's lock") from None
                    time.sleep(0.002)
            try:
                yield usage
            finally:
                # Closing would not release it if a child forked meanwhile has the descriptor too.
                fcntl.flock(usage, fcntl.LOCK_UN)

    def _path(self, span: Span) -> Path:
        # A checksum comes from the dataset, so it is hashed rather than trusted as part of a path.
        return self._folder / f"{checksum(span.checksum.encode())}-{span.size_bytes}.block"
