"""Arrow IPC streams and files, and the folders of them that Hugging Face's `save_to_disk` writes."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import InputError, listed
from etl.sources.arrow.ipc import END, MARK, RECORD_BATCH, SCHEMA, Header, IpcFile
from etl.sources.base import Format, Part, Probe, Records, Request
from etl.sources.lines.file import BY_OFFSET, NUMBERED_BYTES, even_parts, split_positions
from etl.sources.listing import SourceFile
from etl.sources.nested import roots_of
from etl.sources.pandas_index import range_index
from etl.sources.range_file import RangeFile
from etl.sources.schema import plain_type
from etl.storage.arrays import safe_to_take, to_arrow
from etl.storage.filesystems import Options, without_secrets

_FILE_MAGIC = b"ARROW1"
_STATE, _SPLITS = "state.json", "dataset_dict.json"
_TRAIN = "train"
_PREAMBLE_BYTES = 16 << 10


class Arrow(Format):
    """Arrow IPC streams and files, and `save_to_disk` folders with their splits."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return head.startswith((_FILE_MAGIC, MARK)) or any(file.name.endswith(".arrow") for file in files)

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return split_positions(positions, "row")

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        """In a saved folder, only the files that its state lists: `map` leaves copies of the rows beside them."""
        by_uri = {file.uri: file for file in files}
        splits, claimed = {}, set()
        for file in (file for file in files if posixpath.basename(file.uri) == _SPLITS):
            folder, content = posixpath.dirname(file.uri), _read_json(file, storage_options)
            names = _required_list(file, content, "splits")
            claimed.add(folder)
            for name in names:
                if not re.fullmatch(r"[\w-]+", str(name), re.ASCII) or f"{folder}/{name}/{_STATE}" not in by_uri:
                    raise InputError(f"{file}: it lists the split `{name}`, and there is no {name}/{_STATE} to read.")
                splits[f"{folder}/{name}"] = name
            if file.split == _TRAIN and _TRAIN not in names:
                raise InputError(
                    f"{file}: none of the splits {listed(names)} is named `train`. Name them in the spec: "
                    f"`path: {{train: {without_secrets(folder)}/SPLIT}}`."
                )
        chosen = {}
        for state in (file for file in files if posixpath.basename(file.uri) == _STATE):
            folder = posixpath.dirname(state.uri)
            if posixpath.dirname(folder) in claimed and folder not in splits:
                raise InputError(f"{state}: this folder is not among the splits in {_SPLITS}. Move it away.")
            claimed.add(folder)
            content = _read_json(state, storage_options)
            if content.get("_indices_data_files"):
                raise InputError(f"{state}: the dataset is a selection of its rows. Save it after `flatten_indices`.")
            for entry in _required_list(state, content, "_data_files"):
                name = entry.get("filename") if isinstance(entry, dict) else entry
                if (data := by_uri.get(f"{folder}/{name}")) is None:
                    raise InputError(f"{state}: it lists {name}, which is not there. Is the copy complete?")
                chosen[data.uri] = replace(data, split=splits.get(folder, _TRAIN)) if data.split == _TRAIN else data
        loose = (file for file in files if posixpath.dirname(file.uri) not in claimed)
        wanted = {file.uri: file for file in loose if not file.uri.endswith("/dataset_info.json")} | chosen
        kept = [wanted[file.uri] for file in files if file.uri in wanted]
        if not kept:
            raise InputError(f"{files[0]}: the saved dataset lists no data files.")
        return kept

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        names = (_STATE, _SPLITS, "dataset_info.json")
        saved = (file for file in unread if posixpath.basename(file.uri) in names or file.uri.endswith(".arrow"))
        return {file.uri: f"part of a saved dataset, and no data file that its {_STATE} lists" for file in saved}

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        with _damage_as_input_error(file):
            start = _Preamble(file, stream := IpcFile(file, storage_options))
            index = range_index(start.schema, lambda: stream.rows_between(start.first.offset, file.size_bytes))
        parts = even_parts(file.size_bytes, part_bytes if start.can_be_cut else file.size_bytes)
        parts = [] if start.first.kind == END else [part._replace(detail=index) for part in parts]
        schema = start.schema.append(index.field) if index else start.schema
        return Probe(schema.remove_metadata(), parts)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        with _damage_as_input_error(file):
            stream = IpcFile(file, request.storage_options)
            start = _Preamble(file, stream)
            if start.can_be_cut:
                batches = _read_range(stream, start, parts[0].start, parts[-1].stop)
            else:
                batches = _read_sequentially(RangeFile(file, request.storage_options, start.offset, read_ahead=True))
            names = roots_of(request.schema.names, set(start.schema.names))
            index = parts[0].detail if parts[0].detail and parts[0].detail.name in request.schema.names else None
            # A position far into the file is a byte offset, so the rows before these parts must be counted.
            row = stream.rows_between(start.first.offset, parts[0].start) if index else 0
            for position, batch in batches:
                rows = batch.select(names)
                rows.validate(full=True)
                if index:
                    rows, row = index.added_to(rows, row), row + len(rows)
                step = max(1, min(request.chunk_rows, request.chunk_bytes * len(rows) // max(1, rows.nbytes)))
                for first in range(0, len(rows), step):
                    positions = position + np.arange(first, min(first + step, len(rows)))
                    yield Records(_copied(rows.slice(first, min(step, len(rows) - first))), positions)


class _Preamble:
    """A file's schema, and the header of the message after it."""

    def __init__(self, file: SourceFile, stream: IpcFile) -> None:
        head = bytes(stream.view(0, 72, _PREAMBLE_BYTES))
        self.offset = head.find(MARK) if head.startswith(_FILE_MAGIC) else 0
        header = stream.header(self.offset) if self.offset >= 0 else None
        if header is None or header.kind != SCHEMA:
            finding = "not an Arrow stream" if head else "the file is empty (0 bytes)"
            raise InputError(f"{file}: {finding}. Move it away, or choose the files with a pattern such as `*.arrow`.")
        self.schema = pa.ipc.read_schema(stream.message(header))
        first = stream.header(header.end)
        if first is None:
            raise pa.ArrowInvalid("no whole message follows the schema")
        self.first: Header = first
        # A file with dictionaries cannot be cut, since a batch needs those before it. Also, a row's position is its
        # batch's offset plus its number in the batch, so each row must take at least a byte.
        simple = first.kind == RECORD_BATCH and not first.compressed and "dictionary<" not in str(self.schema.types)
        self.can_be_cut = simple and any(map(_takes_a_byte, self.schema.types))


def _read_range(stream: IpcFile, start: _Preamble, first: int, stop: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The batches that begin in a range, each with the position of its first row."""
    header = start.first if first < NUMBERED_BYTES else stream.first_batch(first, stop)
    row = 0
    for batch in stream.batches(header.offset, stop) if header else ():
        if batch.offset >= first:
            if batch.rows > batch.end - batch.offset:
                raise pa.ArrowInvalid(f"the record batch at byte {batch.offset} has more rows than bytes")
            position = row if batch.offset < NUMBERED_BYTES else batch.offset | BY_OFFSET
            yield position, pa.ipc.read_record_batch(stream.message(batch), start.schema)
        row += batch.rows


def _read_sequentially(source: RangeFile) -> Iterator[tuple[int, pa.RecordBatch]]:
    row = 0
    for rows in pa.ipc.open_stream(pa.PythonFile(source, "r")):
        yield row, rows
        row += len(rows)


def _copied(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Copy a slice, which would otherwise keep its whole message in memory."""
    # Polars writes string views, from which Arrow cannot take.
    if "view" in str(rows.schema):
        rows = rows.cast(pa.schema([(field.name, plain_type(field.type)) for field in rows.schema]))
    if rows.num_columns:
        rows = pa.RecordBatch.from_arrays(list(map(safe_to_take, rows.columns)), schema=rows.schema)
    return rows.take(to_arrow(np.arange(len(rows))))


def _takes_a_byte(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(_takes_a_byte(field.type) for field in kind)
    if pa.types.is_fixed_size_list(kind):
        return kind.list_size > 0 and _takes_a_byte(kind.value_type)
    return not (pa.types.is_boolean(kind) or pa.types.is_null(kind) or pa.types.is_run_end_encoded(kind))


def _read_json(file: SourceFile, options: Options) -> dict[str, Any]:
    try:
        content = json.loads(file.read(0, file.size_bytes, options))
    except ValueError as error:
        raise InputError(f"{file}: not valid JSON ({error}).") from None
    return content if isinstance(content, dict) else {}


def _required_list(file: SourceFile, content: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(found := content.get(key), list):
        raise InputError(f"{file}: it has no list `{key}`, as `save_to_disk` would have written.")
    return found


@contextmanager
def _damage_as_input_error(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InputError(f"{file}: the Arrow stream is damaged or cut off: {' '.join(str(error).split())}") from None
