"""Units: the stretches of the source that one task reads. They depend on the input and the spec alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from etl.sources.base import BadRecord, Format, Part, Probe, Request
from etl.sources.listing import SourceFile
from etl.sources.schema import conform

UNIT_ROWS = 1 << 20
UNIT_FILES = 256
# An origin packs a file's number and a position in it into one word.
POSITION_BITS = 40


@dataclass(frozen=True)
class Stretch:
    number: int
    """The file's place in the source's list."""
    file: SourceFile
    parts: list[Part]


@dataclass
class Unit:
    stretches: list[Stretch] = field(default_factory=list)
    size_bytes: int = 0
    rows: int = 0


@dataclass(frozen=True)
class Chunk:
    """Records in the source's schema, from one file or from several small ones."""

    rows: pa.RecordBatch
    origins: np.ndarray
    bad: list[tuple[int, BadRecord]]
    """With the number of each one's file."""


def cut_units(files: Sequence[SourceFile], probes: Sequence[Probe], unit_bytes: int) -> list[Unit]:
    """Consecutive parts, gathered so that tiny files share a task and a large file is spread over many."""
    units = [Unit()]
    for number, (file, probe) in enumerate(zip(files, probes, strict=True)):
        for part in probe.parts:
            unit = units[-1]
            continues = bool(unit.stretches) and unit.stretches[-1].number == number
            full = unit.size_bytes + part.size_bytes > unit_bytes or unit.rows + (part.rows or 0) > UNIT_ROWS
            if unit.stretches and (full or (not continues and len(unit.stretches) == UNIT_FILES)):
                units.append(unit := Unit())
                continues = False
            if not continues:
                unit.stretches.append(Stretch(number, file, []))
            unit.stretches[-1].parts.append(part)
            unit.size_bytes += part.size_bytes
            unit.rows += part.rows or 0
    return [unit for unit in units if unit.stretches]


def read_unit(source: Format, unit: Unit, request: Request) -> Iterator[Chunk]:
    """The unit in chunks. Small batches are joined, so that tiny files cost the features no more than a large one."""
    held: list[Chunk] = []
    held_rows = held_bytes = 0
    for stretch in unit.stretches:
        for records in source.read(stretch.file, stretch.parts, request):
            rows = conform(records.rows, stretch.file, request.schema, request.dictionaries)
            origins = records.positions.astype(np.uint64) | np.uint64(stretch.number << POSITION_BITS)
            size_bytes = rows.get_total_buffer_size()
            overflows = held_rows + rows.num_rows > request.chunk_rows or held_bytes + size_bytes > request.chunk_bytes
            if held and overflows:
                yield _joined(held, request.schema)
                held, held_rows, held_bytes = [], 0, 0
            held.append(Chunk(rows, origins, [(stretch.number, bad) for bad in records.bad]))
            held_rows += rows.num_rows + len(records.bad)
            held_bytes += size_bytes
            if 8 * held_rows >= request.chunk_rows or 2 * held_bytes >= request.chunk_bytes:
                yield _joined(held, request.schema)
                held, held_rows, held_bytes = [], 0, 0
    if held:
        yield _joined(held, request.schema)


def split_origins(origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """File numbers and positions."""
    return (origins >> np.uint64(POSITION_BITS)).astype(np.int64), origins & np.uint64((1 << POSITION_BITS) - 1)


def _joined(chunks: list[Chunk], schema: pa.Schema) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    batches = [chunk.rows if chunk.rows.schema == schema else chunk.rows.cast(schema) for chunk in chunks]
    origins = np.concatenate([chunk.origins for chunk in chunks])
    return Chunk(pa.concat_batches(batches), origins, [bad for chunk in chunks for bad in chunk.bad])
