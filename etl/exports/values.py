"""Arrow values as JSON."""

import base64
import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from etl.storage.arrays import offsets_of, to_numpy, validity


def json_values(values: pa.Array) -> list[Any]:
    """Convert an array for JSON. Times become ISO 8601 text and durations counts, so that nanoseconds survive."""
    kind = values.type
    if not _holds_times(kind):
        return values.to_pylist()
    if pa.types.is_duration(kind):
        return values.cast(pa.int64()).to_pylist()
    if pa.types.is_time(kind):
        return values.cast(pa.string()).to_pylist()
    rows = _nested(values) if kind.num_fields else _iso_times(values)
    return [row if valid else None for row, valid in zip(rows, validity(values).tolist(), strict=True)]


def json_bytes(row: Mapping[str, Any]) -> bytes:
    """Encode a row as ASCII JSON, since NeMo opens a manifest in the locale's encoding."""
    return json.dumps(row, default=_as_text).encode()


def _holds_times(kind: pa.DataType) -> bool:
    if kind.num_fields:
        return not pa.types.is_union(kind) and any(_holds_times(kind.field(n).type) for n in range(kind.num_fields))
    return pa.types.is_temporal(kind) and not pa.types.is_interval(kind)


def _iso_times(values: pa.Array) -> list[str]:
    """Format dates and timestamps in UTC, whatever the column's zone. Only NumPy can format every year."""
    kind = values.type
    if pa.types.is_timestamp(kind):
        moments = to_numpy(values, f"datetime64[{kind.unit}]")
        return np.datetime_as_string(moments, timezone="UTC" if kind.tz else "naive").tolist()
    days = to_numpy(values).astype("datetime64[D]" if pa.types.is_date32(kind) else "datetime64[ms]")
    return np.datetime_as_string(days, "D").tolist()


def _nested(values: pa.Array) -> list[Any]:
    kind = values.type
    if pa.types.is_struct(kind):
        names, fields = [field.name for field in kind], map(json_values, values.flatten())
        return [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)]
    fixed = pa.types.is_fixed_size_list(kind)
    offsets = (values.offset + np.arange(len(values) + 1)) * kind.list_size if fixed else offsets_of(values)
    items = json_values(values.values[int(offsets[0]) : int(offsets[-1])])
    if pa.types.is_map(kind):
        items = [list(entry.values()) for entry in items]
    return [items[start:stop] for start, stop in pairwise((offsets - offsets[0]).tolist())]


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
