"""Read a text file from any offset, as blocks or lines. Compression and byte order marks are undone."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import Part
from etl.sources.http import without_query
from etl.sources.listing import SourceFile
from etl.sources.range_file import LARGEST_READ_BYTES, RangeFile, fetch
from etl.storage.filesystems import Options

# A line's position is its number, from 1. Beyond NUMBERED_BYTES of a file that is cut into byte ranges, counting
# lines would mean reading all that comes before, so there the position is the line's offset, with BY_OFFSET set.
BY_OFFSET = 1 << 39
NUMBERED_BYTES = 8 << 20

_CODECS = {"gzip": rb"\x1f\x8b", "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "bz2": rb"BZh[1-9]1AY&SY"}
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HEAD_BYTES, _FIRST_READ_BYTES = 4 << 10, 64 << 10
_USUAL_COMPRESSION = 4
_QUOTED = re.compile(r'"[^"]*"?')


class Lines(NamedTuple):
    texts: list[bytes]
    """The lines, without line feeds."""
    offsets: np.ndarray
    positions: np.ndarray


def split_positions(positions: np.ndarray, unit: str = "line") -> tuple[np.ndarray, list[str]]:
    """Implements `Format.places` for positions that may have BY_OFFSET set."""
    return positions & (BY_OFFSET - 1), np.where(positions & BY_OFFSET, "byte", unit).tolist()


def even_parts(size_bytes: int, part_bytes: int) -> list[Part]:
    """Byte ranges of equal size, at most `part_bytes` each."""
    count = -(-size_bytes // part_bytes)
    cuts = [size_bytes * i // count for i in range(count + 1)]
    return [Part(start, stop, stop - start) for start, stop in pairwise(cuts)]


def text_start(head: bytes) -> str:
    """Decompress and decode a file's first bytes as far as possible, for format detection."""
    if codec := _codec_of(head):
        stream, head = pa.CompressedInputStream(pa.BufferReader(head), codec), b""
        with suppress(OSError, pa.ArrowException):  # the stream is cut off
            while len(head) < _HEAD_BYTES and (more := stream.read(64)):
                head += more
    return head[:_HEAD_BYTES].decode(_encoding_of(head) or "utf-8-sig", "replace")


def suffix_of(file: SourceFile) -> str:
    """The file's extension, ignoring a compression suffix such as `.gz`."""
    name = re.sub(r"\.(gz|gzip|zst|zstd|bz2)$", "", without_query(file.address or file.uri).lower())
    return name.rpartition("/")[2].rpartition(".")[2]


