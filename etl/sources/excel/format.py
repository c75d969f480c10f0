"""Excel workbooks. Each sheet is written as CSV and read as such, so the two formats give the same rows."""

import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, ClassVar, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_validator

from etl.errors import InputError, listed, require, suggest
from etl.sources.archives.contents import WORKBOOK_SUFFIXES
from etl.sources.archives.directory import members_of
from etl.sources.archives.workbook import BOOK, workbook_of
from etl.sources.base import WHOLE_FILE, Part, Probe, Probing, Records, Request
from etl.sources.copies import Copy, kept_copy
from etl.sources.csv.dialect import Dialect
from etl.sources.csv.format import Delimited, _Parsing
from etl.sources.csv.infer import TypeCandidates
from etl.sources.excel.sheet import BREAKS, write_csv
from etl.sources.http import without_query
from etl.sources.lines.decoded import Encoding
from etl.sources.lines.ranges import ByteRange, scan_ranges
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options

T = TypeVar("T")

_NOTES = 4
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods")
# How both a workbook with a password and one of Excel 2003 begin.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True, kw_only=True)
class _SheetText(SourceFile):
    """A sheet as a file of CSV. Each process that reads it writes a copy."""

    sheet: SourceFile
    decimal: str | None

    def read(self, start: int, end: int, options: Options) -> bytes:
        return _copy_of(self.sheet, self.decimal, options).read(start, end)


class Excel(Delimited):
    """The sheets of `.xlsx` workbooks. Headers, totals and types are found as in CSV."""

    position_unit: ClassVar[str] = "row"
    reads_sheets: ClassVar[bool] = True
    # These are no options here.
    encoding: ClassVar[str] = "utf-8"  # type: ignore[misc]
    delimiter: ClassVar[str] = ","  # type: ignore[misc]
    quoted: ClassVar[bool] = True  # type: ignore[misc]
    escape: ClassVar[Any] = '"'  # type: ignore[misc]

    sheet: tuple[str, ...] | None = None
    """The sheets to read, by name or by pattern such as `2024-*`. By default those with the spec's columns."""

    @field_validator("sheet", mode="before")
    @classmethod
    def _listed(cls, sheet: object) -> object:
        return [sheet] if isinstance(sheet, str | int) else sheet

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        suffixes = (*WORKBOOK_SUFFIXES, *_OTHER_WORKBOOKS)
        # Many programs give the name of a workbook to plain text.
        is_text = bool(head) and not head.startswith((b"PK", _COMPOUND_FILE))
        return all(file.is_sheet or (not is_text and file.uri.lower().endswith(suffixes)) for file in files)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        require("fastexcel", "excel")
        for file in (file for file in files if not file.is_sheet):
            raise _not_a_workbook(file, storage_options)
        if self.sheet is None:
            return files
        for workbook, sheets in _by_workbook(files).items():
            names = _names(sheets)
            for pattern in (word for word in self.sheet if not any(_matches(name, word) for name in names)):
                raise InputError(
                    f"{workbook}: no visible sheet with cells is named `{pattern}`. {suggest(pattern, names)}"
                )
        return [file for file in files if any(_matches(_name_of(file), pattern) for pattern in self.sheet)]

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        return {file.uri: "a sheet that `sheet` does not name" for file in unread}

    def find_encodings(self, files: Sequence[SourceFile], probing: Probing) -> list[Encoding]:
        return [Encoding()] * len(files)

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        probes, notes = dict(zip(files, super().probe_all(files, probing), strict=True)), []
        for workbook, sheets in _by_workbook(files).items() if self.sheet is None else ():
            tables = [sheet for sheet in sheets if _has_any(probes[sheet].schema, probing.mentioned)] or sheets
            _refuse_unlike(workbook, {sheet: probes[sheet].schema for sheet in tables})
            if others := [sheet for sheet in sheets if sheet not in tables]:
                probes |= dict.fromkeys(others, Probe(pa.schema([]), []))
                notes.append(f"{workbook}: no column of the spec is in {listed(_names(others))}, so that is not read.")
            if tables[1:]:
                notes.append(f"{workbook}: the sheets {listed(_names(tables))} are all read.")
        if notes:
            note = " ".join(
                [*notes[:_NOTES], *["Other workbooks are alike."] * bool(notes[_NOTES:]), "`sheet` chooses."]
            )
            probes[files[0]] = replace(probes[files[0]], notes={**probes[files[0]].notes, WHOLE_FILE: note})
        return [probes[file] for file in files]

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        for records in super().read(self._as_text(file, request.storage_options), parts, request):
            columns = [_with_breaks(cells) if cells.type == pa.string() else cells for cells in records.rows.columns]
            bad = [record._replace(detail=_text_with_breaks(record.detail)) for record in records.bad]
            yield Records(pa.RecordBatch.from_arrays(columns, schema=records.rows.schema), records.positions, bad)

    def _for_each_file(self, find: Callable[[SourceFile], T], files: Sequence[SourceFile], probing: Probing) -> list[T]:
        """A large sheet is opened by a worker, within its memory."""
        tasks = [(ByteRange(file, 0, file.size_bytes), lambda whole: find(whole.file)) for file in files]
        return scan_ranges("find headers", tasks, probing)

    def _dialect(
        self, mentioned: Collection[str], encodings: Mapping[str, str], options: Options, file: SourceFile
    ) -> tuple[SourceFile, Dialect, bool] | None:
        if (found := super()._dialect(mentioned, encodings, options, self._as_text(file, options))) is None:
            return None
        text, dialect, can_be_cut = found
        return text, replace(dialect, names=tuple(map(_text_with_breaks, dialect.names))), can_be_cut

    def _parsing(self, column: TypeCandidates, shown: list[set[str]], delimiter: str, codes: bool) -> _Parsing:
        """`1.234` may be a cell that holds a number, so decimal commas in other columns cannot make it 1234."""
        found = super()._parsing(column, shown, delimiter, codes)
        doubtful = found.decimal == "," and self.decimal is None and "." in column.fits and "has ." in column.signs
        return found._replace(decimal=None) if doubtful else found

    def _as_text(self, sheet: SourceFile, options: Options) -> SourceFile:
        size_bytes = _copy_of(sheet, self.decimal, options).size_bytes
        return replace(_SheetText(**vars(sheet), sheet=sheet, decimal=self.decimal), size_bytes=size_bytes)


