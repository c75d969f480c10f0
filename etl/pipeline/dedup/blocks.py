"""Files of signatures and of verdicts: blocks of arrays, with an index, so that a task can read only some."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash

from etl.errors import DatasetError
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef, get, table_from_bytes, table_to_bytes
from etl.storage.store import Store

Arrays = dict[str, np.ndarray]

# A block holds the keys from its `first` to that of the next.
_ENTRY = np.dtype([("first", "<u8"), ("offset", "<u8"), ("size_bytes", "<u8"), ("checksum", "<u8")])
# One request for a file of this size costs less than one for its index and another for a block.
WHOLE_BYTES = 2 << 20


class BlockFile(FileRef):
    blocks: int
    index_checksum: int


def write_blocks(
    store: Store, stem: str, blocks: Iterable[tuple[int, Arrays]], compression: str | None = None
) -> BlockFile:
    """Write pairs of a block's first key and its arrays as one file. The keys must be in ascending order."""
    entries = []
    with store.draft(stem.rpartition("/")[0]) as draft:
        for first, arrays in blocks:
            batch = pa.RecordBatch.from_arrays(list(map(to_arrow, arrays.values())), list(arrays))
            data = table_to_bytes(batch, compression)
            entries.append((first, draft.size_bytes, len(data), xxhash.xxh3_64_intdigest(data)))
            draft.write(data)
            # Arrow reads its buffers in place, so each block begins on a whole word.
            draft.write(bytes(-len(data) % 8))
        draft.write(index := np.array(entries, _ENTRY).tobytes())
        draft.publish(path := f"{stem}-{draft.checksum}.bin", durable=False)
    return BlockFile(
        path=path,
        size_bytes=draft.size_bytes,
        checksum=draft.checksum,
        blocks=len(entries),
        index_checksum=xxhash.xxh3_64_intdigest(index),
    )


@dataclass(frozen=True)
class BlockReader:
    store: Store
    file: BlockFile

    def holding(self, keys: np.ndarray | Sequence[int]) -> np.ndarray:
        """For each key, the number of the only block that can hold it."""
        return (self._index["first"].searchsorted(np.asarray(keys, np.uint64), "right") - 1).clip(min=0)

    def blocks(self, numbers: Iterable[int]) -> Iterator[tuple[int, Arrays]]:
        """Yield the blocks with these numbers, each as its first key and its arrays."""
        for first, *place in (self._index[number].tolist() for number in numbers):
            [batch] = table_from_bytes(self._read(*place)).to_batches()
            yield first, dict(zip(batch.schema.names, map(to_numpy, batch.columns), strict=True))

    @cached_property
    def _index(self) -> np.ndarray:
        size_bytes = self.file.blocks * _ENTRY.itemsize
        return np.frombuffer(
            self._read(self.file.size_bytes - size_bytes, size_bytes, self.file.index_checksum), _ENTRY
        )

    @cached_property
    def _whole(self) -> memoryview:
        return memoryview(get(self.store, self.file))

    def _read(self, offset: int, size_bytes: int, checksum: int) -> bytes | memoryview:
        if self.file.size_bytes <= WHOLE_BYTES:
            return self._whole[offset : offset + size_bytes]
        data = self.store.read(self.file.path, offset, offset + size_bytes)
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise DatasetError(f"{self.store.place(self.file.path)}: the file is damaged (a checksum differs).")
        return data
