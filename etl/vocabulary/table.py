"""A hash table that numbers and counts canonical values."""

import importlib
from functools import cache
from types import ModuleType

import numpy as np
import pyarrow as pa

from etl.compiled import read_only
from etl.errors import BudgetError
from etl.storage.arrays import to_arrow, to_numpy, validity
from etl.vocabulary.values import as_bytes, from_bytes

# The memory that a value needs beside its bytes: two hash slots, an offset and a count. While a table doubles, it has
# both the old and the new arrays.
_ENTRY_BYTES, _DOUBLING = 44, 3
_HEAP_LIMIT = 2**31 - 1
# A short value is stored as a whole word.
_SPARE_BYTES = 8
_PRESENT = np.ones(1, np.bool_)


def table_bytes(entries: int, value_bytes: int, *, reserved: bool = False) -> int:
    """An upper bound on the memory of a table, which grows unless its room was `reserved`."""
    return (entries * _ENTRY_BYTES + value_bytes) * (1 if reserved else _DOUBLING)


def hashes_of(values: pa.Array) -> np.ndarray:
    """A stable 64-bit hash of each canonical value; 0 for a null."""
    return hashes_between(*as_bytes(values)) * validity(values)


def hashes_between(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A stable 64-bit hash of the bytes between each offset and the next."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    kernels().digest(data, offsets, hashes)
    return hashes


class ValueTable:
    """Numbers values from 1 as they first appear. A null is 0."""

    def __init__(self, value_type: pa.DataType, expected: int = 0) -> None:
        self.value_type = value_type
        self.size = 0
        capacity = 1 << max(6, (expected - 1).bit_length())
        self._slots = np.zeros(4 * capacity, np.uint64)
        self._ends = np.zeros(capacity + 1, np.int32)
        self._counts = np.zeros(capacity + 1, np.int64)
        self._heap = np.empty(8 * capacity + _SPARE_BYTES, np.uint8)
        self._dictionary: tuple[pa.Array | None, np.ndarray] = None, self._ends[:0]

    @property
    def size_bytes(self) -> int:
        return self._slots.nbytes + self._ends.nbytes + self._counts.nbytes + self._heap.nbytes

    @property
    def next_size_bytes(self) -> int:
        """The size to budget for: twice `size_bytes` if the table is nearly full, and so about to double."""
        nearly_full = self.size > 0.75 * len(self._ends) or self._ends[self.size] > 0.75 * len(self._heap)
        return self.size_bytes * (2 if nearly_full else 1)

    def reserve(self, entries: int, value_bytes: int) -> None:
        """Make room for so many values and bytes in all."""
        if entries >= len(self._ends):
            old, self._slots = self._slots, np.zeros(4 * entries, np.uint64)
            kernels().rehash(old, self._slots)
            self._ends, self._counts = _extended(self._ends, entries + 1), _extended(self._counts, entries + 1)
        if value_bytes + _SPARE_BYTES > len(self._heap):
            self._heap = _extended(self._heap, min(_HEAP_LIMIT, value_bytes + _SPARE_BYTES))

    def add(self, values: pa.Array, weights: np.ndarray | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """Return the ids of `values`, adding new values. Each value adds its int64 weight to its count."""
        ids = self._number(values, out, insert=True)
        if weights is not None:
            kernels().add_counts(ids, read_only(weights), self._counts)
        return ids

    def find(self, values: pa.Array) -> np.ndarray:
        """Return the ids of `values`, with -1 for a value that was never added."""
        return self._number(values, None, insert=False)

    def add_to_known(self, values: pa.Array, weights: np.ndarray) -> np.ndarray:
        """Return the ids as `find` does, and add each known value's weight to its count."""
        ids = self.find(values)
        kernels().add_counts(np.maximum(ids, 0), read_only(weights), self._counts)
        return ids

    def find_one(self, value: bytes) -> int:
        """Return the id of one value, given as bytes, or -1."""
        offsets, ids = read_only(np.array([0, len(value)], np.int32)), np.empty(1, np.int32)
        self._number_some(np.frombuffer(value, np.uint8), offsets, _PRESENT, ids, insert=False)
        return int(ids[0])

    def values(self) -> pa.Array:
        """Return the values in the order of their ids: entry n has id n + 1."""
        return from_bytes(self._heap[: self._ends[self.size]], self._ends[: self.size + 1], self.value_type)

    def counts(self) -> np.ndarray:
        return self._counts[1 : self.size + 1]

    def _number(self, values: pa.Array, out: np.ndarray | None, *, insert: bool) -> np.ndarray:
        ids = np.empty(len(values), np.int32) if out is None else out
        if values.null_count == len(values):
            ids[:] = 0
            return ids
        present = validity(values)
        if pa.types.is_dictionary(values.type):
            dictionary, known = self._dictionary
            # The batches of a row group each come with a copy of its dictionary.
            if not (insert and dictionary is not None and dictionary.equals(values.dictionary)):
                known = self._number(values.dictionary, None, insert=insert)
                self._dictionary = (values.dictionary, known) if insert else self._dictionary
            kernels().expand(to_numpy(values.indices), present, known, ids)
            return ids
        data, offsets = as_bytes(values)
        done = 0
        while (done := done + self._number_some(data, offsets[done:], present[done:], ids[done:], insert)) < len(ids):
            self._grow(int(offsets[done + 1] - offsets[done]))
        return ids

    def _number_some(
        self, data: np.ndarray, offsets: np.ndarray, present: np.ndarray, ids: np.ndarray, insert: bool
    ) -> int:
        """Number values until the table is full, and return how many those were."""
        room = np.empty((3, kernels().BLOCK), np.uint64)
        done, size = kernels().number(
            data, offsets, present, self._slots, self._heap, self._ends, self.size, insert, room, ids
        )
        self.size = size
        return done

    def _grow(self, value_bytes: int) -> None:
        needed = int(self._ends[self.size]) + value_bytes
        if needed + _SPARE_BYTES > _HEAP_LIMIT:
            raise BudgetError("A vocabulary's values pass 2 GiB. Raise `min_count` or set `max_size`.")
        entries = 2 * self.size if self.size + 1 == len(self._ends) else 0
        self.reserve(
            entries, max(needed, 2 * (len(self._heap) - _SPARE_BYTES)) if needed + _SPARE_BYTES > len(self._heap) else 0
        )


@cache
def kernels() -> ModuleType:
    """Import the kernels on first use, since they load numba."""
    return importlib.import_module("etl.vocabulary.kernels")


def _extended(array: np.ndarray, size: int) -> np.ndarray:
    larger = np.zeros(size, array.dtype)
    larger[: len(array)] = array
    return larger


def dictionary_of(table: ValueTable) -> pa.RecordBatch:
    """Return a table's values with their counts."""
    return pa.RecordBatch.from_arrays([table.values(), to_arrow(table.counts())], ["value", "count"])
