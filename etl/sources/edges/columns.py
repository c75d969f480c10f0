"""How an edge list is laid out: its delimiter, its header, and which columns hold the ends and the weight."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from etl.errors import InputError, listed, suggest
from etl.options import OptionError, Options
from etl.sources.base import BadRecord
from etl.sources.csv.cells import WHITESPACE, CommentMarks, Row, Syntax, rows_of
from etl.sources.csv.dialect import Dialect
from etl.sources.lines.decoded import Line, decoded_lines, undecodable
from etl.sources.lines.file import TextFile

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_DELIMITER_NAMES = {WHITESPACE: "spaces", "\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}

_SUFFIX = r"[ _.-]?(n|node|vertex)?[ _.-]?(id|name)?"
_SOURCE = re.compile(rf":?(source|src|from|head|start|origin){_SUFFIX}", re.I)
_TARGET = re.compile(rf":?(target|tgt|dst|dest|destination|to|tail|end){_SUFFIX}", re.I)
_WEIGHT = re.compile(r"(edge[ _.-]?)?weights?|wt?", re.I)
_KIND = re.compile(
    r"(user|customer|member|author|actor|person|follower|followee|friend|parent|child|citing|cited|sender|receiver|"
    rf"recipient|item|product|movie|book|song|artist|paper|page|tag|group|gene|drug|disease){_SUFFIX}",
    re.I,
)
_NUMBERED_PAIR = re.compile(r"([a-z_ ]{2,})(?:1\0\1(?:2)|[ _]a\0\1[ _]b)", re.I)
_QUOTED = r'"(?:[^"]|"")*"'
_SAMPLE_LINES, _HEADER_LINES, _SAMPLE_BYTES = 1000, 10, 1 << 20
# Seconds since 1970, from 1973 on.
_TIMESTAMP = re.compile(r"\d{9,}")


class EdgeColumns(Options):
    delimiter: Literal["whitespace", "\t", ",", ";", "|"] | None = None
    """What separates the fields of a text file. Detected unless given."""
    header: bool | None = None
    """Whether a text file's first line names its columns. Detected unless given."""
    columns: tuple[str, ...] | None = Field(None, min_length=2)
    """Names for the columns of a text file. Without them or a header, the columns are called 1, 2, 3 and so on."""
    comments: CommentMarks = "#%"
    """The punctuation marks that start a comment line."""
    source_column: str | None = None
    """Where an edge starts. By default a column with a name such as `source` or `from`, or else the first."""
    target_column: str | None = None
    """Where an edge ends."""
    weight_column: str | None = None
    """An edge's weight. By default a column named `weight`, or the third of three without names."""

    @model_validator(mode="after")
    def _distinct_columns(self) -> Self:
        if (self.source_column is None) != (self.target_column is None):
            given = "source_column" if self.target_column is None else "target_column"
            raise OptionError(given, "give both `source_column` and `target_column`, or neither.")
        chosen = [name for name in (self.source_column, self.target_column, self.weight_column) if name is not None]
        if len(set(chosen)) < len(chosen):
            raise OptionError("source_column", "the source, the target and the weight need a column each.")
        return self


@dataclass(frozen=True, kw_only=True)
class EdgeDialect(Dialect):
    """Delimited text in which a row needs only its two nodes."""

    ends: tuple[int, int]

    def rejection(self, row: Row, offset: int) -> BadRecord | None:
        if row.cells is None:
            return bad_edge(row.line, "unpaired quote")
        if any(row.cells[len(self.names) :]):
            record = bad_edge(row.line, "too many fields")
            return record._replace(detail=f"{record.detail} has {len(_fields(row))}, not {len(self.names)}")
        if not any(row.cells[max(self.ends) :]):
            return bad_edge(row.line, "missing node")
        if not row.line.valid and any("\ufffd" in (row.cells[end] or "") for end in self.ends):
            return undecodable(row.line, self.encoding)
        return None


def bad_edge(line: Line, reason: str) -> BadRecord:
    return BadRecord(line.position, reason, f"{line.text.strip()!r:.120}")


class Layout(NamedTuple):
    """A file's column names, and the indexes of the columns that make an edge."""

    names: tuple[str, ...]
    source: int
    target: int
    weight: int | None
    dialect: EdgeDialect | None = None
    """None for Parquet."""
    attributes: bool = False
    """The weight column holds a dictionary, as NetworkX writes it."""
    has_header: bool = False
    warning: str = ""

    @property
    def indexes(self) -> list[int]:
        return [index for index in (self.source, self.target, self.weight) if index is not None]

    def __str__(self) -> str:
        def column(number: int) -> str:
            return f"column {name}" if (name := self.names[number]).isdigit() else f"`{name}`"

        form = "Parquet"
        if self.dialect:
            header = f"a header on line {self.dialect.header_end}" if self.has_header else "no header"
            form = f"fields between {_DELIMITER_NAMES[self.dialect.delimiter]} with {header}"
        weights = "without weights" if self.weight is None else f"weighted by {column(self.weight)}"
        return f"read as {form}: edges from {column(self.source)} to {column(self.target)}, {weights}.{self.warning}"