class TextFile:
    def __init__(self, file: SourceFile, options: Options) -> None:
        self.file, self._options = file, options
        head = fetch(file, 0, _HEAD_BYTES, options)
        self._codec = _codec_of(head)
        if self._codec:
            head = next(self._decompressed(_HEAD_BYTES), b"")
        self._encoding = _encoding_of(head)
        self.head = head.decode(self._encoding or "utf-8-sig", "replace")
        # Excel's "CSV (Macintosh)" ends rows with CR, and lines within a quoted cell with LF.
        unquoted = _QUOTED.sub('"', self.head) if "\n" in self.head else self.head
        self._bare_returns = "\r" in unquoted[:-1] and "\n" not in unquoted
        self.bom_bytes = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        self.has_bom = bool(self._encoding or self.bom_bytes)
        self.can_be_cut = not (self._codec or self._encoding or self._bare_returns)

    def parts(self, part_bytes: int | None) -> list[Part]:
        """Cut the file into byte ranges. The file is one part if it cannot be cut, or if `part_bytes` is None."""
        size = self.file.size_bytes
        if not self.head:
            return []
        if not (self.can_be_cut and part_bytes):
            return [Part(0, size, size * (_USUAL_COMPRESSION if self._codec else 1))]
        return even_parts(size, part_bytes)

    def blocks(self, block_bytes: int, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The text from `start` to the end of the file, fetched lazily. Requests shrink near `stop`."""
        if self.can_be_cut:
            yield from self._plain(block_bytes, max(start, self.bom_bytes), stop)
            return
        decoder = codecs.getincrementaldecoder(self._encoding)() if self._encoding else None
        skip = self.bom_bytes
        try:
            for block in self._decompressed(block_bytes) if self._codec else self._plain(block_bytes, 0, None):
                block, skip = decoder.decode(block).encode() if decoder else block[skip:], 0
                yield block.replace(b"\r", b"\n") if self._bare_returns else block
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.file}: the file starts as {error.encoding} but has {error.reason}.") from None

    def lines(
        self, block_bytes: int, start: int = 0, stop: int | None = None, *, numbered: bool = True
    ) -> Iterator[Lines]:
        """The lines that begin at `start` or later, to the end of the file. `stop` is as for `blocks`.

        Unless `numbered`, nothing before `start` is read, and the positions mean nothing.
        """
        offset, number = self.bom_bytes if self.can_be_cut else 0, 1
        if start >= NUMBERED_BYTES or (start > offset and not numbered):
            offset = start - 1
        elif start > offset:
            while offset < start - 1:
                skipped = fetch(self.file, offset, min(start - 1 - offset, LARGEST_READ_BYTES), self._options)
                offset, number = offset + len(skipped), number + skipped.count(b"\n")
        for texts in self._split(self.blocks(block_bytes, offset, stop)):
            ends = offset + np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
            offsets, positions = np.concatenate([[offset], ends[:-1]]), np.arange(number, number + len(texts))
            if self.can_be_cut:
                positions = np.where(offsets < NUMBERED_BYTES, positions, offsets | BY_OFFSET)
            offset, number = int(ends[-1]), number + len(texts)
            first = int(offsets.searchsorted(start))
            if first < len(texts):
                yield Lines(texts[first:], offsets[first:], positions[first:])

    def lines_within(self, block_bytes: int, start: int, stop: int, *, numbered: bool = True) -> Iterator[Lines]:
        """The lines that begin in a range that `parts` returned."""
        for lines in self.lines(block_bytes, start, stop, numbered=numbered):
            count = int(lines.offsets.searchsorted(stop)) if self.can_be_cut else len(lines.texts)
            if count:
                yield Lines(lines.texts[:count], lines.offsets[:count], lines.positions[:count])
            if count < len(lines.texts):
                return

    def _split(self, blocks: Iterator[bytes]) -> Iterator[list[bytes]]:
        partial_line: list[bytes] = []
        for block in blocks:
            *texts, rest = block.split(b"\n")
            if texts:
                texts[0], partial_line = b"".join([*partial_line, texts[0]]), []
                yield texts
            partial_line.append(rest)
            self.file.check_line(sum(map(len, partial_line)))
        if last := b"".join(partial_line):
            yield [last]

    def _plain(self, block_bytes: int, start: int, stop: int | None) -> Iterator[bytes]:
        largest = min(block_bytes, LARGEST_READ_BYTES)
        size = min(_FIRST_READ_BYTES, largest)
        while block := fetch(self.file, start, size, self._options):
            yield block
            start += len(block)
            # Past `stop` only a line's end is missing, so reads start small again.
            size = min(4 * size, largest, largest if stop is None else abs(stop - start) + _HEAD_BYTES)

    def _decompressed(self, block_bytes: int) -> Iterator[bytes]:
        source = RangeFile(self.file, self._options, read_ahead=True)
        size = min(_FIRST_READ_BYTES, block_bytes)
        try:
            with pa.CompressedInputStream(pa.PythonFile(source, "r"), self._codec) as stream:
                while block := stream.read(size):
                    yield block
                    size = min(4 * size, block_bytes, LARGEST_READ_BYTES)
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(f"{self.file}: the {self._codec} stream is damaged or cut off ({error}).") from None


def _codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _CODECS.items() if re.match(magic, head)), None)


def _encoding_of(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _ENCODINGS.items() if head.startswith(mark)), None)
