"""Parse dates and times in the usual formats. Where day and month could change places, both readings are given."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import to_arrow, to_numpy, validity

DAY_US = 86_400_000_000
# From the year 1 to the year 9999.
EARLIEST, LATEST = -719_162 * DAY_US, 2_932_897 * DAY_US
# Marks a text that is not a time.
NO_TIME = np.iinfo(np.int64).min

# As `strptime` reads two digits: 69 is 1969, and 68 is 2068.
POSIX_EARLIEST_YEAR = 1969
# From here to 2068, a year written in two digits is as likely to be a birth date a century earlier.
_FIRST_DOUBTFUL_YEAR = 2035

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: n for n, name in enumerate(_MONTHS, 1) for size in (3, None)} | {"sept": 9}
_ISO = r"^\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?$"
_DAY_AND_MONTH = r"\d\d?/ ?\d\d?/ ?|(?:\d\d?[-/. ]+[A-Za-z]{3,9}|[A-Za-z]{3,9}[-/. ]+\d\d?)[-/., ]+"
_ANY = (
    r"^(?P<a>\d{1,4}|[A-Za-z]{3,9})(?P<mark>[-/. ]) ?(?P<b>\d{1,2}|[A-Za-z]{3,9})(?:[-/.] ?|\.?,? )(?P<c>\d{1,4})"
    r"(?:(?:T|,? +)(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d{0,3})?)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hours>\d\d)(?::?(?P<zone_minutes>\d\d))?)?)?$"
)


class Times(NamedTuple):
    """Microseconds since 1970, in UTC where the text gives an offset, and otherwise as its clock shows."""

    day_first: np.ndarray
    month_first: np.ndarray
    timed: np.ndarray
    """Whether the text gives a time of day."""
    zoned: np.ndarray
    doubtful_century: np.ndarray
    """Whether the text has a two-digit year that only `earliest_year` can place. Both readings are then NO_TIME."""

    def reading(self, day_first: bool) -> np.ndarray:
        return self.day_first if day_first else self.month_first


def read_times(texts: pa.Array, earliest_year: int | None = None) -> Times:
    """Parse texts as times. A two-digit year falls in the hundred years from `earliest_year`."""
    if pc.all(pc.match_substring_regex(texts, _ISO), min_count=0).as_py():
        try:
            micros = np.where(validity(texts), to_numpy(texts.cast(pa.timestamp("us"))), NO_TIME)
            never = np.zeros(len(texts), np.bool_)
            return Times(micros, micros, _sizes(texts) > 10, never, never)
        except pa.ArrowInvalid:  # such as February 30th
            pass
    encoded = pc.dictionary_encode(texts.fill_null(""))
    return Times(*(values[to_numpy(encoded.indices)] for values in _read_any(encoded.dictionary, earliest_year)))


def may_hold_times(texts: pa.Array) -> bool:
    """False only if no text is a time. Most columns of words and codes are told in far less time than by parsing."""
    return pc.match_substring_regex(texts, "^[0-9A-Za-z]+[-/. ].*[0-9]").true_count > 0


def full_years(years: np.ndarray, earliest_year: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Expand two-digit years, and tell for each whether its century is in doubt."""
    first = earliest_year or POSIX_EARLIEST_YEAR
    full = first + (years - first) % 100
    return full, (full >= _FIRST_DOUBTFUL_YEAR) & (earliest_year is None)


def with_full_years(texts: pa.Array, earliest_year: int) -> pa.Array:
    """The texts with four digits in place of a year's two."""
    found = pc.extract_regex(texts, rf"^(?P<head>{_DAY_AND_MONTH})(?P<year>\d\d)(?P<tail>\D.*|)$")
    head, year, tail = found.flatten()
    full = to_arrow(full_years(_numbers(year.fill_null("")), earliest_year)[0]).cast(pa.string())
    return pc.coalesce(pc.binary_join_element_wise(head, full, tail, ""), texts)


def century_question(text: str) -> str:
    """The middle of a message about a date with a doubtful century. The caller adds where the option goes."""
    return (
        f"`{text}` could be in the 1900s or the 2000s. Set `earliest_year` to the first year that two digits stand "
        "for, such as 1930 for births or 2000 for expiry dates,"
    )


