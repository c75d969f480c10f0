"""Cut the source into units, each read by one task. Units depend only on the input and the spec.

An interrupted stream resumes by skipping as many segments as it published, and segments are cut from units. A release
that cuts units differently must therefore raise the manifest's format, which restarts such a stream.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import BadRecord, Format, Part, Probe, Records, Request, Skipped
from etl.sources.listing import SourceFile

UNIT_ROWS = 1 << 20
UNIT_FILES = 256
# An origin packs a file's number and a position in it into one word.
POSITION_BITS = 40
MOST_FILES = (1 << (64 - POSITION_BITS)) - 1
# The bytes assumed for a row where the format gives no row count.
_GUESSED_ROW_BYTES = 160
# When rows are costly to encode, several units share one part. Each unit reads the whole part and keeps every nth run
# of rows, which pays only while rows are narrow and the units are few.
_WIDEST_SHARED_ROW_BYTES, _MOST_SHARES = 4096, 256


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
    """Group the files' parts into units of at most `unit_bytes`, and of about `unit_rows` if that is given.

    Files that are read `together` fill a unit with up to eight times as many, as long as that leaves eight units.
    """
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


def check_file_count(count: int, purpose: str) -> None:
    """Refuse more files than origins can tell apart."""
    if count > MOST_FILES:
        raise InputError(f"The source has {count:,} files, and {purpose} takes {MOST_FILES:,}. Merge the small ones.")


def split_origins(origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unpack origins into file numbers and positions."""
    return (origins >> np.uint64(POSITION_BITS)).astype(np.int64), origins & np.uint64((1 << POSITION_BITS) - 1)
