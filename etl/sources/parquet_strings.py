"""String columns of a small Parquet row group through Polars, which decodes them in a third of pyarrow's time.

It is only a short cut. Whatever Polars cannot read, pyarrow reads or explains.
"""

import re
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.base import CHUNK_ROWS, Request
from etl.sources.listing import SourceFile
from etl.storage.filesystems import protocol_of

# Polars parses the footer for every row group, and takes 16 bytes a value beside the pages.
_MOST_COLUMN_CHUNKS, _VALUE_BYTES = 4096, 16
_CHUNKS_OF_ROOM = 3
# A page's header begins with three numbers. A fourth is a checksum, which Polars would not verify.
_WITHOUT_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]", re.S)


class Strings:
    def __init__(self, frame: Any) -> None:
        self.names: list[str] = frame.columns
        self._frame = frame
        self.size_bytes = sum(int(own.str.len_bytes().cast(int).sum()) + 4 * len(own) for own in frame)

    def arrays(self, first: int, count: int) -> list[pa.Array]:
        import polars as pl

        parts = (
            own.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()) for own in self._frame.slice(first, count)
        )
        return [part.cast(pa.string()) for part in parts]


def read_strings(
    file: SourceFile,
    reader: pq.ParquetFile,
    handle: pa.NativeFile,
    number: int,
    first: int,
    names: list[str],
    request: Request,
) -> Strings | None:
    """As many of these columns of a row group as fit in a few chunks' memory. Its rows begin at `first`."""
    metadata, group = reader.metadata, reader.metadata.row_group(number)
    few = metadata.num_row_groups * metadata.num_columns <= _MOST_COLUMN_CHUNKS
    if not few or group.num_rows < CHUNK_ROWS or request.may_stop or protocol_of(file.uri) != "file":
        return None
    texts = {field.name for field in reader.schema_arrow if field.type in (pa.string(), pa.large_string())} & set(names)
    # To Polars, a name that starts so is a pattern.
    texts -= {name for name in texts if name.startswith("^")}
    chosen, room = [], _CHUNKS_OF_ROOM * request.chunk_bytes
    for chunk in (own for own in map(group.column, range(group.num_columns)) if own.path_in_schema in texts):
        needed = chunk.total_uncompressed_size + _VALUE_BYTES * group.num_rows
        if needed <= room and _WITHOUT_CHECKSUM.match(handle.read_at(32, chunk.data_page_offset)):
            chosen.append(chunk.path_in_schema)
            room -= needed
    return _read(file, chosen, first, group.num_rows) if chosen else None


def _read(file: SourceFile, names: list[str], first: int, count: int) -> Strings | None:
    import polars as pl

    try:
        scan = pl.scan_parquet(file.uri, glob=False, hive_partitioning=False)
        frame = scan.select(names).slice(first, count).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, TypeError):
        return None
    return Strings(frame) if len(frame) == count and set(frame.dtypes) == {pl.String} else None
