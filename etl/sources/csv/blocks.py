"""Delimited text as columns of cells, a block at a time.

Arrow's parser takes a block in which every line is one regular row. Any other goes through `cells.rows_of`, since
Arrow would take stray quotes in silence, and cannot say which line a row is on. In much text, a regular block that has
no quotes goes to compiled loops instead.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from etl.parsing.words import with_nulls
from etl.sources.base import BadRecord
from etl.sources.csv.cells import BLANKS, WHITESPACE, Row, rows_of
from etl.sources.csv.dialect import DELIMITERS, MALFORMED, Dialect
from etl.sources.lines.decoded import Line, as_utf8, decoded_line
from etl.sources.lines.file import TextFile
from etl.storage.arrays import offsets_of, to_numpy

if TYPE_CHECKING:
    from etl.sources.csv.unquoted import UnquotedColumns

_BYTES_A_COLUMN, _SMALLEST_BLOCK, _LARGEST_BLOCK = 96 << 10, 512 << 10, 4 << 20
_SPACE = r"\pZ\x09-\x0d\x1c-\x1f\x85"


class Block(NamedTuple):
    columns: Sequence[pa.Array]
    """Unquoted cells are trimmed, outside the `untrimmed` columns. An empty cell is null unless it was quoted."""
    lines: np.ndarray
    """The number of each row's first line."""
    bad: list[BadRecord]
    end: int
    end_line: int
    """The offset and the number of the line that follows."""
    text: bytes
    """The lines as the file has them."""
    bare_quotes: bool = False
    """Some quote looks like part of the text."""
    backslash_quotes: bool = False
    """Some row is malformed, and some quote follows a backslash."""
    unquoted: "UnquotedColumns | None" = None
    """The same as `columns`, where compiled loops have cut them and so have quicker ways to read them."""


class Span(NamedTuple):
    """The rows that begin from `start` on and before `stop`. `line` is the number of the first line."""

    start: int
    stop: int
    line: int


def blocks_of(
    text: TextFile, dialect: Dialect, span: Span, indexes: Sequence[int], most_bytes: int, *, compiled: bool = False
) -> Iterator[Block]:
    """Read the columns at `indexes`, numbering lines from `span.line`. `compiled` pays where there is much text."""
    size = min(most_bytes, _LARGEST_BLOCK, max(_SMALLEST_BLOCK, _BYTES_A_COLUMN * len(dialect.names)))
    feed, line = Feed(text, span.start, span.stop, size), span.line
    while span.start == 0 and line <= dialect.header_end and (passed := len(feed.lines(0, 1))):
        feed.advance(passed)
        line += 1
    while data := feed.lines(0, min(size, span.stop - feed.offset) if text.can_be_cut else size):
        stop = feed.offset + len(data)
        all_data = stop <= (dialect.footer_offset or stop) and not any(
            feed.offset <= offset < stop for offset in dialect.skipped_offsets
        )
        block = _unquoted(data, dialect, indexes, feed.offset, line) if all_data and compiled else None
        block = block or (_regular(data, dialect, indexes, feed.offset, line) if all_data else None)
        block = block or _by_line(feed, len(data), dialect, indexes, line)
        feed.advance(block.end - feed.offset)
        line = block.end_line
        yield block


class Feed:
    """A file's text from an offset on, which can be peeked at before it is consumed."""

    def __init__(self, text: TextFile, start: int, stop: int, block_bytes: int) -> None:
        self.offset = max(start, text.bom_bytes) if text.can_be_cut else 0
        self._file, self._blocks, self._held = text.file, text.blocks(block_bytes, start, stop), bytearray()

    def lines(self, skip: int, size: int) -> bytes:
        """The whole lines that begin within `size` bytes, after the first `skip`."""
        searched = skip + size - 1
        while size > 0 and (end := self._held.find(b"\n", searched)) < 0:
            searched = max(searched, len(self._held))
            self._file.check_line(searched - skip - size)
            if (more := next(self._blocks, None)) is None:
                return bytes(self._held[skip:])
            self._held += more
        return bytes(memoryview(self._held)[skip : end + 1]) if size > 0 else b""

    def advance(self, size: int) -> None:
        del self._held[:size]
        self.offset += size