def named_layout(place: str, names: Sequence[str], options: EdgeColumns, weighted: bool | None) -> Layout:
    """Choose the ends and the weight among named columns."""
    weight = _index_of(place, names, options.weight_column)
    if weight is None and weighted is not False:
        weight = _matching(_WEIGHT, names)
    source, target = (_index_of(place, names, name) for name in (options.source_column, options.target_column))
    if source is None:
        source, target = _matching(_SOURCE, names), _matching(_TARGET, names)
    # pandas writes its index as a column without a name, or with one of its own making.
    others = [i for i, name in enumerate(names) if i != weight and name and not name.startswith("__index_level_")]
    if source is None or target is None:
        if not (len(others) == 2 or (len(others) > 2 and weighted is not None and weight is None)):
            raise InputError(
                f"{place}: it is not clear which of {listed(names)} are an edge's ends. "
                "Set `source_column` and `target_column`, and `weight_column` if there are weights."
            )
        source, target = others[:2]
    if weight in (source, target):
        weight = None
    if weight is None and (weighted or options.weight_column):
        spare = [i for i in others if i not in (source, target)]
        if len(spare) != 1 or options.weight_column:
            raise InputError(f"{place}: no column of {listed(names)} is clearly the weight. Set `weight_column`.")
        weight = spare[0]
    return Layout(tuple(names), source, target, weight)


def text_layout(text: TextFile, encoding: str, options: EdgeColumns, weighted: bool | None) -> Layout | None:
    """Detect the layout from a file's first lines. None if the file holds only comments."""
    place, (lines, skipped) = str(text.file), _sample(text, encoding, options.comments)
    # A Matrix Market file gives the matrix's size before its entries, and Excel may name its delimiter.
    header_end = lines.pop(0).position if lines and re.match(r"%%MatrixMarket|sep=.[\r\n]", text.head) else 0
    if not lines:
        return None
    delimiter = options.delimiter or _delimiter(lines, options.comments)
    spaces_too = delimiter == "\t" and not any(" " in line.text.strip() for line in lines if "\t" in line.text)
    syntax = Syntax(delimiter, comments=options.comments, loose=True, spaces_too=spaces_too)
    sample = list(rows_of(lines, syntax))
    rows = [_fields(row) for row in sample]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        raise InputError(
            f"{place}, line {lines[0].position}: an edge needs two nodes, but {lines[0].text!r:.80} is one field. "
            "Set `delimiter` if the fields are separated otherwise."
        )
    width = widths.most_common(1)[0][0]
    header = _header(rows, width, options)
    if header is not None:
        header_end, names, rows = sample[header].line.position, rows[header], rows[header + 1 :]
    if options.columns or header is not None:
        layout = named_layout(place, options.columns or names, options, weighted)
    else:
        layout = _unnamed_layout(place, rows, width, options, weighted)
    ends = (layout.source, layout.target)
    nodes = {row[end] for row in rows for end in ends if end < len(row)}
    _check_comments(place, skipped, replace(syntax, comments=""), nodes)
    weights = [row[layout.weight] for row in rows if layout.weight is not None and layout.weight < len(row)]
    return layout._replace(
        dialect=EdgeDialect(**vars(syntax), encoding=encoding, names=layout.names, header_end=header_end, ends=ends),
        attributes=any(weight.startswith("{") for weight in weights),
        has_header=header is not None,
        warning=_float_ids_warning(nodes),
    )


def _sample(text: TextFile, encoding: str, comments: str) -> tuple[list[Line], list[Line]]:
    """The first lines that are neither blank nor comments, and the comments among them."""
    lines: list[Line] = []
    skipped: list[Line] = []
    for line in decoded_lines(text, encoding):
        if "\0" in line.text:
            raise InputError(f"{text.file}: the file is neither text nor Parquet. UTF-16 text needs a byte order mark.")
        if line.offset > _SAMPLE_BYTES and not lines:
            raise InputError(f"{text.file}: the first MiB holds only comments. Is `comments` right for this file?")
        if line.offset > _SAMPLE_BYTES or len(lines) == _SAMPLE_LINES:
            break
        if line.text.strip():
            (skipped if line.text.lstrip()[0] in comments else lines).append(line._replace(text=line.text.strip(" \r")))
    return lines, skipped


def _check_comments(place: str, skipped: list[Line], syntax: Syntax, nodes: set[str]) -> None:
    """Refuse to skip a line that starts with the name of a node, such as a hashtag."""
    for row in rows_of(skipped, syntax):
        if len(fields := _fields(row)) > 1 and len(fields[0]) > 1 and fields[0] in nodes:
            raise InputError(
                f"{place}, line {row.line.position}: the line looks like a comment, but it starts with the node "
                f'`{fields[0]}`. If the file has no comments, set `comments: ""`.'
            )


