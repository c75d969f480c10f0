"""Delimited text as rows of cells, line by line. This defines the syntax; `blocks` is faster where rows are regular."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from etl.sources.lines.decoded import Line

# An unclosed quote is given up after this many characters.
LONGEST_QUOTE = 16 << 20

Cells = list[str | None]
Escape = Literal['"', "\\"]

# The text of a quoted cell, by the character that escapes a quote in it.
_QUOTED_TEXT = {'"': r'(?:[^"]++|"")*+', "\\": r'(?:[^"\\]++|\\["\\]?+)*+'}
_BACKSLASHED = re.compile(r'\\(["\\])')


class Row(NamedTuple):
    line: Line
    """Its first."""
    cells: Cells | None
    """None if its quotes are amiss. An empty cell is None, unless it was quoted."""
    line_count: int = 1


def rows_of(
    lines: Iterable[Line], delimiter: str, quoted: bool, width: int | None = None, escape: Escape = '"'
) -> Iterator[Row]:
    """The rows that are not blank. A quote that is never closed, or that makes a row of another `width`, spoils only
    its own line: those after it are read again."""
    blank, end = re.escape(" \t".replace(delimiter, "")), re.escape(delimiter)
    inside = re.compile(_QUOTED_TEXT[escape])
    cell = re.compile(rf'[{blank}]*+(?:"({inside.pattern})"[{blank}\r]*+|(?!")([^{end}]*+))(?:({end})|\Z)')
    unclosed = re.compile(rf'[{blank}]*+"{inside.pattern}\Z')
    source, again = iter(lines), deque[Line]()

    def following() -> Line | None:
        return again.popleft() if again else next(source, None)

    def parse(text: str, taken: list[Line]) -> Cells | None:
        cells: Cells = []
        at = 0
        while True:
            if match := cell.match(text, at):
                cells.append(match[2].strip() or None if match[1] is None else _unescaped(match[1], escape))
                if match[3] is None:
                    return cells
                at = match.end()
                continue
            if not unclosed.match(text, at):
                return None
            parts, size = [text], len(text)
            while len(parts) == 1 or inside.fullmatch(parts[-1]):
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


def _unescaped(text: str, escape: Escape) -> str:
    return text.replace('""', '"') if escape == '"' else _BACKSLASHED.sub(r"\1", text)
