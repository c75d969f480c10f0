"""CSV, TSV and their like."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError, listed, suggest
from etl.parsing import words
from etl.parsing.numbers import DecimalMark, as_codes, read_floats, read_integers
from etl.parsing.times import NO_TIME, as_array, century_question, read_times
from etl.parsing.typed import is_time
from etl.sources.base import BadRecord, Categorical, Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.csv.blocks import Block, Span, blocks_of
from etl.sources.csv.dialect import DELIMITERS, Dialect, dialect_of, evenness
from etl.sources.csv.infer import FORMS, NAIVE, ZONED, TypeCandidates, type_of
from etl.sources.csv.options import DelimitedOptions
from etl.sources.csv.scan import Scan, scan_files
from etl.sources.lines.decoded import UTF8, Encoding, Line
from etl.sources.lines.file import TextFile, suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.storage.arrays import to_arrow, validity
from etl.storage.filesystems import Options

T = TypeVar("T")

_TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": NAIVE,
    "timestamp_utc": ZONED,
}
# Compiled loops pay for their loading only in a file of this size.
_COMPILED_BYTES = 1 << 20
_OUTCOMES = {pa.string(): "which is kept as text", pa.null(): "and nothing else, so it is read as missing"}


class AmbiguousValueError(InputError):
    """A column could be read in two ways."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(column, message)
        self.column = column

    def __str__(self) -> str:
        return str(self.args[1])


class _Parsing(NamedTuple):
    """How one column of one file is parsed. None means ambiguous: only an option can decide."""

    decimal: DecimalMark | None
    day_first: bool | None
    codes: bool


class _Layout(NamedTuple):
    dialect: Dialect
    indexes: dict[str, int]
    """Column indexes by the name in the source's schema, whose case may differ from the header's."""
    parsings: tuple[_Parsing, ...]


class _ScannedFile(NamedTuple):
    file: SourceFile
    scan: Scan
    names: tuple[str, ...]
    """The file's column names, in the case that they have in the source's schema."""
    encoding: Encoding


