"""The columns of a pandas frame, as a build and `transform` both see them. Nothing here imports pandas."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from etl.errors import InputError


def pandas_columns(frame: Any) -> list[tuple[str, Callable[[], Any]]]:
    """Each column's name, and a function that gives its series. An index with a name is a column."""
    if frame.columns.nlevels > 1:
        raise InputError("the columns have several levels of names. Give each column one name.")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [(name, lambda name=name: frame.index.get_level_values(name).to_series()) for name in levels]
    columns += [(name, lambda n=n: frame.iloc[:, n]) for n, name in enumerate(frame.columns)]
    return [(str(name), partial(_plain, series)) for name, series in columns]


def interval_text(interval: Any) -> str:
    """Such as `(0, 5]`, also where pandas has made floats of the ends because another row has no value."""
    return re.sub(r"\.0(?=[,)\]])", "", str(interval))


def _plain(column: Callable[[], Any]) -> Any:
    """Arrow would make a struct of an interval, and of a period a count that no feature can tell from Unix time."""
    series = column()
    is_categorical = series.dtype.name == "category"
    kind = (series.dtype.categories.dtype if is_categorical else series.dtype).name
    if kind.startswith("interval"):
        return series.astype("category").cat.rename_categories(interval_text)
    if kind.startswith("period"):
        return series.astype(kind).dt.to_timestamp()
    return series.sparse.to_dense() if hasattr(series, "sparse") else series
