"""Plain text, in which a record is a line, a paragraph or a whole file."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.lines.decoded import Line, TextFormat, undecodable
from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

_SCHEMA = pa.schema({"text": pa.string(), "file": pa.string()})
# A record is tokenized whole, which takes many times its size in memory.
_LONGEST_BYTES = 32 << 20


class PlainText(TextFormat):
    """Text files, also compressed. They give the columns `text` and `file`, which is the path within the source."""

    record: Literal["line", "paragraph", "file"] = "line"
    """What one record is. Empty lines separate paragraphs, and are never records."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return all(suffix_of(file) in ("txt", "text", "md", "rst") for file in files)

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        cut = for_each_file("plan", partial(self._parts, probing.part_bytes, probing.storage_options), files, probing)
        return [
            Probe(_SCHEMA, [part._replace(detail=encoding.name) for part in parts], notes=encoding.notes)
            for parts, encoding in zip(cut, self.find_encodings(files, probing), strict=True)
        ]

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        text, block_bytes = TextFile(file, request.storage_options), request.chunk_bytes
        cut = {"line": _lines, "paragraph": _paragraphs, "file": _whole_file}[self.record]
        for records in cut(text, block_bytes, parts[0].start, parts[-1].stop):
            for first in range(0, len(records), request.chunk_rows):
                yield _decoded(file, records[first : first + request.chunk_rows], parts[0].detail)

    def _parts(self, part_bytes: int, options: Options, file: SourceFile) -> list[Part]:
        text = TextFile(file, options)
        # In UTF-16 every space and line feed has a zero byte, whatever the script. A stray one is just a character.
        if 2 * text.head.count("\0") > text.head.count(" ") + text.head.count("\n"):
            raise InputError(f"{file}: not a text file, or UTF-16 without a byte order mark. Save it as UTF-8.")
        return text.parts(None if self.record == "file" else part_bytes)


# A record's position and bytes.
_Record = tuple[int, bytes]


def _lines(text: TextFile, block_bytes: int, start: int, stop: int) -> Iterator[list[_Record]]:
    for lines in text.lines_within(block_bytes, start, stop):
        pairs = zip(lines.positions.tolist(), lines.texts, strict=True)
        yield [(position, line.removesuffix(b"\r")) for position, line in pairs if line.strip()]


def _paragraphs(text: TextFile, block_bytes: int, start: int, stop: int) -> Iterator[list[_Record]]:
    """A range owns each paragraph that follows one of its empty lines. The first range also owns the first."""
    in_range, first, size_bytes = start == 0, 0, 0
    paragraph: list[bytes] = []
    for lines in text.lines(block_bytes, start, stop):
        done = []
        for line, offset, position in zip(lines.texts, lines.offsets.tolist(), lines.positions.tolist(), strict=True):
            blank = not line.strip()
            if blank and paragraph:
                done.append((first, b"\n".join(paragraph)))
                paragraph, size_bytes = [], 0
            if text.can_be_cut and offset >= stop and (blank or not in_range):
                yield done
                return
            if blank:
                in_range = True
            elif in_range:
                first, size_bytes = first if paragraph else position, size_bytes + len(line)
                paragraph.append(line.removesuffix(b"\r"))
        _check_size(text.file, "a paragraph", size_bytes, "line")
        yield done
    if paragraph:
        yield [(first, b"\n".join(paragraph))]


def _whole_file(text: TextFile, block_bytes: int, start: int, stop: int) -> Iterator[list[_Record]]:
    data = bytearray()
    for block in text.blocks(block_bytes):
        data += block
        _check_size(text.file, "the file", len(data), "paragraph")
    yield [(1, bytes(data).replace(b"\r\n", b"\n"))]


def _check_size(file: SourceFile, what: str, size_bytes: int, smaller: str) -> None:
    if size_bytes > _LONGEST_BYTES:
        raise InputError(
            f"{file}: {what} is over {_LONGEST_BYTES >> 20} MiB, too much for one record. Use `record: {smaller}`."
        )


def _decoded(file: SourceFile, records: list[_Record], encoding: str) -> Records:
    texts, positions, bad = [], [], []
    for position, data in records:
        try:
            texts.append(data.decode(encoding))
            positions.append(position)
        except UnicodeDecodeError as error:
            around = data[max(0, error.start - 30) : error.start + 30].decode(encoding, "backslashreplace")
            bad.append(undecodable(Line(around, 0, position, False), encoding))
    name = file.name.encode(errors="replace").decode()
    rows = pa.RecordBatch.from_arrays([pa.array(texts, pa.string()), pa.repeat(name, len(texts))], schema=_SCHEMA)
    return Records(rows, np.array(positions, np.int64), bad)
