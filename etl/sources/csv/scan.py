"""Looking through delimited files before they are read, so that types hold for every row and no part cuts a quote.

Ranges of a file are scanned side by side, each from its first line. That line may lie within a quoted cell, which
shows when the range before ends elsewhere. The range is then scanned again from there.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, groupby, pairwise, repeat
from typing import NamedTuple

import pyarrow.compute as pc

from etl.parsing import numbers, words
from etl.sources.base import Probing
from etl.sources.csv.blocks import Block, Feed, Span, blocks_of
from etl.sources.csv.cells import rows_of
from etl.sources.csv.dialect import MALFORMED, Dialect
from etl.sources.csv.header import footer_length
from etl.sources.csv.infer import TypeCandidates
from etl.sources.lines.decoded import decoded_line
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

RANGE_BYTES = 32 << 20
# Less than this is scanned sooner than a cluster starts.
_INLINE_BYTES = 8 << 20
_SPOTS, _SPOT_BYTES = 8, 512 << 10
_TAIL_BYTES, _TAIL_LINES = 64 << 10, 100
_A_NUMBER = "|".join([numbers.pattern(".", lossless=False), numbers.pattern(",", lossless=False)])


class Piece(NamedTuple):
    span: Span
    rows: int
    size_bytes: int


@dataclass(frozen=True)
class Scan:
    dialect: Dialect
    pieces: list[Piece]
    columns: list[TypeCandidates]
    oddities: dict[int, tuple[int, str]]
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


class _File(NamedTuple):
    file: SourceFile
    dialect: Dialect
    can_be_cut: bool


def scan_files(
    files: Sequence[tuple[SourceFile, Dialect, bool]],
    missing: tuple[str, ...],
    probing: Probing,
    *,
    detect_quoted: bool,
    detect_escape: bool,
) -> list[Scan]:
    """Each file comes with whether it can be cut. A file whose rows contradict the quoting of its first lines is
    scanned again: a backslash may escape its quotes, and quotes among tabs or bars may be text."""

    def scan_as(dialects: dict[int, Dialect]) -> dict[int, Scan]:
        chosen = [_File(*files[n])._replace(dialect=dialect) for n, dialect in dialects.items()]
        return dict(zip(dialects, _scan_chained(chosen, missing, probing), strict=True))

    scans = scan_as({n: dialect for n, (_, dialect, _) in enumerate(files)})
    if detect_escape:
        doubtful = {n: scan.dialect for n, scan in scans.items() if _doubts_escape(scan)}
        others = scan_as({n: _with_other_escape(dialect) for n, dialect in doubtful.items()})
        scans |= {n: scan for n, scan in others.items() if scan.malformed_rows < scans[n].malformed_rows}
        # Spark doubles backslashes also in those of its part files that happen to escape no quote.
        escaped = {_folder(files[n][0]) for n, scan in scans.items() if scan.dialect.escape == "\\"}
        parts = [n for n, (file, _, _) in enumerate(files) if _folder(file) in escaped and "/part-" in file.uri]
        others = scan_as({n: _with_other_escape(scans[n].dialect) for n in parts if scans[n].dialect.escape == '"'})
        scans |= {n: scan for n, scan in others.items() if scan.malformed_rows <= scans[n].malformed_rows}
    if detect_quoted:
        bare = {n: scan.dialect for n, scan in scans.items() if scan.bare_quotes and scan.dialect.delimiter in "\t|"}
        others = scan_as({n: replace(dialect, quoted=False, footer_offset=None) for n, dialect in bare.items()})
        scans |= {n: scan for n, scan in others.items() if _good_less_malformed(scan) >= _good_less_malformed(scans[n])}
    return list(scans.values())


def _doubts_escape(scan: Scan) -> bool:
    return scan.dialect.quoted and (scan.backslash_quotes if scan.dialect.escape == '"' else scan.malformed_rows > 0)


def _good_less_malformed(scan: Scan) -> int:
    """Quotes that are text swallow rows if read as quotes, and real ones break rows if read as text."""
    return sum(piece.rows for piece in scan.pieces) - 2 * scan.malformed_rows


def _with_other_escape(dialect: Dialect) -> Dialect:
    return replace(dialect, escape="\\" if dialect.escape == '"' else '"', footer_offset=None)


def _folder(file: SourceFile) -> str:
    """The folder of the file's table, above any partition folders."""
    return re.sub(r"(/[^/]*=[^/]*)*/[^/]*$", "", file.uri)


def _scan_chained(files: Sequence[_File], missing: tuple[str, ...], probing: Probing) -> list[Scan]:
    """Scans ranges until each begins where the one before it ends."""
    ranges = [_ranges(*file, probing.sampled) for file in files]
    done: dict[_Range, Scan] = {}
    while due := [this for of_file in ranges for this in of_file if this not in done]:
        done.update(zip(due, _scan_all(due, missing, probing), strict=True))
        if not probing.sampled:
            ranges = [
                [of_file[0], *(_after(done[before], this, done[this]) for before, this in pairwise(of_file))]
                for of_file in ranges
            ]
    return [reduce(_joined, (done[this] for this in of_file)) for of_file in ranges]


