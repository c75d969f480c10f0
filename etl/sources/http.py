"""Read a source file from an `http://` or `https://` address.

A file is read by ranges if its server supports them and gives an ETag. Otherwise each process that reads the file
downloads a copy, and a checksum of the content serves as the file's version.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import xxhash

from etl.errors import InputError, StoreError, changed_during_build, require
from etl.sources.copies import Copy, kept_copy
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors, without_secrets

T = TypeVar("T")

_CHECKSUM = "xxh3:"
_BLOCK_BYTES = 1 << 20
# A download may take any time, but not stall for longer than this.
_SILENCE_S = 60
_ATTEMPTS, _FIRST_WAIT_S = 4, 0.25
_HUB_PAGE = re.compile(r"https://huggingface\.co/(datasets/[^/?]+/[^/?]+)")


def is_http(uri: str) -> bool:
    return protocol_of(uri) in ("http", "https")


def without_query(uri: str) -> str:
    return uri.partition("?")[0] if is_http(uri) else uri


def is_downloaded(stamp: str) -> bool:
    return stamp.startswith(_CHECKSUM)


def size_and_stamp(uri: str, options: Options) -> tuple[int, str]:
    """The file's size and version. Raises FileNotFoundError if the server has no such file."""
    info = {}
    # fsspec reports every failure as a missing file. The download below gives the real cause.
    with suppress(FileNotFoundError):
        info = _filesystem(uri, options).info(uri)
    if info.get("mimetype") == "text/html" and not without_query(uri).lower().endswith((".html", ".htm")):
        page = _HUB_PAGE.match(uri)
        remedy = f"`hf://{page[1]}`" if page else "the address of the data file itself"
        raise InputError(f"{without_secrets(uri)}: this is a web page. Give {remedy}.")
    if info.get("size") and info.get("ETag") and _request(uri, options, partial(_supports_ranges, uri, options)):
        return info["size"], info["ETag"].strip('"')
    copy, version = _download(uri, options)
    return kept_copy(version, lambda: copy).size_bytes, version


def read_range(uri: str, version: str, start: int, end: int, options: Options) -> bytes:
    if is_downloaded(version):
        return kept_copy(version, partial(_download_again, uri, version, options)).read(start, end)
    return _request(uri, options, partial(_filesystem(uri, options).cat_file, uri, start=start, end=end))


def _download_again(uri: str, version: str, options: Options) -> Copy:
    copy, found = _download(uri, options)
    if found != version:
        raise changed_during_build(without_secrets(uri))
    return copy


def _download(uri: str, options: Options) -> tuple[Copy, str]:
    """A copy of the file, and its checksum."""
    copy = _request(uri, options, partial(Copy, partial(_filesystem(uri, options).get_file, uri)))
    content = xxhash.xxh3_64()
    for start in range(0, copy.size_bytes, _BLOCK_BYTES):
        content.update(copy.read(start, start + _BLOCK_BYTES))
    return copy, _CHECKSUM + content.hexdigest()


def _supports_ranges(uri: str, options: Options) -> bool:
    with _filesystem(uri, options, Range="bytes=0-0").open(uri, block_size=0, size=1) as response:
        return bool(response.read(1)) and not response.read(1)


def _request(uri: str, options: Options, send: Callable[[], T]) -> T:
    """The result of `send`, which is called again while the server is busy or hangs up. aiohttp does not do that."""
    import aiohttp
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

    def may_pass(error: BaseException) -> bool:
        if isinstance(error, aiohttp.ClientResponseError):
            return error.status in (408, 429) or error.status >= 500
        return isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError)

    wait, stop = wait_exponential(multiplier=_FIRST_WAIT_S), stop_after_attempt(_ATTEMPTS)
    with store_errors(uri, options):
        try:
            return Retrying(retry=retry_if_exception(may_pass), wait=wait, stop=stop, reraise=True)(send)
        except aiohttp.TooManyRedirects:
            finding = "the server redirects without end."
        except aiohttp.ClientResponseError as error:
            finding = f"the server answered {error.status} {error.message}."
            if error.status in (401, 403):
                finding += " Renew a signed address, or give a login as `headers` in the source's `storage_options`."
        except aiohttp.ClientPayloadError:
            finding = "the server hung up before the end of the file."
    raise StoreError(f"{without_secrets(uri)}: {finding}")


def _filesystem(uri: str, options: Options, **headers: str) -> Any:
    aiohttp = require("aiohttp", "http")
    headers = {"Accept-Encoding": "identity", **options.get("headers", {}), **headers}
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
    # A signature covers the exact text of the query, so the query must not be quoted again, nor that of a redirect.
    client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False, **options.get("client_kwargs", {})}
    return open_filesystem(uri, {"encoded": "?" in uri, **options, "headers": headers, "client_kwargs": client})[0]
