"""The options of delimited text. Digests depend on their order, so a new one goes last."""

from abc import ABC
from typing import Annotated, Literal

import pyarrow as pa
from pydantic import Field, field_validator

from etl.options import Count, Whole
from etl.parsing import words
from etl.parsing.numbers import DecimalMark
from etl.sources.csv.cells import WHITESPACE, CommentMarks, Escape
from etl.sources.lines.decoded import TextFormat

CellType = Literal["string", "integer", "float", "boolean", "date", "timestamp", "timestamp_utc"]


class DelimitedOptions(TextFormat, ABC):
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
    types: dict[str, CellType] = Field(default_factory=dict)
    """Types in place of those that the cells suggest. A row that differs is rejected. A `string` is kept as written."""
    missing: tuple[str, ...] | None = None
    """The texts that mean a missing value, beside an empty cell, in place of the usual ones."""
    decimal: DecimalMark | None = None
    """The decimal mark, where the numbers do not show it."""
    day_first: bool | None = None
    """Whether 01/02/2024 is the first of February, where the dates do not show it."""
    earliest_year: Annotated[Whole, Field(ge=1000, le=9900)] | None = None
    """The first year that two digits stand for: with 1930, 1/13/55 is in 1955. Without it, 35 to 68 stop the build."""
    comments: CommentMarks = ""
    """The punctuation marks that start a comment line, such as `#`. By default there are none."""

    @field_validator("delimiter", mode="before", check_fields=False)
    @classmethod
    def _usable(cls, delimiter: object) -> object:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line end cannot be the delimiter")
        if delimiter in ("\\t", "tab"):
            return "\t"
        if isinstance(delimiter, str) and len(delimiter) != 1 and delimiter != WHITESPACE:
            raise ValueError("the delimiter must be one character, `tab` or `whitespace`")
        return delimiter

    def missing_values(self, field: pa.Field) -> tuple[str, ...]:
        if self.types.get(field.name) == "string":
            return ()
        if self.missing is not None:
            return ("", *self.missing)
        return words.MISSING_TEXT if field.type == pa.string() else words.MISSING

    @property
    def missing_in_numbers(self) -> tuple[str, ...]:
        return self.missing_values(pa.field("", pa.null()))
