"""Arrow rows as NumPy arrays, from which batches are gathered."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from etl.reader.older import OlderColumn
from etl.reader.tokens import is_target
from etl.storage.arrays import offsets_of, to_numpy, validity
from etl.storage.codecs import lengths_of
from etl.storage.columns import UNTRAINED, Column
from etl.storage.pixels import holds_pixels

# Gathering rows below this size waits mostly for memory, and a window below this size fits in a processor's cache.
_NARROW_ROW_BYTES, _CACHED_BYTES = 512, 16 << 20
_CACHE_LINE_BYTES = 64
# From this many items in an average row, a view of each row costs less than joining the blocks.
_LONG_ROW_ITEMS = 4096


class Rows:
    """Arrow rows, converted once so that many batches can be gathered from them.

    A `window` is only gathered from, so its long rows may be `apart` and have no `values`.
    """

    def __init__(self, blocks: Sequence[pa.RecordBatch], columns: Sequence[Column], *, window: bool = False) -> None:
        self.values: dict[str, Any] = {}
        self.apart: dict[str, list[np.ndarray]] = {}
        self.starts: dict[str, np.ndarray] = {}
        self.lengths: dict[str, np.ndarray] = {}
        # Where `values` only stand for nulls, for each column of integers or booleans that has any.
        self.nulls: dict[str, np.ndarray] = {}
        for column in columns:
            name = column.name
            if holds_pixels(column) and column.codec is None:
                # Images are taken one by one, so their blocks need not be joined.
                self.values[name] = [image for block in blocks for image in to_numpy(block[name])]
                continue
            if window and (rows := _long_rows(blocks, column)):
                self.apart[name], self.lengths[name] = rows, np.array(list(map(len, rows)), np.int64)
                continue
            array = pa.concat_arrays([block[name] for block in blocks]) if len(blocks) > 1 else blocks[0][name]
            if column.codec is not None:
                # Rows are decoded as batches take them, so that an open window stays small.
                self.values[name], self.lengths[name] = array, lengths_of(array).astype(np.int64)
                continue
            if column.layout == "ragged":
                offsets = offsets_of(array).astype(np.int64)
                # A null list may still span items, which `flatten` leaves out.
                lengths = np.diff(offsets) * validity(array)
                self.starts[name], self.lengths[name] = np.cumsum(lengths) - lengths, lengths
                array = array.flatten()
            self.values[name] = array if column.layout == "object" else self._numbers(array, column)
            if isinstance(column, OlderColumn):
                self.values[name] = column.known_ids(self.values[name])
        if window:
            self._prefetch()

    def items(self, name: str, picks: np.ndarray) -> list[np.ndarray]:
        """The items of some rows of a ragged column."""
        if name in self.apart:
            return [self.apart[name][pick] for pick in picks.tolist()]
        values, spans = (
            self.values[name],
            zip(self.starts[name][picks].tolist(), self.lengths[name][picks].tolist(), strict=True),
        )
        return [values[start : start + length] for start, length in spans]

    def _prefetch(self) -> None:
        """Read narrow rows once in order, which brings them into the cache far sooner than gathering them does."""
        for name, values in self.values.items():
            narrow = isinstance(values, np.ndarray) and name not in self.lengths
            if narrow and 0 < values.nbytes <= min(_NARROW_ROW_BYTES * len(values), _CACHED_BYTES):
                values.reshape(-1).view(np.uint8)[::_CACHE_LINE_BYTES].max()

    def _numbers(self, array: pa.Array, column: Column) -> np.ndarray:
        """The values in their stored type, or in the batch's type where that is needed to mark a null."""
        dtype = np.dtype(column.dtype)
        values = to_numpy(array)
        if dtype.kind in "mM":
            values = values.astype(np.int64, copy=False).view(dtype)
        if not (nulls := _nulls(array)):
            return values
        values, absent = values.astype(dtype), np.zeros(values.shape, np.bool_)
        for depth, found in nulls:
            absent[found.reshape(values.shape[:depth])] = True
        values[absent] = null_value(column)
        if dtype.kind in "iub":
            self.nulls[column.name] = absent
        return values


# Rows, and the indices of those that a batch takes.
Part = tuple[Rows, np.ndarray]


def null_value(column: Column) -> Any:
    """What stands for a null in a batch. Like NaT, an integer's is at the far end of its type."""
    dtype: np.dtype[Any] = np.dtype(column.dtype)
    if is_target(column):
        return UNTRAINED
    if dtype.kind in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return dtype.type({"f": np.nan, "b": False}.get(dtype.kind, "NaT"))


def _long_rows(blocks: Sequence[pa.RecordBatch], column: Column) -> list[np.ndarray]:
    """A view of each row of a ragged column, if they are long and the stored values need no change. Otherwise none."""
    if column.layout != "ragged" or column.codec or isinstance(column, OlderColumn):
        return []
    arrays = [block[column.name] for block in blocks]
    offsets = list(map(offsets_of, arrays))
    items = sum(int(own[-1] - own[0]) for own in offsets) * math.prod(column.shape)
    if items < _LONG_ROW_ITEMS * sum(map(len, arrays)) or any(own.null_count or _nulls(own.values) for own in arrays):
        return []
    flat = (to_numpy(array.values) for array in arrays)
    return [
        values[start:stop] for values, own in zip(flat, offsets, strict=True) for start, stop in pairwise(own.tolist())
    ]


def _nulls(array: pa.Array) -> list[tuple[int, np.ndarray]]:
    """Where nested fixed-size lists have nulls, with the number of axes that each mask covers."""
    found, depth = [], 1
    while True:
        if array.null_count:
            found.append((depth, ~validity(array)))
        if not pa.types.is_fixed_size_list(array.type):
            return found
        size = array.type.list_size
        array, depth = array.values.slice(array.offset * size, len(array) * size), depth + 1
