"""Find the messages of an Arrow IPC stream from any offset. A stream has no index, so headers are searched for."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from etl.sources.range_file import LARGEST_READ_BYTES, RangeFile

MARK = b"\xff\xff\xff\xff"
SCHEMA, RECORD_BATCH, END = 1, 3, 0

# The mark, then a length that is a multiple of 8 and below 16 MiB.
_MESSAGE_START = re.compile(rb"(?=\xff\xff\xff\xff[%s]..\x00)" % re.escape(bytes(range(0, 256, 8))), re.DOTALL)
_SMALLEST_READ_BYTES = 16 << 10
# A local message above this size is mapped, so that only the pages in use take memory.
_MAPPED_BYTES = 16 << 20


class Header(NamedTuple):
    offset: int
    end: int
    kind: int
    rows: int = 0
    compressed: bool = False


class IpcFile(RangeFile):
    # How far to read beyond what is asked for, so that small messages share a request.
    _ahead_bytes = _SMALLEST_READ_BYTES

    def header(self, offset: int) -> Header | None:
        """The header of the message at `offset`. None if no message starts there, or if the file ends within it."""
        prefix = bytes(self.view(offset, 8, self._ahead_bytes))
        if offset == self.file.size_bytes or prefix == MARK + bytes(4):
            return Header(offset, offset + len(prefix), END)
        size = int.from_bytes(prefix[4:], "little")
        if not prefix.startswith(MARK) or size % 8 or size >= 1 << 26:
            return None
        try:
            table = _Table(bytes(self.view(offset + 8, size, self._ahead_bytes)))
            version, kind, end = table.number(0, "<h"), table.number(1, "<B"), offset + 8 + size + table.number(3, "<q")
            if not (3 <= version <= 8 and 1 <= kind <= 3 and offset + 8 + size <= end <= self.file.size_bytes):
                return None
            batch = table.child(2)
            details = (batch.number(0, "<q"), bool(batch.field_offset(3))) if kind == RECORD_BATCH else ()
        except struct.error:
            return None
        return Header(offset, end, kind, *details)

    def batch_at(self, offset: int) -> Header | None:
        """The record batch at `offset`, if another message or the end follows it, which data is unlikely to mimic."""
        header = self.header(offset)
        if header is None or header.kind != RECORD_BATCH:
            return None
        # A second reader, so that this one keeps its buffer.
        return header if IpcFile(self.file, self.options).header(header.end) else None

    def first_batch(self, start: int, stop: int) -> Header | None:
        """The first record batch that starts in this range."""
        size = 4 * _SMALLEST_READ_BYTES
        while start < stop:
            data = bytes(self.view(start, min(size, stop - start) + 7, self._ahead_bytes))
            for match in _MESSAGE_START.finditer(data):
                offset = start + match.start()
                if offset % 8 == 0 and offset < stop and (header := self.batch_at(offset)):
                    return header
            start, size = start + size, min(2 * size, LARGEST_READ_BYTES)
        return None

    def batches(self, offset: int, stop: int) -> Iterator[Header]:
        """The record batches from the one at `offset` on, as long as they start before `stop`."""
        while (header := self.header(offset)) and header.kind == RECORD_BATCH and offset < stop:
            yield header
            doubled = min(2 * self._ahead_bytes, LARGEST_READ_BYTES // 4, stop - header.end)
            self._ahead_bytes = max(_SMALLEST_READ_BYTES, doubled)
            offset = header.end
        # The reader of the next part searches for this batch, and would silently skip a damaged one.
        if header is None or (header.kind != END and not self.batch_at(offset)):
            raise pa.ArrowInvalid(f"no whole record batch at or after byte {offset}")

    def rows_between(self, offset: int, stop: int) -> int:
        """Count the rows of the record batches that start between the message at `offset` and `stop`."""
        rows = 0
        while offset < stop and (header := self.header(offset)) and header.kind != END:
            rows, offset = rows + header.rows, header.end
        return rows

    def message(self, header: Header) -> pa.Buffer:
        size = header.end - header.offset
        if size > _MAPPED_BYTES and self.file.is_local:
            with pa.memory_map(self.file.uri) as mapped:
                mapped.seek(header.offset)
                return mapped.read_buffer(size)
        return pa.py_buffer(self.view(header.offset, size, self._ahead_bytes))


class _Table:
    """As much of a FlatBuffers table as a header needs. pyarrow cannot read a header without its body."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)

    def field_offset(self, field: int) -> int:
        """A field's offset, or 0 if the field has its default value."""
        vtable = self._at - self._unpack("<i", self._at)
        known = 4 + 2 * field < self._unpack("<H", vtable)
        within = self._unpack("<H", vtable + 4 + 2 * field) if known else 0
        return self._at + within if within else 0

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self.field_offset(field)) else 0

    def child(self, field: int) -> "_Table":
        return _Table(self._data, self.field_offset(field))

    def _unpack(self, code: str, at: int) -> int:
        return struct.unpack_from(code, self._data, at if at >= 0 else len(self._data))[0]
