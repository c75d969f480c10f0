"""Parquet files. A part is a row group, and it is streamed however large it is."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import Format, Part, Probe, Records, Request
from etl.sources.listing import SourceFile
from etl.sources.nested import roots_of
from etl.sources.pandas_index import range_index
from etl.sources.parquet.remote import MOST_COPIED_BYTES, column_ranges, local_copy
from etl.sources.parquet.row_groups import Decoder, open_reader
from etl.sources.parquet.times import mark_distant_times
from etl.sources.range_file import RangeFile
from etl.storage.filesystems import Options

_MAGIC = b"PAR1"
# A remote file this small takes one request.
_WHOLE_FILE_BYTES = 1 << 20


class Parquet(Format):
    """Parquet files, whatever their names."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        # The name counts too, so that a damaged first file is reported as such.
        return head.startswith(_MAGIC) or any(file.name.lower().endswith(".parquet") for file in files)

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        with opened(file, storage_options) as handle:
            reader = open_reader(handle)
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            parts = [Part(i, i + 1, group.total_byte_size, group.num_rows) for i, group in enumerate(groups)]
            schema = mark_distant_times(reader.schema_arrow, reader.metadata)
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
            path, downloads = file.uri if file.is_local else None, None
            if isinstance(handle, pa.PythonFile) and not request.may_stop:
                groups = [column_ranges(metadata.row_group(part.start), set(columns)) for part in parts]
                if sum(end - start for spans in groups for start, end in spans) <= MOST_COPIED_BYTES:
                    # The footer's length and the magic number follow it.
                    footer_bytes = metadata.serialized_size + 8
                    footer = bytes(remote.view(file.size_bytes - footer_bytes, footer_bytes))
                    path, downloads = stack.enter_context(local_copy(file, request.storage_options, footer, groups))
                    handle = stack.enter_context(pa.OSFile(path))
                    reader = open_reader(handle, metadata)
            decoder = Decoder(handle, path, reader, columns, request)
            firsts = np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(parts[-1].stop))]).tolist()
            for number, part in enumerate(parts):
                for download in downloads[number] if downloads else ():
                    download.result()
                position = firsts[part.start]
                for rows in decoder.batches(part.start, position):
                    positions = np.arange(position, position + rows.num_rows)
                    yield Records(index.added_to(rows, position) if index else rows, positions)
                    position += rows.num_rows
                if position != firsts[part.stop]:
                    raise pa.ArrowInvalid(f"row group {part.start} does not hold the rows that the footer lists")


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
