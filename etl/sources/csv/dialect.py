"""How a delimited file is laid out, from its first lines: the delimiter, the quoting, and where the data begins."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from etl.errors import InputError
from etl.sources.base import BadRecord
from etl.sources.csv import header
from etl.sources.csv.cells import Row, Syntax, rows_of
from etl.sources.csv.options import DelimitedOptions
from etl.sources.lines.decoded import Line, bad_line, decoded_lines, undecodable
from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.schema import MOST_COLUMNS

DELIMITERS = "\t,;|"
MALFORMED = "malformed row"
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2 << 20


@dataclass(frozen=True, kw_only=True)
class Dialect(Syntax):
    encoding: str
    names: tuple[str, ...]
    header_end: int
    """The last line of the header, the preamble, or skipped rows that directly follow them. Otherwise 0."""
    numbered: bool = False
    """The file has no header, so its columns are named by their numbers."""
    skipped_offsets: frozenset[int] = frozenset()
    """Where the lines begin that `skip_rows` names below `header_end`."""
    footer_offset: int | None = None
    """Where the totals or notes below the table begin."""

    def rejection(self, row: Row, offset: int) -> BadRecord | None:
        """Why the row at this offset of the file is not data, or None if it is."""
        line, cells, width = row.line, row.cells, len(self.names)
        if not line.valid:
            return undecodable(line, self.encoding)
        if cells is None:
            return bad_line(line, MALFORMED, "a quote is stray or not closed")
        if len(cells) < width or any(cells[width:]):
            return bad_line(line, MALFORMED, f"{len(cells)} cells for {width} columns")
        if self.untrimmed:
            cells = [cell and cell.strip() for cell in cells]
        if width > 1 and tuple(cells[:width]) == self.names:
            return bad_line(line, "repeated header")
        if self.footer_offset is not None and offset >= self.footer_offset:
            return bad_line(line, "row of totals" if header.looks_like_total(row) else "note below the table")
        return None


def dialect_of(text: TextFile, encoding: str, options: DelimitedOptions, mentioned: Collection[str]) -> Dialect | None:
    """Detect what the options leave open, from the first lines. None if the file is blank.

    `mentioned` has the words of the spec in lower case: a row that holds one is a header.
    """
    leading, listed = _lines_to_skip(options.skip_rows)
    lines: list[Line] = []
    for line in islice(decoded_lines(text, encoding), leading, None):
        if len(lines) == _SAMPLE_LINES or (len(lines) >= 3 and line.offset >= _SAMPLE_BYTES):
            break
        if line.text.strip() and line.text.lstrip(" ")[0] not in options.comments:
            lines.append(line)
    if lines and max(map(lines[0].text.count, options.delimiter or DELIMITERS)) >= MOST_COLUMNS:
        raise InputError(f"{text.file}, line {lines[0].position}: more than {MOST_COLUMNS:,} columns.")
    syntax = Syntax(
        options.delimiter or _delimiter(text, lines), options.quoted is not False, comments=options.comments
    )
    syntax = replace(syntax, escape=options.escape) if options.escape else _with_escape(lines, syntax)
    sample = list(rows_of(lines, syntax))
    if not (rows := [row for row in sample if row.line.position not in listed]):
        return None
    start, headed = _table_start(text, rows, options, mentioned)
    first, body = rows[start], rows[start + 1 :]
    names = options.columns or _names(text, rows[start:], headed)
    if headed:
        _check_header(text, first, body, names, options)
    end = _last_line(first) if headed else first.line.position - 1
    for row in takewhile(lambda row: row.line.position in listed, [row for row in sample if row.line.position > end]):
        end = _last_line(row)
    # Ranges of a file are scanned side by side, where offsets are known and line numbers are not.
    later = {number for number in listed if number > end}
    numbered_lines = zip(range(1, max(later, default=0) + 1), decoded_lines(text, encoding), strict=False)
    skipped = frozenset(line.offset for number, line in numbered_lines if number in later)
    numbered = not (headed or options.columns)
    return Dialect(
        **vars(syntax), encoding=encoding, names=names, header_end=end, numbered=numbered, skipped_offsets=skipped
    )


def _lines_to_skip(skip_rows: int | tuple[int, ...]) -> tuple[int, set[int]]:
    """The count of leading lines, and the numbers of the others."""
    if isinstance(skip_rows, int):
        return skip_rows, set()
    listed = set(skip_rows)
    leading = next(count for count in range(len(listed) + 1) if count + 1 not in listed)
    return leading, {number for number in listed if number > leading}


def _last_line(row: Row) -> int:
    return row.line.position + row.line_count - 1


def _table_start(
    text: TextFile, rows: Sequence[Row], options: DelimitedOptions, mentioned: Collection[str]
) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    start = header.preamble_length(rows, {*mentioned, *map(str.casefold, options.columns or ())})
    first, body = rows[start], rows[start + 1 :]
    if options.header is not None:
        headed = options.header
    elif options.columns:
        headed = [(cell or "").casefold() for cell in first.cells or ()] == [
            name.casefold() for name in options.columns
        ]
    elif not header.names_column(first, mentioned):
        headed = not header.is_data(first, body)
    elif header.all_cells_recur(first, body):
        raise InputError(
            f"{_quote(text, first)} looks like data, since its cells recur below, but the spec or an earlier build "
            "takes one of them for a column's name. Name the `columns` under `source`, or set `header: true`."
        )
    else:
        headed = True
    return start if headed else header.headerless_preamble_length(rows, start), headed


def _names(text: TextFile, rows: Sequence[Row], headed: bool) -> tuple[str, ...]:
    width = header.table_width(rows)
    first = rows[0] if headed else next((row for row in rows if row.cells and len(row.cells) >= width), rows[0])
    if first.cells is None or len(first.cells) > MOST_COLUMNS:
        finding = "a quote is not closed" if first.cells is None else f"more than {MOST_COLUMNS:,} columns"
        raise InputError(f"{text.file}, line {first.line.position}: {finding} in the header.")
    cells = list(first.cells)
    # A delimiter at the end of every line makes no column.
    while not any(row.cells and any(row.cells[len(cells) - 1 :]) for row in rows):
        cells.pop()
    return tuple((headed and cell and cell.strip()) or f"column_{number}" for number, cell in enumerate(cells, 1))


def _check_header(
    text: TextFile, first: Row, body: Sequence[Row], names: Sequence[str], options: DelimitedOptions
) -> None:
    """Raises InputError if the header does not fit the rows, or if more of it follows."""
    width, line = len(names), first.line.position
    if len(body) >= 5 and all(row.cells and (len(row.cells) < width or any(row.cells[width:])) for row in body):
        raise InputError(
            f"{_quote(text, first)} is taken for the header, but there are {width} names for rows of "
            f"{header.table_width(body)} cells. Under `source`, leave out the lines above the header with `skip_rows`, "
            "or name all the `columns` and set `header: true`."
        )
    # The header of concatenated files repeats, and is rejected where it does.
    body = [row for row in body if row.cells != first.cells]
    headings = header.heading_rows(body, options.missing_in_numbers) or (
        {0: [1]} if header.continues_header(first, body) else {}
    )
    # A declared type settles it: the row is rejected for its type, or else the column holds text.
    types = {name.casefold(): kind for name, kind in options.types.items()}
    declared = {index: types.get(name.casefold()) for index, name in enumerate(names)}
    kinds = {number: {declared.get(index) for index in indexes} for number, indexes in headings.items()}
    if doubtful := [body[number] for number, found in kinds.items() if None in found and found <= {None, "string"}]:
        leading, listed = _lines_to_skip(options.skip_rows)
        skip = sorted({*range(1, leading + 1), *listed, *(row.line.position for row in doubtful)})
        raise InputError(
            f"{_quote(text, doubtful[0])} looks like a second row of the header, or like units. Under `source`, "
            f"`skip_rows: {skip}` keeps line {line} as the header, `skip_rows: {doubtful[0].line.position - 1}` takes "
            "this line instead, and `columns` with `header: true` gives other names. If the row is data, give the "
            "`types` of its columns."
        )


def _quote(text: TextFile, row: Row) -> str:
    """The start of a message about a row."""
    return f"{text.file}, line {row.line.position}: `{row.line.text.strip()[:80]}`"


def evenness(lines: Sequence[Line], delimiter: str) -> tuple[float, int]:
    """The share of rows that have the commonest number of cells above one, and that number."""
    scores = [(0.0, 0)]
    for quoted in (True, False):
        widths = _widths(lines, _with_escape(lines, Syntax(delimiter, quoted)))
        scores += [(count / widths.total(), width) for width, count in widths.items() if width > 1]
    return max(scores)


def _widths(lines: Sequence[Line], syntax: Syntax) -> Counter[int]:
    return Counter(len(row.cells or ()) for row in rows_of(lines, syntax))


def _with_escape(lines: Sequence[Line], syntax: Syntax) -> Syntax:
    """A backslash escapes if fewer rows are malformed with it than with doubled quotes. The scan checks all rows."""

    def malformed(candidate: Syntax) -> int:
        widths = _widths(lines, candidate)
        return widths.total() - max((count for width, count in widths.items() if width), default=0)

    possible = syntax.quoted and any('\\"' in line.text for line in lines)
    return min(syntax, replace(syntax, escape="\\"), key=malformed) if possible else syntax


def _delimiter(text: TextFile, lines: Sequence[Line]) -> str:
    scores = {mark: evenness(lines, mark) for mark in DELIMITERS if any(mark in line.text for line in lines)}
    best = max((share for share, _ in scores.values()), default=0)
    # A single column whose values hold a mark here and there has no delimiter.
    if best < 0.5 and not any(mark in lines[0].text for mark in scores):
        return "\t" if suffix_of(text.file) in ("tsv", "tab") else ","
    even = [mark for mark, (share, _) in scores.items() if share == best]
    # Decimal commas can be as even as the real delimiter, but tabs and semicolons are seldom so within cells.
    return next((mark for mark in "\t;" if mark in even), None) or max(even, key=scores.__getitem__)
