"""The formats `sql` and `frame`. Both read the copy that a build has made, or the sample that stands in for it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.errors import EtlError, InputError, listed
from etl.sources.base import Format, Part, Probe, Probing, Records, Request, Snapshot, Source
from etl.sources.copied.pieces import GROUP_BYTES
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import Parquet
from etl.storage.copies import CopiedRows
from etl.storage.filesystems import Options
from etl.storage.records import schema_from_text, table_from_bytes, table_to_bytes
from etl.storage.store import Store, checksum

SQLITE_MAGIC = b"SQLite format 3\0"


class LeftOutError(EtlError):
    """The dataset's copy of a query's result lacks a column that is read now, so the result must be fetched again."""


def check_kept(left_out: Iterable[str] | None, read: Collection[str]) -> None:
    if lacking := [name for name in left_out or () if name in read]:
        raise LeftOutError(f"The dataset's copy of the query's result lacks {listed(lacking)}.")


class Copied(NamedTuple):
    rows: CopiedRows
    sample: Sequence[pa.RecordBatch] | None = None
    """Some of the rows, if no pieces were written."""


@dataclass(frozen=True)
class _Contents:
    """Only the driver probes. A task is sent its parts, and not the list of all."""

    probe: Probe | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Contents, ()


@dataclass(frozen=True)
class CopiedFile(SourceFile):
    """No file lies at its `uri`, which is in the spec's folder so that relative paths in the rows start there."""

    contents: _Contents = field(default=_Contents(), compare=False, repr=False)


class _Group(NamedTuple):
    piece: SourceFile
    storage_options: Options
    number: int
    first: int
    """The place of the piece's first row among all."""
    left_out: tuple[str, ...] | None


class CopyFormat(Format):
    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return False

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        return [file.contents.probe for file in files]  # type: ignore[attr-defined]

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        for part in parts:
            if isinstance(group := part.detail, _Group):
                check_kept(group.left_out, request.schema.names)
                inner = [Part(group.number, group.number + 1, part.size_bytes, part.rows)]
                own = replace(request, storage_options=group.storage_options)
                for records in Parquet().read(group.piece, inner, own):
                    yield Records(records.rows, records.positions + group.first)
                continue
            position = part.start
            for rows in (rows for data in part.detail for rows in table_from_bytes(data).to_batches()):
                yield from Records(rows, np.arange(position, position + len(rows))).in_slices(request.chunk_rows)
                position += len(rows)


class Sql(CopyFormat):
    """The result of a query in PostgreSQL or SQLite."""

    instead_of_path: ClassVar[tuple[str, ...]] = ("sql",)
    # The result alone decides what is rebuilt, so these are in no fingerprint.
    sql: str = Field(min_length=1, exclude=True)
    """One `select` statement."""
    connection: str = Field(min_length=1, exclude=True, repr=False)
    """`postgresql://user:password@host/database`, libpq's `host=... dbname=...`, or an SQLite file. Never stored."""
    cursor: str | None = Field(None, exclude=True)
    """A column that mostly grows, such as an id or a time. The dataset then keeps a copy of the columns that are
    read, and a later build fetches only new rows, and the ranges of the cursor in which any row has changed."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        if head.startswith(SQLITE_MAGIC):
            raise InputError(
                f"{next(file for file in files if file.size_bytes)}: this is an SQLite database. Give it as "
                "`connection`, with a query in `sql`, or to `etl init` with --sql."
            )
        return False


class Frame(CopyFormat):
    """A DataFrame, an Arrow table or a Hugging Face dataset that is passed to `etl.build`."""


@dataclass(frozen=True)
class CopySource(Source):
    format: CopyFormat
    files: list[SourceFile]
    read_at: Mapping[str, Any]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.format, self.files, {}, len(self.files), self.read_at)

    def current_files(self) -> list[SourceFile]:
        return self.files


def copied_file(copied: Copied, layout: str, folder: str, block: str, split: str, store: Store) -> SourceFile:
    """`layout` describes the columns, and `store` holds the pieces."""
    rows = copied.rows
    name = f"<{block}>" + f".{rows.name}" * bool(rows.name)
    parts = _parts(rows, store) if copied.sample is None else _sampled_parts(rows, copied.sample)
    stamp = checksum(f"{layout} {rows.rows} {rows.digest}".encode())
    contents = _Contents(Probe(schema_from_text(rows.columns), list(parts)))
    return CopiedFile(f"{folder}/{name}", name, split, rows.size_bytes, stamp, partition={}, contents=contents)


def _parts(rows: CopiedRows, store: Store) -> Iterator[Part]:
    start = 0
    for piece in rows.pieces:
        file, first = SourceFile(store.uri(piece.path), piece.path, "", piece.size_bytes, piece.checksum), start
        for number, (count, size_bytes) in enumerate(piece.groups):
            group = _Group(file, store.options, number, first, rows.left_out)
            yield Part(start, start + count, size_bytes, count, group)
            start += count


def _sampled_parts(rows: CopiedRows, sample: Sequence[pa.RecordBatch]) -> Iterator[Part]:
    """About the parts that the copy would have. The first has all of the sample."""
    count = min(rows.rows, -(-rows.size_bytes // GROUP_BYTES))
    for number in range(count):
        start, stop = rows.rows * number // count, rows.rows * (number + 1) // count
        data = [] if number else [table_to_bytes(batch).to_pybytes() for batch in sample]
        yield Part(start, stop, rows.size_bytes // count, stop - start, data)
