"""Delimited text as columns of cells, a block at a time.

Arrow's parser takes a block in which every line is one regular row. Any other goes through `cells.rows_of`, since
Arrow would take stray quotes in silence, and cannot say which line a row is on.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from etl.parsing.words import nulled
from etl.sources.base import BadRecord
from etl.sources.csv.cells import Row, rows_of
from etl.sources.csv.dialect import Dialect
from etl.sources.csv.header import is_total
from etl.sources.lines.decoded import Line, as_utf8, bad_line, decoded_line, undecodable
from etl.sources.lines.file import TextFile
from etl.storage.arrays import offsets_of, to_numpy

_BYTES_A_COLUMN, _SMALLEST_BLOCK, _LARGEST_BLOCK = 32 << 10, 512 << 10, 4 << 20
MALFORMED = "malformed row"
_SPACE = r"\pZ\x09-\x0d\x1c-\x1f\x85"


class Block(NamedTuple):
    columns: list[pa.Array]
    """Without the spaces around unquoted cells. An empty cell is null unless it was quoted."""
    lines: np.ndarray
    """Where each row begins."""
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


class Span(NamedTuple):
    """The rows that begin from `start` on and before `stop`. `line` is the number of the first line."""

    start: int
    stop: int
    line: int


def blocks_of(text: TextFile, dialect: Dialect, span: Span, places: Sequence[int], most_bytes: int) -> Iterator[Block]:
    """The columns at these `places`. Lines are numbered from the span's."""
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
        block = _regular(data, dialect, places, feed.offset, line) if all_data else None
        block = block or _by_line(feed, len(data), dialect, places, line)
        feed.advance(block.end - feed.offset)
        line = block.end_line
        yield block


class Feed:
    """A file's text from an offset on, which can be looked into before it is taken."""

    def __init__(self, text: TextFile, start: int, stop: int, block_bytes: int) -> None:
        self.offset = max(start, text.mark_bytes) if text.can_be_cut else 0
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
        return bytes(self._held[skip : end + 1]) if size > 0 else b""

    def advance(self, size: int) -> None:
        del self._held[:size]
        self.offset += size


def _regular(raw: bytes, dialect: Dialect, places: Sequence[int], offset: int, line: int) -> Block | None:
    data, mark = as_utf8(raw, dialect.encoding), re.escape(dialect.delimiter)
    if data is None or not dialect.delimiter.isascii() or codecs.BOM_UTF8 in data:
        return None
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    bounds = np.concatenate([[0], ends, [len(data)] * (not data.endswith(b"\n"))]).astype(np.int32)
    lines = pa.StringArray.from_buffers(len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(data))
    numbers, end_line = np.arange(line, line + len(lines)), line + len(lines)
    quoted = dialect.quoted and b'"' in data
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
    if not len(lines) or (len(names) > 1 and pc.match_substring_regex(lines, header).true_count):
        return None
    body = lines.buffers()[2].slice(0, int(offsets_of(lines)[-1]))
    syntax = pa.csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char='"' if quoted else False,
        escape_char="\\" if quoted and dialect.escape == "\\" else False,
        ignore_empty_lines=False,
    )
    for extra in (0, 1):  # with a delimiter at the end of each line
        columns = _parsed(body, syntax, len(names) + extra, [*places, *[len(names)] * extra], numbers)
        if columns is not None and (not extra or columns.pop().null_count == len(lines)):
            if not data.isascii() or any(blank in data for blank in _blanks(dialect.delimiter)):
                columns = [_trimmed(column) for column in columns]
            return Block(columns, numbers, [], offset + len(raw), end_line, raw)
    return None


def _parsed(
    body: pa.Buffer, syntax: pa.csv.ParseOptions, width: int, places: Sequence[int], lines: np.ndarray
) -> list[pa.Array] | None:
    wanted = [str(place) for place in dict.fromkeys(places or [0])]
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
    return [table[str(place)].combine_chunks() for place in places] if len(table) == len(lines) else None


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(char):x}}}" for char in text)


def _blanks(delimiter: str) -> list[bytes]:
    return [char.encode() for char in " \t\x0b\x0c\x1c\x1d\x1e\x1f" if char != delimiter]


def _trimmed(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(cells)
    return nulled(trimmed, pc.and_(pc.equal(trimmed, ""), pc.not_equal(cells, "")).fill_null(False))


def _by_line(feed: Feed, size: int, dialect: Dialect, places: Sequence[int], first: int) -> Block:
    """The rows that begin in the next `size` bytes. The last may go on beyond them."""
    ends = [0]

    def lines() -> Iterator[Line]:
        while data := feed.lines(ends[-1], max(size - ends[-1], 1)):
            for text in data.removesuffix(b"\n").split(b"\n"):
                ends.append(ends[-1] + len(text) + 1)
                yield decoded_line(text, dialect.encoding, ends[-2], first + len(ends) - 2)
            ends[-1] -= not data.endswith(b"\n")

    names, width = list(dialect.names), len(dialect.names)
    good, bad, bare, taken = [], [], False, 0
    for row in rows_of(lines(), dialect.delimiter, dialect.quoted, width, dialect.escape):
        line, cells, count = row
        if line.offset >= size:
            break
        taken, offset = line.position - first + count, feed.offset + line.offset
        if offset in dialect.skipped_offsets:
            continue
        bare = bare or _has_bare_quotes(row, dialect)
        if not line.sound:
            bad.append(undecodable(line, dialect.encoding))
        elif cells is None:
            bad.append(bad_line(line, MALFORMED, "a quote is stray or not closed"))
        elif len(cells) < width or any(cells[width:]):
            bad.append(bad_line(line, MALFORMED, f"{len(cells)} cells for {width} columns"))
        elif width > 1 and cells[:width] == names:
            bad.append(bad_line(line, "repeated header"))
        elif dialect.footer_offset is not None and offset >= dialect.footer_offset:
            bad.append(bad_line(line, "row of totals" if is_total(row) else "note below the table"))
        else:
            good.append((line, cells))
    taken = max(taken, int(np.searchsorted(ends, size)))
    columns = [pa.array([cells[place] for _, cells in good], pa.string()) for place in places]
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
