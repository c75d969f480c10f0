"""Read ranges of staged files, and explain a file that is gone or cut off."""

import os
from contextlib import suppress

import numpy as np
import pyarrow as pa

from etl.errors import StoreError
from etl.storage.ahead import read_soon
from etl.storage.filesystems import store_errors
from etl.storage.store import Store

# Fewer bytes are read in less time than they are mapped.
_MAPPED_BYTES = 1 << 20


def read_staged(staging: Store, path: str, start: int = 0, size_bytes: int | None = None) -> pa.Buffer:
    try:
        data = staging.read(path, start, None if size_bytes is None else start + size_bytes)
    except FileNotFoundError:
        raise _gone(staging, path) from None
    if size_bytes is not None and len(data) != size_bytes:
        raise _cut_off(staging, path)
    return pa.py_buffer(data)


def read_staged_soon(staging: Store, path: str, start: int, size_bytes: int) -> None:
    """Have a disk fetch a range in the background. A file that is gone is reported when it is read."""
    if staging.is_local:
        with suppress(OSError), open(staging.uri(path), "rb", buffering=0) as file:  # noqa: PTH123
            read_soon(file, start, size_bytes)


def read_staged_into(staging: Store, path: str, start: int, out: np.ndarray) -> None:
    """Fill `out` from a file on a disk."""
    try:
        if staging.read_into(path, start, out) != out.nbytes:
            raise _cut_off(staging, path)
    except FileNotFoundError:
        raise _gone(staging, path) from None


def map_staged(staging: Store, path: str, start: int, size_bytes: int) -> pa.Buffer:
    """As `read_staged`, but a large range on a disk is mapped and not copied."""
    if not staging.is_local or size_bytes < _MAPPED_BYTES:
        return read_staged(staging, path, start, size_bytes)
    try:
        with store_errors(staging.uri(path)), pa.memory_map(os.fsencode(staging.uri(path))) as file:
            if file.size() < start + size_bytes:
                raise _cut_off(staging, path)
            file.seek(start)
            return file.read_buffer(size_bytes)
    except FileNotFoundError:
        raise _gone(staging, path) from None


def _gone(staging: Store, path: str) -> StoreError:
    return StoreError(
        f"{staging.place(path)}: a staged file is gone. Every worker must reach the same output folder, "
        "and neither another build of this spec nor anything else may clear it meanwhile."
    )


def _cut_off(staging: Store, path: str) -> StoreError:
    return StoreError(f"{staging.place(path)}: a staged file is cut off.")
