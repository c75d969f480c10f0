"""Scanning delimited files before they are read, so that types hold for every row and no part cuts a quote.

Ranges of a file are scanned side by side, each from its first line. That line may lie within a quoted cell, which
shows when the range before ends elsewhere. The range is then scanned again from there.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

import pyarrow.compute as pc

from etl.parsing import numbers, words
from etl.sources.base import Part, Probing
from etl.sources.csv.blocks import Block, Feed, Span, blocks_of
from etl.sources.csv.cells import rows_of
from etl.sources.csv.dialect import MALFORMED, Dialect
from etl.sources.csv.header import footer_length
from etl.sources.csv.infer import SHORT_INTEGERS, TypeCandidates
from etl.sources.csv.options import DelimitedOptions
from etl.sources.lines.decoded import decoded_line
from etl.sources.lines.file import TextFile
from etl.sources.lines.ranges import ByteRange, is_scanned_here, scan_ranges
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

RANGE_BYTES, _FEWEST_RANGES = 32 << 20, 8
_SAMPLES, _SAMPLE_BYTES = 8, 512 << 10
_TAIL_BYTES, _TAIL_LINES = 64 << 10, 100
_A_NUMBER = "|".join([numbers.pattern(".", lossless=False), numbers.pattern(",", lossless=False)])


@dataclass(frozen=True)
class Scan:
    dialect: Dialect
    parts: list[Part]
    """The `detail` of each part is the number of its first line."""
    columns: list[TypeCandidates]
    non_numbers: dict[int, tuple[int, str]]
    """By column: the line and the text of the first value that is no number, where others are."""
    start: int
    end: int
    lines: int
    bare_quotes: bool
    backslash_quotes: bool
    malformed_rows: int
    bad_rows: int


class _Range(NamedTuple):
    file: SourceFile
    dialect: Dialect
    start: int
    stop: int
    at_row: bool
    """Whether a row is known to begin at `start`."""


def scan_files(
    files: Sequence[tuple[SourceFile, Dialect, bool]], options: DelimitedOptions, probing: Probing
) -> list[Scan]:
    """Scan files, each given with its dialect and whether it can be cut. A file whose rows contradict the quoting of
    its first lines is scanned again: a backslash may escape its quotes, and quotes among tabs or bars may be text."""

    def scan_as(dialects: dict[int, Dialect]) -> dict[int, Scan]:
        ranges = [_ranges(files[n][0], dialect, files[n][2], probing.sampled) for n, dialect in dialects.items()]
        return dict(zip(dialects, _scan_chained(ranges, options.missing_in_numbers, probing), strict=True))

    scans = scan_as({n: dialect for n, (_, dialect, _) in enumerate(files)})
    if options.escape is None:
        doubtful = {n: scan.dialect for n, scan in scans.items() if _doubts_escape(scan)}
        others = scan_as({n: _with_other_escape(dialect) for n, dialect in doubtful.items()})
        scans |= {n: scan for n, scan in others.items() if scan.malformed_rows < scans[n].malformed_rows}
        # Spark doubles backslashes also in those of its part files that happen to escape no quote.
        escaped = {_folder(files[n][0]) for n, scan in scans.items() if scan.dialect.escape == "\\"}
        parts = [n for n, (file, _, _) in enumerate(files) if _folder(file) in escaped and "/part-" in file.uri]
        others = scan_as({n: _with_other_escape(scans[n].dialect) for n in parts if scans[n].dialect.escape == '"'})
        scans |= {n: scan for n, scan in others.items() if scan.malformed_rows <= scans[n].malformed_rows}
    if options.quoted is None:
        bare = {n: scan.dialect for n, scan in scans.items() if scan.bare_quotes and scan.dialect.delimiter in "\t|"}
        others = scan_as({n: replace(dialect, quoted=False, footer_offset=None) for n, dialect in bare.items()})
        scans |= {n: scan for n, scan in others.items() if _good_less_malformed(scan) >= _good_less_malformed(scans[n])}
    return list(scans.values())


def _doubts_escape(scan: Scan) -> bool:
    return scan.dialect.quoted and (scan.backslash_quotes if scan.dialect.escape == '"' else scan.malformed_rows > 0)


def _good_less_malformed(scan: Scan) -> int:
    """Quotes that are text swallow rows if read as quotes, and real ones break rows if read as text."""
    return sum(part.rows or 0 for part in scan.parts) - 2 * scan.malformed_rows


def _with_other_escape(dialect: Dialect) -> Dialect:
    return replace(dialect, escape="\\" if dialect.escape == '"' else '"', footer_offset=None)


def _folder(file: SourceFile) -> str:
    """The folder of the file's table, above any partition folders."""
    return re.sub(r"(/[^/]*=[^/]*)*/[^/]*$", "", file.uri)


