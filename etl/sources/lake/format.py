"""Read the Parquet files of one snapshot as the table's rows: under its columns, and without its deleted rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import Format, Part, Probe, Probing, Records, Request
from etl.sources.lake.columns import TableColumn, has_field_ids
from etl.sources.lake.deletes import Deletes
from etl.sources.listing import SourceFile
from etl.sources.nested import roots_of
from etl.sources.parquet.format import Parquet
from etl.sources.units import UNIT_ROWS
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import Options

if TYPE_CHECKING:
    from pyroaring import BitMap64

# A file this small is one part, so planning takes its rows from the table's metadata and need not open it.
_WHOLE_FILE_BYTES = 4 << 20
_GUESSED_COMPRESSION = 3


@dataclass(frozen=True)
class TableFile(SourceFile):
    """A data file of a table. Its stamp changes with its deletes, and with the meaning of the table's columns."""

    columns: tuple[TableColumn, ...] = field(default=(), compare=False, repr=False)
    rows: int | None = None
    """The number of rows that are not deleted, if the table's metadata tells."""
    deletes: tuple[Deletes, ...] = ()
    access: Options = field(default_factory=dict, compare=False, repr=False)
    """The storage options that a catalog has given, if the spec has none."""
    written: int = 0
    """Greater for a file that was written later. A table names its files at random, so their paths do not tell."""

    @property
    def order(self) -> tuple[int, str]:
        return self.written, self.uri

    def read(self, start: int, end: int, options: Options) -> bytes:
        return super().read(start, end, self.access or options)


class TableFormat(Format):
    """The base of the formats of lakehouse tables."""

    has_one_schema: ClassVar[bool] = True

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return False

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        opened = iter(super().probe_all([file for file in files if not _is_one_part(file)], probing))
        return [self.probe(file, 0, {}) if _is_one_part(file) else next(opened) for file in files]

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        assert isinstance(file, TableFile)
        if _is_one_part(file):
            parts = [Part(0, 0, _GUESSED_COMPRESSION * file.size_bytes, file.rows)]
        else:
            with _missing_files(file):
                parts = _row_groups(file, file.access or storage_options)[0]
        return Probe(_schema(file.columns), [part for part in parts if part.rows])

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        assert isinstance(file, TableFile)
        options = file.access or request.storage_options
        with _missing_files(file):
            parts, deleted = _row_groups(file, options) if _is_one_part(file) else (parts, _deleted(file, options))
            if not parts:
                return
            wanted = roots_of(request.schema.names, {column.name for column in file.columns})
            found = _Projection(file, wanted, parts[0].detail, request.dictionaries)
            inner = replace(request, schema=found.schema, dictionaries=found.dictionaries, storage_options=options)
            for records in Parquet().read(file, parts, inner):
                rows, positions = records.rows, records.positions
                first = int(positions[0])
                if deleted and (gone := deleted & type(deleted)(range(first, first + len(positions)))):
                    kept = np.delete(np.arange(len(positions)), np.frombuffer(gone.to_array(), np.int64) - first)
                    rows, positions = rows.take(to_arrow(kept)), positions[kept]
                if len(positions):
                    yield Records(found.applied(rows, len(positions)), positions)


class _Projection:
    """Where one file has the `wanted` columns of its table. `stored` is the file's own schema."""

    def __init__(self, file: TableFile, wanted: list[str], stored: pa.Schema, dictionaries: frozenset[str]) -> None:
        fields, columns = list(stored), {column.name: column for column in file.columns}
        if not has_field_ids(fields) and not any(column.stored_names for column in file.columns):
            raise InputError(f"{file}: the file has no field ids, and the table has no name mapping.")
        self._file, self._columns = file, [columns[name] for name in wanted]
        self._constants: Mapping[str, Any] = file.partition or {}
        places = {name: columns[name].place_among(fields) for name in wanted if name not in self._constants}
        self._fields = {name: fields[place] for name, place in places.items() if place is not None}
        # A request names at least one column, though the file need not have it.
        self.schema = pa.schema(list(self._fields.values()) or [pa.field("", pa.null())])
        self.dictionaries = frozenset(found.name for name, found in self._fields.items() if name in dictionaries)

    def applied(self, rows: pa.RecordBatch, count: int) -> pa.RecordBatch:
        arrays = [self._values(column, rows, count) for column in self._columns]
        names = [column.name for column in self._columns]
        return pa.RecordBatch.from_arrays([*arrays, pa.nulls(count)], [*names, ""]).select(range(len(names)))

    def _values(self, column: TableColumn, rows: pa.RecordBatch, count: int) -> pa.Array:
        if (found := self._fields.get(column.name)) is None:
            return column.repeated(self._constants.get(column.name, column.default), count)
        if (values := rows.column(found.name)).type == pa.dictionary(pa.int32(), column.type):
            return values
        try:
            return column.converted(values, found.type)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"{self._file}: column `{column.name}` holds {found.type}, not the table's {column.type}: {error}"
            ) from None


def _is_one_part(file: SourceFile) -> bool:
    assert isinstance(file, TableFile)
    return file.rows is not None and file.rows <= UNIT_ROWS and file.size_bytes <= _WHOLE_FILE_BYTES


def _row_groups(file: TableFile, options: Options) -> tuple[list[Part], "BitMap64 | None"]:
    """The file's parts, each with the number of rows that it has left and the file's schema; and the deleted rows."""
    probe, deleted = Parquet().probe(file, 0, options), _deleted(file, options)
    ends = accumulate((part.rows or 0 for part in probe.parts), initial=0)
    counts = [deleted.range_cardinality(*span) if deleted else 0 for span in pairwise(ends)]
    pairs = zip(probe.parts, counts, strict=True)
    parts = [part._replace(rows=(part.rows or 0) - count, detail=probe.schema) for part, count in pairs]
    if file.rows not in (None, rows := sum(part.rows or 0 for part in parts)):
        raise InputError(f"{file}: the file has {rows:,} rows, and the table's metadata says {file.rows:,}.")
    return parts, deleted


def _deleted(file: TableFile, options: Options) -> "BitMap64 | None":
    found = None
    for deletes in file.deletes:
        with _missing_files(deletes.file):
            for positions in deletes.positions(options):
                found = positions if found is None else found | positions
    return found


@lru_cache(4)
def _schema(columns: tuple[TableColumn, ...]) -> pa.Schema:
    return pa.schema((column.name, column.type) for column in columns)


@contextmanager
def _missing_files(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, InputError) as error:
        if not isinstance(error, FileNotFoundError) and not isinstance(error.__context__, FileNotFoundError):
            raise
        raise InputError(
            f"{file}: this version of the table needs the file, and it is gone, as after a vacuum or the expiry of a "
            "snapshot. Build from a newer version."
        ) from None
