"""What a Parquet footer says of each column in a row group, without the risk that damage there ends the process."""

from collections.abc import Collection, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.nested import root_of

# With a buffer, pyarrow reads nothing of a column until it is asked for rows.
_BUFFER_BYTES = 1 << 10

Chunks = dict[int, pq.ColumnChunkMetaData]
"""By the number of the leaf column."""


class Footer:
    def __init__(self, handle: pa.NativeFile, metadata: pq.FileMetaData, columns: Collection[str] = ()) -> None:
        """`columns` are the top-level columns that are read."""
        self.metadata, self._handle, self._columns = metadata, handle, set(columns)

    def chunks(self, group: int, leaves: Sequence[int] | None = None) -> Chunks:
        """Those of `leaves`, or else of the columns that are read.

        Pyarrow's `RowGroupMetaData.column` aborts on a damaged entry, while its reader raises an error. So the reader
        is first asked for zero rows.
        """
        leaves = self._leaves if leaves is None else leaves
        if leaves:
            next(self._reader.reader.iter_batches(0, [group], leaves, False), None)
        return dict(zip(leaves, map(self.metadata.row_group(group).column, leaves), strict=True))

    @cached_property
    def _leaves(self) -> list[int]:
        paths = (leaf.path for leaf in self.metadata.schema)
        return [number for number, path in enumerate(paths) if root_of(path, self._columns) is not None]

    @cached_property
    def _reader(self) -> pq.ParquetFile:
        return pq.ParquetFile(self._handle, metadata=self.metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def start_of(chunk: pq.ColumnChunkMetaData) -> int:
    """Where a column's first page is in the file."""
    return min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
