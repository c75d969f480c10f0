"""Parse JSON Lines and JSON arrays into records."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from etl.errors import InputError
from etl.sources.base import BadRecord
from etl.sources.lines.decoded import UTF8, Line, excerpt, transcoded, undecodable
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

    def add_text(self, data: bytes, position: int, encoding: str) -> None:
        """Parse one record from UTF-8. `encoding` is the file's, for messages."""
        try:
            self.add(from_json(data, cache_strings="keys"), position)
        except ValueError as error:
            if data.startswith(codecs.BOM_UTF8):  # where files were concatenated
                self.add_text(data[3:], position, UTF8)
            elif data.strip():
                self.bad.append(_malformed(data, position, error, encoding))


def is_document(text: TextFile) -> bool:
    """Whether the file must be parsed from its start, since its records are not one to a line."""
    return bool(_DOCUMENT.match(text.head))


def parse_range(text: TextFile, encoding: str, block_bytes: int, start: int, stop: int) -> Iterator[Parsed]:
    """The records that begin in a range of bytes. A document has only one range."""
    if is_document(text):
        return _parse_document(text, encoding, block_bytes)
    return (parse_lines(lines, encoding) for lines in text.lines_within(block_bytes, start, stop))


def parse_lines(lines: Lines, encoding: str) -> Parsed:
    parsed = Parsed(size_bytes=int(lines.offsets[-1] - lines.offsets[0]) + len(lines.texts[-1]) + 1)
    texts = lines.texts if encoding == UTF8 else [transcoded(line, encoding) for line in lines.texts]
    for line, position in zip(texts, lines.positions.tolist(), strict=True):
        parsed.add_text(line, position, encoding)
    return parsed


def _malformed(line: bytes, position: int, error: ValueError, encoding: str) -> BadRecord:
    try:
        shown = line.decode()
    except UnicodeDecodeError as invalid:
        around = line[max(0, invalid.start - 30) : invalid.start + 30].decode(errors="backslashreplace")
        return undecodable(Line(around, 0, position, False), encoding)
    return BadRecord(position, "malformed JSON", f"{str(error).replace('line 1 ', '')}: {excerpt(shown)}")


def _parse_document(text: TextFile, encoding: str, block_bytes: int) -> Iterator[Parsed]:
    """Parse the items of an array, or a sequence of objects that each span several lines.

    A syntax error ends the build, since there is no telling where the next item starts. An item's position is its
    first line, or one more than the previous item's position if that is greater.
    """
    blocks, decoder = text.blocks(block_bytes), codecs.getincrementaldecoder(encoding)("surrogateescape")
    decode = json.JSONDecoder().raw_decode
    buffer, at, line, position, ended = "", 0, 1, 0, False
    # The tokens that may come next: `[`, `,`, `]`, `v` for a value and `.` for the end of the file.
    allowed, in_array = "[v", False
    parsed = Parsed()
    while True:
        start = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
        line, at, problem = line + buffer.count("\n", at, start), start, ""
        if at < len(buffer) and buffer[at] in "[,]" and buffer[at] in allowed:
            in_array, allowed = True, {"[": "v]", ",": "v", "]": "."}[buffer[at]]
            at += 1
            continue
        if at < len(buffer) and "v" not in allowed:
            expected = "a comma or `]`" if "," in allowed else "the end of the file, after the array"
            raise InputError(
                f"{text.file}, line {line}: expected {expected}, and found {excerpt(buffer[at : at + 40])}"
            )
        if at < len(buffer):
            try:
                value, end = decode(buffer, at)
            except json.JSONDecodeError as error:
                problem = f"line {line + buffer.count(chr(10), at, error.pos)}: not valid JSON ({error.msg})"
                # Reading more text can only fix an error in the last token.
                if error.pos < len(buffer) - 16 and not error.msg.startswith("Unterminated"):
                    raise InputError(f"{text.file}, {problem}.") from None
            except RecursionError:
                raise InputError(f"{text.file}, line {line}: the value is nested too deeply.") from None
            else:
                if end < len(buffer) - 16 or ended:
                    position = max(line, position + 1)
                    parsed.size_bytes += end - at
                    # Python's parser accepts half a surrogate pair, which no Arrow string can hold.
                    if _SURROGATE.search(buffer, at, end):
                        parsed.add_text(buffer[at:end].encode(errors="surrogateescape"), position, encoding)
                    else:
                        parsed.add(value, position)
                    line, at, allowed = line + buffer.count("\n", at, end), end, ",]" if in_array else "v."
                    continue
        if ended and (problem or "." not in allowed):
            problem = problem or f"line {line}: the array is not closed"
            raise InputError(f"{text.file}, {problem}. Is the file cut off?")
        if parsed.size_bytes:
            yield parsed
            parsed = Parsed()
        if ended:
            return
        text.file.check_line(len(buffer) - at)
        # The buffer at least doubles, so that a long record is parsed only a few times.
        more = [buffer[at:]]
        while not ended and sum(map(len, more[1:])) <= len(more[0]):
            block = next(blocks, None)
            ended = block is None
            more.append(decoder.decode(block or b"", final=ended))
        buffer, at = "".join(more), 0
