"""From a URI to an fsspec filesystem, set up so that it never serves stale data."""

import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from etl.errors import EtlError, InputError, StoreError, require
from etl.masking import has_secrets
from etl.masking import without_secrets as without_secrets
from etl.storage.cancellation import stop_if_cancelled

Options = Mapping[str, Any]

_S3 = "s3fs", "s3", "etl.storage.s3:S3FileSystem"
# gcsfs's default is an experimental class, which does not survive a fork and cannot always copy a file.
_GCS = "gcsfs", "gcs", "gcsfs.core:GCSFileSystem"
_DRIVERS = {"s3": _S3, "s3a": _S3, "gs": _GCS, "gcs": _GCS}
_READS = 3
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_CHAINED = re.compile(r"(\w+::)+[\w+.-]+://")
# A forked child empties fsspec's cache. Were it to finalize a filesystem, it would take the parent's connections out
# of the event loop that they share, and the parent's next requests would wait until they time out.
_never_finalized: dict[int, fsspec.AbstractFileSystem] = {}


def protocol_of(uri: str) -> str:
    match = _SCHEME.match(uri)
    return match[1] if match else "file"


def absolute(uri: str | os.PathLike[str], start: str | os.PathLike[str] = ".") -> str:
    """A URI that means the same in every process. A relative path starts at the folder `start`."""
    text, folder = os.fspath(uri), os.fspath(start)
    if protocol_of(text) != "file":
        return text.rstrip("/")
    if _CHAINED.match(text):
        raise InputError(f"{text}: chained addresses cannot be opened. Give only the part after `::`.")
    path = Path(text.removeprefix("file://")).expanduser()
    if protocol_of(folder) != "file" and not path.is_absolute():
        return f"{folder.rstrip('/')}/{text}".rstrip("/")
    return os.path.normpath(Path(folder).absolute() / path)


def open_filesystem(uri: str, options: Options | None = None) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem of an absolute URI, and the path within it.

    fsspec keeps one instance a process, so call this again after a fork rather than keeping the result.
    """
    protocol = protocol_of(uri)
    if protocol == "file":
        return fsspec.filesystem("file"), uri
    if protocol in _DRIVERS:
        require(*_DRIVERS[protocol][:2])
    try:
        name = _DRIVERS[protocol][2] if protocol in _DRIVERS else None
        driver = pkgutil.resolve_name(name) if name else fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise InputError(f"{without_secrets(uri)}: cannot open `{protocol}://` addresses: {error}") from None
    # A cached listing gives the old size of a replaced object, and with it truncated reads.
    settings = {**driver._get_kwargs_from_urls(uri), "use_listings_cache": False, **(options or {})}
    if protocol in ("s3", "s3a"):
        # botocore's 10 connections would cap concurrent range requests.
        given = settings.get("config_kwargs") or fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
        settings["config_kwargs"] = {"max_pool_connections": 64, **given}
    with store_errors(uri, options):
        filesystem = driver(**settings)
        if filesystem.async_impl and filesystem.cachable:
            _never_finalized[id(filesystem)] = filesystem
        return filesystem, driver._strip_protocol(uri)


def read_in_full(read: Callable[[], bytes], size_bytes: int) -> bytes:
    """`read()`, called again while it gives too few bytes. An answer without a length can be cut unnoticed."""
    for _ in range(_READS):
        if len(data := read()) >= size_bytes:
            break
    return data


@contextmanager
def store_errors(uri: str, options: Options | None = None) -> Iterator[None]:
    """Turn a driver's failure into a StoreError that names the place. A missing file stays FileNotFoundError."""
    stop_if_cancelled()
    try:
        yield
    except EtlError:
        raise
    except FileNotFoundError:
        if has_secrets(uri):
            raise FileNotFoundError(without_secrets(uri)) from None
        raise
    except Exception as error:  # botocore, aiohttp and gcsfs share no narrower base class
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        if isinstance(error, TimeoutError) and not cause:
            cause = "timed out: the store did not answer"
        message = f"{without_secrets(uri)}: {without_secrets(cause, uri, options) or type(error).__name__}"
        # A traceback would print the driver's own error, unmasked.
        raise StoreError(message) from (None if has_secrets([uri, options]) else error)


def is_refusal(error: StoreError) -> bool:
    """Whether the store understood a request and turned it down, so that asking again is pointless."""
    cause: BaseException | None = error.__cause__ or error.__context__
    while cause is not None:
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            if response.get("Error", {}).get("Code") == "RequestTimeout":
                return False
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "code", None)
        if isinstance(status, int):
            return 400 <= status < 500 and status not in (408, 429)
        # gcsfs turns 403 into a bare OSError and 400 into a ValueError.
        if isinstance(cause, PermissionError | ValueError) or str(cause).startswith("Forbidden"):
            return True
        cause = cause.__cause__
    return False
