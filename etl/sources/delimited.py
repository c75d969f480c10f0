"""CSV, TSV and their like. Planning reads each file through, so types hold for every row and no part cuts a quote."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator

from etl.errors import InputError, suggest
from etl.sources.base import BadRecord, Part, Probe, Records, Request
from etl.sources.cells import Row, TypeGuess, column_of, rows_of
from etl.sources.decoded import BLOCK_BYTES, Line, TextFormat, bad_line, decoded_lines, undecodable
from etl.sources.lines import TextFile, suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

MOST_COLUMNS = 100_000

_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 200
_TYPES = {"string": pa.string(), "integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_()}


@dataclass(frozen=True)
class Dialect:
    encoding: str
    delimiter: str
    quoted: bool
    names: tuple[str, ...]
    header_end: int
    """The position of the header's line, or 0."""


class _BareQuotes(Exception):
    """The file's quotes are part of its text."""


class Delimited(TextFormat):
    """Delimited text, also compressed with gzip, zstd or bzip2."""

    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """By default a tab, comma, semicolon or bar, whichever gives even rows."""
    quoted: bool | None = None
    """Whether double quotes enclose cells. By default they do, unless a file with tabs or bars shows otherwise."""
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The names of the columns of files that have no header."""
    types: dict[str, Literal["string", "integer", "float", "boolean"]] = Field(default_factory=dict)
    """Types in place of those that the cells suggest. A row that differs is rejected."""

    @field_validator("delimiter", mode="before")
    @classmethod
    def _usable(cls, delimiter: object) -> object:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end cannot be the delimiter")
        return "\t" if delimiter in ("\\t", "tab") else delimiter

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        if all(suffix_of(file) in ("csv", "tsv", "psv", "tab") for file in files):
            return True
        text = text_start(head)
        lines = [Line(line, 0, 0, True) for line in text.split("\n")[:-1]]
        # A few lines of prose can have a comma each by chance.
        enough = len(lines) >= (8 if suffix_of(files[0]) in ("txt", "md") else 2)
        return "\0" not in text and enough and max(_evenness(lines, mark) for mark in _DELIMITERS)[0] >= 0.9

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        text = TextFile(file, storage_options)
        if (dialect := self.dialect(text)) is None:
            return Probe(pa.schema([]), [])
        for name in self.types.keys() - dialect.names:
            raise InputError(f"{file}: `types` names `{name}`, which is no column. {suggest(name, dialect.names)}")
        try:
            return self._scan(text, dialect, part_bytes)
        except _BareQuotes:
            return self._scan(text, replace(dialect, quoted=False), part_bytes)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        text, dialect = TextFile(file, request.storage_options), parts[0].detail
        rows = _body(text, dialect, parts[0].start)
        if text.can_be_cut:
            rows = takewhile(lambda row: row.line.offset < parts[-1].stop, rows)
        wanted = {
            field.name: (dialect.names.index(field.name), field.type)
            for field in request.schema
            if field.name in dialect.names
        }
        for batch in _batches(rows, request.chunk_rows, min(request.chunk_bytes, BLOCK_BYTES)):
            good, bad = _sorted_out(batch, dialect)
            columns, misfits = {"": pa.nulls(len(good))}, dict[int, BadRecord]()
            for name, (place, kind) in wanted.items():
                columns[name], wrong = column_of([cells[place] for _, cells in good], kind)
                for row in wrong:
                    finding = f"`{name}` is not {self.types.get(name, kind)}"
                    misfits.setdefault(row, bad_line(good[row][0], "field of the wrong type", finding))
            kept = np.delete(np.arange(len(good)), list(misfits))
            table, positions = (
                pa.RecordBatch.from_pydict(columns),
                np.array([line.position for line, _ in good], np.int64),
            )
            yield Records(table.take(kept) if misfits else table, positions[kept], [*bad, *misfits.values()])

    def dialect(self, text: TextFile) -> Dialect | None:
        """None if the file is blank."""
        encoding = self.encoding_of(text)
        lines = list(islice((line for line in decoded_lines(text, encoding) if line.text.strip()), _SAMPLE_LINES))
        delimiter = self.delimiter or max(_DELIMITERS, key=lambda mark: _evenness(lines, mark))
        if not self.delimiter and not _evenness(lines, delimiter)[0]:
            delimiter = "\t" if suffix_of(text.file) in ("tsv", "tab") else ","
        quoted = self.quoted is not False
        rows = list(rows_of(lines, delimiter, quoted))
        if self.columns:
            titles = takewhile(lambda row: len(row.cells or ()) == 1 < len(self.columns or ()), rows[:-1])
            return Dialect(encoding, delimiter, quoted, self.columns, max((r.line.position for r in titles), default=0))
        if not rows:
            return None
        width = Counter(len(row.cells or ()) for row in reversed(rows)).most_common(1)[0][0]
        header = next((row for row in rows if not _is_title(row, width)), rows[0])
        if header.cells is None or len(header.cells) > MOST_COLUMNS:
            finding = "a quote is not closed" if header.cells is None else f"more than {MOST_COLUMNS:,} columns"
            raise InputError(f"{text.file}, line {header.line.position}: {finding} in the header.")
        cells = header.cells
        # A delimiter at the end of every line makes no column.
        while not any(row.cells and any(row.cells[len(cells) - 1 :]) for row in rows):
            cells.pop()
        names = tuple(cell or f"column_{number}" for number, cell in enumerate(cells, 1))
        return Dialect(encoding, delimiter, quoted, names, header.line.position)

    def _scan(self, text: TextFile, dialect: Dialect, part_bytes: int) -> Probe:
        doubted = dialect.quoted and self.quoted is None and dialect.delimiter in "\t|"
        guesses = [TypeGuess() for _ in dialect.names]
        starts, counts = [0], [0]
        for batch in _batches(_body(text, dialect, 0), BLOCK_BYTES, min(part_bytes, BLOCK_BYTES)):
            if doubted and any(_has_bare_quotes(row, dialect) for row in batch):
                raise _BareQuotes
            if text.can_be_cut and counts[-1] and batch[-1].line.offset - starts[-1] > part_bytes:
                starts.append(batch[0].line.offset)
                counts.append(0)
            counts[-1] += len(batch)
            good, _ = _sorted_out(batch, dialect)
            for guess, cells in zip(guesses, zip(*(cells for _, cells in good), strict=False), strict=False):
                guess.add(cells)
        kinds = [
            _TYPES[self.types[name]] if name in self.types else guess.type
            for name, guess in zip(dialect.names, guesses, strict=True)
        ]
        stops = [*starts[1:], text.file.size_bytes]
        sizes = (
            np.subtract(stops, starts).tolist()
            if text.can_be_cut
            else [text.parts(None)[0].size_bytes]
            if counts[0]
            else [0]
        )
        parts = [Part(*each, dialect) for each in zip(starts, stops, sizes, counts, strict=True)]
        return Probe(pa.schema(zip(dialect.names, kinds, strict=True)), [part for part in parts if part.rows])


def _body(text: TextFile, dialect: Dialect, start: int) -> Iterator[Row]:
    lines = (line for line in decoded_lines(text, dialect.encoding, start) if line.position >= dialect.header_end)
    rows = rows_of(lines, dialect.delimiter, dialect.quoted, len(dialect.names))
    return (row for row in rows if row.line.position > dialect.header_end)


def _batches(rows: Iterable[Row], most_rows: int, most_bytes: int) -> Iterator[list[Row]]:
    batch: list[Row] = []
    for row in rows:
        if batch and (len(batch) == most_rows or row.line.offset - batch[0].line.offset >= most_bytes):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _sorted_out(rows: list[Row], dialect: Dialect) -> tuple[list[tuple[Line, list[str | None]]], list[BadRecord]]:
    good, bad = [], []
    names, width = list(dialect.names), len(dialect.names)
    for line, cells, _ in rows:
        if not line.sound:
            bad.append(undecodable(line, dialect.encoding))
        elif cells is None:
            bad.append(bad_line(line, "malformed row", "a quote is stray or not closed"))
        elif len(cells) < width or any(cells[width:]):
            bad.append(bad_line(line, "malformed row", f"{len(cells)} cells for {width} columns"))
        elif width > 1 and cells == names:
            bad.append(bad_line(line, "repeated header"))
        else:
            good.append((line, cells))
    return good, bad


def _evenness(lines: Sequence[Line], delimiter: str) -> tuple[float, int]:
    """The share of rows that have the commonest number of cells above one, and that number."""
    scores = [(0.0, 0)]
    for quoted in (True, False):
        widths = Counter(len(row.cells or ()) for row in rows_of(lines, delimiter, quoted))
        scores += [(count / widths.total(), width) for width, count in widths.items() if width > 1]
    return max(scores)


def _is_title(row: Row, width: int) -> bool:
    """A line above the header: a remark, or one cell where the table has several."""
    cells = row.cells or [""]
    remark = len(cells) != width and row.line.text.startswith(("#", "sep="))
    return width > 1 and (remark or 2 * len(cells) < width or (bool(cells[0]) and not any(cells[1:])))


def _has_bare_quotes(row: Row, dialect: Dialect) -> bool:
    """A quote that encloses no cell, or one that joins lines of which the first is a whole row by itself."""
    return row.cells is None or (row.line_count > 1 and _joins_rows(row, dialect))


def _joins_rows(row: Row, dialect: Dialect) -> bool:
    inside = sum(cell.count(dialect.delimiter) for cell in row.cells or () if cell)
    return inside >= (row.line_count - 1) * (len(dialect.names) - 1)
