"""Delimited text as rows of cells, line by line. This defines the syntax; `blocks` is faster where rows are regular."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from etl.sources.lines.decoded import Line

WHITESPACE = "whitespace"
BLANKS = " \t\r"
# An unclosed quote is given up after this many characters.
LONGEST_QUOTE = 16 << 20

Cells = list[str | None]
Escape = Literal['"', "\\"]
CommentMarks = Annotated[str, Field(pattern=r"^[!-/:-@\[-`{-~]*$")]

# The text of a quoted cell, by the character that escapes a quote in it.
_QUOTED_TEXT = {'"': r'(?:[^"]++|"")*+', "\\": r'(?:[^"\\]++|\\["\\]?+)*+'}
_BACKSLASHED = re.compile(r'\\(["\\])')
_WORD = re.compile(f"[^{BLANKS}]+")


@dataclass(frozen=True)
class Syntax:
    delimiter: str
    """One character, or WHITESPACE for any run of spaces and tabs."""
    quoted: bool = True
    escape: Escape = '"'
    comments: str = ""
    """The marks that start a comment line. Between whitespace they also start a comment after the second cell."""
    loose: bool = False
    """As in edge lists: a row is one line, quotes that enclose no whole cell are text, only BLANKS are trimmed, and a
    third cell that opens a brace takes the rest of the line."""
    spaces_too: bool = False
    """A line without the delimiter is split at whitespace."""
    untrimmed: frozenset[int] = frozenset()
    """The indexes of the cells that keep the spaces around their text."""

    @property
    def comment_pattern(self) -> str:
        """A regular expression for the start of a comment line. It needs some `comments`."""
        blanks = " \r" if self.delimiter == "\t" else BLANKS
        return f"[{blanks}]*[{re.escape(self.comments)}]"


class Row(NamedTuple):
    line: Line
    """The row's first line."""
    cells: Cells | None
    """None if a quote is stray or not closed. An empty cell is None, unless it was quoted."""
    line_count: int = 1


def rows_of(lines: Iterable[Line], syntax: Syntax, width: int | None = None) -> Iterator[Row]:
    """The rows that are neither blank nor comments. A quote that is never closed, or that makes a row of another
    `width`, spoils only the line that it is on: the following lines are read again."""
    inside = re.compile(_QUOTED_TEXT[syntax.escape])
    unclosed = re.compile(rf'[ \t]*+"{inside.pattern}\Z')
    cell_patterns = {delimiter: _cell_pattern(syntax, delimiter) for delimiter in (syntax.delimiter, WHITESPACE)}
    comment = re.compile(syntax.comment_pattern) if syntax.comments else None
    blanks = BLANKS if syntax.loose else None
    source, again = iter(lines), deque[Line]()

    def following() -> Line | None:
        return again.popleft() if again else next(source, None)

    def unquoted(cell: str, index: int) -> str:
        trimmed = cell.strip(blanks)
        return cell.removesuffix("\r") if trimmed and index in syntax.untrimmed else trimmed

    def parse(text: str, delimiter: str, taken: list[Line]) -> Cells | None:
        cells: Cells = []
        at = 0
        while True:
            if len(cells) >= 2 and comment and delimiter == WHITESPACE and comment.match(text, at):
                return cells
            if len(cells) == 2 and syntax.loose and text[at:].lstrip(" ").startswith("{"):
                return [*cells, text[at:].strip(BLANKS)]
            if match := cell_patterns[delimiter].match(text, at):
                bare = unquoted(match[2] or "", len(cells))
                # Most likely the end of a quoted cell that began on an earlier line.
                if syntax.loose and bare.endswith('"') and bare.count('"') % 2:
                    return None
                cells.append(bare or None if match[1] is None else _unescaped(match[1], syntax.escape))
                if match[3] is None:
                    return cells
                at = match.end()
                continue
            if syntax.loose or not unclosed.match(text, at):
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
        text, taken = line.text, list[Line]()
        if comment and comment.match(text):
            continue
        delimiter = WHITESPACE if syntax.spaces_too and syntax.delimiter not in text else syntax.delimiter
        if (syntax.quoted and '"' in text) or (syntax.loose and "{" in text) or (comment and comment.search(text)):
            cells = parse(text, delimiter, taken)
            if taken and (cells is None or len(cells) < (width or 0) or any(cells[width or len(cells) :])):
                again.extendleft(reversed(taken))
                cells, taken = None, []
        elif delimiter == WHITESPACE:
            cells = _WORD.findall(text)
        elif syntax.untrimmed:
            cells = [unquoted(part, index) or None for index, part in enumerate(text.split(delimiter))]
        else:
            cells = [part.strip(blanks) or None for part in text.split(delimiter)]
        if taken and not all(more.valid for more in taken):
            line = line._replace(valid=False)
        if cells is None or any(cells):
            yield Row(line, cells, 1 + len(taken))


def _cell_pattern(syntax: Syntax, delimiter: str) -> re.Pattern[str]:
    """The groups are a quoted cell's text, an unquoted cell's text, and the delimiter unless the row ends."""
    inside = _QUOTED_TEXT[syntax.escape]
    quote, not_bare = '"', f'"{inside}\\Z' if syntax.loose else '"'
    if not syntax.quoted:
        quote = not_bare = "(?!)"
    if delimiter == WHITESPACE:
        blank = f"[{BLANKS}]"
        cell = rf'{blank}*+(?:{quote}({inside})"|(?!{not_bare})([^{BLANKS}]*+))'
        return re.compile(rf"{cell}(?:{blank}*+\Z|({blank}++))")
    blank, end = re.escape(" \t".replace(delimiter, "")), re.escape(delimiter)
    cell = rf'(?:[{blank}]*+{quote}({inside})"[{blank}\r]*+|(?![{blank}]*+{not_bare})([^{end}]*+))'
    return re.compile(rf"{cell}(?:({end})|\Z)")


def _unescaped(text: str, escape: Escape) -> str:
    return text.replace('""', '"') if escape == '"' else _BACKSLASHED.sub(r"\1", text)
