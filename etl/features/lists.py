"""Columns that hold several values a row: as lists, or as text with a separator."""

from abc import ABC
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from etl.features.base import ColumnsFeature
from etl.features.ledger import Ledger
from etl.options import Count, OptionError
from etl.storage.arrays import to_arrow, to_numpy


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def items_of(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """All items, and each row's number of them. A null list is an empty one."""
    if pa.types.is_null(lists.type):
        return pa.nulls(0), np.zeros(len(lists), np.int64)
    return lists.flatten(), to_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def split_texts(texts: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The items that are not blank, and their rows. Brackets around the whole, as in `[1, 2]`, are dropped."""
    bare = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), r"(?s)^\[(.*)\]$", r"\1")
    lists = pc.utf8_split_whitespace(bare) if separator == " " else pc.split_pattern(bare, separator)
    items, lengths = items_of(lists)
    items = pc.utf8_trim_whitespace(items)
    filled = pc.not_equal(items, "")
    return items.filter(filled), np.repeat(np.arange(len(texts)), lengths)[to_numpy(filled)]


class ListsFeature(ColumnsFeature, ABC):
    """A feature of single values, or of one `column` of lists."""

    separator: str | None = Field(None, min_length=1)
    """Cut the column's text into a list here. A space stands for any white space."""
    max_length: Count | None = None
    """Of a list, keep at most so many items."""
    keep: Literal["first", "last"] = "first"
    """Which items of a longer list are kept."""

    def item_field(self, inputs: pa.Schema) -> pa.Field | None:
        """The column's name with the type of its items, or None if the feature reads single values."""
        field = next((field for field in inputs if is_list(field.type)), inputs.field(0))
        if self.separator is None and not is_list(field.type):
            if self.max_length is not None:
                raise OptionError("max_length", f"column `{field.name}` holds no lists. Text needs a `separator`.")
            return None
        if self.column is None:
            raise OptionError(
                "columns", f"`{field.name}` gives lists, which need a feature of their own, with `column`."
            )
        if is_list(field.type) and self.separator is not None:
            raise OptionError("separator", f"column `{field.name}` holds lists already.")
        return pa.field(field.name, pa.string() if self.separator else field.type.value_type)

    def listed_items(self, values: pa.Array, ledger: Ledger) -> tuple[pa.Array, np.ndarray]:
        """The items that are kept, and each row's number of them."""
        items, lengths = items_of(values) if self.separator is None else self._split(values, self.separator, ledger)
        if self.max_length is None:
            return items, lengths
        kept = np.minimum(lengths, self.max_length)
        ledger.count("list items cut", lengths - kept)
        starts = np.cumsum(lengths) - (lengths if self.keep == "first" else kept)
        picks = np.repeat(starts - (np.cumsum(kept) - kept), kept) + np.arange(kept.sum())
        return items.take(to_arrow(picks)), kept

    def _split(self, values: pa.Array, separator: str, ledger: Ledger) -> tuple[pa.Array, np.ndarray]:
        texts = values.cast(pa.string())
        items, rows = split_texts(texts, separator)
        # Python and JSON write a list of text with quotes. One that the separator cuts in two must not pass.
        bracketed = to_numpy(pc.match_substring_regex(texts, r"^\s*\[").fill_null(False))[rows]
        if bracketed.any():
            whole = to_numpy(pc.match_substring_regex(items, r"""(?s)^(?:'[^\\]*'|"[^\\]*"|[^'"\[\]{}]*)$"""))
            detail = f"an item of `{self.column}` is nested, or holds the separator or an escape"
            ledger.reject(rows[bracketed & ~whole], "malformed list", detail)
            unquoted = pc.replace_substring_regex(items, r"""(?s)^['"](.*)['"]$""", r"\1")
            items = pc.if_else(to_arrow(bracketed), unquoted, items)
        return items, np.bincount(rows, minlength=len(texts))
