"""Dates and timestamps in expressions: ISO text is read as a time, and a zoned timestamp has its local day."""

from typing import Any

import polars as pl

_CLOCK = "%Y-%m-%d %H:%M:%S%.f"
_OFFSET = r"(:[\d.]+) ?(Z|[-+]\d\d(?::?\d\d)?)$"


def is_time(dtype: Any) -> bool:
    return dtype in (pl.Date, pl.Datetime)


def cast_time(values: pl.Expr, dtype: Any, target: Any, *, strict: bool = True) -> pl.Expr:
    """Cast values of `dtype` to a date or a timestamp. Polars' own cast takes the UTC day, and refuses most text."""
    if dtype == pl.String:
        return _parse_iso(values, target, strict)
    if zone_of(dtype) and not zone_of(target):
        values = values.dt.replace_time_zone(None)
    return values.cast(target, strict=strict)


def comparable(values: pl.Expr, dtype: Any, other: Any) -> pl.Expr:
    """Values of `dtype`, ready to be compared with those of the type `other`."""
    if dtype == pl.String and is_time(other):
        return _parse_iso(values, other, strict=True)
    if zone_of(dtype) and is_time(other) and not zone_of(other):
        return values.dt.replace_time_zone(None)
    if dtype == pl.Date and getattr(other, "time_unit", None) == "ns":
        # Polars would count the date in nanoseconds too, and get null for a distant one.
        return values.cast(pl.Datetime("us"))
    return values


def zone_of(dtype: Any) -> str | None:
    return getattr(dtype, "time_zone", None)


def _parse_iso(texts: pl.Expr, target: Any, strict: bool) -> pl.Expr:
    """ISO text as dates or microseconds. As in DuckDB, an offset counts only if `target` has a zone."""
    texts = texts.str.strip_chars().str.replace(r"(\d)T", "${1} ")
    texts = texts.str.replace(r"^([\d-]+)$", "${1} 00:00").str.replace(r"( \d\d?:\d\d)($|[ Z+-])", "${1}:00${2}")
    clock = texts.str.replace(_OFFSET, "${1}").str.to_datetime(_CLOCK, time_unit="us", strict=strict)
    if not (zone := zone_of(target)):
        return clock.dt.date() if target == pl.Date else clock
    instant = texts.str.to_datetime(f"{_CLOCK}%#z", time_unit="us", time_zone=zone, strict=False)
    local = pl.when(instant.is_null()).then(clock).dt.replace_time_zone(zone, ambiguous="latest")
    return pl.coalesce(instant, local)
