"""Formats that are lines of text in some encoding."""

import codecs
import re
from abc import ABC
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import field_validator

from etl.errors import InputError
from etl.sources.base import BadRecord, Format
from etl.sources.lines import TextFile, line_places

BLOCK_BYTES = 1 << 20

# A guess, so lines that are valid UTF-8 are still read as that.
_WESTERN = "UTF-8 or Windows-1252"
# Western text has its accents singly or in pairs. Other alphabets come in whole words.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}")
_LIKE_UTF8 = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    text: str
    """Without its line feed, but with any carriage return."""
    offset: int
    position: int
    sound: bool
    """Whether it is valid in its encoding."""


class TextFormat(Format, ABC):
    position_unit: ClassVar[str] = "line"

    encoding: str | None = None
    """Of files without a byte order mark. By default UTF-8, or Windows-1252 where the text is plainly that."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            if name is not None and b"a\n,".decode(name, "replace") != "a\n,":
                raise ValueError(f"`{name}` is read only from files with a byte order mark, and then needs no option")
        except LookupError:
            raise ValueError(f"`{name}` is not an encoding that Python knows") from None
        return name

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return line_places(positions)

    def encoding_of(self, text: TextFile, within_bytes: int | None = None) -> str:
        """From the first stretch of the file that is not ASCII. If none comes early enough, each line tells its own."""
        if text.has_mark or self.encoding:
            return "utf-8" if text.has_mark else str(self.encoding)
        if 8 * text.head.count("\0") > len(text.head):
            raise InputError(f"{text.file}: this is not text, or it is UTF-16 without a byte order mark.")
        for lines in text.lines(BLOCK_BYTES):
            if not (data := b"\n".join(lines.texts)).isascii():
                decoded = data.decode("utf-8", "surrogateescape")
                if 2 * len(_UNDECODED.findall(decoded)) < len(re.findall("[^\0-\x7f]", decoded)) + 1:
                    break
                if not _NOT_WESTERN.search(data):
                    return _WESTERN
                raise InputError(f"{text.file}: the file is not UTF-8. Name its `encoding` under `source`.")
            if within_bytes and lines.offsets[-1] >= within_bytes:
                return _WESTERN
        return "utf-8"


def decoded_lines(text: TextFile, encoding: str, start: int = 0, *, numbered: bool = True) -> Iterator[Line]:
    """The lines from a byte on, to the end of the file."""
    for lines in text.lines(BLOCK_BYTES, start, numbered=numbered):
        for data, offset, position in zip(lines.texts, lines.offsets.tolist(), lines.positions.tolist(), strict=True):
            yield decoded_line(data, encoding, offset, position)


def decoded_line(data: bytes, encoding: str, offset: int, position: int) -> Line:
    data, codec = data.removeprefix(codecs.BOM_UTF8), "utf-8" if encoding == _WESTERN else encoding
    try:
        return Line(data.decode(codec), offset, position, True)
    except UnicodeDecodeError:
        western = encoding == _WESTERN and not _NOT_WESTERN.search(data)
        return Line(data.decode("cp1252" if western else codec, "replace"), offset, position, western)


def as_utf8(data: bytes, encoding: str) -> bytes | None:
    """Whole lines at once, or None if they must be decoded one by one."""
    if encoding in ("utf-8", _WESTERN) and data.isascii():
        return data
    try:
        return data.decode("utf-8" if encoding == _WESTERN else encoding).encode()
    except UnicodeError:
        western = encoding == _WESTERN and not (_NOT_WESTERN.search(data) or _LIKE_UTF8.search(data))
        return data.decode("cp1252").encode() if western else None


def bad_line(line: Line, reason: str, finding: str = "") -> BadRecord:
    shown = line.text.strip()
    shown = shown if len(shown) <= 120 else f"{shown[:120]}..."
    return BadRecord(line.position, reason, f"{finding}: {shown}" if finding else shown)


def undecodable(line: Line, encoding: str) -> BadRecord:
    return bad_line(line, "wrong encoding", f"the file is read as {encoding}, and `encoding` names another")
