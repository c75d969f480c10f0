"""CSV, TSV and their like."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.errors import InputError, listed, suggest
from etl.options import Whole
from etl.parsing import words
from etl.parsing.numbers import DecimalMark, as_codes, read_floats, read_integers
from etl.parsing.times import NO_TIME, as_array, century_question, read_times
from etl.parsing.typed import is_time
from etl.sources.base import BadRecord, Categorical, Part, Probe, Probing, Records, Request
from etl.sources.csv.blocks import Block, Span, blocks_of
from etl.sources.csv.cells import CommentMarks
from etl.sources.csv.dialect import Dialect
from etl.sources.csv.infer import NAIVE, ZONED, TypeCandidates, type_of
from etl.sources.csv.layout import DelimitedLayout, ScannedFile, header_notes
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.storage.arrays import to_arrow, validity
from etl.storage.filesystems import Options

CellType = Literal["string", "integer", "float", "boolean", "date", "timestamp", "timestamp_utc"]

_TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": NAIVE,
    "timestamp_utc": ZONED,
}
_DOUBTFUL_FATES = {pa.string(): "which is kept as text", pa.null(): "and nothing else, so it is read as missing"}


class AmbiguousValueError(InputError):
    """A column could be read in two ways."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(column, message)
        self.column = column

    def __str__(self) -> str:
        return str(self.args[1])


class _Spelling(NamedTuple):
    """How one file spells one column. None stands for a doubt that only an option can settle."""

    decimal: DecimalMark | None
    day_first: bool | None
    codes: bool


@dataclass(frozen=True)
class _Layout:
    dialect: Dialect
    places: dict[str, int]
    """By the name that a column has in the source, whose case may differ."""
    spellings: tuple[_Spelling, ...]


