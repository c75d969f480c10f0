"""Finding the messages of an Arrow IPC stream from any byte on. It has no index, but each has a header."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from etl.sources.lines.file import ForwardFile
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options, protocol_of

MARK = b"\xff\xff\xff\xff"
SCHEMA, RECORD_BATCH, END = 1, 3, 0

# The mark, then a length that is a multiple of 8 and below 16 MiB.
_LIKELY = re.compile(rb"(?=\xff\xff\xff\xff[%s]..\x00)" % re.escape(bytes(range(0, 256, 8))), re.DOTALL)
_SMALLEST_READ_BYTES, _LARGEST_READ_BYTES = 16 << 10, 4 << 20
# A local message above this size is mapped, so that only the pages in use take memory.
_MAPPED_BYTES = 16 << 20


class Header(NamedTuple):
    offset: int
    end: int
    kind: int
    rows: int = 0
    compressed: bool = False


class Stream:
    def __init__(self, file: SourceFile, options: Options) -> None:
        self._file, self._options = file, options
        self._start, self._held = 0, b""
        # How far to read beyond what is asked for, so that small messages share a request.
        self.ahead_bytes = _SMALLEST_READ_BYTES

    def read(self, offset: int, size: int) -> memoryview:
        """Fewer bytes at the end of the file."""
        end, held_end = min(offset + size, self._file.size_bytes), self._start + len(self._held)
        if offset < self._start or end > held_end:
            kept = self._held[offset - self._start :] if self._start <= offset else b""
            source = ForwardFile(self._file, self._options, offset + len(kept))
            self._start, self._held = offset, kept + source.read(size - len(kept) + self.ahead_bytes)
        return memoryview(self._held)[offset - self._start : max(offset, end) - self._start]

    def header(self, offset: int) -> Header | None:
        """None if no message starts here, or if the file ends within it."""
        prefix = bytes(self.read(offset, 8))
        if offset == self._file.size_bytes or prefix == MARK + bytes(4):
            return Header(offset, offset + len(prefix), END)
        size = int.from_bytes(prefix[4:], "little")
        if not prefix.startswith(MARK) or size % 8 or size >= 1 << 26:
            return None
        try:
            table = _Table(bytes(self.read(offset + 8, size)))
            version, kind, end = table.number(0, "<h"), table.number(1, "<B"), offset + 8 + size + table.number(3, "<q")
            if not (3 <= version <= 8 and 1 <= kind <= 3 and offset + 8 + size <= end <= self._file.size_bytes):
                return None
            batch = table.child(2)
            details = (batch.number(0, "<q"), bool(batch.place(3))) if kind == RECORD_BATCH else ()
        except struct.error:
            return None
        return Header(offset, end, kind, *details)

    def batch_at(self, offset: int) -> Header | None:
        """A record batch that another message or the end follows. No run of data is likely to pass for both."""
        header = self.header(offset)
        if header is None or header.kind != RECORD_BATCH:
            return None
        # Another reader, so that this one keeps its place.
        return header if Stream(self._file, self._options).header(header.end) else None

    def first_batch(self, start: int, stop: int) -> Header | None:
        """The first record batch that starts in this range."""
        size = 4 * _SMALLEST_READ_BYTES
        while start < stop:
            data = bytes(self.read(start, min(size, stop - start) + 7))
            for match in _LIKELY.finditer(data):
                offset = start + match.start()
                if offset % 8 == 0 and offset < stop and (header := self.batch_at(offset)):
                    return header
            start, size = start + size, min(2 * size, _LARGEST_READ_BYTES)
        return None

    def batches(self, offset: int, stop: int) -> Iterator[Header]:
        """From a record batch on, those that start before `stop`."""
        while (header := self.header(offset)) and header.kind == RECORD_BATCH and offset < stop:
            yield header
            self.ahead_bytes = max(
                _SMALLEST_READ_BYTES, min(2 * self.ahead_bytes, _LARGEST_READ_BYTES // 4, stop - header.end)
            )
            offset = header.end
        # Whoever reads on will search for this very batch, and must not pass over it unawares.
        if header is None or (header.kind != END and not self.batch_at(offset)):
            raise pa.ArrowInvalid(f"no whole record batch at or after byte {offset}")

    def rows_between(self, offset: int, stop: int) -> int:
        """The rows of the record batches that start from the message at `offset` until before `stop`."""
        rows = 0
        while offset < stop and (header := self.header(offset)) and header.kind != END:
            rows, offset = rows + header.rows, header.end
        return rows

    def message(self, header: Header) -> pa.Buffer:
        size = header.end - header.offset
        if size > _MAPPED_BYTES and protocol_of(self._file.uri) == "file":
            with pa.memory_map(self._file.uri) as mapped:
                mapped.seek(header.offset)
                return mapped.read_buffer(size)
        return pa.py_buffer(self.read(header.offset, size))


class _Table:
    """As much of a FlatBuffers table as a header needs. pyarrow reads none without the message's body."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)

    def place(self, field: int) -> int:
        """Where a field lies, or 0 if it has its default."""
        layout = self._at - self._unpack("<i", self._at)
        known = 4 + 2 * field < self._unpack("<H", layout)
        within = self._unpack("<H", layout + 4 + 2 * field) if known else 0
        return self._at + within if within else 0

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, place) if (place := self.place(field)) else 0

    def child(self, field: int) -> "_Table":
        return _Table(self._data, self.place(field))

    def _unpack(self, code: str, at: int) -> int:
        return struct.unpack_from(code, self._data, at if at >= 0 else len(self._data))[0]
