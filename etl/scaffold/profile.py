"""A table's rows as far as they were read, with its possible keys and its times."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.joins.times import instants, text_times
from etl.parsing.times import DAY_US, NO_TIME, POSIX_EARLIEST_YEAR, read_times
from etl.parsing.typed import is_number, is_time
from etl.scaffold import names
from etl.scaffold.sample import Sample
from etl.storage.arrays import to_numpy, validity
from etl.vocabulary.values import canonical_text

HOUR_US = DAY_US // 24
# A row without a time is rejected, and a build rejects up to a tenth.
_TIMED_SHARE = 0.95
# Microseconds in each unit in which numbers may count from 1970, and the years 1990 to 2100 in microseconds.
UNITS = {"seconds": 10**6, "milliseconds": 10**3, "microseconds": 1}
_PLAUSIBLE = 631e12, 4102e12
_UNCLEAR = "dates in an unclear form"


class Times(NamedTuple):
    micros: np.ndarray
    """Since 1970, as floats, with NaN for a row that has none."""
    kind: str
    """Only times of one kind can be compared."""

    @property
    def present(self) -> np.ndarray:
        return self.micros[~np.isnan(self.micros)]

    def period_us(self) -> int:
        """The hour, day, week or month whose start each time is, or 0."""
        moments = np.unique(self.present).astype(np.int64)
        # In a zone, midnight is some hours off.
        if (moments % (HOUR_US // 4 if self.kind == "times with a zone" else HOUR_US)).any():
            return 0
        if len(moments) <= 2:
            return HOUR_US if (moments % DAY_US).any() else DAY_US
        # Summer time makes a day an hour longer or shorter.
        days = np.round((gaps := np.diff(moments)) / DAY_US)
        if days.min() == 0 or (np.abs(gaps - days * DAY_US) > HOUR_US).any():
            return HOUR_US
        return DAY_US * (31 if days.min() >= 28 else 1 if (days % 7).any() else 7)


@dataclass(eq=False)
class Profile:
    name: str
    sample: Sample
    paths: list[str]
    size_bytes: int

    @property
    def columns(self) -> list[str]:
        return [*self.sample.rows.column_names, *self.sample.unreadable]

    def column(self, name: str) -> pa.Array:
        return self.sample.rows[name].combine_chunks()

    @cached_property
    def times(self) -> dict[str, Times]:
        found = {name: _times(name, self.column(name)) for name in self.sample.rows.column_names}
        return {name: times for name, times in found.items() if times and len(times.present)}

    @cached_property
    def time(self) -> str | None:
        """The column that says when a row came about: the one that is just called a time, or else the earliest."""
        usable = {
            name: times
            for name, times in self.times.items()
            if len(times.present) >= _TIMED_SHARE * len(times.micros) and times.kind != _UNCLEAR
            if not names.names_personal_date(name)
        }

        def rank(name: str) -> tuple[bool, bool, bool, float]:
            coarse = usable[name].period_us() >= DAY_US and not names.names_start(name)
            return names.names_end(name), coarse, not names.is_bare_time_name(name), usable[name].present.mean()

        return min(usable, key=rank, default=None)

    @cached_property
    def unclear_times(self) -> list[str]:
        """Columns of dates that cannot be compared as they are."""
        unread = [name for name in self.sample.unreadable if names.is_calendar_name(name)]
        # Such as 20260131, or a spreadsheet's count of days. A `time` in numbers is often a duration.
        numbers = (field.name for field in self.sample.rows.schema if is_number(field.type))
        unread += [name for name in numbers if name not in self.times and names.is_date_name(name)]
        return [*unread, *(name for name, times in self.times.items() if times.kind == _UNCLEAR)]

    @cached_property
    def keys(self) -> dict[str, pa.Array]:
        """The columns that could be keys, as the text by which a join compares them."""
        columns = {name: self.column(name) for name in self.sample.rows.column_names if name not in self.times}
        return {
            name: canonical_text(values)
            for name, values in columns.items()
            if _may_be_key(values) and (names.is_id_name(name) or not names.is_calendar_name(name))
        }

    def key(self, columns: tuple[str, ...]) -> pa.Array:
        return pc.binary_join_element_wise(*(self.keys[name] for name in columns), "\0")

    def distinct_share(self, columns: tuple[str, ...]) -> float:
        """1 if no key repeats."""
        present = self.key(columns).drop_null()
        return len(pc.unique(present)) / max(1, len(present))

    def holds_text(self, name: str) -> bool:
        return bool(self.sample.rows.schema.field(name).type == pa.string())

    def later_than(self, name: str, moments: np.ndarray, rows: np.ndarray | slice = slice(None)) -> bool:
        """Whether the column has times that follow `moments`, in more rows than typing errors would explain."""
        times = self.times[name].micros[rows]
        return bool(np.count_nonzero(times > moments) > 0.01 * np.count_nonzero(~np.isnan(times)))

    @cached_property
    def later_times(self) -> list[str]:
        """The columns with times after the row's own, which were filled in afterwards."""
        own = self.times[self.time].micros if self.time else None
        return [name for name in self.times if own is not None and self.later_than(name, own)]


def _may_be_key(values: pa.Array) -> bool:
    if pa.types.is_floating(values.type):
        # pandas writes whole numbers as floats once one is missing.
        numbers = to_numpy(values.drop_null())
        return not (numbers[np.isfinite(numbers)] % 1).any() and values.null_count < len(values)
    return is_number(values.type) or values.type == pa.string()


def _times(name: str, values: pa.Array) -> Times | None:
    if is_time(values.type):
        micros = instants(values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False), "us")
        zoned = bool(getattr(values.type, "tz", None))
        return Times(np.where(validity(values), micros, np.nan), f"times with{'' if zoned else 'out'} a zone")
    if is_number(values.type) and names.is_time_name(name) and values.null_count < len(values):
        numbers = to_numpy(values.cast(pa.float64(), safe=False).fill_null(np.nan))
        middle = np.median(numbers[np.isfinite(numbers)]) if np.isfinite(numbers).any() else 0
        units = (unit for unit, size in UNITS.items() if _PLAUSIBLE[0] <= middle * size < _PLAUSIBLE[1])
        return next((Times(numbers * UNITS[unit], unit) for unit in units), None)
    if values.type != pa.string() or not len(first := values.drop_null()[:200]):
        return None
    read = read_times(pc.utf8_trim_whitespace(first), POSIX_EARLIEST_YEAR)
    if (np.maximum(read.day_first, read.month_first) != NO_TIME).mean() < 0.5:
        return None
    micros, zones = text_times(values)
    plain = micros != NO_TIME
    if plain.sum() < _TIMED_SHARE * (len(values) - values.null_count) or len(np.unique(zones[plain])) > 1:
        either = read_times(pc.utf8_trim_whitespace(values), POSIX_EARLIEST_YEAR)
        latest = np.maximum(either.day_first, either.month_first)
        return Times(np.where(latest != NO_TIME, latest, np.nan), _UNCLEAR)
    return Times(np.where(plain, micros, np.nan), f"times with{'' if zones[plain].any() else 'out'} a zone")
