"""Detect the encoding of text files and decode their lines. `TextFormat` is the base of the text formats."""

import codecs
import re
from abc import ABC
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import field_validator

from etl.encoding import detect_encoding
from etl.errors import InputError
from etl.sources.base import WHOLE_FILE, BadRecord, Format, Probing, for_each_file
from etl.sources.lines.file import TextFile, split_positions
from etl.sources.lines.ranges import ByteRange, ranges_of, scan_ranges
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

BLOCK_BYTES = 1 << 20
UTF8 = "utf-8"
WRONG_ENCODING = "wrong encoding"

_CONTEXT_BYTES = 2 << 10
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_SAMPLE_WORD = re.compile(r"\w{0,20}[^\0-\x7f\s](?:\w|[^\0-\x7f\s]){0,20}")


class Encoding(NamedTuple):
    """How one file is decoded."""

    name: str = UTF8
    note: str = ""
    """A notice for the user, if a legacy encoding was guessed."""

    @property
    def notes(self) -> dict[str, str]:
        """`note` in the form of `Probe.notes`."""
        return {WHOLE_FILE: self.note} if self.note else {}


# None means ASCII. An error is returned, not raised: it counts only if no earlier range of the file gave an encoding.
_Detected = Encoding | InputError | None


class Line(NamedTuple):
    text: str
    """The line without its line feed, but with any carriage return."""
    offset: int
    position: int
    valid: bool
    """Whether the line's bytes are valid in the file's encoding."""


class TextFormat(Format, ABC):
    position_unit: ClassVar[str] = "line"

    encoding: str | None = None
    """The encoding of files without a byte order mark. By default UTF-8 or Windows-1252 is detected."""

    @field_validator("encoding", check_fields=False)
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            if name is not None and b"a\n,".decode(name, "replace") != "a\n,":
                raise ValueError(f"`{name}` is read only from files with a byte order mark, and then needs no option")
        except LookupError:
            raise ValueError(f"`{name}` is not an encoding that Python knows") from None
        return name

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return split_positions(positions)

    def find_encoding(self, text: TextFile, within_bytes: int | None = None) -> Encoding:
        """Detect the encoding from the first non-ASCII block. It is UTF-8 if none starts in `within_bytes`."""
        return _or_raise(self._encoding_at_start(text, within_bytes))

    def find_encodings(self, files: Sequence[SourceFile], probing: Probing) -> list[Encoding]:
        """Detect each file's encoding. Large files that start as ASCII are searched on the cluster."""
        options = probing.storage_options
        starts = for_each_file("find encodings", partial(self._open_and_detect, options), files, probing)
        found = {file.uri: encoding for file, (encoding, _) in zip(files, starts, strict=True) if encoding}
        ranges = [] if probing.sampled else [byte_range for _, remaining in starts for byte_range in remaining]
        scans = [(byte_range, partial(_detect_in_range, options)) for byte_range in ranges]
        for byte_range, encoding in zip(ranges, scan_ranges("find encodings", scans, probing), strict=True):
            if encoding:
                found.setdefault(byte_range.file.uri, encoding)
        return [_or_raise(found.get(file.uri)) for file in files]

    def _open_and_detect(self, options: Options, file: SourceFile) -> tuple[_Detected, list[ByteRange]]:
        """The encoding of the file's start, and the ranges that remain to be searched."""
        text = TextFile(file, options)
        encoding = self._encoding_at_start(text, BLOCK_BYTES)
        done = encoding or (text.can_be_cut and file.size_bytes <= BLOCK_BYTES)
        return encoding, [] if done else ranges_of(file, text.can_be_cut)

    def _encoding_at_start(self, text: TextFile, within_bytes: int | None) -> _Detected:
        if text.has_bom:
            return Encoding()
        if self.encoding:
            return Encoding(codecs.lookup(self.encoding).name.removesuffix("-sig"))
        if 8 * text.head.count("\0") > len(text.head):
            return InputError(f"{text.file}: this is not text, or it is UTF-16 without a byte order mark.")
        return _detect(text, 0, within_bytes)