class Delimited(DelimitedOptions):
    """Delimited text, also compressed with gzip, zstd or bzip2."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        if all(suffix_of(file) in ("csv", "tsv", "psv", "tab") for file in files):
            return True
        text = text_start(head)
        lines = [Line(line, 0, 0, True) for line in text.split("\n")[:-1]]
        # A few lines of prose can have a comma each by chance.
        enough = len(lines) >= (8 if suffix_of(files[0]) in ("txt", "md") else 2)
        return "\0" not in text and enough and max(evenness(lines, mark) for mark in DELIMITERS)[0] >= 0.9

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions, [self.position_unit] * len(positions)

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        scanned = self._scan(files, probing)
        columns: dict[str, set[TypeCandidates]] = {}
        lossy, elsewhere = set[str](), {name: set(options) for name, options in probing.parse_options.items()}
        for _, scan, names, _ in scanned:
            for name, column in zip(names, scan.columns, strict=True):
                columns.setdefault(name, set()).add(column)
                elsewhere.setdefault(name, set()).update(_shown(form, scan) for form in column.shown)
                if column.could_be_codes(scan.dialect.delimiter):
                    lossy.add(name)
        known = dict(zip(probing.known.names, probing.known.types, strict=True))
        for name in self.types.keys() - columns.keys() - known.keys() if scanned else ():
            raise InputError(f"{scanned[0].file}: `types` names `{name}`, which is no column. {suggest(name, columns)}")
        types = {name: type_of(by_file, known.get(name)) for name, by_file in columns.items()}
        lossy.update(name for name, kind in types.items() if kind == pa.string())
        codes = {
            name
            for name in columns.keys() - self.types.keys()
            if _holds_codes(name, columns[name], known.get(name), name in lossy, probing.categorical)
        }
        types |= dict.fromkeys(codes, pa.string()) | {name: _TYPES[kind] for name, kind in self.types.items()}
        untrimmed = {name for name in probing.untrimmed if types.get(name) == pa.string()} - codes
        probes = {found.file.uri: self._probed(found, types, codes, untrimmed, elsewhere) for found in scanned}
        return [probes.get(file.uri) or Probe(pa.schema([]), []) for file in files]

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        (layout, line), text = parts[0].detail, TextFile(file, request.storage_options)
        wanted = [field for field in request.schema if field.name in layout.indexes]
        required = [] if request.is_partial else request.schema.names
        if required and not wanted and not any(f"{name}=" in file.uri for name in required):
            raise InputError(
                f"{file}: the file has none of the columns that the spec reads, only {listed(list(layout.indexes))}. "
                "If it has no header, name its `columns` under `source`."
            )
        span, indexes = Span(parts[0].start, parts[-1].stop, line), [layout.indexes[field.name] for field in wanted]
        compiled = file.size_bytes >= _COMPILED_BYTES and not request.may_stop
        for block in blocks_of(text, layout.dialect, span, indexes, request.chunk_bytes, compiled=compiled):
            records = self._records(file, block, wanted, [layout.parsings[index] for index in indexes])
            yield from records.in_slices(request.chunk_rows)

    def _scan(self, files: Sequence[SourceFile], probing: Probing) -> list[_ScannedFile]:
        """Find the dialect and the candidate column types of each file that is not blank."""
        mentioned = {name.casefold(): name for name in (*probing.mentioned, *self.types, *probing.known.names)}
        encodings = dict(zip((file.uri for file in files), self.find_encodings(files, probing), strict=True))
        # Every task is sent the encodings, so UTF-8, the usual one, is left out.
        others = {uri: encoding.name for uri, encoding in encodings.items() if encoding.name != UTF8}
        find = partial(self._dialect, frozenset(mentioned), others, probing.storage_options)
        filled = [found for found in self._for_each_file(find, files, probing) if found]
        scans = scan_files(filled, self, probing)
        names = _source_names([scan.dialect for scan in scans], mentioned)
        scanned = zip(filled, scans, names, strict=True)
        return [_ScannedFile(file, scan, columns, encodings[file.uri]) for (file, *_), scan, columns in scanned]

    def _for_each_file(self, find: Callable[[SourceFile], T], files: Sequence[SourceFile], probing: Probing) -> list[T]:
        return for_each_file("find headers", find, files, probing)

    def _dialect(
        self, mentioned: Collection[str], encodings: Mapping[str, str], options: Options, file: SourceFile
    ) -> tuple[SourceFile, Dialect, bool] | None:
        """The file, its dialect, and whether it can be cut into byte ranges. None if it is blank."""
        text = TextFile(file, options)
        dialect = dialect_of(text, encodings.get(file.uri, UTF8), self, mentioned)
        return (file, dialect, text.can_be_cut) if dialect else None

    def _probed(
        self,
        scanned: _ScannedFile,
        types: dict[str, pa.DataType],
        codes: set[str],
        untrimmed: set[str],
        elsewhere: dict[str, set[str]],
    ) -> Probe:
        """`elsewhere` has, as parse options, the formats that each column shows in this build or an earlier one."""
        file, scan, names, encoding = scanned
        pairs = list(zip(names, scan.columns, strict=True))
        parsed = {name for name in names if types[name] == pa.float64() or is_time(types[name]) or name in codes}
        nearby = {form for name, column in pairs if name in parsed for form in column.shown}
        forms = {form: _shown(form, scan) for form in FORMS}
        alike = {name: {form for form in FORMS if forms[form] in elsewhere[name]} for name in names}
        parsings = tuple(
            self._parsing(column, [column.shown, nearby, alike[name]], scan.dialect.delimiter, name in codes)
            for name, column in pairs
        )
        dialect = replace(scan.dialect, untrimmed=frozenset(n for n, name in enumerate(names) if name in untrimmed))
        layout = _Layout(dialect, {name: index for index, name in enumerate(names)}, parsings)
        parts = [part._replace(detail=(layout, part.detail)) for part in scan.parts if part.rows]
        hints = {
            names[index]: f"It is text because {file}, line {line} holds `{text}`. With `types: {{{names[index]}: "
            "float}` under `source` such rows are rejected, and `missing` lists the texts that mean a missing value."
            for index, (line, text) in scan.non_numbers.items()
        }
        notes = {
            name: f"Column `{name}` holds {listed(doubtful)}, {outcome}. `missing` under `source` says otherwise."
            for name, column in pairs
            if self.missing is None
            and name not in self.types
            and name not in codes
            and (outcome := _OUTCOMES.get(types[name]))
            if (doubtful := sorted(column.signs.intersection(words.DOUBTFUL)))
        }
        notes |= _header_notes(file, scan, names, types) | encoding.notes
        parse_options = {}
        for (name, column), parsing in zip(pairs, parsings, strict=True):
            applies = {
                words.PADDED: words.PADDED in column.signs or name in untrimmed,
                words.DECIMAL_COMMA: types[name] == pa.float64() and parsing.decimal == ",",
                words.CODES: parsing.codes,
                words.WHOLE_CODES: parsing.codes and words.WHOLE_CODES in column.signs,
                f"{words.YEARS_FROM}{self.earliest_year or ''}": is_time(types[name]),
                **{sign: types[name] == pa.string() for sign in sorted(column.signs) if words.ZERO_PADDED in sign},
                **{forms[form]: name in parsed for form in sorted(column.shown)},
            }
            parse_options[name] = tuple(option for option in applies if applies[option])
        schema = pa.schema((name, types[name]) for name in names)
        return Probe(schema, parts, hints, notes, parse_options, scan.bad_rows)

    def _parsing(self, column: TypeCandidates, shown: list[set[str]], delimiter: str, codes: bool) -> _Parsing:
        """`shown` has the formats of the column, of the file's other columns, and of the column in other files.

        The first of those that shows a format decides, unless it shows both.
        """

        def choice(first: str, second: str, matters: bool) -> str | None:
            found = next(filter(None, (forms & {first, second} for forms in shown[: 2 + matters])), set())
            return found.pop() if len(found) == 1 else None if matters else first

        doubtful = "has ," in column.signs or ("has ." in column.signs and delimiter == ";")
        mark, order = choice(".", ",", doubtful), choice("day first", "month first", "order" in column.signs)
        return _Parsing(
            self.decimal or (None if mark is None else "." if mark == "." else ","),
            self.day_first if self.day_first is not None or order is None else order == "day first",
            codes,
        )

    def _records(self, file: SourceFile, block: Block, fields: list[pa.Field], parsings: list[_Parsing]) -> Records:
        columns, wrong_type = {} if fields else {"": pa.nulls(len(block.lines))}, dict[int, BadRecord]()
        ready = self._without_parsing(block, fields, parsings)
        for number, (field, parsing) in enumerate(zip(fields, parsings, strict=True)):
            if number in ready:
                columns[field.name] = ready[number]
                continue
            missing = self.missing_values(field.with_type(pa.null()) if parsing.codes else field)
            cells = words.without(block.columns[number], missing)
            columns[field.name] = values = self._values(file, block, field, cells, parsing)
            if values.null_count > cells.null_count:
                for row in np.flatnonzero(validity(cells) & ~validity(values)).tolist():
                    kind = self.types.get(field.name, field.type)
                    detail = f"`{field.name}` holds `{cells[row].as_py()[:80]}`, not {kind}"
                    wrong_type.setdefault(row, BadRecord(int(block.lines[row]), "field of the wrong type", detail))
        rows = pa.RecordBatch.from_pydict(columns)
        if not wrong_type:
            return Records(rows, block.lines, block.bad)
        kept = np.delete(np.arange(len(rows)), list(wrong_type))
        return Records(rows.take(to_arrow(kept)), block.lines[kept], [*block.bad, *wrong_type.values()])

    def _without_parsing(self, block: Block, fields: list[pa.Field], parsings: list[_Parsing]) -> dict[int, pa.Array]:
        """By their numbers among the fields: the columns of ordinary text and integers that compiled loops give."""
        if not block.unquoted:
            return {}
        kinds = {n: field.type for n, field in enumerate(fields) if not parsings[n].codes}
        texts, integers = ([n for n in kinds if kinds[n] == kind] for kind in (pa.string(), pa.int64()))
        missing = self.missing_in_numbers
        return block.unquoted.texts(texts, missing) | block.unquoted.integers(integers, missing)

    def _values(self, file: SourceFile, block: Block, field: pa.Field, cells: pa.Array, parsing: _Parsing) -> pa.Array:
        """Parse the cells, with a null for each that is not of the field's type."""
        kind, scanned = field.type, field.name not in self.types and self.decimal is None
        if parsing.codes:
            return as_codes(cells)
        if kind == pa.int64():
            return read_integers(cells, checked=scanned)
        if kind == pa.bool_():
            return words.read_booleans(cells)
        if kind == pa.float64():
            if parsing.decimal is None:
                differ = [a != b for a, b in zip(*(read_floats(cells, m).to_pylist() for m in (".", ",")), strict=True)]
                _refuse_ambiguous(
                    file, block, field, cells, differ, 'two numbers. Set `decimal: "."` or `decimal: ","`'
                )
            return read_floats(cells, parsing.decimal or ".", checked=scanned)
        if not is_time(kind):
            return cells if kind == pa.string() else pa.nulls(len(cells))
        times = read_times(cells, self.earliest_year)
        if times.doubtful_century.any():
            row = times.doubtful_century.argmax()
            place = f"{file}, line {block.lines[row]}: in column `{field.name}`,"
            raise AmbiguousValueError(field.name, f"{place} {century_question(cells[row].as_py())} under `source`.")
        if parsing.day_first is None:
            differ = (times.day_first != times.month_first).tolist()
            _refuse_ambiguous(
                file, block, field, cells, differ, "two dates. Set `day_first: true` or `day_first: false`"
            )
        fitting = ~times.timed if kind == pa.date32() else times.zoned == (kind == ZONED)
        return as_array(np.where(fitting, times.reading(bool(parsing.day_first)), NO_TIME), kind)


