"""A source file at an `http://` or `https://` address.

It is read by ranges if its server answers them and gives an ETag. Otherwise each process that reads it downloads a
copy, and the checksum of the content tells whether it has changed.
"""

import os
import tempfile
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any

import xxhash

from etl.errors import InputError, require
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors, without_secrets

_CHECKSUM = "xxh3:"
_BLOCK_BYTES = 1 << 20


def is_http(uri: str) -> bool:
    return protocol_of(uri) in ("http", "https")


def size_and_stamp(uri: str, options: Options) -> tuple[int, str]:
    """Raises FileNotFoundError if the server has no such file."""
    filesystem, info = _filesystem(uri, options), {}
    # fsspec reports every failure as a missing file. The download below gives the real cause.
    with suppress(FileNotFoundError):
        info = filesystem.info(uri)
    if info.get("mimetype") == "text/html" and not without_secrets(uri).lower().endswith((".html", ".htm")):
        raise InputError(f"{without_secrets(uri)}: this is a web page. Give the address of the data file itself.")
    if info.get("size") and info.get("ETag") and _answers_ranges(uri, options):
        return info["size"], info["ETag"].strip('"')
    copy, stamp = _download(uri, options)
    with copy:
        return copy.tell(), stamp


def read_range(uri: str, stamp: str, start: int, end: int, options: Options) -> bytes:
    if stamp.startswith(_CHECKSUM):
        copy = _cached_copy(uri, stamp, _Unhashed(options))
        return os.pread(copy.fileno(), end - start, start)
    with store_errors(uri, options):
        return _filesystem(uri, options).cat_file(uri, start=start, end=end)


class _Unhashed(dict[str, Any]):
    """Storage options that are no part of a cache's key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return 0


@lru_cache(maxsize=4)
def _cached_copy(uri: str, stamp: str, options: _Unhashed) -> IO[bytes]:
    copy, found = _download(uri, options)
    if found != stamp:
        copy.close()
        raise InputError(f"{without_secrets(uri)}: the file changed during the build. Build again once it is complete.")
    return copy


def _download(uri: str, options: Options) -> tuple[IO[bytes], str]:
    """A nameless temporary file, positioned at its end, and the stamp of its content."""
    copy, content = tempfile.TemporaryFile(), xxhash.xxh3_64()  # noqa: SIM115
    with store_errors(uri, options):
        _filesystem(uri, options).get_file(uri, copy)
    copy.seek(0)
    while block := copy.read(_BLOCK_BYTES):
        content.update(block)
    return copy, _CHECKSUM + content.hexdigest()


def _answers_ranges(uri: str, options: Options) -> bool:
    filesystem = _filesystem(uri, options, Range="bytes=0-0")
    with store_errors(uri, options), filesystem.open(uri, block_size=0, size=1) as answer:
        return bool(answer.read(1)) and not answer.read(1)


def _filesystem(uri: str, options: Options, **headers: str) -> Any:
    require("aiohttp", "http")
    # A signature covers the query as it is spelled, so the query must not be quoted again.
    headers = {"Accept-Encoding": "identity", **options.get("headers", {}), **headers}
    return open_filesystem(uri, {"encoded": "?" in uri, **options, "headers": headers})[0]
