"""The columns and the data files of an Iceberg snapshot. Importing this needs pyiceberg."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestEntry
from pyiceberg.schema import Schema
from pyiceberg.table import DataScan
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.snapshots import Snapshot

from etl.errors import InputError, listed
from etl.masking import without_secrets
from etl.sources.lake.columns import TableColumn, inner_fields
from etl.sources.lake.deletes import PositionDeletes, PuffinVectors
from etl.sources.lake.format import TableFile
from etl.sources.lake.iceberg_tables import FoundTable
from etl.sources.lake.source import TableVersion, library_errors
from etl.sources.listing import SourceFile
from etl.sources.schema import plain_type

_DELETES = {FileFormat.PARQUET: PositionDeletes, FileFormat.PUFFIN: PuffinVectors}
# The transforms that number stretches of time from 1970, with NumPy's unit for each.
_PERIODS = {"year": "Y", "month": "M", "day": "D", "hour": "h"}


def table_version(table: FoundTable, wanted: int | str | None) -> TableVersion:
    metadata, place = table.metadata, without_secrets(table.root)
    pinned = None if wanted is None else _snapshot_id(metadata, wanted, place)
    with library_errors(table.root, "Iceberg", table.io.properties):
        scan = DataScan(metadata, table.io, snapshot_id=pinned)
        # A branch is read under the table's current columns, and a snapshot under those of its time.
        is_branch = (ref := metadata.refs.get(str(wanted))) is not None and ref.snapshot_ref_type == "branch"
        schema = metadata.schema() if is_branch else scan.projection()
        names = dict(_mapped_names(metadata.name_mapping() or ()))
        columns = tuple(_column(field, schema, names) for field in schema_to_pyarrow(schema))
        by_id = {column.field_id: column for column in columns}
        files = [_data_file(table, entry, deletes, by_id) for entry, deletes in _live_files(table, scan.snapshot())]
    return TableVersion(table.root, metadata.current_snapshot_id if pinned is None else pinned, columns, files)


def _snapshot_id(metadata: TableMetadata, wanted: int | str, place: str) -> int:
    known = {str(snapshot.snapshot_id): snapshot.snapshot_id for snapshot in reversed(metadata.snapshots)}
    known = {name: ref.snapshot_id for name, ref in metadata.refs.items()} | known
    if str(wanted) not in known:
        choices = f"It has {listed(list(known), 5)}." if known else "It has none."
        raise InputError(f"{place}: the table has no snapshot, tag or branch `{wanted}`. {choices}")
    return known[str(wanted)]


def _live_files(table: FoundTable, snapshot: Snapshot | None) -> Iterator[tuple[ManifestEntry, set[DataFile]]]:
    """Each data file, with its files of deletes. pyiceberg's own plan would hold all files' statistics in memory."""
    manifests, index, newest_by_value = snapshot.manifests(table.io) if snapshot else [], DeleteFileIndex(), 0

    def entries(content: ManifestContent) -> Iterator[ManifestEntry]:
        return (entry for own in manifests if own.content == content for entry in own.fetch_manifest_entry(table.io))

    for entry in entries(ManifestContent.DELETES):
        if entry.data_file.content == DataFileContent.POSITION_DELETES:
            index.add_delete_file(entry, entry.data_file.partition)
        else:
            newest_by_value = max(newest_by_value, entry.sequence_number or 0)
    for entry in entries(ManifestContent.DATA):
        if (number := entry.sequence_number or 0) < newest_by_value:
            raise InputError(
                f"{without_secrets(table.root)}: the table has equality deletes, which cannot be read. Compact it "
                "first, as with Spark's `rewrite_data_files`."
            )
        yield entry, index.for_data_file(number, entry.data_file, entry.data_file.partition)


def _mapped_names(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, tuple[str, ...]]]:
    for field in fields:
        yield field.field_id, tuple(field.names)
        yield from _mapped_names(field.fields)


def _column(field: pa.Field, schema: Schema, names: Mapping[int | None, tuple[str, ...]]) -> TableColumn:
    field_id = int(field.metadata[b"PARQUET:field_id"])
    children = tuple(_column(inner, schema, names) for inner in inner_fields(field.type))
    default = _plain(schema.find_field(field_id).initial_default)
    return TableColumn(field.name, plain_type(field.type), field_id, names.get(field_id, ()), children, default)


def _data_file(
    table: FoundTable, entry: ManifestEntry, deletes: set[DataFile], columns: Mapping[int | None, TableColumn]
) -> TableFile:
    data, others = entry.data_file, sorted(deletes, key=lambda file: file.file_path)
    uri = _checked_uri(table, data, [FileFormat.PARQUET])
    partition, bounds = {}, {}
    for place, field in enumerate(table.metadata.specs()[data.spec_id].fields):
        if (column := columns.get(field.source_id)) is None:
            continue
        transform, value = str(field.transform), _plain(data.partition[place])
        if transform == "identity":
            partition[column.name] = value
        elif transform in _PERIODS and value is not None:
            bounds[column.name] = _period(value, _PERIODS[transform], column.type)
    return TableFile(
        uri,
        name="",
        split="",
        size_bytes=data.file_size_in_bytes,
        stamp=repr([data.record_count, *(file.file_path for file in others)]),
        partition=partition,
        bounds=bounds,
        rows=None if others else data.record_count,
        deletes=tuple(_deletes(table, file, data.file_path) for file in others),
        access=table.io.options(uri),
        written=entry.sequence_number or 0,
    )


def _deletes(table: FoundTable, file: DataFile, data_path: str) -> Any:
    stored = SourceFile(_checked_uri(table, file, _DELETES), "", "", file.file_size_in_bytes, "")
    return _DELETES[file.file_format](stored, data_path)


def _checked_uri(table: FoundTable, file: DataFile, formats: Iterable[FileFormat]) -> str:
    uri = table.io.uri(file.file_path)
    if file.key_metadata or file.file_format not in formats:
        finding = "encrypted" if file.key_metadata else f"in the format {file.file_format.name}"
        raise InputError(f"{without_secrets(uri)}: this file of the table is {finding}. Only plain Parquet is read.")
    return uri


def _period(number: int, unit: str, kind: pa.DataType) -> tuple[int, int]:
    """The first and the last value of a year, month, day or hour, as the integers that the column's type stores."""
    edges = np.array([number, number + 1], f"datetime64[{unit}]").astype(f"datetime64[{getattr(kind, 'unit', 'D')}]")
    first, following = edges.view(np.int64).tolist()
    # Old writers put some times before 1970 into the following period.
    return first - (following - first) * 2 * (number <= 0), following - 1


def _plain(value: Any) -> Any:
    return value.bytes if isinstance(value, uuid.UUID) else value
