"""Files that rows name, such as the clips of a manifest: finding them, and opening them ahead of their use."""

import io
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO

from etl.errors import EtlError, InputError, StoreError
from etl.storage.ahead import read_soon
from etl.storage.filesystems import (
    Options,
    absolute,
    open_filesystem,
    protocol_of,
    read_in_full,
    store_errors,
    without_secrets,
)

REQUESTS = 32
# This much of a remote file is prefetched, which covers most clips. The rest is fetched as it is read.
HEAD_BYTES = 1 << 20
_RANGE_BYTES = 2 << 20
_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "created")


@dataclass(frozen=True)
class Link:
    uri: str
    size_bytes: int = 0
    stamp: str = ""
    """The file's version, which changes with its content. Empty if the file cannot be read."""
    error: str = ""
    """Why the file cannot be read."""
    head: bytes = field(default=b"", repr=False)
    read: Callable[[int, int], bytes] | None = field(default=None, repr=False)
    """Fetches a range. None for a local file."""
    ranges: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=2), repr=False, compare=False)
    """The last ranges that were fetched, by their starts. The next segment of a recording is likely to be in them."""

    def __str__(self) -> str:
        return without_secrets(self.uri)

    def has_stamp(self, stamp: str) -> bool:
        """Whether the file has this version. Releases up to 0.2.0 left the ctime out of a local file's stamp."""
        return self.stamp == stamp or (protocol_of(self.uri) == "file" and self.stamp.startswith(f"{stamp}/"))

    def open(self) -> BinaryIO:
        if self.read is None:
            return open(self.uri, "rb")  # noqa: PTH123
        return io.BytesIO(self.head) if len(self.head) == self.size_bytes else _RemoteFile(self)  # type: ignore[return-value]


class Links:
    """Looks up the files that rows name, and records their versions, so that a later build can detect changes.

    `folder_of` gives the folder that a row's relative paths start at. `options` are those of the source, whose
    protocol is `protocol`.
    """

    decoding_bytes: int | None = None
    """The memory that decoding one file may take. A build sets it."""

    def __init__(
        self, folder_of: Callable[[int], str] | None = None, options: Options | None = None, protocol: str = "file"
    ) -> None:
        self.stamps: dict[str, str] = {}
        self._folder_of = folder_of or (lambda row: ".")
        self._options, self._protocol = options or {}, protocol

    def locate(self, row: int, path: str, prefix: str = "") -> str:
        """The URI of a path that a row holds. `prefix` is a folder to put before it if it is relative."""
        if protocol_of(path) != "file" or path.startswith(("/", "~/", "file://")):
            return absolute(path)
        folder = self._folder_of(row)
        uri = f"{absolute(prefix, folder) if prefix else folder}/{path}"
        return os.path.abspath(uri) if protocol_of(uri) == "file" else _without_dots(uri)  # noqa: PTH100

    def follow(self, uris: Iterable[str | None], *, heads: bool = True) -> Iterator[Link | None]:
        """Yield a Link for each URI. Remote files are fetched concurrently, and consecutive repeats only once."""
        ahead: deque[Future[Link] | str | None] = deque()
        pool = ThreadPoolExecutor(REQUESTS)
        previous = None
        try:
            for uri in uris:
                if uri is None or self.is_local(uri):
                    ahead.append(uri)
                    if heads and uri and uri != previous:
                        _prefetch(uri)
                else:
                    ahead.append(ahead[-1] if uri == previous else pool.submit(self.remote, uri, heads))
                previous = uri
                if len(ahead) > REQUESTS:
                    yield self._record(ahead.popleft())
            while ahead:
                yield self._record(ahead.popleft())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _record(self, entry: "Future[Link] | str | None") -> Link | None:
        if entry is None:
            return None
        link = _local(entry) if isinstance(entry, str) else entry.result()
        self.stamps[str(link)] = link.stamp
        return link

    def is_local(self, uri: str) -> bool:
        return protocol_of(uri) == "file"

    def options_for(self, uri: str) -> Options:
        # One store's keys mean nothing to another kind, and must not be sent there.
        return self._options if self._protocol in ("file", protocol_of(uri)) else {}

    def remote(self, uri: str, head: bool) -> Link:
        """Look up a file that is not local, and fetch its start if `head`."""
        options = self.options_for(uri)
        try:
            filesystem, path = open_filesystem(uri, options)
        except InputError:
            return Link(uri, error=f"no driver opens `{protocol_of(uri)}://` addresses")
        try:
            with store_errors(uri):
                info = filesystem.info(path)
                if info["type"] != "file":
                    return Link(uri, error="not a file")
                if (size_bytes := info.get("size")) is None:
                    return Link(uri, error="the server does not give its size")
                wanted = min(size_bytes, HEAD_BYTES) if head else 0
                data = _read_range(uri, options, 0, wanted) if wanted else b""
                if len(data) < wanted:
                    raise StoreError(f"{without_secrets(uri)}: the store keeps cutting its answer short.")
        except FileNotFoundError:
            return Link(uri, error="no such file")
        version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
        # More than was asked for is the whole file: its server ignores ranges, or has inflated it.
        whole_bytes = len(data) if len(data) > wanted else size_bytes
        return Link(uri, whole_bytes, f"{size_bytes}/{version}", head=data, read=partial(_read_range, uri, options))


