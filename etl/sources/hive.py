"""Hive partitions: columns whose values are in folder names, as in `year=2024/month=1/part-0`."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import pyarrow as pa

from etl.sources.listing import SourceFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PAIR = re.compile(r"([^=]+)=(.*)")
# Only text that converts to a number and back unchanged is numeric: `007` stays text.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_REAL = re.compile(r"-?(0|[1-9]\d{0,8})(\.(0|\d{0,5}[1-9]))?")


def partition_values(file: SourceFile) -> dict[str, str | None]:
    """The `key=value` folders above a file: within the source, and directly above the source."""
    # A table's folders mean nothing.
    if file.partition is not None or "=" not in file.uri:
        return {}
    folders = file.uri.split("/")[:-1]
    first = max(0, len(folders) - file.name.count("/"))
    while first and _PAIR.fullmatch(folders[first - 1]):
        first -= 1
    pairs = (match.groups() for folder in folders[first:] if (match := _PAIR.fullmatch(folder)))
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def partition_type(values: Iterable[str | None]) -> pa.DataType:
    present = {value for value in values if value is not None}
    if not present:
        return pa.null()
    if all(_INTEGER.fullmatch(value) for value in present):
        return pa.int64()
    if all(_REAL.fullmatch(value) for value in present):
        return pa.float64()
    return pa.bool_() if present <= {"true", "false"} else pa.string()
