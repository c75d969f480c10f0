"""How an edge list is laid out: its delimiter, its header, and which columns hold the ends and the weight."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from etl.errors import InputError, listed, suggest
from etl.options import OptionError, Options

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
DELIMITERS = {"whitespace": "spaces", "\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}

_SUFFIX = r"[ _.-]?(n|node|vertex)?[ _.-]?(id|name)?"
_SOURCE = re.compile(rf":?(source|src|from|head|start|origin){_SUFFIX}", re.I)
_TARGET = re.compile(rf":?(target|tgt|dst|dest|destination|to|tail|end){_SUFFIX}", re.I)
_WEIGHT = re.compile(r"(edge[ _.-]?)?weights?|wt?", re.I)
_NUMBERED_PAIR = re.compile(r"([a-z_ ]{2,})(?:1\0\1(?:2)|[ _]a\0\1[ _]b)", re.I)
_QUOTED = r'"(?:[^"]|"")*"'
_SAMPLE_LINES, _HEADER_LINES = 1000, 10
# Seconds since 1970, from 1973 on.
_TIMESTAMP = re.compile(r"\d{9,}")


class EdgeColumns(Options):
    delimiter: Literal["whitespace", "\t", ",", ";", "|"] | None = None
    """What separates the fields of a text file. Detected unless given."""
    header: bool | None = None
    """Whether a text file's first line names its columns. Detected unless given."""
    columns: tuple[str, ...] | None = Field(None, min_length=2)
    """Names for the columns of a text file. Without them or a header, the columns are called 1, 2, 3 and so on."""
    comments: Annotated[str, Field(pattern=r"^[!-/:-@\[-`{-~]*$")] = "#%"
    """The punctuation marks that start a comment line."""
    source_column: str | None = None
    """Where an edge starts. By default a column with a name such as `source` or `from`, or else the first."""
    target_column: str | None = None
    """Where it ends."""
    weight_column: str | None = None
    """Its weight. By default a column named `weight`, or the third of three without names."""

    @model_validator(mode="after")
    def _distinct_columns(self) -> Self:
        if (self.source_column is None) != (self.target_column is None):
            given = "source_column" if self.target_column is None else "target_column"
            raise OptionError(given, "give both `source_column` and `target_column`, or neither.")
        chosen = [name for name in (self.source_column, self.target_column, self.weight_column) if name is not None]
        if len(set(chosen)) < len(chosen):
            raise OptionError("source_column", "the source, the target and the weight need a column each.")
        return self


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    source: int
    target: int
    weight: int | None
    delimiter: str | None = None
    """None for Parquet."""
    spaces_too: bool = False
    """No name was seen to hold a space, so a line without tabs may be split at its spaces."""
    attributes: bool = False
    """The weight column holds a dictionary, as NetworkX writes it."""
    has_header: bool = False
    skipped_lines: int = 0
    """The header and all above it."""
    warning: str = ""

    def __str__(self) -> str:
        def column(number: int) -> str:
            return f"column {name}" if (name := self.names[number]).isdigit() else f"`{name}`"

        header = f"a header on line {self.skipped_lines}" if self.has_header else "no header"
        form = "Parquet" if self.delimiter is None else f"fields between {DELIMITERS[self.delimiter]} with {header}"
        weights = "without weights" if self.weight is None else f"weighted by {column(self.weight)}"
        return f"read as {form}: edges from {column(self.source)} to {column(self.target)}, {weights}.{self.warning}"


def named_layout(place: str, names: Sequence[str], options: EdgeColumns, weighted: bool | None) -> Layout:
    """For columns with names of their own."""
    weight = _numbered(place, names, options.weight_column)
    if weight is None and weighted is not False:
        weight = _matching(_WEIGHT, names)
    source, target = (_numbered(place, names, name) for name in (options.source_column, options.target_column))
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


