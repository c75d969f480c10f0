"""Delta Lake tables. deltalake replays the log, and tells the columns and files of a version."""

import posixpath
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import pyarrow as pa
from pydantic import Field

from etl.errors import InputError, listed, require
from etl.options import Whole
from etl.sources.base import Location
from etl.sources.lake.columns import TableColumn, inner_fields
from etl.sources.lake.deletes import DeletionVector, from_z85
from etl.sources.lake.format import TableFile, TableFormat
from etl.sources.lake.logs import DELTA_LOG, starts_with_table
from etl.sources.lake.source import TableSource, TableVersion, library_errors, plain_uri
from etl.sources.listing import SourceFile
from etl.sources.schema import plain_type
from etl.storage.filesystems import Options, open_filesystem, store_errors, without_secrets

# Any other feature could change what the files mean. A variant comes as its two fields of bytes.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_LOG_FILE = re.compile(r"(\d{20})\.(?:json|(checkpoint)\.(?:\d{10}\.(\d{10})\.|[\w-]{36}\.)?(?:parquet|json))")
_ACTION_KEYS = ("path", "size_bytes", "modification_time", "num_records", "partition", "deletion_vector")


class Delta(TableFormat):
    """A Delta Lake table, named by its folder. It needs the `delta` extra."""

    version: Annotated[Whole, Field(ge=0)] | None = Field(None, exclude=True)
    """The version to read, by default the newest."""


class DeltaSource(TableSource):
    @classmethod
    def recognises(cls, location: Location) -> bool:
        return starts_with_table(location, DELTA_LOG)

    def load(self, path: str | None) -> TableVersion:
        assert path is not None
        deltalake, place = require("deltalake", "delta"), without_secrets(path)
        with tempfile.TemporaryDirectory() as folder, library_errors(path, "Delta Lake"):
            version = _copy_log(path, self.options.version, self.location.storage_options, Path(folder))
            table = deltalake.DeltaTable(folder, version)
            if unknown := sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES):
                raise InputError(f"{place}: the table has the feature {listed(unknown)}, which cannot be read.")
            mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
            columns = tuple(_column(field, mode) for field in pa.schema(table.schema().to_arrow()))
            actions = pa.table(table.get_add_actions())
        actions = actions.select([key for key in _ACTION_KEYS if key in actions.column_names])
        return TableVersion(path, version, columns, [_data_file(path, action) for action in actions.to_pylist()])


def _copy_log(root: str, wanted: int | None, options: Options, folder: Path) -> int:
    """Copy the part of the log that a version needs, and return that version.

    deltalake has drivers of its own for the stores. With a copy, it needs no second set of options and credentials.
    """
    filesystem, log = open_filesystem(uri := f"{root}/{DELTA_LOG}", options)
    with store_errors(uri, options):
        names = [posixpath.relpath(path, log) for path in filesystem.find(log)]
    entries = [match for name in names if (match := _LOG_FILE.fullmatch(name))]
    if not entries:
        raise InputError(f"{without_secrets(root)}: no Delta Lake table here (there is no commit in {DELTA_LOG}/).")
    newest = max(int(entry[1]) for entry in entries)
    version = newest if wanted is None else wanted
    checkpoints = Counter((int(entry[1]), int(entry[3] or 1)) for entry in entries if entry[2])
    starts = {number for (number, parts), found in checkpoints.items() if found >= parts}
    starts |= {0} if any(int(entry[1]) == 0 for entry in entries) else set()
    if version > newest or not any(start <= version for start in starts):
        known = f"has versions {min(starts)} to {newest}" if starts else "lacks its beginning"
        raise InputError(f"{without_secrets(root)}: there is no version {version}. The table's log {known}.")
    first = max(start for start in starts if start <= version)
    needed = [entry[0] for entry in entries if first <= int(entry[1]) <= version]
    (folder / DELTA_LOG / "_sidecars").mkdir(parents=True)

    def copy(name: str) -> None:
        with store_errors(uri, options):
            filesystem.get_file(f"{log}/{name}", str(folder / DELTA_LOG / name))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(copy, [*needed, *(name for name in names if posixpath.dirname(name) == "_sidecars")]))
    return version


def _column(field: pa.Field, mode: str) -> TableColumn:
    mapping = (field.metadata or {}) if mode != "none" else {}
    field_id = mapping.get(b"delta.columnMapping.id") if mode == "id" else None
    stored = mapping.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
    children = tuple(_column(inner, mode) for inner in inner_fields(field.type))
    return TableColumn(field.name, plain_type(field.type), field_id and int(field_id), (stored,), children)


def _data_file(root: str, action: Mapping[str, Any]) -> TableFile:
    uri, vector, rows = _resolved(root, action["path"]), action.get("deletion_vector"), action.get("num_records")
    partition = action.get("partition") or {}
    return TableFile(
        uri,
        name="",
        split="",
        size_bytes=action["size_bytes"],
        stamp=repr([action["modification_time"], vector, *map(str, partition.values())]),
        partition=partition,
        rows=rows - vector["cardinality"] if vector and rows is not None else rows,
        deletes=(_deletion_vector(root, uri, vector),) if vector else (),
        written=action["modification_time"],
    )


def _deletion_vector(root: str, data_uri: str, vector: Mapping[str, Any]) -> DeletionVector:
    kind, text, size = vector["storageType"], vector["pathOrInlineDv"], vector["sizeInBytes"]
    if kind == "i":
        return DeletionVector(SourceFile(data_uri, "", "", 0, ""), 0, size, from_z85(text)[:size])
    if kind == "u":
        uri = posixpath.join(root, text[:-20], f"deletion_vector_{uuid.UUID(bytes=from_z85(text[-20:]))}.bin")
    else:
        uri = _resolved(root, text)
    # A file of vectors begins with one byte, its version.
    offset = vector["offset"] or 1
    return DeletionVector(SourceFile(uri, "", "", offset + size + 8, ""), offset, size)


def _resolved(root: str, path: str) -> str:
    """The log's paths are escaped, and those of a shallow clone are absolute."""
    return plain_uri(unquote(path)) if re.match(r"[\w+.-]+:/|/", path) else f"{root}/{unquote(path)}"
