"""Parquet files. A part is a row group, and it is streamed however large it is."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import TINY_FILE_BYTES, Format, Part, Probe, Probing, Records, Request, look_at, probe_each
from etl.sources.listing import SourceFile
from etl.sources.nested import roots_of
from etl.sources.pandas_index import range_index
from etl.sources.parquet.footer import Footer
from etl.sources.parquet.remote import MOST_COPIED_BYTES, column_ranges, local_copy
from etl.sources.parquet.row_groups import Decoder, open_reader
from etl.sources.parquet.times import mark_distant_times
from etl.sources.range_file import RangeFile, fetch
from etl.storage.ahead import read_soon
from etl.storage.filesystems import Options

_MAGIC = b"PAR1"
# A remote file this small takes one request.
_WHOLE_FILE_BYTES = 1 << 20
# From so many files on, loading compiled loops is quicker than asking pyarrow for each footer.
_MANY_FILES = 1000
# The system reads ahead well enough in a smaller row group, and a larger one might leave the cache before its use.
_WORTH_FETCHING = range(4 << 20, 256 << 20)


class Parquet(Format):
    """Parquet files, whatever their names."""

    reads_together: ClassVar[bool] = True

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        # The name counts too, so that a damaged first file is reported as such.
        return head.startswith(_MAGIC) or any(file.name.lower().endswith(".parquet") for file in files)

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        return probe_each(self._probe_one_of_many if len(files) >= _MANY_FILES else self.probe, files, probing)

    def _probe_one_of_many(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        if file.size_bytes <= TINY_FILE_BYTES:
            from etl.sources.parquet.small_files import footer_of

            footer = footer_of(_content(storage_options, file))
            if footer and not footer.layout.has_coarse_times:
                return Probe(footer.layout.schema, [Part(0, 1, footer.size_bytes, footer.rows)])
        return self.probe(file, part_bytes, storage_options)

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        with opened(file, storage_options) as handle:
            reader = open_reader(handle)
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            parts = [Part(i, i + 1, group.total_byte_size, group.num_rows) for i, group in enumerate(groups)]
            schema = mark_distant_times(reader.schema_arrow, Footer(handle, reader.metadata))
            if index := range_index(schema, lambda: reader.metadata.num_rows):
                schema = schema.append(index.field)
            schema = _shared_schema(schema.remove_metadata().serialize().to_pybytes())
            return Probe(schema, [part for part in parts if part.rows])

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        remote = RangeFile(file, request.storage_options)
        with opened(file, request.storage_options, remote) as handle, ExitStack() as stack:
            reader = open_reader(handle)
            metadata, columns = reader.metadata, roots_of(request.schema.names, set(reader.schema_arrow.names))
            lacks_columns = len(columns) < len(request.schema)
            index = range_index(reader.schema_arrow, lambda: metadata.num_rows) if lacks_columns else None
            footer, downloads = Footer(handle, metadata, columns), None
            if isinstance(handle, pa.PythonFile) and not request.may_stop:
                groups = [column_ranges(footer.chunks(part.start)) for part in parts]
                if sum(end - start for spans in groups for start, end in spans) <= MOST_COPIED_BYTES:
                    # The footer's length and the magic number follow it.
                    footer_bytes = metadata.serialized_size + 8
                    tail = bytes(remote.view(file.size_bytes - footer_bytes, footer_bytes))
                    path, downloads = stack.enter_context(local_copy(file, request.storage_options, tail, groups))
                    handle = stack.enter_context(pa.OSFile(path))
                    reader = open_reader(handle, metadata)
            decoder = Decoder(handle, reader, footer, columns, request)
            firsts = np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(parts[-1].stop))]).tolist()
            for number, part in enumerate(parts):
                for download in downloads[number] if downloads else ():
                    download.result()
                if file.is_local and not request.may_stop:
                    for later in parts[number + 1 if number else 0 : number + 2]:
                        _read_soon(handle, footer, later)
                position = firsts[part.start]
                for rows in decoder.batches(part.start):
                    positions = np.arange(position, position + rows.num_rows)
                    yield Records(index.added_to(rows, position) if index else rows, positions)
                    position += rows.num_rows
                if position != firsts[part.stop]:
                    raise pa.ArrowInvalid(f"row group {part.start} does not hold the rows that the footer lists")

    def read_together(
        self, files: Sequence[SourceFile], rows: Sequence[int], request: Request
    ) -> pa.RecordBatch | None:
        from etl.sources.parquet.small_files import read_files

        return read_files(look_at(partial(_content, request.storage_options), files), rows, request)


def _read_soon(handle: pa.NativeFile, footer: Footer, part: Part) -> None:
    """Let the disk work while the row group before this one is decoded."""
    if part.size_bytes in _WORTH_FETCHING:
        for start, end in column_ranges(footer.chunks(part.start)):
            read_soon(handle, start, end - start)


def _content(options: Options, file: SourceFile) -> bytes:
    """The whole file. If it cannot be had, nothing: `opened` then tells the cause."""
    if not file.is_local:
        return fetch(file, 0, file.size_bytes, options)
    with suppress(OSError):
        # A file object would take as long to make as a tiny file takes to read.
        descriptor = os.open(file.uri, os.O_RDONLY)
        try:
            return os.read(descriptor, file.size_bytes)
        finally:
            os.close(descriptor)
    return b""


@lru_cache(4)
def _shared_schema(serialized: bytes) -> pa.Schema:
    """Return one object for equal schemas, so that it is pickled only once on its way to the driver."""
    return pa.ipc.read_schema(pa.py_buffer(serialized))


@contextmanager
def opened(file: SourceFile, options: Options, remote: RangeFile | None = None) -> Iterator[pa.NativeFile]:
    try:
        if file.is_local:
            handle = pa.OSFile(os.fsencode(file.uri))
        elif file.size_bytes <= _WHOLE_FILE_BYTES:
            handle = pa.BufferReader(file.read(0, file.size_bytes, options))
        else:
            handle = pa.PythonFile(remote or RangeFile(file, options), "r")
        with handle:
            yield handle
    except FileNotFoundError:
        raise InputError(f"{file}: the file was removed during the build.") from None
    except PermissionError:
        raise InputError(f"{file}: cannot be read: permission denied.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(f"{file}: {_diagnose(file, options, error)}") from None


def _diagnose(file: SourceFile, options: Options, error: Exception) -> str:
    if file.size_bytes == 0:
        return "the file is empty (0 bytes). Write it again, or remove it."
    if file.read(0, 4, options) != _MAGIC:
        return "not a Parquet file. Move it away, or choose the files with a pattern such as `*.parquet`."
    if file.read(max(4, file.size_bytes - 4), file.size_bytes, options) != _MAGIC:
        return "the file is truncated: it starts as Parquet but has no footer. Was it still being written or copied?"
    return f"the Parquet file is damaged: {' '.join(str(error).split())}"
