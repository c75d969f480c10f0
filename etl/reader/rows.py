"""Arrow rows as NumPy arrays, from which batches are gathered."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from etl.reader.older import OlderColumn
from etl.reader.tokens import is_target
from etl.storage.arrays import offsets_of, pooled, to_numpy, validity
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
        self.apart: dict[str, list[Any]] = {}
        self.starts: dict[str, np.ndarray] = {}
        self.lengths: dict[str, np.ndarray] = {}
        # Where `values` only stand for nulls, for each column of integers or booleans that has any.
        self.nulls: dict[str, np.ndarray] = {}
        for column, arrays in zip(columns, _arrays(blocks, columns), strict=True):
            name = column.name
            if holds_pixels(column) and column.codec is None:
                # Images are taken one by one, so their blocks need not be joined.
                self.values[name] = [image for array in arrays for image in to_numpy(array)]
                continue
            if window and (rows := _long_rows(arrays, column)):
                self.apart[name], self.lengths[name] = rows, np.array(list(map(len, rows)), np.int64)
                continue
            array = _joined(arrays)
            if column.codec is not None:
                # Rows are decoded as batches take them, so that an open window stays small.
                self.values[name], self.lengths[name] = array, lengths_of(array).astype(np.int64)
                continue
            if column.layout == "ragged":
                offsets = offsets_of(array).astype(np.int64)
                lengths = offsets[1:] - offsets[:-1]
                if array.null_count:
                    # A null list may still span items, which `flatten` leaves out.
                    lengths, array = lengths * validity(array), array.flatten()
                else:
                    array = array.values[offsets[0] : offsets[-1]]
                self.starts[name], self.lengths[name] = lengths.cumsum() - lengths, lengths
            self.values[name] = array if column.layout == "object" else self._numbers(array, column)
        if window:
            self._prefetch()

    @classmethod
    def in_order(
        cls, blocks: Sequence[pa.RecordBatch], columns: Sequence[Column], picks: np.ndarray, scratch: "Scratch"
    ) -> "Rows":
        """The picked rows of columns that `are_numbers`. A batch may keep a slice of these arrays as its own."""
        rows, pieces = cls([], []), {}
        # Views come before any copy, which would push the code that makes them out of the processor's cache.
        for column, arrays in zip(columns, _arrays(blocks, columns), strict=True):
            if isinstance(column, OlderColumn) or any(map(_nulls, arrays)):
                own = [rows._numbers(_joined(arrays), column)]
            else:
                own = list(map(to_numpy, arrays))
            pieces[column.name], rows.values[column.name] = own, pooled((len(picks), *own[0].shape[1:]), own[0].dtype)
        for name, own in pieces.items():
            # Each column is gathered as soon as it is joined, while it is in that cache.
            scratch.joined(own).take(picks, 0, rows.values[name], "clip")
        rows.nulls = {name: nulls[picks] for name, nulls in rows.nulls.items()}
        return rows

    def longest(self, columns: Sequence[Column], picks: np.ndarray) -> np.ndarray:
        """The length of some rows in the longest of these ragged columns."""
        return reduce(np.maximum, (self.lengths[column.name][picks] for column in columns))

    def items(self, name: str, picks: np.ndarray) -> list[np.ndarray]:
        """The items of some rows of a ragged column."""
        if name in self.apart:
            return [self.apart[name][pick] for pick in picks.tolist()]
        values, spans = (
            self.values[name],
            zip(self.starts[name][picks].tolist(), self.lengths[name][picks].tolist(), strict=True),
        )
        return [values[start : start + length] for start, length in spans]

    def release(self, picks: np.ndarray) -> None:
        """Forget long rows that are not needed again. A block is freed with the last of its rows."""
        for rows in self.apart.values():
            for pick in picks.tolist():
                rows[pick] = None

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
        if nulls := _nulls(array):
            values, absent = values.astype(dtype), np.zeros(values.shape, np.bool_)
            for depth, found in nulls:
                absent[found.reshape(values.shape[:depth])] = True
            values[absent] = null_value(column)
            if dtype.kind in "iub":
                self.nulls[column.name] = absent
        return column.known_ids(values) if isinstance(column, OlderColumn) else values


class Scratch:
    """Memory that is used again and again, and so stays in a processor's cache."""

    def __init__(self) -> None:
        self._bytes = pooled((0,), np.uint8)

    def joined(self, pieces: Sequence[np.ndarray]) -> np.ndarray:
        """The arrays end to end, until the next call."""
        if len(pieces) == 1:
            return pieces[0]
        if (size_bytes := sum(piece.nbytes for piece in pieces)) > len(self._bytes):
            self._bytes = pooled((size_bytes,), np.uint8)
        shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
        return np.concatenate(pieces, out=np.ndarray(shape, pieces[0].dtype, self._bytes))


# Rows, and those that a batch takes: an array of indices or, of rows from `Rows.in_order`, a range.
Part = tuple[Rows, Any]


def are_numbers(columns: Sequence[Column]) -> bool:
    return all(column.layout == "fixed" and not column.codec and not holds_pixels(column) for column in columns)


def null_value(column: Column) -> Any:
    """What stands for a null in a batch. Like NaT, an integer's is at the far end of its type."""
    dtype: np.dtype[Any] = np.dtype(column.dtype)
    if is_target(column):
        return UNTRAINED
    if dtype.kind in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return dtype.type({"f": np.nan, "b": False}.get(dtype.kind, "NaT"))


def _arrays(blocks: Sequence[pa.RecordBatch], columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
    """Each column's array in each block. Looking it up by name in every block would take several times as long."""
    for column in columns:
        [index] = blocks[0].schema.get_all_field_indices(column.name)
        yield [block.column(index) for block in blocks]


def _joined(arrays: Sequence[pa.Array]) -> pa.Array:
    return pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0]


def _long_rows(arrays: Sequence[pa.Array], column: Column) -> list[np.ndarray]:
    """A view of each row of a ragged column, if they are long and the stored values need no change. Otherwise none."""
    if column.layout != "ragged" or column.codec or isinstance(column, OlderColumn):
        return []
    flat = [array.values for array in arrays]
    if sum(map(len, flat)) * math.prod(column.shape) < _LONG_ROW_ITEMS * sum(map(len, arrays)):
        return []
    if any(array.null_count for array in arrays) or any(map(_nulls, flat)):
        return []
    pairs = zip(map(to_numpy, flat), map(offsets_of, arrays), strict=True)
    return [values[start:stop] for values, offsets in pairs for start, stop in pairwise(offsets.tolist())]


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
