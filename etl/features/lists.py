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
from etl.parsing.literals import LIST_START, MalformedList, read_list
from etl.parsing.words import with_nulls
from etl.storage.arrays import as_lists, to_arrow, to_numpy

# Most printed lists can be cut at their commas, which is much faster than parsing each.
_SIMPLE_ITEM = r"""(?:'[^'\\,]*'|"[^"\\,]*"|-?\d+(?:\.\d*[1-9])?)"""
_SIMPLE_LIST = rf"^\[(?:{_SIMPLE_ITEM}(?:, ?{_SIMPLE_ITEM})*)?\]$"


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def items_of(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the flattened items and each row's item count. A null list counts as empty."""
    if pa.types.is_null(lists.type):
        return pa.nulls(0), np.zeros(len(lists), np.int64)
    return lists.flatten(), to_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def split_texts(texts: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Split `texts` into non-blank items, and give each item's row. Outer brackets, as in `[1, 2]`, are dropped."""
    bare = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), r"(?s)^\[(.*)\]$", r"\1")
    lists = pc.utf8_split_whitespace(bare) if separator == " " else pc.split_pattern(bare, separator)
    items, lengths = items_of(lists)
    items = pc.utf8_trim_whitespace(items)
    filled = pc.not_equal(items, "")
    return items.filter(filled), np.repeat(np.arange(len(texts)), lengths)[to_numpy(filled)]


class ListsFeature(ColumnsFeature, ABC):
    """A feature of single values, or of one `column` of lists."""

    separator: str | None = Field(None, min_length=1)
    """Cut the column's text into a list here. A space stands for any white space. A list as Python, NumPy or JSON
    prints it is read as such."""
    max_length: Count | None = None
    """The most items of a list that are kept."""
    keep: Literal["first", "last"] = "first"
    """Which items of a longer list are kept."""

    def item_field(self, inputs: pa.Schema) -> pa.Field | None:
        """Return the column's name with the type of its items, or None if the feature reads single values."""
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
        """Return the items within `max_length`, and each row's item count."""
        if self.separator is None or is_list(values.type):
            items, lengths = items_of(values)
        else:
            items, lengths = self._split(values, self.separator, ledger)
        if self.max_length is None:
            return items, lengths
        kept = np.minimum(lengths, self.max_length)
        ledger.count("list items cut", lengths - kept)
        starts = np.cumsum(lengths) - (lengths if self.keep == "first" else kept)
        picks = np.repeat(starts - (np.cumsum(kept) - kept), kept) + np.arange(kept.sum())
        return items.take(to_arrow(picks)), kept

    def _split(self, values: pa.Array, separator: str, ledger: Ledger) -> tuple[pa.Array, np.ndarray]:
        texts = values.cast(pa.string())
        printed = pc.match_substring_regex(texts, LIST_START).fill_null(False)
        if printed.true_count and separator == ",":
            printed = pc.and_not(printed, pc.match_substring_regex(texts, _SIMPLE_LIST).fill_null(False))
        # Revision 1 cut every text at the separator.
        if not printed.true_count or self.state_revision == 1:
            return _cut(texts, separator)
        lists: list[list[str | None] | None] = [None] * len(texts)
        errors: dict[int, str] = {}
        rows = np.flatnonzero(to_numpy(printed)).tolist()
        for row, text in zip(rows, texts.filter(printed).to_pylist(), strict=True):
            try:
                lists[row] = read_list(text, separator)
            except MalformedList as error:
                errors[row] = f"the list in `{self.column}` {error}"
        ledger.reject(np.array(list(errors), np.int64), "malformed list", errors.__getitem__)
        parsed = pa.array(lists, pa.list_(pa.string()))
        return items_of(pc.coalesce(parsed, as_lists(*_cut(with_nulls(texts, parsed.is_valid()), separator))))


def _cut(texts: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return the items and each row's item count. Items of a text in brackets lose their quotes."""
    items, rows = split_texts(texts, separator)
    bracketed = to_numpy(pc.match_substring_regex(texts, r"^\s*\[").fill_null(False))[rows]
    if bracketed.any():
        unquoted = pc.replace_substring_regex(items, r"""(?s)^['"](.*)['"]$""", r"\1")
        items = pc.if_else(to_arrow(bracketed), unquoted, items)
    return items, np.bincount(rows, minlength=len(texts))
