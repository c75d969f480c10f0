"""Delimited text as records of cells, and the types that cells spell."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from etl.sources.decoded import Line

# An unclosed quote is given up after this many characters.
LONGEST_QUOTE = 16 << 20

Cells = list[str | None]

_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "\\n"})
# Only spellings that lose nothing: `007`, `+49` and twenty digits stay text.
_WHOLE = r"(?:0|[1-9][0-9]{0,%d})"
_SPELLINGS = {
    pa.int64(): re.compile(rf"-?{_WHOLE % 17}"),
    pa.float64(): re.compile(
        rf"-?(?:(?:{_WHOLE % 14}|(?:0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{{1,3}})?|inf|infinity)", re.I
    ),
    pa.bool_(): re.compile("true|false", re.I),
}
_DECLARED = _SPELLINGS | {
    pa.int64(): re.compile(r"[-+]?0*[0-9]{1,18}"),
    pa.float64(): re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)", re.I),
}


class Row(NamedTuple):
    line: Line
    """Its first."""
    cells: Cells | None
    """None if its quotes are amiss. An empty cell is None, unless it was quoted."""
    line_count: int = 1


def rows_of(lines: Iterable[Line], delimiter: str, quoted: bool, width: int | None = None) -> Iterator[Row]:
    """The rows that are not blank. A quote that is never closed, or that makes a row of another `width`, spoils only
    its own line: those after it are read again."""
    blank, end = re.escape(" \t".replace(delimiter, "")), re.escape(delimiter)
    cell = re.compile(rf'[{blank}]*+(?:"((?:[^"]++|"")*+)"[{blank}\r]*+|(?!")([^{end}]*+))(?:({end})|\Z)')
    unclosed = re.compile(rf'[{blank}]*+"(?:[^"]++|"")*+\Z')
    source, again = iter(lines), deque[Line]()

    def following() -> Line | None:
        return again.popleft() if again else next(source, None)

    def parse(text: str, taken: list[Line]) -> Cells | None:
        cells: Cells = []
        at = 0
        while True:
            if match := cell.match(text, at):
                cells.append(match[2].strip() or None if match[1] is None else match[1].replace('""', '"'))
                if match[3] is None:
                    return cells
                at = match.end()
                continue
            if not unclosed.match(text, at):
                return None
            parts, size = [text], len(text)
            while len(parts) == 1 or '"' not in parts[-1].replace('""', ""):
                if size > LONGEST_QUOTE or (more := following()) is None:
                    return None
                taken.append(more)
                parts.append(more.text)
                size += len(more.text)
            text = "\n".join(parts)

    while (line := following()) is not None:
        taken: list[Line] = []
        if quoted and '"' in line.text:
            cells = parse(line.text, taken)
            if taken and (cells is None or len(cells) < (width or 0) or any(cells[width or len(cells) :])):
                again.extendleft(reversed(taken))
                cells, taken = None, []
        else:
            cells = [part.strip() or None for part in line.text.split(delimiter)]
        if cells is None or any(cells):
            yield Row(
                line._replace(sound=all(own.sound for own in (line, *taken))) if taken else line, cells, 1 + len(taken)
            )


class TypeGuess:
    """The narrowest type that holds every cell of a column that it was shown."""

    def __init__(self) -> None:
        self._fitting = list(_SPELLINGS)
        self._values = self._cells = False

    def add(self, cells: Iterable[str | None]) -> None:
        if self._fitting:
            distinct = {cell for cell in cells if cell}
            values = [cell for cell in distinct if cell.lower() not in _MISSING]
            self._values, self._cells = self._values or bool(values), self._cells or bool(distinct)
            self._fitting = [kind for kind in self._fitting if all(map(_SPELLINGS[kind].fullmatch, values))]

    @property
    def type(self) -> pa.DataType:
        if not self._cells:
            return pa.null()
        return self._fitting[0] if self._fitting and self._values else pa.string()


def column_of(cells: Sequence[str | None], kind: pa.DataType) -> tuple[pa.Array, list[int]]:
    """The cells as this type, and the rows that do not spell it. In text, `NA` and its like are text."""
    if kind not in _DECLARED:
        return pa.nulls(len(cells)) if pa.types.is_null(kind) else pa.array(cells, pa.string()), []
    convert = {pa.int64(): int, pa.float64(): float}.get(kind, lambda cell: cell.lower() == "true")
    values: list[object] = []
    misfits = []
    for row, cell in enumerate(cells):
        fits = cell is not None and _DECLARED[kind].fullmatch(cell)
        values.append(convert(cell) if fits else None)
        if cell is not None and not fits and cell.lower() not in _MISSING:
            misfits.append(row)
    return pa.array(values, kind), misfits