def _unquoted(raw: bytes, dialect: Dialect, indexes: Sequence[int], offset: int, line: int) -> Block | None:
    """Cut whole lines with compiled loops. None unless every line is one row, without quotes."""
    from etl.sources.csv.unquoted import UnquotedColumns

    if dialect.loose or dialect.delimiter not in DELIMITERS or len(raw) > 2 * _LARGEST_BLOCK or b'"' in raw:
        return None
    data = as_utf8(raw, dialect.encoding)
    if data is None or any(mark.encode() in data for mark in dialect.comments):
        return None
    if b"\r" in data and b"\r" in (data := data.replace(b"\r\n", b"\n")):
        return None
    if codecs.BOM_UTF8[:1] in data and codecs.BOM_UTF8 in data:
        return None
    columns = UnquotedColumns(data, dialect.delimiter, len(dialect.names), indexes, partial(_trimmed, dialect=dialect))
    # A header that comes again is found by its first name.
    if not columns.rows or columns.holds(0, dialect.names[0]):
        return None
    numbers = np.arange(line, line + columns.rows)
    return Block(columns, numbers, [], offset + len(raw), line + columns.rows, raw, unquoted=columns)


def _regular(raw: bytes, dialect: Dialect, indexes: Sequence[int], offset: int, line: int) -> Block | None:
    """Parse whole lines with Arrow. None unless every line is blank, a comment or one well-formed row."""
    data, mark = as_utf8(raw, dialect.encoding), re.escape(dialect.delimiter)
    if data is None or not dialect.delimiter.isascii() or codecs.BOM_UTF8 in data:
        return None
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    bounds = np.concatenate([[0], ends, [] if data.endswith(b"\n") else [len(data)]]).astype(np.int32)
    lines = pa.StringArray.from_buffers(len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(data))
    numbers, end_line = np.arange(line, line + len(lines)), line + len(lines)
    if any(comment.encode() in data for comment in dialect.comments):
        uncommented = pc.invert(pc.match_substring_regex(lines, f"^{dialect.comment_pattern}"))
        lines, numbers = lines.filter(uncommented), numbers[to_numpy(uncommented)]
    quoted = dialect.quoted and b'"' in data
    if dialect.delimiter == WHITESPACE and quoted:
        uneven = rf"^ |\t|  | \r?\n?$| [{{{re.escape(dialect.comments)}]"
        return (
            None if _any_match(lines, uneven) else _regular(raw, replace(dialect, delimiter=" "), indexes, offset, line)
        )
    if dialect.delimiter == WHITESPACE:
        split = _split_at_whitespace(data, lines, numbers, dialect, indexes)
        return Block(*split, [], offset + len(raw), end_line, raw) if split else None
    if quoted:
        # Arrow drops a backslash wherever it stands, so those that escape nothing are left to `rows_of`.
        special, escaped = ('"', '""') if dialect.escape == '"' else (r'"\\', r'\\["\\]')
        edge = rf"(?:[^{special}{_SPACE}]|{escaped})"
        cell = rf'(?:"(?:{edge}(?:(?:[^{special}\n]|{escaped})*{edge})?)?"|[^{special}{mark}\n]*)'
        if pc.match_substring_regex(lines, rf"^{cell}(?:{mark}{cell})*\r?\n?$").false_count:
            return None
    empty = rf'(?:[{_SPACE}]*|"")' if quoted else f"[{_SPACE}]*"
    filled = pc.invert(pc.match_substring_regex(lines, rf"^{empty}(?:{mark}{empty})*\r?\n?$"))
    if filled.false_count:
        lines, numbers = lines.filter(filled), numbers[to_numpy(filled)]
    # A header that comes again is found by its first name.
    names = dialect.names
    header = rf'^["{_SPACE}]*{_literal(names[0])}["{_SPACE}]*{mark}'
    if not len(lines) or (len(names) > 1 and not dialect.loose and _any_match(lines, header)):
        return None
    body = lines.buffers()[2].slice(0, int(offsets_of(lines)[-1]))
    syntax = pa.csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char='"' if quoted else False,
        escape_char="\\" if quoted and dialect.escape == "\\" else False,
        ignore_empty_lines=False,
    )
    for extra in (0, 1):  # with a delimiter at the end of each line
        if dialect.loose and len(names) + extra > 3 and b"{" in data:
            break  # a brace may take the rest of its line
        columns = _parsed(body, syntax, len(names) + extra, [*indexes, len(names)] if extra else indexes, numbers)
        if columns is not None and (not extra or columns.pop().null_count == len(lines)):
            if not data.isascii() or any(blank in data for blank in _blanks(dialect.delimiter)):
                columns = [_trimmed(column, index, dialect) for column, index in zip(columns, indexes, strict=True)]
            return Block(columns, numbers, [], offset + len(raw), end_line, raw)
    return None