def as_array(micros: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Dates or timestamps, with null for NO_TIME."""
    known = micros != NO_TIME
    values = to_arrow((micros // DAY_US).astype(np.int32)) if kind == pa.date32() else to_arrow(micros)
    storage_type = kind if kind == pa.date32() else pa.timestamp("us", getattr(kind, "tz", None))
    return pc.if_else(to_arrow(known), values.view(storage_type), pa.scalar(None, storage_type)).cast(kind)


def _read_any(texts: pa.Array, earliest_year: int | None) -> Times:
    found = pc.extract_regex(texts, _ANY)
    part = {field.name: values.fill_null("") for field, values in zip(found.type, found.flatten(), strict=True)}
    a, b, c = (_numbers(part[name]) for name in "abc")
    (a_month, b_month), (a_size, c_size) = (_months(part[name]) for name in "ab"), (_sizes(part[n]) for n in "ac")
    slashed, dotted, spaced = (to_numpy(pc.equal(part["mark"], mark)) for mark in "/. ")
    numeric, short = (a >= 0) & (b >= 0) & ~spaced, (a >= 0) & (a_size <= 2)
    full, doubtful = full_years(c, earliest_year)
    year = np.where(c_size == 4, c, np.where(c_size == 2, full, -1))
    # Two digits are a year only where they cannot be part of a version number.
    day_month = numeric & short & ((c_size == 4) | slashed)
    cases = [numeric & (a_size == 4) & (c_size <= 2), (a_month > 0) & (b >= 0), (b_month > 0) & short, day_month]

    timed, am_pm = _sizes(part["hour"]) > 0, pc.ascii_lower(part["half"])
    hour, minute, second, zone_hours, zone_minutes = (
        np.maximum(_numbers(part[name]), 0) for name in ("hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    has_am_pm = _sizes(am_pm) > 0
    valid_clock = (
        np.where(has_am_pm, (hour >= 1) & (hour <= 12), hour < 24) & (minute < 60) & (second < 60) & (zone_hours < 24)
    )
    hour = np.where(has_am_pm, hour % 12 + 12 * to_numpy(pc.equal(am_pm, "pm")), hour)
    offset = (zone_hours * 60 + zone_minutes) * np.where(to_numpy(pc.equal(part["sign"], "-")), -1, 1)
    clock = ((hour * 60 + minute - offset) * 60 + second) * 1_000_000 + _numbers(
        pc.ascii_rpad(part["fraction"], 6, "0")
    )

    def reading(day_first: np.ndarray | bool) -> np.ndarray:
        years = np.select(cases, [a, year, year, year], -1)
        months = np.select(cases, [b, a_month, b_month, np.where(day_first, b, a)], -1)
        days = np.select(cases, [c, b, a, np.where(day_first, a, b)], -1)
        start = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
        first, following = (month.astype("datetime64[D]").astype(np.int64) for month in (start, start + 1))
        exists = (years > 0) & (months >= 1) & (months <= 12) & (days >= 1) & (days <= following - first)
        return np.where(exists & valid_clock, (first + days - 1) * DAY_US + clock, NO_TIME)

    # A date with dots is day first in every country that writes it so.
    readings = reading(True), reading(dotted)
    doubtful &= (c_size == 2) & ~cases[0] & (np.maximum(*readings) != NO_TIME)
    day_first, month_first = (np.where(doubtful, NO_TIME, micros) for micros in readings)
    return Times(day_first, month_first, timed, _sizes(part["zone"]) > 0, doubtful)


def _sizes(texts: pa.Array) -> np.ndarray:
    return to_numpy(pc.binary_length(texts).fill_null(0))


def _numbers(texts: pa.Array) -> np.ndarray:
    return to_numpy(pc.if_else(pc.ascii_is_decimal(texts), texts, "-1").cast(pa.int64()))


def _months(texts: pa.Array) -> np.ndarray:
    places = pc.index_in(pc.ascii_lower(texts), pa.array(list(_MONTH_NUMBERS))).fill_null(len(_MONTH_NUMBERS))
    return np.array([*_MONTH_NUMBERS.values(), 0])[to_numpy(places)]
