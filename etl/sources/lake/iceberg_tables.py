"""Find an Iceberg table's metadata, at a path or in a catalog. Importing this needs pyiceberg."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from pyiceberg.catalog import load_catalog
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import FsspecInputFile
from pyiceberg.serializers import FromByteStream, GzipCompressor, NoopCompressor
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.utils.config import Config

from etl.errors import InputError, listed
from etl.masking import without_secrets
from etl.sources.lake.logs import ICEBERG_LOG, ICEBERG_METADATA
from etl.sources.lake.source import library_errors, plain_uri
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors

_STORAGE_OPTIONS = "etl.storage-options"
_NUMBERED = re.compile(r"v?(\d+)[-.]")
_HINT = "version-hint.text"
# By protocol: a catalog's properties, and the storage options that they stand for.
_PROPERTIES = {
    "s3": {
        "s3.endpoint": "endpoint_url",
        "s3.profile-name": "profile",
        **{f"{prefix}.access-key-id": "key" for prefix in ("client", "s3")},
        **{f"{prefix}.secret-access-key": "secret" for prefix in ("client", "s3")},
        **{f"{prefix}.session-token": "token" for prefix in ("client", "s3")},
    },
    "gs": {"gcs.oauth2.token": "token", "gcs.project-id": "project", "gcs.service.host": "endpoint_url"},
}


class StoreIO(FileIO):
    """Has pyiceberg read through the same filesystems as the build, with the same options."""

    moved: tuple[str, str] | None = None
    """For a table that was copied: the folder that its metadata names, and the folder where it is."""

    def uri(self, location: str) -> str:
        uri = plain_uri(location)
        return self.moved[1] + uri.removeprefix(self.moved[0]) if self.moved and uri.startswith(self.moved[0]) else uri

    def options(self, uri: str) -> Options:
        """The spec's storage options or, if it has none, those that the catalog's properties give."""
        if given := self.properties.get(_STORAGE_OPTIONS):
            return given
        names = _PROPERTIES.get(protocol_of(uri), {})
        found = {option: self.properties[key] for key, option in names.items() if self.properties.get(key)}
        region = self.properties.get("s3.region") if protocol_of(uri) == "s3" else None
        return found | ({"client_kwargs": {"region_name": region}} if region else {})

    def new_input(self, location: str) -> FsspecInputFile:
        filesystem, path = open_filesystem(uri := self.uri(location), self.options(uri))
        return FsspecInputFile(path, filesystem)

    def new_output(self, location: str) -> NoReturn:
        raise NotImplementedError("a build never writes to its source")

    def delete(self, location: Any) -> NoReturn:
        raise NotImplementedError("a build never writes to its source")


class FoundTable(NamedTuple):
    root: str
    metadata: TableMetadata
    io: StoreIO


def in_catalog(name: str | None, given: Mapping[str, Any], table: str, options: Options) -> FoundTable:
    # pyiceberg's own copy of the configuration is as old as the process.
    configuration = Config()
    name = name or configuration.get_default_catalog_name()
    properties: dict[str, Any] = {**(configuration.get_catalog_config(name) or {})}
    properties |= {key: str(value).lower() if isinstance(value, int | float) else value for key, value in given.items()}
    if not properties:
        raise InputError(
            f"There is no Iceberg catalog `{name}`. Describe it in .pyiceberg.yaml, or under `catalog_options`."
        )
    reading: dict[str, Any] = {"py-io-impl": f"{__name__}.{StoreIO.__name__}", _STORAGE_OPTIONS: options}
    with (
        library_errors(f"`{table}` in the catalog `{name}`", "Iceberg", properties, options),
        load_catalog(name, **{"init_catalog_tables": "false"} | properties | reading) as catalog,
    ):
        found = catalog.load_table(table)
    return FoundTable(plain_uri(found.location()).rstrip("/"), found.metadata, StoreIO(found.io.properties | reading))


def at_path(path: str, options: Options) -> FoundTable:
    """`path` is a metadata file, or the table's folder."""
    io = StoreIO({_STORAGE_OPTIONS: options})
    with library_errors(path, "Iceberg", options):
        if ICEBERG_METADATA.search(path):
            folder, metadata = posixpath.dirname(path), _metadata(io, path)
        else:
            metadata = _newest_metadata(io, folder := f"{path}/{ICEBERG_LOG}", options)
    written = plain_uri(metadata.location).rstrip("/")
    root = posixpath.dirname(folder) if posixpath.basename(folder) == ICEBERG_LOG else written
    io.moved = f"{written}/", f"{root}/"
    return FoundTable(root, metadata, io)


def _metadata(io: StoreIO, uri: str) -> TableMetadata:
    compression = GzipCompressor() if uri.endswith((".gz", ".gz.metadata.json")) else NoopCompressor()
    with io.new_input(uri).open() as stream:
        return FromByteStream.table_metadata(stream, compression=compression)


def _newest_metadata(io: StoreIO, folder: str, options: Options) -> TableMetadata:
    """The file that the hint names, or else the one with the highest number, unless only a catalog could tell."""
    filesystem, path = open_filesystem(folder, options)
    with store_errors(folder, options):
        names = sorted(posixpath.relpath(found, path) for found in filesystem.find(path, maxdepth=1))
        hint = filesystem.cat_file(f"{path}/{_HINT}").decode().strip() if _HINT in names else ""
    if hinted := [name for name in names if name in (hint, f"{hint}.metadata.json")]:
        return _metadata(io, f"{folder}/{hinted[0]}")
    by_number: dict[int, list[str]] = {}
    for name in filter(ICEBERG_METADATA.search, names):
        if match := _NUMBERED.match(name):
            by_number.setdefault(int(match[1]), []).append(name)
    if not by_number:
        raise InputError(f"{without_secrets(folder)}: no Iceberg table here (there is no numbered metadata file).")
    oldest, newest = by_number[min(by_number)], by_number[max(by_number)]
    found = {name: _metadata(io, f"{folder}/{name}") for name in dict.fromkeys([*newest, *oldest])}
    # A failed commit leaves a second file of one number, and a table that was dropped leaves all of its own.
    if newest[1:] or len({metadata.table_uuid for metadata in found.values()}) > 1:
        raise InputError(
            f"{without_secrets(folder)}: the folder does not tell which metadata is current, as it has "
            f"{listed(newest if newest[1:] else list(found), 3)}. Name the table's `catalog`, or one metadata file."
        )
    return found[newest[0]]
