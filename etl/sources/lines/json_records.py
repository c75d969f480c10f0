"""Parsing JSON Lines and JSON arrays into records. A file is one or the other by its content, not by its name."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic_core import from_json

from etl.errors import InputError
from etl.sources.base import BadRecord
from etl.sources.lines.decoded import UTF8, Line, transcoded, undecodable
from etl.sources.lines.file import Lines, TextFile

# An array, or objects that are spread over several lines each.
_DOCUMENT = re.compile(r"\s*(\[|\{[ \t\r]*\n\s*\")")
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\udc80-\udcff]")


@dataclass
class Parsed:
    records: list[dict[str, Any]] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)
    size_bytes: int = 0

    def add(self, value: Any, position: int) -> None:
        if type(value) is dict:
            self.records.append(value)
            self.positions.append(position)
        else:
            self.bad.append(BadRecord(position, "not a JSON object", excerpt(json.dumps(value))))


def is_document(text: TextFile) -> bool:
    """Whether the file must be parsed from its start, since its records are not one to a line."""
    return bool(_DOCUMENT.match(text.head))


def parse_range(text: TextFile, encoding: str, block_bytes: int, start: int, stop: int) -> Iterator[Parsed]:
    """The records that begin in a range of bytes. A document has only one range."""
    if is_document(text):
        return _values(text, encoding, block_bytes)
    return (parse_lines(lines, encoding) for lines in text.lines_within(block_bytes, start, stop))


def parse_lines(lines: Lines, encoding: str) -> Parsed:
    parsed = Parsed(size_bytes=int(lines.offsets[-1] - lines.offsets[0]) + len(lines.texts[-1]) + 1)
    texts = lines.texts if encoding == UTF8 else [transcoded(line, encoding) for line in lines.texts]
    for line, position in zip(texts, lines.positions.tolist(), strict=True):
        try:
            parsed.add(from_json(line, cache_strings="keys"), position)
        except ValueError as error:
            if line.startswith(codecs.BOM_UTF8):  # of files that were joined
                again = parse_lines(Lines([line[3:]], np.zeros(1, np.int64), np.array([position])), UTF8)
                parsed.records += again.records
                parsed.positions += again.positions
                parsed.bad += again.bad
            elif line.strip():
                parsed.bad.append(_malformed(line, position, error, encoding))
    return parsed


def _malformed(line: bytes, position: int, error: ValueError, encoding: str) -> BadRecord:
    try:
        shown = line.decode()
    except UnicodeDecodeError as fault:
        around = line[max(0, fault.start - 30) : fault.start + 30].decode(errors="backslashreplace")
        return undecodable(Line(around, 0, position, False), encoding)
    return BadRecord(position, "malformed JSON", f"{str(error).replace('line 1 ', '')}: {excerpt(shown)}")


def _values(text: TextFile, encoding: str, block_bytes: int) -> Iterator[Parsed]:
    """The items of an array, or objects that follow one another. After a fault there is no telling where the next
    one starts, so it ends the build. A position is an item's first line, or one more than the last item's."""
    blocks, decoder = text.blocks(block_bytes), codecs.getincrementaldecoder(encoding)("surrogateescape")
    decode = json.JSONDecoder().raw_decode
    held, at, line, position, ended = "", 0, 1, 0, False
    # What may come next, of `[`, `,`, `]`, `v` for a value and `.` for the end.
    allowed, in_array = "[v", False
    parsed = Parsed()
    while True:
        start = _SPACE.match(held, at).end()  # type: ignore[union-attr]
        line, at, fault = line + held.count("\n", at, start), start, ""
        if at < len(held) and held[at] in "[,]" and held[at] in allowed:
            in_array, allowed = True, {"[": "v]", ",": "v", "]": "."}[held[at]]
            at += 1
            continue
        if at < len(held) and "v" not in allowed:
            expected = "a comma or `]`" if "," in allowed else "the end of the file, after the array"
            raise InputError(f"{text.file}, line {line}: expected {expected}, and found {excerpt(held[at : at + 40])}")
        if at < len(held):
            try:
                value, end = decode(held, at)
            except json.JSONDecodeError as error:
                fault = f"line {line + held.count(chr(10), at, error.pos)}: not valid JSON ({error.msg})"
                # Unless the fault is in the last token, more text cannot mend it.
                if error.pos < len(held) - 16 and not error.msg.startswith("Unterminated"):
                    raise InputError(f"{text.file}, {fault}.") from None
            except RecursionError:
                raise InputError(f"{text.file}, line {line}: the value is nested too deeply.") from None
            else:
                if end < len(held) - 16 or ended:
                    position = max(line, position + 1)
                    _add_checked(parsed, value, held[at:end], position, encoding)
                    line, at, allowed = line + held.count("\n", at, end), end, ",]" if in_array else "v."
                    continue
        if ended and (fault or "." not in allowed):
            raise InputError(f"{text.file}, {fault or f'line {line}: the array is not closed'}. Is the file cut off?")
        if parsed.size_bytes:
            yield parsed
            parsed = Parsed()
        if ended:
            return
        text.file.check_line(len(held) - at)
        # What is held at least doubles, so that a long record is parsed only a few times.
        more = [held[at:]]
        while not ended and sum(map(len, more[1:])) <= len(more[0]):
            block = next(blocks, None)
            ended = block is None
            more.append(decoder.decode(block or b"", final=ended))
        held, at = "".join(more), 0


def _add_checked(parsed: Parsed, value: Any, source: str, position: int, encoding: str) -> None:
    """Python's parser lets half a surrogate pair through, which no Arrow string can hold."""
    parsed.size_bytes += len(source)
    if _SURROGATE.search(source):
        data = source.encode(errors="surrogateescape")
        try:
            from_json(data)
        except ValueError as error:
            parsed.bad.append(_malformed(data, position, error, encoding))
            return
    parsed.add(value, position)


def excerpt(text: str) -> str:
    text = text.strip().encode(errors="replace").decode()
    return text if len(text) <= 120 else f"{text[:120]}..."