def _or_raise(found: _Detected) -> Encoding:
    if isinstance(found, InputError):
        raise found
    return found or Encoding()


def _detect_in_range(options: Options, byte_range: ByteRange) -> _Detected:
    text = TextFile(byte_range.file, options)
    return _detect(text, byte_range.start, byte_range.stop if text.can_be_cut else None)


def _detect(text: TextFile, start: int, stop: int | None) -> _Detected:
    if not (sample := _first_non_ascii(text, start, stop)):
        return None
    if (name := detect_encoding(sample)) is None:
        return InputError(
            f"{text.file}: the text is not UTF-8, and not clearly Windows-1252. Name its `encoding` under `source`, as "
            "in `encoding: cp1252` or `encoding: shift_jis`. With `encoding: utf-8`, damaged records are rejected."
        )
    if name == "utf_8":
        return Encoding()
    word = _SAMPLE_WORD.search(sample.decode(name))
    example = f", which gives `{word[0]}`" if word else ""
    remedy = "If that is wrong, set `encoding` under `source`."
    return Encoding(name, f"{text.file} is not UTF-8, and is read as {name}{example}. {remedy}")


def _first_non_ascii(text: TextFile, start: int, stop: int | None) -> bytes:
    """About a block of text from just before the first byte that is not ASCII. Empty if none comes before `stop`."""
    blocks, offset = text.blocks(BLOCK_BYTES, start, stop), start
    for block in blocks:
        if not block.isascii() and (first := _NOT_ASCII.search(block)):
            sample = block[max(0, first.start() - _CONTEXT_BYTES) :]
            while len(sample) < BLOCK_BYTES and (more := next(blocks, None)):
                sample += more
            if len(sample) <= _CONTEXT_BYTES:
                return sample
            # The library judges a long text by a few places, which must not all be ASCII.
            return b"\n".join(line for line in sample.split(b"\n") if not line.isascii())
        offset += len(block)
        if stop is not None and offset >= stop:
            break
    return b""


def decoded_lines(text: TextFile, encoding: str, start: int = 0, *, numbered: bool = True) -> Iterator[Line]:
    """Decode the lines from offset `start` to the end of the file."""
    for lines in text.lines(BLOCK_BYTES, start, numbered=numbered):
        for data, offset, position in zip(lines.texts, lines.offsets.tolist(), lines.positions.tolist(), strict=True):
            yield decoded_line(data, encoding, offset, position)


def decoded_line(data: bytes, encoding: str, offset: int, position: int) -> Line:
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return Line(data.decode(encoding), offset, position, True)
    except UnicodeDecodeError:
        return Line(data.decode(encoding, "replace"), offset, position, False)


def as_utf8(data: bytes, encoding: str) -> bytes | None:
    """Convert whole lines to UTF-8. Returns None if a line is invalid, so that each must be decoded by itself."""
    if encoding == UTF8 and data.isascii():
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeError:
        return None


def transcoded(data: bytes, encoding: str) -> bytes:
    """Convert whole lines to UTF-8, for a parser of bytes. Invalid input comes out as invalid UTF-8."""
    if encoding == UTF8:
        return data
    return as_utf8(data, encoding) or data.decode(encoding, "replace").encode().replace("\ufffd".encode(), b"\xff")


def excerpt(text: str) -> str:
    text = text.strip().encode(errors="replace").decode()
    return text if len(text) <= 120 else f"{text[:120]}..."


def bad_line(line: Line, reason: str, finding: str = "") -> BadRecord:
    shown = excerpt(line.text)
    return BadRecord(line.position, reason, f"{finding}: {shown}" if finding else shown)


def undecodable(line: Line, encoding: str) -> BadRecord:
    return bad_line(line, WRONG_ENCODING, f"the file is read as {encoding}, and `encoding` names another")
