"""An entry of `dedup`, bound to the source's columns."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from etl.curation.options import Dedup
from etl.features.ledger import Ledger
from etl.joins.times import instants, text_times
from etl.options import OptionError
from etl.parsing.floats import widen_floats
from etl.parsing.times import NO_TIME
from etl.parsing.typed import is_number, is_time
from etl.rows.transforms import Columns
from etl.storage.arrays import to_numpy, validity


@dataclass(frozen=True)
class RowOrder:
    """The column of `order`. As a step of curation, it rejects the rows whose text is no time."""

    field: pa.Field

    def __post_init__(self) -> None:
        if not (is_time(kind := self.field.type) or is_number(kind) or kind in (pa.string(), pa.null())):
            raise OptionError("order", f"column `{self.field.name}` holds {kind}, not times or numbers.")

    def __call__(self, columns: Columns, ledger: Ledger) -> Columns:
        name = self.field.name
        if (values := columns[name]).type == pa.string():
            unread = validity(values) & (text_times(values)[0] == NO_TIME)
            ledger.reject(
                unread, "unreadable order", lambda row: f"`{name}` is {values[row].as_py()[:40]!r}, not plainly a time"
            )
        return columns

    def values(self, columns: Columns) -> np.ndarray:
        """Each value as the nearest float64 and the rest, which compare exactly however the column is widened later.

        Times are in microseconds. A missing value is NaN.
        """
        values = columns[self.field.name]
        kind, present, rest = values.type, validity(values), np.zeros(len(values))
        if kind in (pa.string(), pa.null()):
            whole = text_times(values.cast(pa.string()))[0]
        elif pa.types.is_timestamp(kind) and kind.unit == "ns":
            whole, nanoseconds = np.divmod(to_numpy(values), 1000)
            rest = nanoseconds / 1000
        elif is_time(kind) or pa.types.is_integer(kind):
            whole = instants(values, "us") if is_time(kind) else to_numpy(values)
        else:
            return np.column_stack([np.where(present, to_numpy(widen_floats(values)), np.nan), rest])
        whole = whole if whole.dtype.itemsize == 8 else whole.astype(np.int64)
        # Without its low 11 bits, any 64-bit integer is a float64.
        low = whole & whole.dtype.type(0x7FF)
        nearest = whole.astype(np.float64)
        return np.column_stack([np.where(present, nearest, np.nan), (whole - low) - nearest + low + rest])


@dataclass(frozen=True)
class DedupRule:
    options: Dedup
    columns: tuple[str, ...]
    order: RowOrder | None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.columns, self.order.field.name) if self.order else self.columns