def _shown(form: str, scan: Scan) -> str:
    """Files with different delimiters come from different programs or countries, and say nothing of one another."""
    return words.SHOWN.format(form=form, delimiter=scan.dialect.delimiter)


def _holds_codes(
    name: str, files: set[TypeCandidates], known: pa.DataType | None, lossy: bool, categorical: Categorical | None
) -> bool:
    """Whether a column of numbers is read as text. `lossy` says that no numeric type keeps all its values apart."""
    if categorical and name in categorical.codes:
        return True
    numeric = all(column.holds(pa.int64()) or column.holds(pa.float64()) for column in files)
    if not (lossy and numeric and known in (None, pa.null(), pa.int64(), pa.float64())):
        return False
    if categorical is None:
        return any("equal_codes" in column.signs for column in files)
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in categorical.patterns)


def _refuse_ambiguous(
    file: SourceFile, block: Block, field: pa.Field, cells: pa.Array, differ: list[bool], remedy: str
) -> None:
    if any(differ):
        row = differ.index(True)
        raise AmbiguousValueError(
            field.name,
            f"{file}, line {block.lines[row]}: `{cells[row].as_py()}` in column `{field.name}` could be either of "
            f"{remedy} under `source`, or keep it as text with `types: {{{field.name}: string}}`.",
        )


