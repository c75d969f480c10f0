"""The rows around a delimited file's data: a preamble, the header, further header rows, and a footer."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile

import pyarrow as pa

from etl.sources.csv.cells import Cells, Row
from etl.sources.csv.infer import MISSING, TypeCandidates

_COMMENTS = ("#", "sep=")
_MOST_PREAMBLE_ROWS, _MOST_HEADER_ROWS, _MOST_FOOTER_ROWS = 100, 5, 30
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+"
# Looser than the parsers of types, and quick for a single cell: `$3.17` and `<5` are as unlike a heading as `3` is.
_NUMBER_OR_DATE = re.compile(rf"(?=\D*\d)(?:[\d\W]++|(?<=\d)[etz]|[ap]m|utc|{_MONTH})++", re.I)
_UNIT = re.compile(
    r"\[.+\]|\(.+\)|[%$€£¥]|°.?|\w{1,4}/\w{1,4}|[kcmµn]?[mgsl][23²³]?|[kMGh]?(?:W|Wh|Hz|Pa|V|J|B)|USD|EUR|GBP|lbs?|ft"
    r"|mph|ppm|deg ?[CF]?|min|sec|(?:second|minute|hour|day|year|unit)s|percent"
)
_TOTAL = re.compile(r"\W*(.* )?((sub)?total[es]?|(gesamt)?summe|gesamt|totaal|sum)( (for|of) .*)?\W*", re.I)
_NOTE = re.compile(r"[*©†]|# |(data )?(sources?|(foot)?notes?) ?:|(generated|exported|copyright) ", re.I)


def table_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells in a row."""
    table = [row for row in rows if not _has_key(row)] or rows
    return Counter(len(row.cells or ()) for row in reversed(table)).most_common(1)[0][0]


def preamble_length(rows: Sequence[Row], mentioned: Collection[str]) -> int:
    """How many rows precede the table: titles, comments, and pairs such as `Period:,Jan 2024`."""
    width = table_width(rows)
    titles = next((n for n, row in enumerate(rows) if not _is_title(row, width)), 0)
    used = max(_filled_width(row) for row in rows if len(row.cells or ()) == width)

    def spans_table(row: Row) -> bool:
        return _filled_width(row) == used and not _has_key(row) and not _is_title(row, width)

    start = next((n for n, row in enumerate(rows[:_MOST_PREAMBLE_ROWS]) if spans_table(row)), titles)
    if start <= titles or width == 1:
        return titles
    above = [row for row in rows[titles:start] if not _is_title(row, width)]
    return start if _is_preamble(above, rows[start - 1], rows[start:], mentioned) else titles


