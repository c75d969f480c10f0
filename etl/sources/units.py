"""Units: the stretches of the source that one task reads. They depend on the input and the spec alone.

A stream that died is taken up by skipping as many segments as it published, and those are cut from the units. So a
release that cuts units otherwise must start such a stream again, or it would repeat and lose rows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from etl.sources.base import BadRecord, Format, Part, Probe, Records, Request
from etl.sources.listing import SourceFile
from etl.sources.schema import conform
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import protocol_of

UNIT_ROWS = 1 << 20
UNIT_FILES = 256
# An origin packs a file's number and a position in it into one word.
POSITION_BITS = 40
# Where rows are costly: the bytes assumed for a row that nobody has counted, and how a part is shared out. Every
# share reads the whole part, which pays only while rows are narrow and shares not too many.
_GUESSED_ROW_BYTES, _WIDEST_SHARED_ROW_BYTES = 160, 4096
_MOST_SHARES, _TURN_ROWS = 256, 16
_TINY_FILE_THREADS = 32


@dataclass(frozen=True)
class FileRange:
    number: int
    """The file's place in the source's list."""
    file: SourceFile
    parts: list[Part]
    skip: int = 0
    take: int | None = None
    """Of the parts' records, bad ones included, only so many after the first `skip`. None takes all the rest."""


@dataclass
class Unit:
    ranges: list[FileRange] = field(default_factory=list)
    size_bytes: int = 0
    rows: int = 0
    share: int = 0
    shares: int = 1
    """So many units have these stretches, and take turns at their records."""


@dataclass(frozen=True)
class Chunk:
    """Records in the source's schema, from one file or from several small ones."""

    rows: pa.RecordBatch
    origins: np.ndarray
    bad: list[tuple[int, BadRecord]]
    """With the number of each one's file."""


def cut_units(
    files: Sequence[SourceFile], probes: Sequence[Probe], unit_bytes: int, unit_rows: int | None = None
) -> list[Unit]:
    if unit_rows is None:
        return _gathered(files, probes, unit_bytes, UNIT_ROWS)
    if any(part.rows is None for probe in probes for part in probe.parts):
        unit_bytes = min(unit_bytes, unit_rows * _GUESSED_ROW_BYTES)
    return [share for unit in _gathered(files, probes, unit_bytes, unit_rows) for share in _shared(unit, unit_rows)]


def _shared(unit: Unit, unit_rows: int) -> list[Unit]:
    rows = unit.rows or unit.size_bytes // _GUESSED_ROW_BYTES
    if rows <= unit_rows or unit.size_bytes > rows * _WIDEST_SHARED_ROW_BYTES:
        return [unit]
    count = min(_MOST_SHARES, -(-rows // unit_rows))
    return [
        replace(unit, size_bytes=unit.size_bytes // count, rows=-(-unit.rows // count), share=share, shares=count)
        for share in range(count)
    ]


def _gathered(files: Sequence[SourceFile], probes: Sequence[Probe], unit_bytes: int, unit_rows: int) -> list[Unit]:
    """Consecutive parts, gathered so that tiny files share a task and a large file is spread over many."""
    units = [Unit()]
    for number, (file, probe) in enumerate(zip(files, probes, strict=True)):
        for part in probe.parts:
            unit = units[-1]
            continues = bool(unit.ranges) and unit.ranges[-1].number == number
            full = unit.size_bytes + part.size_bytes > unit_bytes or unit.rows + (part.rows or 0) > unit_rows
            if unit.ranges and (full or (not continues and len(unit.ranges) == UNIT_FILES)):
                units.append(unit := Unit())
                continues = False
            if not continues:
                unit.ranges.append(FileRange(number, file, []))
            unit.ranges[-1].parts.append(part)
            unit.size_bytes += part.size_bytes
            unit.rows += part.rows or 0
    return [unit for unit in units if unit.ranges]


def read_unit(source: Format, unit: Unit, request: Request) -> Iterator[Chunk]:
    """The unit in chunks. Small batches are joined, so that tiny files cost the features no more than a large one."""
    held: list[Chunk] = []
    held_rows = held_bytes = 0
    for file_range, batches in _own_records(source, unit, request):
        for records in batches:
            rows = conform(records.rows, file_range.file, request.schema, request.dictionaries)
            origins = records.positions.astype(np.uint64) | np.uint64(file_range.number << POSITION_BITS)
            size_bytes = rows.get_total_buffer_size()
            overflows = held_rows + rows.num_rows > request.chunk_rows or held_bytes + size_bytes > request.chunk_bytes
            if held and overflows:
                yield _joined(held, request.schema)
                held, held_rows, held_bytes = [], 0, 0
            held.append(Chunk(rows, origins, [(file_range.number, bad) for bad in records.bad]))
            held_rows += rows.num_rows + len(records.bad)
            held_bytes += size_bytes
            if 8 * held_rows >= request.chunk_rows or 2 * held_bytes >= request.chunk_bytes:
                yield _joined(held, request.schema)
                held, held_rows, held_bytes = [], 0, 0
    if held:
        yield _joined(held, request.schema)


def _own_records(source: Format, unit: Unit, request: Request) -> Iterator[tuple[FileRange, Iterable[Records]]]:
    streams: Iterable[Iterable[Records]] = (_records_of(source, own, request) for own in unit.ranges)
    if source.tiny_files and protocol_of(unit.ranges[0].file.uri) != "file":
        with ThreadPoolExecutor(_TINY_FILE_THREADS) as pool:
            streams = list(pool.map(list, streams))
    for file_range, stream in zip(unit.ranges, streams, strict=True):
        yield file_range, stream if unit.shares == 1 else _share_of(stream, unit)


def _records_of(source: Format, file_range: FileRange, request: Request) -> Iterator[Records]:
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
    own = records.rows.take(to_arrow(np.arange(rows.start, rows.stop)))
    return replace(records, rows=own, positions=records.positions[rows], bad=bad[before:until])


def _share_of(stream: Iterable[Records], unit: Unit) -> Iterator[Records]:
    passed = 0
    for records in stream:
        turns = np.arange(passed, passed := passed + records.rows.num_rows) // _TURN_ROWS
        own = np.flatnonzero(turns % unit.shares == unit.share)
        yield Records(records.rows.take(to_arrow(own)), records.positions[own], () if unit.share else records.bad)


def split_origins(origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """File numbers and positions."""
    return (origins >> np.uint64(POSITION_BITS)).astype(np.int64), origins & np.uint64((1 << POSITION_BITS) - 1)


def _joined(chunks: list[Chunk], schema: pa.Schema) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    batches = [chunk.rows if chunk.rows.schema == schema else chunk.rows.cast(schema) for chunk in chunks]
    origins = np.concatenate([chunk.origins for chunk in chunks])
    return Chunk(pa.concat_batches(batches), origins, [bad for chunk in chunks for bad in chunk.bad])
