"""Handle Parquet timestamps outside the years 1677 to 2262, the range of a 64-bit count of nanoseconds."""

import base64
import json
import re
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.parquet.footer import Footer
from etl.sources.schema import BEYOND_NANOSECONDS

_NANOSECONDS = {"milliseconds": 10**6, "microseconds": 10**3}
# The commonest types, which need not be printed to tell that they hold no time.
_UNTIMED = {kind.id for kind in (pa.string(), pa.large_string(), pa.int32(), pa.int64(), pa.float32(), pa.float64())}


def int96_unit(metadata: pq.FileMetaData) -> str:
    """The unit to read INT96 times in: microseconds, as Spark has, unless Arrow wrote the file from nanoseconds."""
    stored = (metadata.metadata or {}).get(b"ARROW:schema")
    if stored is None or not _has_nanoseconds(stored):
        return "us"
    return "ns" if any(column.physical_type == "INT96" for column in metadata.schema) else "us"


@lru_cache(4)
def _has_nanoseconds(stored: bytes) -> bool:
    """Whether all the times of an encoded Arrow schema are in nanoseconds."""
    types = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))).types
    return set(re.findall(r"timestamp\[(\w+)", str(types))) == {"ns"}


def coarse_times(schema: pa.Schema) -> list[int]:
    """The columns with timestamps in a unit that reaches beyond the range of nanoseconds."""
    timed = ((number, kind) for number, kind in enumerate(schema.types) if kind.id not in _UNTIMED)
    return [number for number, kind in timed if re.search(r"timestamp\[[mu]s", str(kind))]


def mark_distant_times(schema: pa.Schema, footer: Footer) -> pa.Schema:
    """Mark each column that may hold a time outside the range of nanoseconds."""
    timed, metadata = coarse_times(schema), footer.metadata
    leaves = range(metadata.num_columns) if timed else ()
    distant = [metadata.schema.column(leaf).path for leaf in leaves if _is_distant(footer, leaf)]
    for number in timed:
        field = schema.field(number)
        if any(path == field.name or path.startswith(f"{field.name}.") for path in distant):
            schema = schema.set(number, field.with_metadata((field.metadata or {}) | BEYOND_NANOSECONDS))
    return schema


def _is_distant(footer: Footer, number: int) -> bool:
    column = footer.metadata.schema.column(number)
    if column.logical_type.type != "TIMESTAMP":
        # INT96 has no statistics that could tell.
        return column.physical_type == "INT96"
    step = _NANOSECONDS.get(json.loads(column.logical_type.to_json())["timeUnit"], 0)
    chunks = (footer.chunks(group, [number])[number] for group in range(footer.metadata.num_row_groups))
    groups = (chunk.statistics for chunk in chunks if chunk.physical_type == column.physical_type)
    return any(stats and stats.has_min_max and max(-stats.min_raw, stats.max_raw) * step >= 2**63 for stats in groups)
