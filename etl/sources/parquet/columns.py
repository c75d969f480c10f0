"""Decode the strings and numbers of a Parquet row group with compiled loops, in about half of pyarrow's time.

This is only a fast path: pyarrow reads the columns that it leaves out, and reports any damage.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.base import Request
from etl.sources.parquet import page_headers as header
from etl.sources.parquet import value_kernels as kernels
from etl.sources.parquet.footer import Chunks
from etl.sources.parquet.pages import CODECS, Page, UnreadableError, decompressed, expect
from etl.sources.parquet.value_kernels import SLACK, VARYING
from etl.storage.arrays import to_arrow, with_validity

_BATCHES_OF_ROOM, _SPARE_INDICES = 6, 2 * kernels.AHEAD + 1
# A column holds an index and a flag for each row.
_ROW_BYTES = 5
_STORED = {
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32()), ("INT32", 4)),
    **dict.fromkeys((pa.string(), pa.large_string()), ("BYTE_ARRAY", VARYING)),
    pa.int64(): ("INT64", 8),
    pa.float32(): ("FLOAT", 4),
    pa.float64(): ("DOUBLE", 8),
}
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE", "RLE_DICTIONARY", "BIT_PACKED"}
# The lengths of strings so short are not added up.
_SHORT_BYTES = 32


class Column:
    """One column of a row group. Its entries are those of the dictionary, and then the values of the plain pages."""

    def __init__(
        self, handle: pa.NativeFile, chunk: pq.ColumnChunkMetaData, kind: pa.DataType, optional: bool, encoded: bool
    ) -> None:
        """Strings that are `encoded` are given as dictionary arrays. `size_bytes` is at least that of all rows."""
        self._kind, self._width, rows = kind, _STORED[kind][1], chunk.num_values
        self._pages = np.empty(chunk.total_uncompressed_size + SLACK, np.uint8)
        self._present, self._indices = np.ones(rows + SLACK, np.uint8), np.empty(rows + _SPARE_INDICES, np.int32)
        # The rows that were decoded and the values among them; later, those that were taken.
        self._row = self._value = self._known = 0
        self._parts: list[np.ndarray] = []
        for page in decompressed(handle, chunk, self._pages):
            self._add(page, rows, optional)
        expect(self._row == rows and any(map(len, self._parts)))
        self._entries = np.concatenate(self._parts)
        self._indices[self._value : self._value + _SPARE_INDICES] = 0
        self.longest_bytes = int(self._entries[:, 1].max()) if self._width == VARYING else self._width
        self._dictionary, self._parts = None, []
        if encoded:
            self._numbers = np.arange(len(self._entries) + _SPARE_INDICES, dtype=np.int32) % len(self._entries)
            self._dictionary = self._strings(self._numbers, np.ones(len(self._entries), np.uint8), len(self._entries))
        self.size_bytes = rows * (kind.byte_width if self._width else 4)
        if self._width == VARYING and not encoded:
            self.size_bytes += self._text_bytes(self._indices[: self._value])
        else:
            self._pages = np.empty(0, np.uint8)
        self.held_bytes = self._pages.nbytes + self._entries.nbytes + _ROW_BYTES * rows
        self._row = self._value = 0

    def take(self, count: int) -> pa.Array:
        """The next rows, as an array that does not keep the row group in memory."""
        present, indices = self._present[self._row : self._row + count], self._indices[self._value :]
        filled = int(np.count_nonzero(present))
        self._row, self._value = self._row + count, self._value + filled
        if self._width == VARYING and self._dictionary is None:
            return self._strings(indices, present, filled)
        entries = self._entries if self._dictionary is None else self._numbers
        if self._dictionary is not None and filled == count:
            values = indices[:count].copy()
        else:
            kernels.place_numbers(entries, indices, present, values := np.empty(count, entries.dtype))
        if self._dictionary is not None:
            numbers = with_validity(to_arrow(values), present.view(np.bool_))
            return pa.DictionaryArray.from_arrays(numbers, self._dictionary, safe=False)
        if self._kind.byte_width < self._width:
            values = values.astype(f"i{self._kind.byte_width}")
        return with_validity(to_arrow(values), present.view(np.bool_)).view(self._kind)

    def _add(self, page: Page, rows: int, optional: bool) -> None:
        (fields, start, stop), pages = page, self._pages
        if fields[header.TYPE] == header.DICTIONARY_PAGE:
            expect(not self._row and not self._parts)
            expect(fields[header.ENTRY_ENCODING] in (header.PLAIN, header.PLAIN_DICTIONARY))
            self._parts.append(self._plain(start, stop, fields[header.ENTRIES]))
            self._known = len(self._parts[0])
            return
        if fields[header.TYPE] == header.SECOND_DATA_PAGE:
            count, encoding = fields[header.SECOND_ROWS], fields[header.SECOND_ENCODING]
            levels, start = start, start + fields[header.LEVELS_SIZE]
        else:
            count, encoding, levels = fields[header.ROWS], fields[header.ENCODING], start + 4
            expect(fields[header.TYPE] == header.DATA_PAGE)
            if optional:
                expect(fields[header.LEVEL_ENCODING] == header.RUNS)
                start = levels + int.from_bytes(pages[start:levels].data, "little")
        expect(0 < count <= rows - self._row and start <= stop)
        filled = count
        if optional:
            expect(kernels.read_flags(pages, levels, start, count, self._present, self._row))
            filled = int(np.count_nonzero(self._present[self._row : self._row + count]))
        indices, known = self._indices[self._value :], sum(map(len, self._parts))
        if encoding == header.PLAIN:
            self._parts.append(self._plain(start, stop, filled))
            indices[:filled] = np.arange(known, known + filled, dtype=np.int32)
        else:
            expect(encoding in (header.PLAIN_DICTIONARY, header.RUN_DICTIONARY))
            expect(kernels.read_runs(pages, start + 1, stop, int(pages[start]), filled, indices))
            expect(not filled or indices[:filled].view(np.uint32).max() < self._known)
        self._row, self._value = self._row + count, self._value + filled

    def _plain(self, start: int, stop: int, count: int) -> np.ndarray:
        """The bits of numbers, or the spans of strings."""
        expect(0 <= count * (self._width or 4) <= stop - start)
        if self._width:
            expect(count * self._width == stop - start)
            return self._pages[start : start + count * self._width].view(f"i{self._width}")
        expect(kernels.find_values(self._pages, start, stop, VARYING, count, spans := np.empty((count, 2), np.int32)))
        return spans

    def _text_bytes(self, indices: np.ndarray) -> int:
        """No less than the bytes of these strings."""
        if self.longest_bytes <= _SHORT_BYTES:
            return self.longest_bytes * len(indices)
        return int(self._entries[:, 1][indices].sum(dtype=np.int64))

    def _strings(self, indices: np.ndarray, present: np.ndarray, filled: int) -> pa.Array:
        if (size_bytes := self._text_bytes(indices[:filled])) >> 31:
            raise pa.ArrowCapacityError("a batch of strings passes 2 GiB")
        offsets, data = np.zeros(len(present) + 1, np.int32), np.empty(size_bytes + SLACK, np.uint8)
        kernels.place_strings(self._pages, self._entries, indices, present, offsets, data)
        mask = to_arrow(present.view(np.bool_)).buffers()[1] if filled < len(present) else None
        buffers = [mask, pa.py_buffer(offsets), pa.py_buffer(data[: offsets[-1]])]
        return pa.Array.from_buffers(pa.string(), len(present), buffers, len(present) - filled)


def read_columns(
    reader: pq.ParquetFile, handle: pa.NativeFile, chunks: Chunks, rows: int, encoded: list[str], request: Request
) -> dict[str, Column]:
    """Decode as many of a row group's `chunks` as fit in a few batches' memory."""
    schema = reader.schema_arrow
    kinds = {own.name: own.type.value_type if pa.types.is_dictionary(own.type) else own.type for own in schema}
    if len(kinds) < len(schema):
        return {}
    leaves = [(reader.schema.column(number), chunk) for number, chunk in chunks.items()]
    leaves = [(leaf, chunk) for leaf, chunk in leaves if leaf.path == leaf.name and kinds.get(leaf.name) in _STORED]
    columns, room = {}, _BATCHES_OF_ROOM * request.chunk_bytes
    # Strings come first, since they gain the most.
    for leaf, chunk in sorted(leaves, key=lambda pair: pair[0].physical_type != "BYTE_ARRAY"):
        stored, width = _STORED[kinds[leaf.name]]
        # The entries are held apart from their pages, and a string's span takes at most twice its bytes there.
        needed = (2 if width else 3) * chunk.total_uncompressed_size + _ROW_BYTES * rows
        is_known = chunk.compression in CODECS and _ENCODINGS.issuperset(chunk.encodings) and not chunk.file_path
        is_flat = leaf.physical_type == stored and not leaf.max_repetition_level and chunk.num_values == rows
        if is_known and is_flat and chunk.total_uncompressed_size > 0 and needed <= room:
            with suppress(UnreadableError):
                optional = leaf.max_definition_level > 0
                columns[leaf.name] = Column(handle, chunk, kinds[leaf.name], optional, leaf.name in encoded)
                room -= columns[leaf.name].held_bytes
    return columns
