"""The sizes and the digest of rows. Neither depends on how the rows are cut into batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import offsets_of, to_numpy, validity
from etl.vocabulary.table import hashes_of

WORD = 1 << 64
_FACTOR = 0x9E3779B97F4A7C15


def row_sizes(rows: pa.RecordBatch) -> np.ndarray:
    """About the bytes that each row takes in memory. The columns have plain types."""
    return sum(map(_sizes, rows.columns), np.ones(len(rows), np.int64))


@dataclass
class Digest:
    """A digest of rows in their order. It is a polynomial of their hashes, so consecutive parts can be combined."""

    rows: int = 0
    value: int = 0
    size_bytes: int = 0

    def add(self, later: "Digest") -> None:
        self.value = (self.value + later.value * pow(_FACTOR, self.rows, WORD)) % WORD
        self.rows += later.rows
        self.size_bytes += later.size_bytes

    def passed(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the batches, and add each."""
        for rows in batches:
            powers = np.cumprod(np.full(len(rows), _FACTOR, np.uint64))
            self.add(Digest(len(rows), int(_combined(rows.columns, len(rows)) @ powers), int(row_sizes(rows).sum())))
            yield rows


def _sizes(values: pa.Array) -> np.ndarray:
    kind, none = values.type, np.zeros(len(values), np.int64)
    if pa.types.is_struct(kind):
        return sum(map(_sizes, values.flatten()), none)
    if kind.num_fields:
        items, lengths = _items(values)
        return 4 + _sums(_sizes(items), lengths)
    if kind in (pa.string(), pa.binary()):
        return none + 4 + np.diff(offsets_of(values)) * validity(values)
    return none if pa.types.is_null(kind) else none + -(-kind.bit_width // 8)


def _hashes(values: pa.Array) -> np.ndarray:
    kind = values.type
    if pa.types.is_null(kind):
        return np.zeros(len(values), np.uint64)
    if pa.types.is_struct(kind):
        return _combined(values.flatten(), len(values)) * validity(values)
    if kind.num_fields:
        items, lengths = _items(values)
        places = np.arange(1, len(items) + 1) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return _mixed(_sums(_mixed(_hashes(items) + places.astype(np.uint64)), lengths)) * validity(values)
    return hashes_of(values)


def _combined(columns: Iterable[pa.Array], count: int) -> np.ndarray:
    total = np.ones(count, np.uint64)
    for values in columns:
        total = _mixed(total + _hashes(values))
    return total


def _mixed(words: np.ndarray) -> np.ndarray:
    for _ in range(2):
        words = (words + np.uint64(1)) * np.uint64(_FACTOR)
        words ^= words >> np.uint64(32)
    return words


def _items(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    if pa.types.is_map(lists.type):
        lists = lists.cast(pa.list_(pa.struct([lists.type.key_field, lists.type.item_field])))
    return lists.flatten(), to_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def _sums(items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    totals, ends = np.concatenate([np.zeros(1, items.dtype), np.cumsum(items)]), np.cumsum(lengths)
    return totals[ends] - totals[ends - lengths]