def _copy_of(sheet: SourceFile, decimal: str | None, options: Options) -> Copy:
    return kept_copy((sheet, decimal), partial(Copy, partial(write_csv, sheet, decimal, options)))


def _has_any(schema: pa.Schema, words: Collection[str]) -> bool:
    return any(name == word or fnmatchcase(name, word) for name in schema.names for word in words)


def _refuse_unlike(workbook: str, schemas: Mapping[SourceFile, pa.Schema]) -> None:
    if len({frozenset(schema.names) for schema in schemas.values() if len(schema)}) > 1:
        largest = _name_of(max(schemas, key=lambda sheet: sheet.size_bytes))
        raise InputError(
            f"{workbook}: the sheets {listed(_names(schemas))} have different columns. Name those to read, as in "
            f'`sheet: "{largest}"`, or read them all with `sheet: "*"`.'
        )


def _names(sheets: Collection[SourceFile]) -> list[str]:
    return sorted(map(_name_of, sheets))


def _name_of(sheet: SourceFile) -> str:
    return posixpath.basename(sheet.uri)


def _matches(name: str, pattern: str) -> bool:
    """Excel ignores the case of a sheet's name, and allows none of a pattern's marks in it."""
    return fnmatchcase(name.casefold(), pattern.casefold())


def _by_workbook(sheets: Sequence[SourceFile]) -> dict[str, list[SourceFile]]:
    workbooks: dict[str, list[SourceFile]] = {}
    for sheet in sheets:
        workbooks.setdefault(posixpath.dirname(str(sheet)), []).append(sheet)
    return workbooks


def _with_breaks(cells: pa.Array) -> pa.Array:
    for mark, stand_in in BREAKS.items():
        cells = pc.replace_substring(cells, stand_in, mark)
    return cells


def _text_with_breaks(text: str) -> str:
    return text.translate({ord(stand_in): mark for mark, stand_in in BREAKS.items()})


def _not_a_workbook(file: SourceFile, options: Options) -> InputError:
    name = without_query(file.uri).lower()
    if name.endswith(_OTHER_WORKBOOKS):
        return InputError(f"{file}: only `.xlsx` workbooks are read. Save it as one, or as CSV.")
    if (head := file.read(0, 4, options)) == _COMPOUND_FILE:
        return InputError(f"{file}: the workbook has a password, or is an old `.xls`. Save it as a plain `.xlsx`.")
    if head.startswith(b"PK") and BOOK in (members := members_of(file, options)[0]):
        workbook_of(members, options)  # raises the cause
    return InputError(f"{file}: this is no workbook with cells. If it is CSV, rename it or set `format: csv`.")