class Delimited(DelimitedLayout):
    """Delimited text, also compressed with gzip, zstd or bzip2."""

    types: dict[str, CellType] = Field(default_factory=dict)
    """Types in place of those that the cells suggest. A row that differs is rejected. A `string` is kept as written."""
    missing: tuple[str, ...] | None = None
    """The spellings of a missing value beside an empty cell, in place of the usual ones."""
    decimal: DecimalMark | None = None
    """The decimal mark, where the numbers do not show it."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February, where the dates do not show it."""
    earliest_year: Annotated[Whole, Field(ge=1000, le=9900)] | None = None
    """The first year that two digits stand for: with 1930, 1/13/55 is in 1955. Without it, 35 to 68 stop the build."""
    comments: CommentMarks = ""
    """The punctuation marks that start a comment line, such as `#`. By default there are none."""

    def missing_spellings(self, field: pa.Field) -> tuple[str, ...]:
        if self.types.get(field.name) == "string":
            return ()
        if self.missing is not None:
            return ("", *self.missing)
        return words.MISSING_TEXT if field.type == pa.string() else words.MISSING

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        return self.probe_all([file], Probing(part_bytes, storage_options))[0]

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        missing = self.missing_spellings(pa.field("", pa.null()))
        scanned = self.scan(files, probing, missing, self.types, self.comments)
        columns: dict[str, set[TypeCandidates]] = {}
        for _, scan, names, _ in scanned:
            for name, evidence in zip(names, scan.columns, strict=True):
                columns.setdefault(name, set()).add(evidence)
        known = dict(zip(probing.known.names, probing.known.types, strict=True))
        for name in self.types.keys() - columns.keys() - known.keys() if scanned else ():
            raise InputError(f"{scanned[0].file}: `types` names `{name}`, which is no column. {suggest(name, columns)}")
        types = {name: type_of(own, known.get(name)) for name, own in columns.items()}
        lossy = {
            name
            for _, scan, names, _ in scanned
            for name, evidence in zip(names, scan.columns, strict=True)
            if evidence.could_be_codes(scan.dialect.delimiter)
        }
        codes = {
            name
            for name, own in columns.items()
            if name not in self.types
            and _holds_codes(
                name, own, known.get(name), name in lossy or types[name] == pa.string(), probing.categorical
            )
        }
        types |= dict.fromkeys(codes, pa.string()) | {name: _TYPES[kind] for name, kind in self.types.items()}
        probes = {each.file.uri: self._probed(each, types, codes) for each in scanned}
        return [probes.get(file.uri) or Probe(pa.schema([]), []) for file in files]

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        (layout, line), text = parts[0].detail, TextFile(file, request.storage_options)
        wanted = [field for field in request.schema if field.name in layout.places]
        if len(request.schema) and not wanted and not any(f"{name}=" in file.uri for name in request.schema.names):
            raise InputError(
                f"{file}: the file has none of the columns that the spec reads, only {listed(list(layout.places))}. "
                "If it has no header, name its `columns` under `source`."
            )
        span, places = Span(parts[0].start, parts[-1].stop, line), [layout.places[field.name] for field in wanted]
        for block in blocks_of(text, layout.dialect, span, places, request.chunk_bytes):
            records = self._records(file, block, wanted, [layout.spellings[place] for place in places])
            yield from records.in_slices(request.chunk_rows)

    def _probed(self, scanned: ScannedFile, types: dict[str, pa.DataType], codes: set[str]) -> Probe:
        file, scan, names, encoding = scanned
        pairs = list(zip(names, scan.columns, strict=True))
        shown = {
            own.fits for name, own in pairs if types[name] == pa.float64() or is_time(types[name]) or name in codes
        }
        spellings = tuple(self._spelling(own, shown, scan.dialect.delimiter, name in codes) for name, own in pairs)
        layout = _Layout(scan.dialect, {name: place for place, name in enumerate(names)}, spellings)
        parts = [
            Part(span.start, span.stop, size_bytes, rows, (layout, span.line))
            for span, rows, size_bytes in scan.pieces
            if rows
        ]
        hints = {
            names[place]: f"It is text because {file}, line {line} holds `{text}`. With `types: {{{names[place]}: "
            "float}` under `source` such rows are rejected, and `missing` names spellings of a missing value."
            for place, (line, text) in scan.oddities.items()
        }
        notes = {
            name: f"Column `{name}` holds {listed(doubtful)}, {fate}. `missing` under `source` says otherwise."
            for name, own in pairs
            if self.missing is None
            and name not in self.types
            and name not in codes
            and (fate := _DOUBTFUL_FATES.get(types[name]))
            if (doubtful := sorted(own.signs.intersection(words.DOUBTFUL)))
        }
        notes |= header_notes(file, scan, names, types) | encoding.notes
        habits = {
            name: (words.PADDED,) * (words.PADDED in own.signs)
            + (words.DECIMAL_COMMA,) * (types[name] == pa.float64() and spelling.decimal == ",")
            + (words.CODES,) * spelling.codes
            + (words.WHOLE_CODES,) * (spelling.codes and words.WHOLE_CODES in own.signs)
            + (f"{words.YEARS_FROM}{self.earliest_year or ''}",) * is_time(types[name])
            for (name, own), spelling in zip(pairs, spellings, strict=True)
        }
        return Probe(pa.schema((name, types[name]) for name in names), parts, hints, notes, habits, scan.bad_rows)

    def _spelling(self, own: TypeCandidates, shown: set[frozenset[str]], delimiter: str, codes: bool) -> _Spelling:
        """A column that leaves a doubt is spelled as the file's other columns are."""

        def choice(first: str, second: str, matters: bool) -> str | None:
            if (first in own.fits) != (second in own.fits):
                return first if first in own.fits else second
            others = {first if first in fits else second for fits in shown if (first in fits) != (second in fits)}
            return others.pop() if len(others) == 1 else None if matters else first

        doubtful = "has ," in own.signs or ("has ." in own.signs and delimiter == ";")
        mark, order = choice(".", ",", doubtful), choice("day first", "month first", "order" in own.signs)
        return _Spelling(
            self.decimal or (None if mark is None else "." if mark == "." else ","),
            self.day_first if self.day_first is not None or order is None else order == "day first",
            codes,
        )

    def _records(self, file: SourceFile, block: Block, fields: list[pa.Field], spellings: list[_Spelling]) -> Records:
        columns, misfits = {"": pa.nulls(len(block.lines))}, dict[int, BadRecord]()
        for field, cells, spelling in zip(fields, block.columns, spellings, strict=True):
            cells = words.without(
                cells, self.missing_spellings(field.with_type(pa.null()) if spelling.codes else field)
            )
            columns[field.name] = values = self._values(file, block, field, cells, spelling)
            if values.null_count > cells.null_count:
                for row in np.flatnonzero(validity(cells) & ~validity(values)).tolist():
                    kind = self.types.get(field.name, field.type)
                    detail = f"`{field.name}` holds `{cells[row].as_py()[:80]}`, not {kind}"
                    misfits.setdefault(row, BadRecord(int(block.lines[row]), "field of the wrong type", detail))
        rows = pa.RecordBatch.from_pydict(columns)
        if not misfits:
            return Records(rows, block.lines, block.bad)
        kept = np.delete(np.arange(len(rows)), list(misfits))
        return Records(rows.take(to_arrow(kept)), block.lines[kept], [*block.bad, *misfits.values()])

    def _values(self, file: SourceFile, block: Block, field: pa.Field, cells: pa.Array, own: _Spelling) -> pa.Array:
        """Null where a cell does not spell the field's type."""
        kind, scanned = field.type, field.name not in self.types and self.decimal is None
        if own.codes:
            return as_codes(cells)
        if kind == pa.int64():
            return read_integers(cells, checked=scanned)
        if kind == pa.bool_():
            return words.read_booleans(cells)
        if kind == pa.float64():
            if own.decimal is None:
                differ = [a != b for a, b in zip(*(read_floats(cells, m).to_pylist() for m in (".", ",")), strict=True)]
                _refuse_doubt(file, block, field, cells, differ, 'two numbers. Set `decimal: "."` or `decimal: ","`')
            return read_floats(cells, own.decimal or ".", checked=scanned)
        if not is_time(kind):
            return cells if kind == pa.string() else pa.nulls(len(cells))
        times = read_times(cells, self.earliest_year)
        if times.doubtful_century.any():
            row = times.doubtful_century.argmax()
            place = f"{file}, line {block.lines[row]}: in column `{field.name}`,"
            raise AmbiguousValueError(field.name, f"{place} {century_question(cells[row].as_py())} under `source`.")
        if own.day_first is None:
            differ = (times.day_first != times.month_first).tolist()
            _refuse_doubt(file, block, field, cells, differ, "two dates. Set `day_first: true` or `day_first: false`")
        fitting = ~times.timed if kind == pa.date32() else times.zoned == (kind == ZONED)
        return as_array(np.where(fitting, times.reading(bool(own.day_first)), NO_TIME), kind)


def _holds_codes(
    name: str, files: set[TypeCandidates], known: pa.DataType | None, lossy: bool, categorical: Categorical | None
) -> bool:
    """Whether a column of numbers is read as text. `lossy` says that no numeric type keeps all its values apart."""
    if categorical and name in categorical.codes:
        return True
    numeric = all(own.holds(pa.int64()) or own.holds(pa.float64()) for own in files)
    if not (lossy and numeric and known in (None, pa.null(), pa.int64(), pa.float64())):
        return False
    if categorical is None:
        return any("twins" in own.signs for own in files)
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in categorical.patterns)


def _refuse_doubt(
    file: SourceFile, block: Block, field: pa.Field, cells: pa.Array, differ: list[bool], remedy: str
) -> None:
    if any(differ):
        row = differ.index(True)
        raise AmbiguousValueError(
            field.name,
            f"{file}, line {block.lines[row]}: `{cells[row].as_py()}` in column `{field.name}` could be either of "
            f"{remedy} under `source`, or keep it as text with `types: {{{field.name}: string}}`.",
        )
