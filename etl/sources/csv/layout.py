"""The layout of delimited files: the options for it, each file's dialect, and column names across files."""

from abc import ABC
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, field_validator

from etl.errors import listed
from etl.options import Count, Whole
from etl.sources.base import Probing, for_each_file
from etl.sources.csv.cells import WHITESPACE, Escape
from etl.sources.csv.dialect import DELIMITERS, Dialect, Given, dialect_of, evenness
from etl.sources.csv.scan import Scan, scan_files
from etl.sources.lines.decoded import UTF8, Encoding, Line, TextFormat
from etl.sources.lines.file import TextFile, suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options


class ScannedFile(NamedTuple):
    file: SourceFile
    scan: Scan
    names: tuple[str, ...]
    """The file's column names, spelled as in the source's schema."""
    encoding: Encoding


class DelimitedLayout(TextFormat, ABC):
    """How delimited text is divided into a header, rows and cells. A subclass gives the cells their types."""

    delimiter: str | None = None
    """One character, or `whitespace` for runs of spaces and tabs. By default a tab, comma, semicolon or bar."""
    quoted: bool | None = None
    """Whether double quotes enclose cells. By default they do, unless a file with tabs or bars shows otherwise."""
    header: bool | None = None
    """Whether the first row names the columns. By default it does, unless it looks like the rows below it."""
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The names of the columns, for files that have no header, or with `header: true` in place of theirs."""
    skip_rows: Annotated[Whole, Field(ge=0)] | tuple[Count, ...] = 0
    """Lines of each file to leave out: a count of leading lines, or a list of line numbers, which start at 1."""
    escape: Escape | None = None
    """What precedes a quote within a quoted cell: another quote, or a backslash. By default, whichever fits."""

    @field_validator("delimiter", mode="before")
    @classmethod
    def _usable(cls, delimiter: object) -> object:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end cannot be the delimiter")
        if delimiter in ("\\t", "tab"):
            return "\t"
        if isinstance(delimiter, str) and len(delimiter) != 1 and delimiter != WHITESPACE:
            raise ValueError("the delimiter must be one character, `tab` or `whitespace`")
        return delimiter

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

    def scan(
        self,
        files: Sequence[SourceFile],
        probing: Probing,
        missing: tuple[str, ...],
        typed_columns: Mapping[str, str],
        comments: str,
    ) -> list[ScannedFile]:
        """The layout of each file that is not blank, and the evidence for its columns' types."""
        mentioned = {name.casefold(): name for name in (*probing.mentioned, *typed_columns, *probing.known.names)}
        given = Given(
            delimiter=self.delimiter,
            quoted=self.quoted is not False,
            columns=self.columns,
            header=self.header,
            mentioned=frozenset(mentioned),
            escape=self.escape,
            skip_rows=self.skip_rows,
            types={name.casefold(): kind for name, kind in typed_columns.items()},
            missing=missing,
            comments=comments,
        )
        encodings = dict(zip((file.uri for file in files), self.find_encodings(files, probing), strict=True))
        # Every task is sent these, so the usual case is left out.
        others = {uri: encoding.name for uri, encoding in encodings.items() if encoding.name != UTF8}
        found = for_each_file("find headers", partial(_dialect, given, others, probing.storage_options), files, probing)
        filled = [(file, *layout) for file, layout in zip(files, found, strict=True) if layout]
        scans = scan_files(
            filled, missing, probing, detect_quoted=self.quoted is None, detect_escape=self.escape is None
        )
        names = _source_names([scan.dialect for scan in scans], mentioned)
        scanned = zip((file for file, _, _ in filled), scans, names, strict=True)
        return [ScannedFile(file, scan, columns, encodings[file.uri]) for file, scan, columns in scanned]


def _dialect(
    given: Given, encodings: Mapping[str, str], options: Options, file: SourceFile
) -> tuple[Dialect, bool] | None:
    """A file's dialect, and whether the file can be cut into byte ranges. None if it is blank."""
    text = TextFile(file, options)
    dialect = dialect_of(text, encodings.get(file.uri, UTF8), given)
    return (dialect, text.can_be_cut) if dialect else None


def header_notes(file: SourceFile, scan: Scan, names: Sequence[str], all_names: Collection[str]) -> dict[str, str]:
    """Notes by column, for a file that has no header, or whose header lacks some of the source's columns."""
    if scan.dialect.numbered:
        note = f"{file}: the first row looks like data and not like a header. `header: true` says otherwise."
        return dict.fromkeys(names, note)
    if not any(piece.rows for piece in scan.pieces) or len(names) >= len(all_names):
        return {}
    cause = f"its header is {listed(names)}. If that is a row of data, name the `columns` under `source`."
    return {name: f"{file} has no column `{name}`: {cause}" for name in {*all_names} - {*names}}


def _source_names(dialects: Sequence[Dialect], mentioned: dict[str, str]) -> list[tuple[str, ...]]:
    """Each file's column names, spelled as the spec or else the first file spells them."""
    spelled, headed = dict(mentioned), {len(own.names): own for own in reversed(dialects) if not own.numbered}
    chosen: dict[Dialect, tuple[str, ...]] = {}
    for dialect in dict.fromkeys(dialects):
        # A large file that was cut into several has its header in the first alone.
        names = (headed.get(len(dialect.names), dialect) if dialect.numbered else dialect).names
        folded = [name.casefold() for name in names]
        distinct = len(set(folded)) == len(set(names))
        chosen[dialect] = tuple(map(spelled.setdefault, folded, names)) if distinct else names
    return [chosen[dialect] for dialect in dialects]
