"""The index of a pandas frame, which a file has as an unnamed column, or as a range in its metadata."""

import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.storage.arrays import to_arrow

_UNNAMED = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_0__")


class RangeIndex(NamedTuple):
    name: str
    values: range

    @property
    def field(self) -> pa.Field:
        return pa.field(self.name, pa.int64())

    def added_to(self, rows: pa.RecordBatch, first: int) -> pa.RecordBatch:
        """`rows`, which begin at row `first` of the file, with the index as a column."""
        values = self.values[first] + self.values.step * np.arange(len(rows)) if len(rows) else np.zeros(0, np.int64)
        return pa.RecordBatch.from_arrays([*rows.columns, to_arrow(values)], [*rows.schema.names, self.name])


def range_index(schema: pa.Schema, count_rows: Callable[[], int]) -> RangeIndex | None:
    """The file's index, if it has a name that no column has.

    As in pandas, a range of another length than the file is ignored: it describes a table that the rows were cut from.
    """
    try:
        [index] = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        length = len(values)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    if name is None or str(name) in schema.names or length != count_rows():
        return None
    return RangeIndex(str(name), values)


def row_numbers(names: Collection[str], type_of: Callable[[str], pa.DataType | None]) -> list[str]:
    """The columns in which pandas has numbered the rows. In a CSV file, that is the first, with an empty heading."""
    unnamed = [name for name in names if _UNNAMED.fullmatch(name)]
    unnamed += ["column_1"] if "column_1" in names and "column_2" not in names and len(names) > 1 else []
    return [name for name in unnamed if (kind := type_of(name)) is not None and pa.types.is_integer(kind)]
