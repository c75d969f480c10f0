"""How a delimited file is laid out, from its first lines: the delimiter, any title, and whether there is a header."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile

import pyarrow as pa

from etl.errors import InputError
from etl.sources.cells import Cells, Row, rows_of
from etl.sources.decoded import Line, decoded_lines
from etl.sources.evidence import Evidence
from etl.sources.lines import TextFile, suffix_of
from etl.sources.schema import MOST_COLUMNS

DELIMITERS = "\t,;|"
_REMARKS = ("#", "sep=")
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 2 << 20


@dataclass(frozen=True)
class Dialect:
    encoding: str
    delimiter: str
    quoted: bool
    names: tuple[str, ...]
    header_end: int
    """The last line of the header or the title, or 0."""
    numbered: bool = False
    """The file has no header, so its columns are named by their numbers."""


@dataclass(frozen=True)
class Given:
    """What the spec says of the layout."""

    delimiter: str | None
    quoted: bool
    columns: tuple[str, ...] | None
    header: bool | None
    mentioned: Collection[str]
    """Words of the spec in lower case. A row that holds one is a header."""


def dialect_of(text: TextFile, encoding: str, given: Given) -> Dialect | None:
    """None if the file is blank."""
    filled = islice((line for line in decoded_lines(text, encoding) if line.text.strip()), _SAMPLE_LINES)
    lines = [line for _, line in takewhile(lambda own: own[0] < 3 or own[1].offset < _SAMPLE_BYTES, enumerate(filled))]
    if lines and max(map(lines[0].text.count, given.delimiter or DELIMITERS)) >= MOST_COLUMNS:
        raise InputError(f"{text.file}, line {lines[0].position}: more than {MOST_COLUMNS:,} columns.")
    delimiter = given.delimiter or _delimiter(text, lines)
    rows = list(rows_of(lines, delimiter, given.quoted))
    if not rows:
        return None
    width = Counter(len(row.cells or ()) for row in reversed(rows)).most_common(1)[0][0]
    if given.columns:
        titles = len(list(takewhile(lambda row: len(row.cells or ()) == 1 < len(given.columns or ()), rows[:-1])))
    else:
        titles = next((n for n, row in enumerate(rows) if not _is_title(row, width)), 0)
    first, body = rows[titles], rows[titles + 1 :]
    if given.header is not None:
        headed = given.header
    elif given.columns:
        headed = [(cell or "").casefold() for cell in first.cells or ()] == [name.casefold() for name in given.columns]
    else:
        headed = not _is_data(first, body, given.mentioned)
    if not headed:
        below = _evidence([row.cells[0] for row in rows[titles:] if row.cells])
        titles = len(list(takewhile(lambda row: _is_no_record(row, below), rows[:titles])))
    end = first.line.position + first.line_count - 1 if headed else rows[titles].line.position - 1
    if given.columns:
        return Dialect(encoding, delimiter, given.quoted, given.columns, end)
    if first.cells is None or len(first.cells) > MOST_COLUMNS:
        finding = "a quote is not closed" if first.cells is None else f"more than {MOST_COLUMNS:,} columns"
        raise InputError(f"{text.file}, line {first.line.position}: {finding} in the header.")
    cells = list(first.cells)
    # A delimiter at the end of every line makes no column.
    while not any(row.cells and any(row.cells[len(cells) - 1 :]) for row in rows[titles:]):
        cells.pop()
    names = tuple((headed and cell and cell.strip()) or f"column_{number}" for number, cell in enumerate(cells, 1))
    return Dialect(encoding, delimiter, given.quoted, names, end, numbered=not headed)


def evenness(lines: Sequence[Line], delimiter: str) -> tuple[float, int]:
    """The share of rows that have the commonest number of cells above one, and that number."""
    scores = [(0.0, 0)]
    for quoted in (True, False):
        widths = Counter(len(row.cells or ()) for row in rows_of(lines, delimiter, quoted))
        scores += [(count / widths.total(), width) for width, count in widths.items() if width > 1]
    return max(scores)


def _delimiter(text: TextFile, lines: Sequence[Line]) -> str:
    scores = {mark: evenness(lines, mark) for mark in DELIMITERS if any(mark in line.text for line in lines)}
    best = max((share for share, _ in scores.values()), default=0)
    # A single column whose values hold a mark here and there has no delimiter.
    if best < 0.5 and not any(mark in lines[0].text for mark in scores):
        return "\t" if suffix_of(text.file) in ("tsv", "tab") else ","
    even = [mark for mark, (share, _) in scores.items() if share == best]
    # Decimal commas can be as even as the real delimiter, but tabs and semicolons are seldom so within cells.
    return next((mark for mark in "\t;" if mark in even), None) or max(even, key=scores.__getitem__)


def _is_title(row: Row, width: int) -> bool:
    """A line above the header: a remark, or one cell where the table has several."""
    cells = row.cells or [""]
    remark = len(cells) != width and row.line.text.startswith(_REMARKS)
    return width > 1 and (remark or 2 * len(cells) < width or (bool(cells[0]) and not any(cells[1:])))


def _is_no_record(row: Row, below: Evidence) -> bool:
    """Without a header, what looks like a title may be a record with empty cells. Only its first cell can tell."""
    misfit = below.is_typed and not below.merge(_evidence((row.cells or [])[:1])).fits
    return misfit or row.line.text.startswith(_REMARKS)


def _evidence(cells: Cells) -> Evidence:
    return Evidence.of(pa.array(cells, pa.string()))


def _is_data(first: Row, body: Sequence[Row], mentioned: Collection[str]) -> bool:
    """Whether the first row has a number or a time wherever the rows below it have."""
    cells = first.cells or []
    if any(cell and cell[0].isalpha() and cell.casefold() in mentioned for cell in cells):
        return False
    below, fitting = [row.cells for row in body if row.cells and len(row.cells) >= len(cells)], []
    for place, cell in enumerate(cells):
        own = _evidence([row[place] for row in below])
        if own.is_typed and cell:
            if not own.merge(_evidence([cell])).fits:
                return False
            fitting.append(cell)
    # Columns are often named by years, or by their own numbers.
    counts = [int(cell) for cell in fitting if cell.isascii() and cell.isdigit()]
    counted = len(counts) == len(fitting) > 2 and all(after == before + 1 for before, after in pairwise(counts))
    return bool(fitting) and not counted
