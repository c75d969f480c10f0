"""What fastexcel does not tell of a sheet, and its XML does: its extent, merged cells, errors and number formats."""

import html
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree.ElementTree import Element

from etl.sources.archives.member import Member
from etl.storage.filesystems import Options

Cell = tuple[int, int]
"""A row and a column, from 0."""

_BLOCK_BYTES = 4 << 20
_PREFIX = re.compile(rb"(</?)\w+:")
_FILLED = re.compile(rb'<c\b[^>]*? r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_PLACE = re.compile(rb' r="([A-Z]+)(\d+)"')
_ERROR = re.compile(rb'<c( [^>]*?\bt="e"[^>]*)>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>([^<]*)<')
_FORMULA = re.compile(rb"<c\b([^>]*)>\s*(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)\s*(?:<v>([^<]*))?")
_MERGED = re.compile(rb'<mergeCell ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')
_BUILT_IN = {18: "h:mm", 19: "h:mm:ss", 20: "h:mm", 21: "h:mm:ss", 45: "mm:ss", 46: "[h]:mm:ss", 47: "mm:ss.0"}
_DECORATION = re.compile(r'"[^"]*"|\\.|\[(?![hms]+\])[^]]*\]|am/pm|a/p')
_DIGITS = re.compile(r"0[0 -]*0")


class Merge(NamedTuple):
    first: Cell
    last: Cell


@dataclass
class Markup:
    rows: int = 0
    columns: int = 0
    """`rows` and `columns` reach to the last cell that has a value."""
    merges: list[Merge] = field(default_factory=list)
    texts: dict[int, dict[int, str]] = field(default_factory=dict)
    """By column and row: the cells that show something else than fastexcel gives."""
    without_value: str | None = None
    """The first formula whose result is not stored."""
    first_formula: str | None = None
    has_result: bool = False
    """Whether some formula's result is not 0."""


def formats_of(styles: Element) -> dict[bytes, str]:
    """By style: the number formats that give leading zeros, a time of day or a duration."""
    codes = _BUILT_IN | {
        int(node.get("numFmtId", 0)): node.get("formatCode", "") for node in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    found = {}
    for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
        code = codes.get(int(style.get("numFmtId", 0)), "").lower().partition(";")[0]
        digits, bare = re.sub(r'["\\]', "", code), _DECORATION.sub("", code)
        if _DIGITS.fullmatch(digits):
            found[b"%d" % number] = digits
        elif re.search("[hs]", bare) and not re.search("[dy]", bare):
            found[b"%d" % number] = "duration" if "[" in bare else "time"
    return found


def markup_of(sheet: Member, formats: Mapping[bytes, str], options: Options) -> Markup:
    found = Markup()
    styled = re.compile(
        rb'<c( (?![^>]*\bt="(?!n"))[^>]*?\bs="(%b)"[^>]*)>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>([-+.\deE]+)<'
        % b"|".join(formats)
    )
    for xml in _blocks(sheet, options):
        if places := _FILLED.findall(xml):
            letters, numbers = map(set, zip(*places, strict=True))
            found.rows = max(found.rows, *map(int, numbers))
            found.columns = max(found.columns, *(_column(name) + 1 for name in letters))
        found.merges += [Merge(_cell(*ends[:2]), _cell(*ends[2:])) for ends in _MERGED.findall(xml)]
        shown = [(cell, html.unescape(text.decode())) for cell, text in _ERROR.findall(xml)] if b't="e"' in xml else []
        if formats:
            shown += [(cell, _shown(float(value), formats[style])) for cell, style, value in styled.findall(xml)]
        for attributes, text in shown:
            if text and (place := _PLACE.search(attributes)):
                row, column = _cell(*place.groups())
                found.texts.setdefault(column, {})[row] = text
        for attributes, value in _FORMULA.findall(xml) if b"<f" in xml else ():
            found.first_formula = found.first_formula or _name(attributes)
            found.has_result = found.has_result or value not in (b"", b"0")
            if not value and b't="str"' not in attributes:
                found.without_value = found.without_value or _name(attributes)
    return found


def _blocks(sheet: Member, options: Options) -> Iterator[bytes]:
    """Whole rows, without the prefixes that some writers give their elements."""
    rest, has_prefixes = b"", None
    for start in range(0, sheet.size_bytes, _BLOCK_BYTES):
        rest += sheet.read(start, end := min(start + _BLOCK_BYTES, sheet.size_bytes), options)
        has_prefixes = b"<worksheet" not in rest if has_prefixes is None else has_prefixes
        cut = len(rest) if end == sheet.size_bytes else rest.rfind(b"row>") + 4 if b"row>" in rest else 0
        block, rest = rest[:cut], rest[cut:]
        yield _PREFIX.sub(rb"\1", block) if has_prefixes else block


def _shown(value: float, code: str) -> str:
    """An empty text leaves the cell as it is."""
    if value < 0 or value >= 1e18 or (code == "time" and value >= 1):
        return ""
    if code in ("time", "duration"):
        seconds, millis = divmod(round(value * 86_400_000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" + f".{millis:03}" * bool(millis)
    if not value.is_integer():
        return ""
    digits = list(f"{int(value):0{code.count('0')}}")
    tail = [digits.pop() if mark == "0" else mark for mark in reversed(code)]
    return "".join([*digits, *reversed(tail)])


def _name(attributes: bytes) -> str:
    place = _PLACE.search(attributes)
    return f"cell {b''.join(place.groups()).decode()}" if place else "a cell"


def _cell(letters: bytes, number: bytes) -> Cell:
    return int(number) - 1, _column(letters)


def _column(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters))) - 1