def text_layout(place: str, sample: str, options: EdgeColumns, weighted: bool | None) -> Layout | None:
    """From whole lines at the start of a file. None if they hold only comments."""
    if "\0" in sample:
        raise InputError(f"{place}: the file is neither text nor Parquet. UTF-16 text needs a byte order mark.")
    numbered = [(number, line.strip(" \r")) for number, line in enumerate(sample.split("\n"), 1) if line.strip()]
    numbered = [(number, line) for number, line in numbered if line.lstrip()[0] not in options.comments][:_SAMPLE_LINES]
    # A Matrix Market file gives the matrix's size before its entries, and Excel may name its delimiter.
    skipped = numbered.pop(0)[0] if numbered and re.match(r"%%MatrixMarket|sep=.\r?\n", sample) else 0
    if not numbered:
        return None
    delimiter = options.delimiter or _delimiter([line for _, line in numbered], options.comments)
    spaces_too = delimiter == "\t" and not any(" " in line.strip() for _, line in numbered if "\t" in line)
    rows = [
        _fields(line, "whitespace" if spaces_too and "\t" not in line else delimiter, options.comments)
        for _, line in numbered
    ]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        raise InputError(
            f"{place}, line {numbered[0][0]}: an edge needs two nodes, but {numbered[0][1]!r:.80} is one field. "
            "Set `delimiter` if the fields are separated otherwise."
        )
    width = widths.most_common(1)[0][0]
    header = _header(rows, width, options)
    if header is not None:
        skipped, names, rows = numbered[header][0], rows[header], rows[header + 1 :]
    if options.columns or header is not None:
        layout = named_layout(place, options.columns or names, options, weighted)
    else:
        layout = _unnamed_layout(place, rows, width, options, weighted)
    weights = [row[layout.weight] for row in rows if layout.weight is not None and layout.weight < len(row)]
    return replace(
        layout,
        delimiter=delimiter,
        spaces_too=spaces_too,
        attributes=any(text.startswith("{") for text in weights),
        has_header=header is not None,
        skipped_lines=skipped,
        warning=_two_spellings({row[i] for row in rows for i in (layout.source, layout.target) if i < len(row)}),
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
        weight = _numbered(place, names, options.weight_column)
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


def _delimiter(lines: list[str], comments: str) -> str:
    words = [_fields(line, "whitespace", comments) for line in lines]
    # Numbers may be aligned with any blanks. Single tabs stay delimiters, so that an empty field is noticed.
    aligned = any("\t" in line and " " in line for line in lines) or 2 * sum("\t\t" in line for line in lines) > len(
        lines
    )
    if aligned and all(len(row) > 1 and all(map(_is_number, row)) for row in words):
        return "whitespace"
    bare = [re.sub(rf"{_QUOTED}|\s\{{.*\}}$", "x", line) for line in lines]
    # The comma of `a b 0,5` is in a weight.
    bare = [re.sub(r"^([^\s,]+\s+[^\s,]+\s+\d+),(\d+)$", r"\1.\2", line) for line in bare]
    return next((mark for mark in "\t;," if 2 * sum(mark in line.strip() for line in bare) >= len(bare)), "whitespace")


def _fields(line: str, delimiter: str, comments: str) -> list[str]:
    """As the compiled reader splits a line. This one serves the sample, so that planning needs no compiler."""
    if delimiter == "whitespace":
        found = list(re.finditer(rf"{_QUOTED}(?!\S)|[^ \t\r]+", line))
    else:
        mark = re.escape(delimiter)
        found = list(re.finditer(rf"(?:^|(?<={mark}))(?: *{_QUOTED} *(?={mark}|$)|[^{mark}]*)(?={mark}|$)", line))
    fields: list[str] = []
    for match in found:
        text = match[0].strip(" \t\r")
        if len(fields) == 2 and text.startswith("{"):
            return [*fields, line[match.start() :].strip()]
        if len(fields) >= 2 and delimiter == "whitespace" and text[0] in comments:
            break
        fields.append(text[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, text) else text)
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


def _two_spellings(names: set[str]) -> str:
    """A table library writes a column of ids as floats once one is missing."""
    floats = sorted(name for name in names if re.fullmatch(r"\d+\.0", name))
    if floats and any(name.isdigit() for name in names):
        return f" Names are text, so `{floats[0]}` and `{floats[0][:-2]}` are different nodes."
    return ""


def _numbered(place: str, names: Sequence[str], name: str | None) -> int | None:
    if name is not None and name not in names:
        raise InputError(f"{place}: there is no column `{name}`. {suggest(name, names)}")
    return None if name is None else names.index(name)


def _matching(pattern: re.Pattern[str], names: Sequence[str]) -> int | None:
    return next((number for number, name in enumerate(names) if pattern.fullmatch(name)), None)


def _is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text) is not None