def _unnamed_layout(
    place: str, rows: list[list[str]], width: int, options: EdgeColumns, weighted: bool | None
) -> Layout:
    if weighted or options.weight_column:
        width = max(width, 3)
    names = tuple(str(number) for number in range(1, width + 1))
    if options.source_column is not None:
        return named_layout(place, names, options, weighted)
    if options.weight_column is not None:
        weight = _index_of(place, names, options.weight_column)
        source, target, *_ = (i for i in range(width) if i != weight)
        return Layout(names, source, target, weight)
    if weighted is None and width > 2:
        thirds = [row[2] for row in rows if len(row) == width]
        numeric = any(re.fullmatch(rf"{NUMBER}|\{{.*", text) for text in thirds)
        if width > 3 or not numeric or all(_TIMESTAMP.fullmatch(text) for text in thirds):
            raise InputError(
                f"{place}: the lines have {width} fields, and it is not clear whether the third, such as "
                f"{thirds[0]!r:.40}, is a weight. Set `weighted: true` or `weighted: false` under `walks`, or choose "
                "columns by number with `source_column`, `target_column` and `weight_column`."
            )
        weighted = True
    return Layout(names, 0, 1, 2 if weighted else None)


def _delimiter(lines: list[Line], comments: str) -> str:
    """The first of tab, semicolon and comma that half the lines have. Unlike a table's, the rows need not be even."""
    texts = [line.text for line in lines]
    # Numbers may be aligned with any blanks. Single tabs stay delimiters, so that an empty field is noticed.
    if any("\t" in text and " " in text for text in texts) or 2 * sum("\t\t" in text for text in texts) > len(texts):
        rows = map(_fields, rows_of(lines, Syntax(WHITESPACE, comments=comments, loose=True)))
        if all(len(row) > 1 and all(map(_is_number, row)) for row in rows):
            return WHITESPACE
    bare = [re.sub(rf"{_QUOTED}|\s\{{.*\}}$", "x", text) for text in texts]
    # The comma of `a b 0,5` is in a weight.
    bare = [re.sub(r"^([^\s,]+\s+[^\s,]+\s+\d+),(\d+)$", r"\1.\2", text) for text in bare]
    return next((mark for mark in "\t;," if 2 * sum(mark in text.strip() for text in bare) >= len(bare)), WHITESPACE)


def _fields(row: Row) -> list[str]:
    """A row's cells, less the empty ones at its end."""
    fields = [cell or "" for cell in row.cells or ()]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _header(rows: list[list[str]], width: int, options: EdgeColumns) -> int | None:
    """Which row is the header, if any. Titles may come before it."""
    if options.header is False or (options.header is None and options.columns):
        return None
    for number, row in enumerate(rows[:_HEADER_LINES]):
        given = {options.source_column, options.target_column} <= set(row) and not any(map(_is_number, row))
        known = _matching(_SOURCE, row) is not None and _matching(_TARGET, row) is not None
        known = known or (number == 0 and len(rows) > 1 and len(row) == 2 and all(map(_KIND.fullmatch, row)))
        # `start end` is an edge if those nodes come again.
        if given or (known and set(row).isdisjoint(name for other in rows if other != row for name in other)):
            return number
    number = next(number for number, row in enumerate(rows) if len(row) >= width)
    row, rest = rows[number], [other for other in rows[number + 1 :] if len(other) > 1 and other != rows[number]]
    if options.header:
        return number
    if not rest or number >= _HEADER_LINES or any(map(_is_number, row)):
        return None
    # Words above numbers, a weight by name, or a pair such as `protein1 protein2` above names of another kind.
    if 10 * sum(_is_number(other[0]) and _is_number(other[1]) for other in rest) > 9 * len(rest):
        return number
    only_here = not any("weight" in map(str.lower, other) for other in rest)
    if _matching(_WEIGHT, row[2:]) is not None or ("weight" in map(str.lower, row) and only_here):
        return number
    pair = _NUMBERED_PAIR.fullmatch("\0".join(row[:2]))
    return number if pair and not any(name.startswith(pair[1]) for other in rest for name in other[:2]) else None


def _float_ids_warning(names: set[str]) -> str:
    """A table library writes a column of ids as floats once one is missing."""
    floats = sorted(name for name in names if re.fullmatch(r"\d+\.0", name))
    if floats and any(name.isdigit() for name in names):
        return f" Names are text, so `{floats[0]}` and `{floats[0][:-2]}` are different nodes."
    return ""


def _index_of(place: str, names: Sequence[str], name: str | None) -> int | None:
    if name is not None and name not in names:
        raise InputError(f"{place}: there is no column `{name}`. {suggest(name, names)}")
    return None if name is None else names.index(name)


def _matching(pattern: re.Pattern[str], names: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(names) if pattern.fullmatch(name)), None)


def _is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text) is not None
