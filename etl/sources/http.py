"""Read a source file from an `http://` or `https://` address.

A file is read by ranges if its server supports them and gives an ETag. Otherwise each process that reads the file
downloads a copy, and a checksum of the content serves as the file's version.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any

import xxhash

from etl.errors import InputError, require
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors, without_secrets

_CHECKSUM = "xxh3:"


def is_http(uri: str) -> bool:
    return protocol_of(uri) in ("http", "https")


def size_and_stamp(uri: str, options: Options) -> tuple[int, str]:
    """The file's size and version. Raises FileNotFoundError if the server has no such file."""
    filesystem, info = _filesystem(uri, options), {}
    # fsspec reports every failure as a missing file. The download below gives the real cause.
    with suppress(FileNotFoundError):
        info = filesystem.info(uri)
    if info.get("mimetype") == "text/html" and not without_secrets(uri).lower().endswith((".html", ".htm")):
        raise InputError(f"{without_secrets(uri)}: this is a web page. Give the address of the data file itself.")
    if info.get("size") and info.get("ETag") and _supports_ranges(uri, options):
        return info["size"], info["ETag"].strip('"')
    copy, version = _download(uri, options)
    with copy:
        return copy.tell(), version


def read_range(uri: str, version: str, start: int, end: int, options: Options) -> bytes:
    if version.startswith(_CHECKSUM):
        copy = _cached_copy(uri, version, _HashableOptions(options))
        return os.pread(copy.fileno(), end - start, start)
    with store_errors(uri, options):
        return _filesystem(uri, options).cat_file(uri, start=start, end=end)


class _HashableOptions(dict[str, Any]):
    """Storage options with a constant hash, so that `lru_cache` accepts them."""

    def __hash__(self) -> int:  # type: ignore[override]
        return 0


@lru_cache(maxsize=4)
def _cached_copy(uri: str, version: str, options: _HashableOptions) -> IO[bytes]:
    copy, found = _download(uri, options)
    if found != version:
        copy.close()
        raise InputError(f"{without_secrets(uri)}: the file changed during the build. Build again once it is complete.")
    return copy


def _download(uri: str, options: Options) -> tuple[IO[bytes], str]:
    """Download to an unnamed temporary file. Returns it, positioned at its end, and its checksum."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with store_errors(uri, options):
        _filesystem(uri, options).get_file(uri, copy)
    copy.seek(0)
    return copy, _CHECKSUM + hashlib.file_digest(copy, xxhash.xxh3_64).hexdigest()


def _supports_ranges(uri: str, options: Options) -> bool:
    filesystem = _filesystem(uri, options, Range="bytes=0-0")
    with store_errors(uri, options), filesystem.open(uri, block_size=0, size=1) as response:
        return bool(response.read(1)) and not response.read(1)


def _filesystem(uri: str, options: Options, **headers: str) -> Any:
    require("aiohttp", "http")
    # A signature covers the exact text of the query, so the query must not be quoted again.
    headers = {"Accept-Encoding": "identity", **options.get("headers", {}), **headers}
    return open_filesystem(uri, {"encoded": "?" in uri, **options, "headers": headers})[0]