def _read_range(uri: str, options: Options, start: int, end: int) -> bytes:
    filesystem, path = open_filesystem(uri, options)
    with store_errors(uri):
        return read_in_full(partial(filesystem.cat_file, path, start=start, end=end), end - start)


class _RemoteFile(io.RawIOBase):
    """A remote file that can seek. C libraries cannot pass an exception on, so a failed read looks like the end of
    the file, and `close` raises the failure."""

    def __init__(self, link: Link) -> None:
        self._link, self._position = link, 0
        self._failure: EtlError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._link.size_bytes)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, done = memoryview(buffer).cast("B"), 0
        while done < len(out) and self._position < self._link.size_bytes and self._failure is None:
            for start, data in ((0, self._link.head), *self._link.ranges):
                if start <= self._position < start + len(data):
                    break
            else:
                self._fetch()
                continue
            chunk = memoryview(data)[self._position - start :][: len(out) - done]
            out[done : done + len(chunk)] = chunk
            done += len(chunk)
            self._position += len(chunk)
        return done

    def close(self) -> None:
        super().close()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _fetch(self) -> None:
        link = self._link
        end = min(link.size_bytes, self._position + _RANGE_BYTES)
        try:
            assert link.read is not None
            data = link.read(self._position, end)
            if len(data) != end - self._position:
                raise StoreError(f"{link}: the file changed while it was read, or its server ignores ranges.")
            link.ranges.append((self._position, data))
        except FileNotFoundError:
            self._failure = StoreError(f"{link}: the file was removed while it was read.")
        except EtlError as error:
            self._failure = error


def _local(path: str) -> Link:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return Link(path, error="no such file")
    except (OSError, ValueError) as error:
        return Link(path, error=str(getattr(error, "strerror", error)).lower())
    if not stat.S_ISREG(status.st_mode):
        return Link(path, error="not a file")
    if not os.access(path, os.R_OK):
        return Link(path, error="permission denied")
    return Link(path, status.st_size, f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}")


def _prefetch(path: str) -> None:
    """Ask the disk to prefetch a file's start. Errors are reported later, when the file is opened."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                read_soon(file, 0, HEAD_BYTES)


def _without_dots(uri: str) -> str:
    """Resolve `.` and `..`, which a bucket would take for names."""
    parts = uri.split("/")
    kept = parts[:3]
    for part in parts[3:]:
        if part == ".." and len(kept) > 3:
            kept.pop()
        elif part != ".":
            kept.append(part)
    return "/".join(kept)