def _header_notes(file: SourceFile, scan: Scan, names: Sequence[str], all_names: Collection[str]) -> dict[str, str]:
    """Notes by column, for a file that has no header, or whose header lacks some of the source's columns."""
    if scan.dialect.numbered:
        note = f"{file}: the first row looks like data and not like a header. `header: true` says otherwise."
        return dict.fromkeys(names, note)
    if not any(part.rows for part in scan.parts) or len(names) >= len(all_names):
        return {}
    cause = f"its header is {listed(names)}. If that is a row of data, name the `columns` under `source`."
    return {name: f"{file} has no column `{name}`: {cause}" for name in {*all_names} - {*names}}


def _source_names(dialects: Sequence[Dialect], mentioned: dict[str, str]) -> list[tuple[str, ...]]:
    """Each file's column names, in the case that the spec or else the first file uses."""
    preferred = dict(mentioned)
    headed = {len(dialect.names): dialect for dialect in reversed(dialects) if not dialect.numbered}
    chosen: dict[Dialect, tuple[str, ...]] = {}
    for dialect in dict.fromkeys(dialects):
        # A large file that was cut into several has its header in the first alone.
        names = (headed.get(len(dialect.names), dialect) if dialect.numbered else dialect).names
        folded = [name.casefold() for name in names]
        distinct = len(set(folded)) == len(set(names))
        chosen[dialect] = tuple(map(preferred.setdefault, folded, names)) if distinct else names
    return [chosen[dialect] for dialect in dialects]
