"""Bring the times of the source and of all tables onto one scale of int64 values, on which edges are exact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.joins.options import SOURCE, is_bare_number
from etl.options import parse_duration
from etl.parsing.floats import needs_widening, widen_floats
from etl.parsing.times import NO_TIME, read_times
from etl.parsing.typed import is_number, is_time, only_reading
from etl.storage.arrays import to_numpy, validity

EARLIEST, LATEST = int(np.iinfo(np.int64).min), int(np.iinfo(np.int64).max)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_UNIX_UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_ZONE_REMEDY = "Write both with a zone or both without, or convert one in a `function`"


class TimeError(ValueError):
    def __init__(self, table: str, message: str) -> None:
        super().__init__(table, message)
        self.table, self.message = table, message


@dataclass(frozen=True)
class TimeScale:
    unit: Literal["us", "ns", "integer", "float"]
    zoned: bool | None = None
    """Whether times have a zone. None for numbers, and for text until that is known."""

    @classmethod
    def of(cls, fields: Mapping[str, pa.Field], lengths: Sequence[str], zoned: bool | None) -> "TimeScale":
        """The scale that holds these time columns, by table, and these lengths of time. Raises TimeError."""
        typed = {table: field for table, field in fields.items() if field.type != pa.null()}
        for table, field in typed.items():
            if not (is_time(field.type) or is_number(field.type) or field.type == pa.string()):
                raise TimeError(table, f"column `{field.name}` holds {field.type}, not times or numbers")
        stamps = {table: field for table, field in typed.items() if is_time(field.type)}
        _refuse_unlike(typed, "Convert one with `derive`", ("times", "numbers"), is_number)
        _refuse_unlike(stamps, _ZONE_REMEDY, ("times without a zone", "times with a zone"), _has_zone)
        kinds = [field.type for field in typed.values()]
        if any(map(is_number, kinds)):
            whole = all(map(pa.types.is_integer, kinds)) and not any("." in length for length in lengths)
            return cls("integer" if whole else "float")
        unit: Literal["us", "ns"] = "ns" if any(getattr(kind, "unit", "") == "ns" for kind in kinds) else "us"
        return cls(unit, next((_has_zone(field.type) for field in stamps.values()), zoned))

    def length(self, text: str) -> int | float:
        """A length of time in this scale's unit. Raises ValueError."""
        if self.unit in ("us", "ns"):
            parse_duration(text)
            number = text.rstrip("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ ")
            seconds = Decimal(number) * int(parse_duration("1" + text[len(number) :]) if number != text else 0)
            return int(seconds * (10**9 // _NANOSECONDS[self.unit]))
        if not is_bare_number(text):
            raise ValueError(
                f"the times are numbers of an unknown unit, so `{text}` must be a number of that unit too, such as "
                f"{parse_duration(text):.0f} if they count seconds"
            )
        return int(text) if self.unit == "integer" else float(text)

    def read(self, values: pa.Array, place: str) -> tuple[np.ndarray, np.ndarray]:
        """The times on this scale, and which rows have one."""
        if values.type == pa.null():
            return np.zeros(len(values), np.int64), np.zeros(len(values), np.bool_)
        if self.unit == "float":
            numbers = to_numpy(
                widen_floats(values) if needs_widening(values.type) else values.cast(pa.float64(), False)
            )
            return _flipped((numbers + 0.0).view(np.int64)), validity(values) & np.isfinite(numbers)
        if self.unit == "integer":
            numbers = to_numpy(values)
            return (np.minimum(numbers, LATEST) if numbers.dtype == np.uint64 else numbers).astype(np.int64), validity(
                values
            )
        if values.type != pa.string():
            return instants(values, self.unit), validity(values)
        micros, zoned = text_times(values)
        present = micros != NO_TIME
        if self.zoned is not None and (unlike := present & (zoned != self.zoned)).any():
            has, others = ("no zone", "one") if self.zoned else ("a zone", "none")
            text = values[int(unlike.argmax())].as_py()
            raise InputError(
                f"{place}: `{text}` has {has}, and other times of the joins have {others}. {_ZONE_REMEDY}."
            )
        return _scaled(micros, 1000 // _NANOSECONDS[self.unit]), present

    def unlike_units(self, ours: Sequence[int], theirs: Sequence[int]) -> tuple[str, str] | None:
        """Two units of Unix time, if some of `ours` count the first and some of `theirs` the second.

        Rows that count milliseconds would see the whole future of a table that counts seconds.
        """
        pairs = product(sorted(self._unix_units(ours)), sorted(self._unix_units(theirs)))
        return next((pair for pair in pairs if pair[0] != pair[1]), None)

    def _unix_units(self, times: Sequence[int]) -> set[str]:
        """For times on this scale: the units in which they would be Unix times of this century."""
        if self.unit in ("us", "ns"):
            return set()
        numbers = _flipped(np.array(times, np.int64)).view(np.float64) if self.unit == "float" else times
        return {name for name, size in _UNIX_UNITS.items() for n in numbers if 9.5e8 * size < n < 4.1e9 * size}

    def shifted(self, times: np.ndarray, length: int | float) -> np.ndarray:
        """The times that lie `length` later. They stop at the ends of the scale."""
        if self.unit == "float":
            return _flipped((_flipped(times).view(np.float64) + length + 0.0).view(np.int64))
        length = max(-LATEST, min(int(length), LATEST))
        return (np.minimum(times, LATEST - length) if length > 0 else np.maximum(times, EARLIEST - length)) + length


def text_times(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Microseconds since 1970, with NO_TIME unless a text is plainly a time, and whether each has a zone."""
    times = read_times(pc.utf8_trim_whitespace(texts))
    return only_reading(times.day_first, times.month_first), times.zoned


def instants(values: pa.Array, unit: str) -> np.ndarray:
    """Dates or timestamps in `unit`, which is no coarser than theirs. Those beyond its range, as 9999-12-31 is for
    nanoseconds, stop at its ends."""
    if pa.types.is_date(values.type):
        step = 86_400 * 10**9 if values.type == pa.date32() else 10**6
    else:
        step = _NANOSECONDS[values.type.unit]
    return _scaled(to_numpy(values).astype(np.int64, copy=False), step // _NANOSECONDS[unit])


def _scaled(counts: np.ndarray, factor: int) -> np.ndarray:
    return counts if factor == 1 else np.clip(counts, -(LATEST // factor), LATEST // factor) * factor


def _flipped(bits: np.ndarray) -> np.ndarray:
    """The bits of floats as integers in the floats' order, or the other way."""
    return bits ^ ((bits >> 63) & LATEST)


def _has_zone(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "tz", None))


def _refuse_unlike(
    fields: Mapping[str, pa.Field], remedy: str, kinds: tuple[str, str], test: Callable[[pa.DataType], bool]
) -> None:
    def described(table: str) -> str:
        owner = "the source" if table == SOURCE else f"`{table}`"
        return f"`{fields[table].name}` of {owner} holds {kinds[test(fields[table].type)]}"

    first = next(iter(fields), "")
    for table, field in fields.items():
        if test(field.type) != test(fields[first].type):
            raise TimeError(table, f"{described(table)}, and {described(first)}, so they cannot be compared. {remedy}")