def _scan_chained(files: list[list[_Range]], missing: tuple[str, ...], probing: Probing) -> list[Scan]:
    """Scan the ranges of each file until every range begins where the previous one ends."""
    done: dict[_Range, Scan] = {}
    while due := [span for ranges in files for span in ranges if span not in done]:
        # Ranges are batched by size, and opening a file costs about as much as scanning 64 KiB.
        sizes = [ByteRange(span.file, span.start, max(span.stop, span.start + (64 << 10))) for span in due]
        compiled = not is_scanned_here(sizes)
        scan = partial(_scan, missing, probing.part_bytes, probing.storage_options, probing.sampled, compiled)
        scans = [(size, partial(scan, span)) for size, span in zip(sizes, due, strict=True)]
        done.update(zip(due, scan_ranges("find types", scans, probing), strict=True))
        for ranges in () if probing.sampled else files:
            ranges[1:] = [
                span if done[span].start == done[before].end else span._replace(start=done[before].end, at_row=True)
                for before, span in pairwise(ranges)
            ]
    return [reduce(_joined, (done[span] for span in ranges)) for ranges in files]


def _ranges(file: SourceFile, dialect: Dialect, can_be_cut: bool, sampled: bool) -> list[_Range]:
    size = file.size_bytes
    # A range's first block is the costly one, so in a large file they are up to four times as long.
    range_bytes = min(max(-(-size // _FEWEST_RANGES), RANGE_BYTES), 4 * RANGE_BYTES)
    count = min(-(-size // _SAMPLE_BYTES), _SAMPLES) if sampled else -(-size // range_bytes)
    cuts = [size * n // count for n in range(count + 1)] if can_be_cut else [0, size]
    most = _SAMPLE_BYTES if sampled else size
    return [_Range(file, dialect, start, min(stop, start + most), start == 0) for start, stop in pairwise(cuts)]


def _scan(
    missing: tuple[str, ...], part_bytes: int, options: Options, sampled: bool, compiled: bool, span: _Range, *_: object
) -> Scan:
    text, start = TextFile(span.file, options), span.start
    if not span.at_row:
        start += len(Feed(text, start - 1, start, 64 << 10).lines(0, 1)) - 1
    columns, non_numbers = [TypeCandidates()] * len(span.dialect.names), dict[int, tuple[int, str]]()
    parts: list[Part] = []
    end, line, bare, backslash, malformed, bad, tail = start, 1, False, False, 0, 0, b""
    indexes = range(len(columns))
    for block in blocks_of(text, span.dialect, Span(start, span.stop, 1), indexes, part_bytes, compiled=compiled):
        earlier, columns = columns, _updated(columns, block, missing)
        for index, before in enumerate(earlier):
            if before.fits and not columns[index].fits and (found := _first_non_number(block, index, before, missing)):
                non_numbers[index] = found
        if not parts or (text.can_be_cut and parts[-1].size_bytes + block.end - end > part_bytes):
            parts.append(Part(end, end, 0, 0, line))
        part, rows = parts[-1], len(block.lines) + len(block.bad)
        parts[-1] = part._replace(stop=block.end, size_bytes=block.end - part.start, rows=(part.rows or 0) + rows)
        end, line, bare = block.end, block.end_line, bare or block.bare_quotes
        backslash, tail = backslash or block.backslash_quotes, (tail + block.text[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        malformed += sum(row.reason == MALFORMED for row in block.bad)
        bad += len(block.bad)
        if sampled and end - start >= _SAMPLE_BYTES:
            break
    else:
        at_end = not text.can_be_cut or end >= span.file.size_bytes
        searched = at_end and span.dialect.footer_offset is None and len(columns) > 1
        if searched and (offset := _footer_offset(tail, end, span.dialect, start == 0)):
            # The footer's words have counted towards the columns' types.
            with_footer = span._replace(dialect=replace(span.dialect, footer_offset=offset))
            return _scan(missing, part_bytes, options, sampled, compiled, with_footer)
    return Scan(span.dialect, parts, columns, non_numbers, start, end, line - 1, bare, backslash, malformed, bad)


def _updated(columns: list[TypeCandidates], block: Block, missing: tuple[str, ...]) -> list[TypeCandidates]:
    """Most blocks only confirm that a column is text or integers, which shows without reading it as strings."""
    found: dict[int, TypeCandidates] = {}
    if block.unquoted:
        texts = block.unquoted.ordinary([n for n, column in enumerate(columns) if not column.fits], missing)
        integers = block.unquoted.integers([n for n, column in enumerate(columns) if "integer" in column.fits], missing)
        found = {n: columns[n] for n in (*texts, *integers)}
        found |= {n: columns[n].merge(SHORT_INTEGERS) for n, own in integers.items() if own.null_count < len(own)}
    return [found[n] if n in found else column.updated(block.columns[n], missing) for n, column in enumerate(columns)]


def _footer_offset(tail: bytes, end: int, dialect: Dialect, only_range: bool) -> int | None:
    """Where a footer begins, given the text that ends the file at the offset `end`."""
    texts = tail.rsplit(b"\n", _TAIL_LINES)
    offsets = accumulate((len(text) + 1 for text in texts), initial=end - len(tail))
    lines = list(map(decoded_line, texts, repeat(dialect.encoding), offsets, range(len(texts))))
    cut_off = len(tail) == _TAIL_BYTES or len(lines) > _TAIL_LINES
    if cut_off:
        del lines[0]  # not a single, whole line
    parsed = rows_of(lines, dialect, len(dialect.names))
    rows = [row for row in parsed if row.cells and row.line.offset not in dialect.skipped_offsets]
    length = footer_length(rows, whole=only_range and not cut_off)
    return rows[-length].line.offset if length else None


def _first_non_number(
    block: Block, index: int, before: TypeCandidates, missing: tuple[str, ...]
) -> tuple[int, str] | None:
    cells = words.without(block.columns[index], missing)
    numeric = pc.match_substring_regex(cells, _A_NUMBER)
    if not numeric.false_count or not (before.is_typed or numeric.true_count > numeric.false_count):
        return None
    row = pc.index(numeric, False).as_py()
    return int(block.lines[row]), cells[row].as_py()[:80]


def _joined(first: Scan, second: Scan) -> Scan:
    moved = [part._replace(detail=part.detail + first.lines) for part in second.parts]
    non_numbers = {index: (line + first.lines, text) for index, (line, text) in second.non_numbers.items()}
    return replace(
        first,
        dialect=second.dialect if second.dialect.footer_offset else first.dialect,
        parts=[*first.parts, *moved],
        columns=list(map(TypeCandidates.merge, first.columns, second.columns)),
        non_numbers=non_numbers | first.non_numbers,
        end=second.end,
        lines=first.lines + second.lines,
        # A sampled range may begin within a quoted cell, whose closing quote then looks bare.
        bare_quotes=first.bare_quotes or (second.bare_quotes and second.start == first.end),
        backslash_quotes=first.backslash_quotes or second.backslash_quotes,
        malformed_rows=first.malformed_rows + second.malformed_rows,
        bad_rows=first.bad_rows + second.bad_rows,
    )