def _split_at_whitespace(
    data: bytes, lines: pa.Array, numbers: np.ndarray, dialect: Dialect, indexes: Sequence[int]
) -> tuple[list[pa.Array], np.ndarray] | None:
    """The columns and line numbers, if every line is blank or a row. Arrow's parser takes no runs of blanks."""
    lines, width = pc.ascii_trim_whitespace(lines), len(dialect.names)
    if not (filled := np.diff(offsets_of(lines)) > 0).all():
        lines, numbers = lines.filter(filled), numbers[filled]
    marked = any(comment.encode() in data for comment in dialect.comments)
    if b"\v" in data or b"\f" in data or (marked and _any_match(lines, rf"\s{dialect.comment_pattern}")):
        return None
    braces = dialect.loose and b"{" in data and _any_match(lines, r"^\S+\s+\S+\s+\{")
    rows = pc.ascii_split_whitespace(lines, max_splits=2 if braces else None)
    if not len(rows) or (np.diff(to_numpy(rows.offsets)) != width).any():
        return None
    if braces and pc.starts_with(pc.list_element(rows, 2), "{").false_count:
        return None
    if not dialect.loose and pc.equal(pc.list_element(rows, 0), dialect.names[0]).true_count:
        return None  # perhaps a repeated header
    return [pc.list_element(rows, index) for index in indexes], numbers


def _any_match(lines: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(lines, pattern).true_count)


def _parsed(
    body: pa.Buffer, syntax: pa.csv.ParseOptions, width: int, indexes: Sequence[int], lines: np.ndarray
) -> list[pa.Array] | None:
    wanted = [str(index) for index in dict.fromkeys(indexes or [0])]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(body),
            pa.csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False, block_size=len(body) + 1),
            syntax,
            pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=wanted,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return [table[str(index)].combine_chunks() for index in indexes] if len(table) == len(lines) else None


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def _blanks(delimiter: str) -> list[bytes]:
    return [char.encode() for char in " \t\x0b\x0c\x1c\x1d\x1e\x1f" if char != delimiter]


def _trimmed(cells: pa.Array, index: int, dialect: Dialect) -> pa.Array:
    trimmed = pc.ascii_trim(cells, BLANKS) if dialect.loose else pc.utf8_trim_whitespace(cells)
    blank = pc.and_(pc.equal(trimmed, ""), pc.not_equal(cells, "")).fill_null(False)
    return with_nulls(cells if index in dialect.untrimmed else trimmed, blank)


def _by_line(feed: Feed, size: int, dialect: Dialect, indexes: Sequence[int], first: int) -> Block:
    """The rows that begin in the next `size` bytes. The last may go on beyond them."""
    ends = [0]

    def lines() -> Iterator[Line]:
        while data := feed.lines(ends[-1], max(size - ends[-1], 1)):
            for text in data.removesuffix(b"\n").split(b"\n"):
                ends.append(ends[-1] + len(text) + 1)
                yield decoded_line(text, dialect.encoding, ends[-2], first + len(ends) - 2)
            ends[-1] -= not data.endswith(b"\n")

    good, bad, bare, taken = [], [], False, 0
    for row in rows_of(lines(), dialect, len(dialect.names)):
        line, cells, count = row
        if line.offset >= size:
            break
        taken, offset = line.position - first + count, feed.offset + line.offset
        if offset in dialect.skipped_offsets:
            continue
        bare = bare or _has_bare_quotes(row, dialect)
        if rejection := dialect.rejection(row, offset):
            bad.append(rejection)
        elif cells:
            good.append((line, cells))
    taken = max(taken, int(np.searchsorted(ends, size)))
    columns = [pa.array([cells[n] if n < len(cells) else None for _, cells in good], pa.string()) for n in indexes]
    positions = np.array([line.position for line, _ in good], np.int64)
    # A quote that fails in this block may do so on a line beyond it.
    backslash = any(row.reason == MALFORMED for row in bad) and b'\\"' in feed.lines(0, ends[-1])
    text = feed.lines(0, ends[taken])
    return Block(columns, positions, bad, feed.offset + ends[taken], first + taken, text, bare, backslash)


def _has_bare_quotes(row: Row, dialect: Dialect) -> bool:
    """A quote that encloses no cell, or one that joins lines of which the first is a whole row by itself."""
    if row.cells is None or row.line_count == 1:
        return row.cells is None
    inside = sum(cell.count(dialect.delimiter) for cell in row.cells if cell)
    return inside >= (row.line_count - 1) * (len(dialect.names) - 1)