def _is_preamble(above: Sequence[Row], previous: Row, table: Sequence[Row], mentioned: Collection[str]) -> bool:
    """Rows that do not span the table may also be a header with an unnamed column, and sparse data."""
    first, body = table[0], table[1:]
    keys = all(map(_has_key, above)) and not any(map(_has_key, table[: len(table) // 2 + 1]))
    if keys and all(_filled_width(row) < _filled_width(first) for row in above):
        return True
    if not _has_distinct_names(first):
        return False
    named = names_column(first, mentioned)
    if named != any(names_column(row, mentioned) for row in above):
        return named
    if _first(first) and 0 in heading_rows(table, MISSING):
        return True
    after_blank_line = _has_blank_line([previous, first]) and not _has_blank_line(table[:2])
    dated = any(map(_has_number, above)) and (keys or not any(map(_has_number, table)))
    return (after_blank_line or dated) and not is_data(first, body)


def headerless_preamble_length(rows: Sequence[Row], most: int) -> int:
    """Without a header, what looks like a title may be a record with empty cells. Only its first cell can tell."""
    below = _candidates([row.cells[0] for row in rows[most:] if row.cells])

    def is_title(row: Row) -> bool:
        return _has_other_type(_first(row), below) or row.line.text.startswith(_COMMENTS) or _has_key(row)

    return len(list(takewhile(is_title, rows[:most])))


def names_column(row: Row, mentioned: Collection[str]) -> bool:
    """Whether a row holds a word of the spec."""
    return any(cell and cell[0].isalpha() and cell.casefold() in mentioned for cell in row.cells or ())


def is_data(first: Row, body: Sequence[Row]) -> bool:
    """Whether the first row has a number or a date wherever the rows below have, or else has text that recurs there."""
    cells, fitting = first.cells or [], []
    below = _other_rows(first, body) or [row.cells for row in body if row.cells == cells]
    for index, cell in enumerate(cells):
        column = _candidates([row[index] for row in below])
        if column.is_typed and cell:
            if _has_other_type(cell, column):
                return False
            fitting.append(cell)
    # Columns are often named by years, or by their own numbers.
    counts = [int(cell) for cell in fitting if cell.isascii() and cell.isdigit()]
    if len(counts) == len(fitting) > 2 and all(after == before + 1 for before, after in pairwise(counts)):
        return False
    return bool(fitting) or _some_cells_recur(first, body) or _row_recurs(first, body)


def all_cells_recur(first: Row, body: Sequence[Row]) -> bool:
    """Whether each of several cells comes repeatedly in its column, in rows that are no copies of the first."""
    cells, below = first.cells or [], _other_rows(first, body)
    return len(cells) > 1 and all(sum(row[n] == cell for row in below) > 1 for n, cell in enumerate(cells))


def _some_cells_recur(first: Row, body: Sequence[Row]) -> bool:
    below, for_data, for_header = _other_rows(first, body), 0.0, 0
    for index, cell in enumerate(first.cells or ()):
        counts = Counter(row[index] for row in below if row[index])
        if counts[cell]:
            # A column of words may hold its own name once, as a list of fields holds `name`.
            for_data += 1 if counts[cell] > 1 or 2 * len(counts) <= counts.total() else 0.5
        elif cell and counts and min(counts.values()) > 1:
            for_header += 1
    return for_data >= max(1, for_header)


def _row_recurs(first: Row, body: Sequence[Row]) -> bool:
    """Whether the row repeats about as often as others do. The header of concatenated files is rarer than that."""
    counts = Counter(tuple(row.cells or ()) for row in body)
    copies = counts.pop(tuple(first.cells or ()), 0)
    usual = counts.total() / max(1, len(counts))
    return usual >= 2 and copies >= max(2, usual / 2)


def heading_rows(rows: Sequence[Row], missing: Collection[str]) -> dict[int, list[int]]:
    """Find leading rows that hold names or units above numbers or dates. Gives the column indexes by row index."""
    leading = list(takewhile(lambda row: not _has_number(row), rows[: _MOST_HEADER_ROWS + 1]))
    if not 0 < len(leading) <= _MOST_HEADER_ROWS:
        return {}
    repeated = [row.cells for row in leading]
    below = [row.cells for row in rows[len(leading) :] if row.cells and row.cells not in repeated]
    found: dict[int, list[int]] = {}
    for number, row in enumerate(leading):
        words, others = {}, 0
        for index, cell in enumerate(row.cells or ()):
            if cell and cell not in missing:
                column = [text for cells in below for text in cells[index : index + 1] if text and text not in missing]
                if cell not in column and sum(map(_is_number, column)) >= max(2, 0.9 * len(column)):
                    words[index] = cell
                else:
                    others += 1
        # One word, such as `absent`, in a row that is otherwise like the rest, is data.
        alone = bool(words) and not others and len(row.cells or ()) > 1
        if alone or (words and found) or len({*words.values()}) > 1 or any(map(_UNIT.fullmatch, words.values())):
            found[number] = list(words)
        elif number - 1 in found and not _first(leading[0]) and _filled_width(row) == 1:
            found[number] = [0]  # pandas writes the name of the index in a row of its own
    return found


def continues_header(header: Row, body: Sequence[Row]) -> bool:
    """Whether the next row tells apart columns of one name, as `,2023,2024` does below `city,sales,sales`."""
    if len(body) < 3 or _has_distinct_names(header) or not all(map(_first, body[1:])):
        return False
    pairs = list(zip(header.cells or (), body[0].cells or (), strict=False))[1 : _filled_width(body[0])]
    return not _first(body[0]) and all(cell for _, cell in pairs) and len(set(pairs)) == len(pairs) > 1


def footer_length(rows: Sequence[Row], whole: bool) -> int:
    """How many of a file's last rows are totals or notes. `whole` says that `rows` are all the rows of the file."""
    count = len(
        list(takewhile(lambda row: _filled_width(row) <= 1 or _has_key(row) or _total_label(row), reversed(rows)))
    )
    if count > _MOST_FOOTER_ROWS:
        return 0
    body = rows[: len(rows) - count]
    if len(body) > 2 and _is_total(body[-1], body[:-1], whole):
        return count + 1
    first_column = _candidates([_first(row) for row in body])
    regular = bool(body) and all(_filled_width(row) > 1 and not _has_key(row) for row in body)
    for number, row in enumerate(rows[len(body) :], len(body)):
        if _total_label(row):
            starts = _is_total(row, body, whole)
        elif first_column.is_typed:
            starts = _has_other_type(_first(row), first_column) and (" " in _first(row) or _has_key(row))
        else:
            set_apart = _has_blank_line(rows[number - 1 : number + 1]) and not _has_blank_line(body)
            starts = regular and (set_apart or _has_key(row) or bool(_NOTE.match(_first(row))))
        if starts:
            return len(rows) - number
    return 0


def looks_like_total(row: Row) -> bool:
    """Whether a row has a label of totals, or only numbers after an empty first cell."""
    return bool(_total_label(row)) or (not _first(row) and all(_is_number(cell) for cell in row.cells or () if cell))


def _is_total(row: Row, body: Sequence[Row], whole: bool) -> bool:
    """A label is not enough, since Total is also a brand: the row must have gaps where `body` has none, or add up."""
    if not looks_like_total(row):
        return False
    above = [other.cells for other in body if other.cells and not _total_label(other)]
    columns = [(cell, [cells[index] for cells in above if cells[index:]]) for index, cell in enumerate(row.cells or ())]
    gaps = sum(not cell and all(column) for cell, column in columns)
    adds_up = any(cell and _is_sum(cell, column, whole) for cell, column in columns)
    if not (label := _total_label(row)):
        return all(columns[0][1]) and (gaps > 1 or adds_up)
    return bool(gaps) or adds_up or _has_other_type(label, _candidates(dict(columns)[label]))


def _is_sum(cell: str, column: Cells, whole: bool) -> bool:
    """Unless `whole`, `column` is only the end of the column, and any number that could be its sum counts."""
    for decimal_mark in ".,":
        with suppress(ValueError):
            total, *values = (
                float(re.sub(rf"[^-\d{decimal_mark}]", "", text).replace(",", "."))
                for text in (cell, *column)
                if text and _is_number(text)
            )
            if not _is_number(cell) or (column and (len(values) < 2 or not any(values))):
                return False
            if math.isclose(total, sum(values), abs_tol=0.01) or (not whole and total > sum(values)):
                return True
    return False


def _total_label(row: Row) -> str | None:
    return next((cell for cell in row.cells or () if cell and len(cell) < 80 and _TOTAL.fullmatch(cell)), None)


def _is_title(row: Row, width: int) -> bool:
    """Whether a row is a comment, or has one cell where the table has several."""
    cells = row.cells or [""]
    comment = len(cells) != width and row.line.text.startswith(_COMMENTS)
    return width > 1 and (comment or 2 * len(cells) < width or _filled_width(row) == 1)


def _has_key(row: Row) -> bool:
    """Whether a row is a pair such as `Period:,Jan 2024`, and not a header such as `Name:,Age:`."""
    return _first(row).endswith(":") and not any(cell and cell.endswith(":") for cell in (row.cells or [])[1:2])


def _has_distinct_names(row: Row) -> bool:
    names = (row.cells or [])[1 : _filled_width(row)]
    return all(names) and len(set(names)) == len(names)


def _has_blank_line(rows: Sequence[Row]) -> bool:
    """Whether there is a blank line between any of these rows."""
    return any(after.line.position > row.line.position + row.line_count for row, after in pairwise(rows))


def _has_number(row: Row) -> bool:
    return any(cell and _is_number(cell) for cell in row.cells or ())


def _is_number(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _first(row: Row) -> str:
    return (row.cells and row.cells[0]) or ""


def _filled_width(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    cells = row.cells or []
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _other_rows(first: Row, body: Sequence[Row]) -> list[Cells]:
    """The rows that are wide enough to compare with the first, less its copies."""
    cells = first.cells or []
    return [row.cells for row in body if row.cells and len(row.cells) >= len(cells) and row.cells != cells]


def _candidates(cells: Cells) -> TypeCandidates:
    return TypeCandidates().updated(pa.array(cells, pa.string()))


def _has_other_type(cell: str, column: TypeCandidates) -> bool:
    return column.is_typed and not column.merge(_candidates([cell or None])).fits
