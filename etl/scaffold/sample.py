"""Read a sample of rows from across the files of a source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import BadRecord, Format, Probing, Request, Snapshot
from etl.sources.chunks import read_unit
from etl.sources.csv.format import AmbiguousValueError
from etl.sources.listing import Listing, SourceFile
from etl.sources.registry import FORMATS
from etl.sources.schema import SourceSchema
from etl.sources.selection import name_of_format, no_rows_error, select_files
from etl.sources.units import FileRange, Unit, split_origins
from etl.spec.split import TRAIN

T = TypeVar("T")

_FILES, _BYTES = 32, 64 << 20
_PART_BYTES = 1 << 20


class Extent(NamedTuple):
    """The most that is read, within about 64 MiB."""

    places: int
    rows: int


FOR_COLUMNS, FOR_KEYS = Extent(32, 32_000), Extent(400, 2_000_000)


@dataclass
class Sample:
    paths: dict[str, list[str]]
    """The paths or patterns of each split."""
    format: str
    files: list[SourceFile]
    remarks: list[str] = field(default_factory=list)
    rows: pa.Table = field(default_factory=lambda: pa.table({}))
    unreadable: dict[str, str] = field(default_factory=dict)
    """Columns that could not be read, and why."""
    hints: dict[str, str] = field(default_factory=dict)
    file_numbers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each row, the index of its file in `read_files`."""
    read_files: list[SourceFile] = field(default_factory=list)
    whole: bool = False
    """Whether `rows` are all the rows of the training files."""
    options: dict[str, Any] = field(default_factory=dict)
    """The options of the format that the files need."""
    image_names: list[str] = field(default_factory=list)
    """The images that lie beside a table."""
    image_key: tuple[str, str] | None = None
    """A column that names those images without their extension, and the extension."""


def spread(items: Sequence[T], count: int) -> list[T]:
    """Pick up to `count` items, evenly spaced from the first to the last."""
    return list(items) if len(items) <= count else [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]


def format_named(name: str, **options: Any) -> Format:
    kind = FORMATS.get(name)
    assert kind is not None
    return kind(**options)


def with_rows(chosen: Sample, extent: Extent = FOR_COLUMNS) -> Sample:
    """Read rows of the files that were chosen."""
    source = format_named(chosen.format, **chosen.options)
    whole = [path for paths in chosen.paths.values() for path in paths]
    by_path = {} if whole[1:] else {path: [file.uri for file in chosen.files] for path in whole}
    files = select_files(Listing(chosen.files, by_path=by_path), source, chosen.format, {}).files
    sample = replace(chosen, files=files, remarks=list(chosen.remarks), unreadable={})
    if sample.format != "edges":
        _read(sample, source, extent)
    return sample


def sample_of_snapshot(paths: list[str], snapshot: Snapshot, extent: Extent = FOR_COLUMNS) -> Sample:
    """Read rows of a source that finds its files itself, such as a Delta table."""
    sample = Sample({TRAIN: paths}, name_of_format(snapshot.format), snapshot.files)
    _read(sample, snapshot.format, extent)
    return sample


def _read(sample: Sample, source: Format, extent: Extent) -> None:
    training = [file for file in sample.files if file.split == TRAIN]
    small = sum(file.size_bytes for file in training) <= _BYTES
    places = 1024 if source.tiny_files else extent.places if small else _FILES
    sample.read_files = files = spread(training or sample.files, places)
    large = sum(file.size_bytes for file in files) > _BYTES
    probes = source.probe_all(files, Probing(_PART_BYTES, {}, sampled=large))
    columns, fields = SourceSchema(files, [probe.schema for probe in probes]), {}
    sample.hints = {name: hint for probe in probes for name, hint in probe.hints.items()}
    notes = {name: note for probe in reversed(probes) for name, note in probe.notes.items()}
    sample.remarks += dict.fromkeys(notes.values())
    for name in (name for name in columns.names if name not in source.identity_columns):
        try:
            fields[name] = columns.select([name]).field(0)
        except InputError as error:
            sample.unreadable[name] = str(error)
    parts = [
        FileRange(n, file, [part])
        for n, (file, probe) in enumerate(zip(files, probes, strict=True))
        for part in probe.parts
    ]
    sample.whole = not large and max(len(training), len(parts)) <= places
    if not (parts := spread(parts, places)):
        raise no_rows_error(files)
    while True:
        schema = pa.schema(column for name, column in fields.items() if name not in sample.unreadable)
        try:
            request = Request(schema, 1 << 20, nested=frozenset(schema.names))
            return _read_parts(sample, source, parts, request, extent.rows // len(parts))
        except AmbiguousValueError as ambiguity:
            sample.unreadable[ambiguity.column] = str(ambiguity)


def _read_parts(sample: Sample, source: Format, parts: list[FileRange], request: Request, take: int) -> None:
    batches, origins, bad = [], [], list[tuple[int, BadRecord]]()
    for part in parts:
        size_bytes = records = 0
        for chunk in read_unit(source, Unit([replace(part, take=take)]), request):
            batches.append(chunk.rows)
            origins.append(chunk.origins)
            bad += chunk.bad
            size_bytes += chunk.rows.nbytes
            records += len(chunk.rows) + len(chunk.bad)
            if size_bytes > _BYTES // len(parts) or records >= take:
                sample.whole = False
                break
    sample.rows = pa.Table.from_batches(batches, request.schema)
    if not len(sample.rows):
        raise InputError(f"{parts[0].file}: no row could be read as {sample.format}.")
    sample.file_numbers = split_origins(np.concatenate(origins))[0]
    for reason, count in Counter(record.reason for _, record in bad).items():
        number, first = next(pair for pair in bad if pair[1].reason == reason)
        sample.remarks.append(
            f"{count:,} of the sample's {len(bad) + len(sample.rows):,} records cannot be read: {reason} "
            f"({sample.read_files[number].name}: {first.detail})."
        )
