"""A column of times or numbers, by which rows are split or retained, as float64 values."""

import math

import numpy as np
import pyarrow as pa

from etl.joins.times import text_times
from etl.options import OptionError, parse_duration
from etl.parsing.floats import nearest, widen_floats
from etl.parsing.times import NO_TIME
from etl.parsing.typed import is_number, is_time, read_as
from etl.storage.arrays import to_numpy, validity


class TimeAxis:
    """Numbers are as they are, and times are microseconds since 1970. A faulty option `key` raises OptionError."""

    def __init__(self, field: pa.Field, key: str = "time") -> None:
        self.name, self._kind = field.name, field.type
        if not (is_time(field.type) or is_number(field.type) or field.type == pa.string()):
            raise OptionError(key, f"column `{field.name}` holds {field.type}, not times or numbers.")

    @property
    def lacking(self) -> str:
        """What is wrong with a row whose value is NaN."""
        return f"`{self.name}` has no value, or none that is plainly a time"

    def values(self, values: pa.Array) -> np.ndarray:
        """The values on this axis, with NaN for a missing one."""
        kind = values.type
        if kind == pa.string():
            micros = text_times(values)[0]
            return np.where(micros == NO_TIME, np.nan, micros)
        if is_time(kind):
            values = values.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False).view(pa.int64())
        elif pa.types.is_decimal(kind):
            values = widen_floats(values)
        numbers = to_numpy(values.cast(pa.float64(), safe=False))
        return np.where(validity(values) & np.isfinite(numbers), numbers, np.nan)

    def length(self, key: str, text: str) -> float:
        try:
            value = float(text) if is_number(self._kind) else parse_duration(text) * 1e6
        except ValueError as error:
            if not is_number(self._kind):
                raise OptionError(key, f"{error}.") from None
            value = math.nan
        return self._checked(key, text, value if value >= 0 else math.nan)

    def moment(self, key: str, text: str) -> float:
        kind = self._kind
        try:
            if is_number(kind):
                value = nearest(float(text), kind)
            else:
                texts, exact = pa.array([text]), pa.timestamp("us", getattr(kind, "tz", None))
                value = float(self.values(texts if kind == pa.string() else read_as(texts, exact))[0])
        except ValueError:
            value = math.nan
        return self._checked(key, text, value)

    def after(self, value: float) -> float:
        """The first value that the column can have after `value`."""
        following = math.nextafter(value, math.inf)
        fractional = pa.types.is_floating(self._kind) or pa.types.is_decimal(self._kind)
        return following if fractional else max(following, math.floor(value) + 1.0)

    def shown(self, value: float) -> str:
        if is_number(self._kind):
            return f"{value:.15g}"
        return str(np.datetime64(int(value), "us").astype("datetime64[s]")).replace("T", " ").removesuffix(" 00:00:00")

    def shown_start(self, cutoff: float) -> str:
        """Where a split begins. Under `last` that is a microsecond after a row's time, which `shown` rounds off."""
        is_after = not is_number(self._kind) and cutoff % 1_000_000 == 1
        return f"{'after' if is_after else 'at'} {self.shown(cutoff)}"

    def _checked(self, key: str, text: str, value: float) -> float:
        if not math.isfinite(value):
            wanted = "a number" if is_number(self._kind) else "a time such as 2024-06-01 or 2024-06-01 18:30"
            raise OptionError(key, f"column `{self.name}` holds {self._kind}, so `{text}` must be {wanted}.")
        return value
