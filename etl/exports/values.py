"""Arrow values as JSON."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa


def json_values(values: pa.Array) -> list[Any]:
    """Times become ISO 8601 text and durations a count of their unit, so that nanoseconds survive."""
    kind = values.type
    if pa.types.is_timestamp(kind):
        # In UTC, whatever zone the column is shown in.
        texts = values.cast(pa.timestamp(kind.unit)).cast(pa.string()).to_pylist()
        return [text and text.replace(" ", "T") + "Z" * bool(kind.tz) for text in texts]
    if pa.types.is_duration(kind):
        return values.cast(pa.int64()).to_pylist()
    if pa.types.is_date(kind) or pa.types.is_time(kind):
        return values.cast(pa.string()).to_pylist()
    return values.to_pylist()


def json_bytes(row: Mapping[str, Any]) -> bytes:
    """In ASCII, since NeMo opens a manifest in the locale's encoding."""
    return json.dumps(row, default=_spelled).encode()


def _spelled(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
