"""Arrays in staged files, which are all that the tasks that build a graph share."""

import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from etl.errors import StoreError
from etl.storage.store import Store


class Span(NamedTuple):
    path: str
    offset: int
    size_bytes: int


def write_arrays(staging: Store, folder: str, arrays: Iterable[Any]) -> list[Span]:
    """Write arrays or buffers one after another into a new file."""
    path, spans = f"graph/{folder}/{uuid.uuid4().hex}", []
    with staging.draft(f"graph/{folder}") as draft:
        for data in arrays:
            offset = draft.size_bytes
            draft.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else data)
            spans.append(Span(path, offset, draft.size_bytes - offset))
        draft.publish(path, durable=False)
    return spans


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
