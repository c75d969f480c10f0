"""Read some entries of a vocabulary, without fetching all of a large file."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import DatasetError
from etl.features.state import VocabularyFile
from etl.storage.arrays import offsets_of, to_arrow
from etl.storage.records import get, table_from_bytes
from etl.storage.store import Store
from etl.vocabulary.values import to_python

WHOLE_BYTES = 1 << 20
# Arrow's headers and footer lie within this many bytes of the file's ends.
_END_BYTES = 1 << 14
# Entries that are at most this many rows apart are fetched with one request.
_MAX_GAP = 2048


class Entries:
    """Reads a large file into a zeroed buffer of its size, in which only the requested ranges are filled in.

    The ranges have no checksums. `etl verify` checks the whole file.
    """

    def __init__(self, store: Store, file: VocabularyFile) -> None:
        self._store, self.file = store, file
        self.is_small = file.size_bytes <= WHOLE_BYTES

    def take(self, ids: Sequence[int]) -> list[tuple[Any, int]]:
        """Return the value and the training count of each id. `ids` must not include reserved ids."""
        rows = np.array(ids, np.int64) - self.file.first_id
        if not len(rows):
            return []
        try:
            batch = self._batch
            if self._sparse is not None:
                wanted = np.unique(rows)
                with ThreadPoolExecutor(16) as pool:
                    list(pool.map(self._fetch, np.split(wanted, 1 + np.flatnonzero(np.diff(wanted) > _MAX_GAP))))
            for row in rows.tolist() if self._sparse is not None else ():
                batch.slice(row, 1).validate(full=True)
            values, counts = (batch.column(name).take(to_arrow(rows)) for name in ("value", "count"))
        except FileNotFoundError:
            raise DatasetError(f"{self._store.place(self.file.path)}: the file is missing.") from None
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DatasetError(f"{self._store.place(self.file.path)}: the file is damaged ({error}).") from None
        return list(zip(to_python(values), counts.to_pylist(), strict=True))

    @cached_property
    def _batch(self) -> pa.RecordBatch:
        self._sparse: np.ndarray | None = None
        if not self.is_small:
            # Pages of zeros that are never written take no memory.
            self._sparse = np.zeros(self.file.size_bytes, np.uint8)
            self._fill(0, _END_BYTES)
            self._fill(self.file.size_bytes - _END_BYTES, self.file.size_bytes)
            reader = pa.ipc.open_file(pa.py_buffer(self._sparse))
            if reader.num_record_batches == 1:
                return reader.get_batch(0)
            self._sparse = None
        return table_from_bytes(get(self._store, self.file)).combine_chunks().to_batches()[0]

    def _fetch(self, rows: np.ndarray) -> None:
        assert self._sparse is not None
        first, end = int(rows[0]), int(rows[-1]) + 1
        for column in self._batch.columns:
            start, *texts = (buffer.address - self._sparse.ctypes.data for buffer in column.buffers()[1:])
            if not texts:
                self._fill(start + first * column.type.byte_width, start + end * column.type.byte_width)
                continue
            offsets = offsets_of(column)
            self._fill(start + first * offsets.itemsize, start + (end + 1) * offsets.itemsize)
            self._fill(texts[0] + int(offsets[first]), texts[0] + int(offsets[end]))

    def _fill(self, start: int, end: int) -> None:
        assert self._sparse is not None
        self._sparse[start:end] = np.frombuffer(self._store.read(self.file.path, start, end), np.uint8)
