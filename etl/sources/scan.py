"""Looking through delimited files before they are read, so that types hold for every row and no part cuts a quote.

Ranges of a file are scanned side by side, each from its first line. That line may lie within a quoted cell, which
shows when the range before ends elsewhere. The range is then scanned again from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby, pairwise
from typing import NamedTuple

import pyarrow.compute as pc

from etl.sources.base import Probing
from etl.sources.blocks import Block, Feed, Span, blocks_of
from etl.sources.dialect import Dialect
from etl.sources.evidence import Evidence
from etl.sources.lines import TextFile
from etl.sources.listing import SourceFile
from etl.spelling import numbers, words
from etl.storage.filesystems import Options

RANGE_BYTES = 32 << 20
# Less than this is scanned sooner than a cluster starts.
_INLINE_BYTES = 8 << 20
_SPOTS, _SPOT_BYTES = 8, 512 << 10
_A_NUMBER = "|".join([numbers.pattern(".", lossless=False), numbers.pattern(",", lossless=False)])


class Piece(NamedTuple):
    span: Span
    rows: int
    size_bytes: int


@dataclass(frozen=True)
class Scan:
    dialect: Dialect
    pieces: list[Piece]
    columns: list[Evidence]
    oddities: dict[int, tuple[int, str]]
    """By column: the line and the text of the first value that is no number, where others are."""
    start: int
    end: int
    lines: int
    bare_quotes: bool


class _Range(NamedTuple):
    file: SourceFile
    dialect: Dialect
    start: int
    stop: int
    at_row: bool
    """Whether a row is known to begin at `start`."""


def scan_files(
    files: Sequence[tuple[SourceFile, Dialect, bool]], missing: tuple[str, ...], probing: Probing, *, doubts: bool
) -> list[Scan]:
    """Each file comes with whether it can be cut. With `doubts`, quotes among tabs or bars may turn out to be text."""
    ranges = [_ranges(file, dialect, can_be_cut, probing.sampled) for file, dialect, can_be_cut in files]
    done: dict[_Range, Scan] = {}
    while due := [own for of_file in ranges for own in of_file if own not in done]:
        done.update(zip(due, _scan_all(due, missing, probing), strict=True))
        for number, (file, dialect, can_be_cut) in enumerate(files):
            own = ranges[number]
            chained = [own[0], *(_after(done[before], this, done[this]) for before, this in pairwise(own))]
            # Only as far as the chain holds are the quotes surely the file's own.
            sure = next((n for n, pair in enumerate(zip(own, chained, strict=True)) if pair[0] != pair[1]), len(own))
            doubted = doubts and own[0].dialect.quoted and dialect.delimiter in "\t|"
            if doubted and any(done[each].bare_quotes for each in own[:sure]):
                ranges[number] = _ranges(file, replace(dialect, quoted=False), can_be_cut, probing.sampled)
            elif not probing.sampled:
                ranges[number] = chained
    return [reduce(_joined, (done[own] for own in of_file)) for of_file in ranges]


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
    columns, oddities = [Evidence()] * len(own.dialect.names), dict[int, tuple[int, str]]()
    pieces: list[Piece] = []
    end, line, bare = start, 1, False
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
        if sampled and end - start >= _SPOT_BYTES:
            break
    return Scan(own.dialect, pieces, columns, oddities, start, end, line - 1, bare)


def _oddity(block: Block, place: int, before: Evidence, missing: tuple[str, ...]) -> tuple[int, str] | None:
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
        pieces=[*first.pieces, *moved],
        columns=[own.merge(other) for own, other in zip(first.columns, second.columns, strict=True)],
        oddities=oddities | first.oddities,
        end=second.end,
        lines=first.lines + second.lines,
    )