def _ranges(file: SourceFile, dialect: Dialect, can_be_cut: bool, sampled: bool) -> list[_Range]:
    size = file.size_bytes
    count = min(-(-size // _SPOT_BYTES), _SPOTS) if sampled else -(-size // RANGE_BYTES)
    cuts = [size * n // count for n in range(count + 1)] if can_be_cut else [0, size]
    most = _SPOT_BYTES if sampled else size
    return [_Range(file, dialect, start, min(stop, start + most), start == 0) for start, stop in pairwise(cuts)]


def _after(before: Scan, this: _Range, scan: Scan) -> _Range:
    return this if scan.start == before.end else this._replace(start=before.end, at_row=True)


def _scan_all(ranges: list[_Range], missing: tuple[str, ...], probing: Probing) -> list[Scan]:
    task = partial(_scan_lot, missing, probing.part_bytes, probing.storage_options, probing.sampled)
    places, total = [], 0
    for own in ranges:
        places.append(total // RANGE_BYTES)
        # Opening a file costs about as much as scanning so many of its bytes.
        total += max(own.stop - own.start, 64 << 10)
    if total <= _INLINE_BYTES:
        return task(ranges)
    lots = [[own for _, own in lot] for _, lot in groupby(zip(places, ranges, strict=True), lambda pair: pair[0])]
    return [scan for lot in probing.run("find types", [partial(task, lot) for lot in lots]) for scan in lot]


def _scan_lot(
    missing: tuple[str, ...], part_bytes: int, options: Options, sampled: bool, ranges: list[_Range]
) -> list[Scan]:
    return [_scan(own, missing, part_bytes, options, sampled) for own in ranges]


def _scan(own: _Range, missing: tuple[str, ...], part_bytes: int, options: Options, sampled: bool) -> Scan:
    text, start = TextFile(own.file, options), own.start
    if not own.at_row:
        start += len(Feed(text, start - 1, start, 64 << 10).lines(0, 1)) - 1
    columns, oddities = [TypeCandidates()] * len(own.dialect.names), dict[int, tuple[int, str]]()
    pieces: list[Piece] = []
    end, line, bare, backslash, malformed, bad, tail = start, 1, False, False, 0, 0, b""
    for block in blocks_of(text, own.dialect, Span(start, own.stop, 1), range(len(columns)), part_bytes):
        for place, cells in enumerate(block.columns):
            before, columns[place] = columns[place], columns[place].seeing(cells, missing)
            if before.fits and not columns[place].fits and (odd := _oddity(block, place, before, missing)):
                oddities[place] = odd
        if not pieces or (text.can_be_cut and pieces[-1].size_bytes + block.end - end > part_bytes):
            pieces.append(Piece(Span(end, end, line), 0, 0))
        span, rows, _ = pieces[-1]
        pieces[-1] = Piece(
            span._replace(stop=block.end), rows + len(block.lines) + len(block.bad), block.end - span.start
        )
        end, line, bare = block.end, block.end_line, bare or block.bare_quotes
        backslash, tail = backslash or block.backslash_quotes, (tail + block.text[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        malformed += sum(row.reason == MALFORMED for row in block.bad)
        bad += len(block.bad)
        if sampled and end - start >= _SPOT_BYTES:
            break
    else:
        at_end = not text.can_be_cut or end >= own.file.size_bytes
        searched = at_end and own.dialect.footer_offset is None and len(columns) > 1
        if searched and (offset := _footer_offset(tail, end, own.dialect, start == 0)):
            # The footer's words have counted towards the columns' types.
            with_footer = own._replace(dialect=replace(own.dialect, footer_offset=offset))
            return _scan(with_footer, missing, part_bytes, options, sampled)
    return Scan(own.dialect, pieces, columns, oddities, start, end, line - 1, bare, backslash, malformed, bad)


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


def _oddity(block: Block, place: int, before: TypeCandidates, missing: tuple[str, ...]) -> tuple[int, str] | None:
    cells = words.without(block.columns[place], missing)
    numeric = pc.match_substring_regex(cells, _A_NUMBER)
    if not numeric.false_count or not (before.is_typed or numeric.true_count > numeric.false_count):
        return None
    row = pc.index(numeric, False).as_py()
    return int(block.lines[row]), cells[row].as_py()[:80]


def _joined(first: Scan, second: Scan) -> Scan:
    moved = [own._replace(span=own.span._replace(line=own.span.line + first.lines)) for own in second.pieces]
    oddities = {place: (line + first.lines, text) for place, (line, text) in second.oddities.items()}
    return replace(
        first,
        dialect=second.dialect if second.dialect.footer_offset else first.dialect,
        pieces=[*first.pieces, *moved],
        columns=[own.merge(other) for own, other in zip(first.columns, second.columns, strict=True)],
        oddities=oddities | first.oddities,
        end=second.end,
        lines=first.lines + second.lines,
        # A sampled range may begin within a quoted cell, whose closing quote then looks bare.
        bare_quotes=first.bare_quotes or (second.bare_quotes and second.start == first.end),
        backslash_quotes=first.backslash_quotes or second.backslash_quotes,
        malformed_rows=first.malformed_rows + second.malformed_rows,
        bad_rows=first.bad_rows + second.bad_rows,
    )
