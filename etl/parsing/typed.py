"""Parse text as a given type, for values that come from no file: an option, or a row to be scored."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.parsing.numbers import read_floats
from etl.parsing.times import DAY_US, NO_TIME, POSIX_EARLIEST_YEAR, as_array, read_times
from etl.parsing.words import read_booleans


def is_time(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def read_as(texts: pa.Array, kind: pa.DataType, day_first: bool | None = None) -> pa.Array:
    """Parse texts as the type `kind`. Raises ArrowInvalid if a text is invalid or ambiguous."""
    if pa.types.is_boolean(kind):
        values = read_booleans(texts)
    elif pa.types.is_floating(kind) and not pc.any(pc.match_substring(texts, ",")).as_py():
        values = read_floats(texts).cast(kind)
    elif is_time(kind):
        values = _times(texts, kind, day_first)
    else:
        return texts.cast(kind)
    if values.null_count > texts.null_count:
        raise pa.ArrowInvalid(f"a text is not a valid {kind}")
    return values


def only_reading(day_first: np.ndarray, month_first: np.ndarray) -> np.ndarray:
    """Combine the two readings, with NO_TIME where they are different times."""
    either = np.maximum(day_first, month_first)
    return np.where((day_first == month_first) | (np.minimum(day_first, month_first) == NO_TIME), either, NO_TIME)


def _times(texts: pa.Array, kind: pa.DataType, day_first: bool | None) -> pa.Array:
    times, zone = read_times(texts, POSIX_EARLIEST_YEAR), getattr(kind, "tz", None)
    micros = only_reading(times.day_first, times.month_first) if day_first is None else times.reading(day_first)
    if pa.types.is_date(kind):
        micros = np.where(micros % DAY_US == 0, micros, NO_TIME)
    if zone is None:
        return as_array(np.where(times.zoned, NO_TIME, micros), kind)
    # A text without an offset is a local time in the column's zone.
    local = pc.assume_timezone(as_array(np.where(times.zoned, NO_TIME, micros), pa.timestamp("us")), zone)
    return pc.coalesce(local, as_array(micros, local.type)).cast(kind)
