"""Cut the source into units, each read by one task. Units depend only on the input and the spec.

An interrupted stream resumes by skipping as many segments as it published, and segments are cut from units. A release
that cuts units differently must therefore raise the manifest's format, which restarts such a stream.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.implicit import is_implicit
from etl.sources.base import TINY_FILE_BYTES, BadRecord, Format, Part, Probe, Records, Request, Skipped
from etl.sources.hive import partition_values
from etl.sources.listing import SourceFile
from etl.sources.schema import conform
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import protocol_of

UNIT_ROWS = 1 << 20
UNIT_FILES = 256
# An origin packs a file's number and a position in it into one word.
POSITION_BITS = 40
MOST_FILES = (1 << (64 - POSITION_BITS)) - 1
# The bytes assumed for a row where the format gives no row count.
_GUESSED_ROW_BYTES = 160
# When rows are costly to encode, several units share one part. Each unit reads the whole part and keeps every nth run
# of rows, which pays only while rows are narrow and the units are few.
_WIDEST_SHARED_ROW_BYTES, _MOST_SHARES, _RUN_ROWS = 4096, 256, 16
_TINY_FILE_THREADS = 32
# Tiny files are read together only in a unit of so many, since that may first load compiled loops.
_MANY_FILES = 128


@dataclass(frozen=True)
class FileRange:
    number: int
    """The file's index in the source's list of files."""
    file: SourceFile
    parts: list[Part]
    skip: int = 0
    take: int | None = None
    """How many records to read after the first `skip`, counting bad ones. None reads to the end of the parts."""

    @property
    def skipped(self) -> Skipped | None:
        return self.parts[0].skipped if self.parts else None


@dataclass
class Unit:
    ranges: list[FileRange] = field(default_factory=list)
    size_bytes: int = 0
    rows: int = 0
    share: int = 0
    shares: int = 1
    """How many units have these same ranges and take turns at their rows. `share` is the index of this one."""

    def without_skipped(self) -> "Unit":
        return replace(self, ranges=[span for span in self.ranges if not span.skipped])


def unshared(units: Iterable[Unit]) -> list[Unit]:
    """In place of the units that share their ranges, one that has all their rows."""
    return [unit if unit.shares == 1 else replace(unit, shares=1) for unit in units if not unit.share]


@dataclass(frozen=True)
class Chunk:
    """Records in the source's schema, from one file or from several small ones."""

    rows: pa.RecordBatch
    origins: np.ndarray
    bad: list[tuple[int, BadRecord]]
    """Each bad record, with its file's number."""
    filtered: Sequence[tuple[str, np.ndarray]] = ()
    """The origins of the records that the rules of one of `sources` have left out, after each reason."""

    @property
    def records(self) -> int:
        return len(self.origins) + len(self.bad) + sum(len(origins) for _, origins in self.filtered)


class Marker(NamedTuple):
    """Adds columns to a chunk that has these columns of its files, as they are before any rule."""

    schema: pa.Schema
    add: Callable[[Chunk], Chunk]


class RuledFormat(Format):
    """A format that applies rules to the chunks of others. It is read by unit, and is in no registry."""

    @abstractmethod
    def read_unit(self, unit: Unit, request: Request, marker: Marker | None = None) -> Iterator[Chunk]:
        """The chunks have the requested columns, and then those that the `marker` has added."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return False

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        raise TypeError("records cannot tell of filtered rows: use `read_unit`")


def cut_units(
    files: Sequence[SourceFile],
    probes: Sequence[Probe],
    unit_bytes: int,
    unit_rows: int | None = None,
    *,
    together: bool = False,
) -> list[Unit]:
    """Files that are read `together` fill a unit with up to eight times as many, as long as that leaves eight units."""
    unit_files = UNIT_FILES * (
        min(8, len(files) // (8 * UNIT_FILES)) if together and len(files) > 8 * UNIT_FILES else 1
    )
    check_file_count(len(files), "a segment or a table")
    if unit_rows is None:
        return _group_parts(files, probes, unit_bytes, UNIT_ROWS, unit_files)
    if any(part.rows is None for probe in probes for part in probe.parts):
        unit_bytes = min(unit_bytes, unit_rows * _GUESSED_ROW_BYTES)
    units = _group_parts(files, probes, unit_bytes, unit_rows, unit_files)
    return [share for unit in units for share in _share_out(unit, unit_rows)]


def _share_out(unit: Unit, unit_rows: int) -> list[Unit]:
    rows = unit.rows or unit.size_bytes // _GUESSED_ROW_BYTES
    if rows <= unit_rows or unit.size_bytes > rows * _WIDEST_SHARED_ROW_BYTES:
        return [unit]
    count = min(_MOST_SHARES, -(-rows // unit_rows))
    return [
        replace(unit, size_bytes=unit.size_bytes // count, rows=-(-unit.rows // count), share=share, shares=count)
        for share in range(count)
    ]


def _group_parts(
    files: Sequence[SourceFile], probes: Sequence[Probe], unit_bytes: int, unit_rows: int, unit_files: int
) -> list[Unit]:
    """Group consecutive parts into units, so that tiny files share a task and a large file spreads over many."""
    units, opened = [Unit()], 0
    for number, (file, probe) in enumerate(zip(files, probes, strict=True)):
        for part in probe.parts:
            unit = units[-1]
            continues = bool(unit.ranges) and unit.ranges[-1].number == number
            full = unit.size_bytes + part.size_bytes > unit_bytes or unit.rows + (part.rows or 0) > unit_rows
            # A skipped file is no work, and goes with its neighbours.
            full = opened > 0 and not part.skipped and (full or (not continues and opened == unit_files))
            if full or (unit.ranges and unit.ranges[-1].file.source != file.source):
                units.append(unit := Unit())
                continues, opened = False, 0
            if not continues:
                unit.ranges.append(FileRange(number, file, []))
                opened += not part.skipped
            unit.ranges[-1].parts.append(part)
            unit.size_bytes += part.size_bytes
            unit.rows += part.rows or 0
    return [unit for unit in units if unit.ranges]


def read_unit(source: Format, unit: Unit, request: Request) -> Iterator[Chunk]:
    """Read a unit in chunks. Small batches are joined, so that tiny files encode as fast as a large one."""
    if not (unit := unit.without_skipped()).ranges:
        return
    if isinstance(source, RuledFormat):
        yield from source.read_unit(unit, request)
        return
    yield from _gathered(_chunks_by_file(source, unit, request), request)


def _chunks_by_file(source: Format, unit: Unit, request: Request) -> Iterator[Chunk]:
    """Where a file is cut does not depend on the files before it, since equal rows are numbered by chunk."""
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


def check_file_count(count: int, purpose: str) -> None:
    """Refuse more files than origins can tell apart."""
    if count > MOST_FILES:
        raise InputError(f"The source has {count:,} files, and {purpose} takes {MOST_FILES:,}. Merge the small ones.")


def split_origins(origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unpack origins into file numbers and positions."""
    return (origins >> np.uint64(POSITION_BITS)).astype(np.int64), origins & np.uint64((1 << POSITION_BITS) - 1)


def _joined(chunks: list[Chunk], schema: pa.Schema) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    batches = [chunk.rows if chunk.rows.schema == schema else chunk.rows.cast(schema) for chunk in chunks]
    origins = np.concatenate([chunk.origins for chunk in chunks])
    return Chunk(pa.concat_batches(batches), origins, [bad for chunk in chunks for bad in chunk.bad])
