"""Arrays in staged files, which are all that the tasks of a graph's set-up share."""

from typing import Any, NamedTuple

import numpy as np

from etl.errors import StoreError
from etl.storage.draft import Draft
from etl.storage.store import Store


class Span(NamedTuple):
    path: str
    offset: int
    size_bytes: int


def append(draft: Draft, path: str, data: Any) -> Span:
    """Add an array or a buffer to the draft that will be published as `path`."""
    offset = draft.size_bytes
    draft.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else data)
    return Span(path, offset, draft.size_bytes - offset)


def read_array(staging: Store, span: Span, dtype: Any) -> np.ndarray:
    try:
        data = staging.read(span.path, span.offset, span.offset + span.size_bytes)
    except FileNotFoundError:
        data = b""
    if len(data) != span.size_bytes:
        raise lost(staging, span.path)
    return np.frombuffer(data, dtype)


def lost(staging: Store, path: str) -> StoreError:
    return StoreError(
        f"{staging.place(path)}: part of the graph is gone or cut off. All workers need the same output folder, "
        "left alone until the build ends."
    )
