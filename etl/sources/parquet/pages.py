"""Read and decompress the pages of one column of a Parquet row group."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.parquet import page_headers as header
from etl.sources.parquet.footer import start_of
from etl.sources.parquet.thrift_kernels import ABSENT
from etl.sources.parquet.value_kernels import SLACK

CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd"}


class UnreadableError(Exception):
    """A column is damaged, or in a form that only pyarrow knows."""


class Page(NamedTuple):
    fields: list[int]
    start: int
    stop: int


def decompressed(handle: pa.NativeFile, chunk: pq.ColumnChunkMetaData, pages: np.ndarray) -> Iterator[Page]:
    """Put the column's pages into `pages`, one after another."""
    first = start_of(chunk)
    expect(first > 0 and 0 < chunk.total_compressed_size <= min(handle.size() - first, 2 * len(pages)))
    stored = handle.read_at(chunk.total_compressed_size, first)
    data = np.frombuffer(stored, np.uint8)
    codec = (name := CODECS[chunk.compression]) and pa.Codec(name)
    at = stop = 0
    while at < len(data):
        try:
            fields, at = header.read_header(stored, at)
        except (IndexError, ValueError):
            raise UnreadableError from None
        start, stop, following = stop, stop + fields[header.SIZE], at + fields[header.STORED_SIZE]
        expect(0 <= at <= following <= len(data) and start <= stop <= len(pages) - SLACK)
        expect(fields[header.CHECKSUM] == ABSENT)
        # The levels, which tell the nulls, are compressed with the values only in a page of version 1.
        is_second = fields[header.TYPE] == header.SECOND_DATA_PAGE
        bare = fields[header.LEVELS_SIZE] if is_second else 0
        expect(0 <= bare <= min(following - at, stop - start))
        values = data[at + bare : following]
        if codec and not (is_second and fields[header.IS_COMPRESSED] == 0):
            values = _unpacked(codec, values, stop - start - bare)
        expect(len(values) == stop - start - bare)
        if bare:
            pages[start : start + bare] = data[at : at + bare]
        pages[start + bare : stop], at = values, following
        yield Page(fields, start, stop)


def _unpacked(codec: pa.Codec, data: np.ndarray, size_bytes: int) -> np.ndarray:
    try:
        # Snappy begins with the size of its output, and Arrow lets that be less than the buffer's.
        expect(codec.name != "snappy" or header.read_number(data[:8].tobytes(), 0)[0] == size_bytes)
        return np.frombuffer(codec.decompress(data, size_bytes), np.uint8)
    except (OSError, ValueError):
        raise UnreadableError from None


def expect(condition: object) -> None:
    if not condition:
        raise UnreadableError
