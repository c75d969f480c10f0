"""Read and decompress the pages of one column of a Parquet row group."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.parquet import page_headers as header
from etl.sources.parquet.thrift_kernels import ABSENT, DEEPEST, read_fields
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
    first = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    expect(first > 0 and 0 < chunk.total_compressed_size <= min(handle.size() - first, 2 * len(pages)))
    data = np.frombuffer(handle.read_at(chunk.total_compressed_size, first), np.uint8)
    codec = (name := CODECS[chunk.compression]) and pa.Codec(name)
    found, stack = np.empty((1, len(header.KEYS)), np.int64), np.empty((DEEPEST, 3), np.int64)
    at = stop = 0
    while at < len(data):
        at = read_fields(data, at, len(data), header.KEYS, found, stack)[0]
        fields = found[0].tolist()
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
    # Arrow lets Snappy fill less than the buffer.
    expect(codec.name != "snappy" or _leading_number(data) == size_bytes)
    try:
        return np.frombuffer(codec.decompress(data, size_bytes), np.uint8)
    except (OSError, pa.ArrowInvalid):
        raise UnreadableError from None


def _leading_number(data: np.ndarray) -> int:
    """Snappy begins with the size of its output, at seven bits a byte."""
    number = 0
    for place, byte in enumerate(data[:5].tolist()):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return number


def expect(condition: object) -> None:
    if not condition:
        raise UnreadableError
