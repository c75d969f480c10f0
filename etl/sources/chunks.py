"""Read a unit as chunks of rows in the source's schema."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.implicit import is_implicit
from etl.sources.base import TINY_FILE_BYTES, Format, Records, Request
from etl.sources.hive import partition_values
from etl.sources.schema import conform
from etl.sources.units import POSITION_BITS, Chunk, FileRange, RuledFormat, Unit
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import protocol_of

# Units that share their ranges take turns, each reading this many consecutive rows.
_RUN_ROWS = 16
_TINY_FILE_THREADS = 32
# Tiny files are read together only in a unit of so many, since that may first load compiled loops.
_MANY_FILES = 128


def read_unit(source: Format, unit: Unit, request: Request) -> Iterator[Chunk]:
    """Read a unit in chunks. Small batches are joined, so that tiny files encode as fast as a large one."""
    if not (unit := unit.without_skipped()).ranges:
        return
    if isinstance(source, RuledFormat):
        yield from source.read_unit(unit, request)
        return
    yield from _gathered(_chunks_by_file(source, unit, request), request)


def _chunks_by_file(source: Format, unit: Unit, request: Request) -> Iterator[Chunk]:
    """Yield each file's chunks. Their bounds do not depend on earlier files, since equal rows are numbered by chunk."""
    for ranges, are_tiny in _batches_of_files(source, unit, request):
        if are_tiny and (chunk := _read_together(source, ranges, request)):
            yield chunk
            continue
        for file_range, batches in _records_by_range(source, replace(unit, ranges=ranges), request):
            yield from _gathered((_as_chunk(records, file_range, request) for records in batches), request)


def _as_chunk(records: Records, file_range: FileRange, request: Request) -> Chunk:
    rows = conform(records.rows, file_range.file, request.schema, request.dictionaries)
    origins = records.positions.astype(np.uint64) | np.uint64(file_range.number << POSITION_BITS)
    return Chunk(rows, origins, [(file_range.number, bad) for bad in records.bad])


def _batches_of_files(source: Format, unit: Unit, request: Request) -> Iterator[tuple[list[FileRange], bool]]:
    """Consecutive ranges, and whether they are tiny files that fit one chunk and have the same partition values."""

    def partition_if_tiny(span: FileRange) -> dict[str, str | None] | None:
        is_whole = len(span.parts) == 1 and not (span.parts[0].start or span.skip) and span.take is None
        is_tiny = (
            is_whole and span.file.size_bytes <= TINY_FILE_BYTES and 0 < (span.parts[0].rows or 0) < most_rows // 8
        )
        return partition_values(span.file) if is_tiny else None

    pays = source.reads_together and len(unit.ranges) >= _MANY_FILES and unit.shares == 1
    if not pays or any(map(is_implicit, request.schema)):
        yield unit.ranges, False
        return
    most_rows = request.chunk_rows
    for partition, run in groupby(unit.ranges, partition_if_tiny):
        ranges = list(run)
        rows, size_bytes = max(span.parts[0].rows or 1 for span in ranges), max(span.file.size_bytes for span in ranges)
        count = (
            len(ranges) if partition is None else min(most_rows // rows, request.chunk_bytes // 2 // size_bytes or 1)
        )
        for first in range(0, len(ranges), count):
            yield ranges[first : first + count], partition is not None


def _read_together(source: Format, ranges: list[FileRange], request: Request) -> Chunk | None:
    counts = [span.parts[0].rows or 0 for span in ranges]
    if (rows := source.read_together([span.file for span in ranges], counts, request)) is None:
        return None
    try:
        rows = conform(rows, ranges[0].file, request.schema, request.dictionaries)
    except InputError:
        return None  # reading each by itself finds the file that is at fault
    files = np.repeat(np.array([span.number << POSITION_BITS for span in ranges], np.uint64), counts)
    positions = np.arange(len(files)) - np.repeat(np.cumsum(counts) - counts, counts)
    return Chunk(rows, files | positions.astype(np.uint64), [])


def _gathered(chunks: Iterable[Chunk], request: Request) -> Iterator[Chunk]:
    pending: list[Chunk] = []
    pending_rows = pending_bytes = 0
    for chunk in chunks:
        size_bytes = chunk.rows.get_total_buffer_size()
        too_many_rows = pending_rows + chunk.rows.num_rows > request.chunk_rows
        if pending and (too_many_rows or pending_bytes + size_bytes > request.chunk_bytes):
            yield _joined(pending, request.schema)
            pending, pending_rows, pending_bytes = [], 0, 0
        pending.append(chunk)
        pending_rows += chunk.records
        pending_bytes += size_bytes
        if 8 * pending_rows >= request.chunk_rows or 2 * pending_bytes >= request.chunk_bytes:
            yield _joined(pending, request.schema)
            pending, pending_rows, pending_bytes = [], 0, 0
    if pending:
        yield _joined(pending, request.schema)


def _records_by_range(source: Format, unit: Unit, request: Request) -> Iterator[tuple[FileRange, Iterable[Records]]]:
    held = pa.schema((field for field in request.schema if not is_implicit(field)), request.schema.metadata)
    request = replace(request, schema=held)
    streams: Iterable[Iterable[Records]] = (read_file_range(source, span, request) for span in unit.ranges)
    if source.tiny_files and protocol_of(unit.ranges[0].file.uri) != "file":
        with ThreadPoolExecutor(_TINY_FILE_THREADS) as pool:
            streams = list(pool.map(list, streams))
    for file_range, stream in zip(unit.ranges, streams, strict=True):
        yield file_range, stream if unit.shares == 1 else _share_of(stream, unit)


def read_file_range(source: Format, file_range: FileRange, request: Request) -> Iterator[Records]:
    stream = source.read(file_range.file, file_range.parts, replace(request, may_stop=file_range.take is not None))
    first, stop = file_range.skip, math.inf if file_range.take is None else file_range.skip + file_range.take
    for records in stream:
        count = records.rows.num_rows + len(records.bad)
        if first <= 0 and count <= stop:
            yield records
        elif first < count:
            yield _between(records, max(first, 0), int(min(stop, count)))
        first, stop = first - count, stop - count
        if stop <= 0:
            return


def _between(records: Records, first: int, stop: int) -> Records:
    """Records `first` to `stop`, where good and bad are counted together in the order of their positions."""
    bad = sorted(records.bad)
    places = np.searchsorted(records.positions, [record.position for record in bad]) + np.arange(len(bad))
    before, until = np.searchsorted(places, [first, stop]).tolist()
    rows = slice(first - before, stop - until)
    # A copy, since a slice would keep the whole batch alive and count as large as it.
    copy = records.rows.take(to_arrow(np.arange(rows.start, rows.stop)))
    return replace(records, rows=copy, positions=records.positions[rows], bad=bad[before:until])


def _share_of(stream: Iterable[Records], unit: Unit) -> Iterator[Records]:
    passed = 0
    for records in stream:
        turns = (passed + np.arange(records.rows.num_rows)) // _RUN_ROWS
        passed += records.rows.num_rows
        kept = np.flatnonzero(turns % unit.shares == unit.share)
        yield Records(records.rows.take(to_arrow(kept)), records.positions[kept], () if unit.share else records.bad)


def _joined(chunks: list[Chunk], schema: pa.Schema) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    batches = [chunk.rows if chunk.rows.schema == schema else chunk.rows.cast(schema) for chunk in chunks]
    origins = np.concatenate([chunk.origins for chunk in chunks])
    return Chunk(pa.concat_batches(batches), origins, [bad for chunk in chunks for bad in chunk.bad])
