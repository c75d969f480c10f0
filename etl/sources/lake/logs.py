"""Tell a lakehouse table by its log, and refuse its loose files, which may hold rows that the table has deleted."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress

from etl.errors import InputError, StoreError
from etl.sources.base import Location
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors, without_secrets

DELTA_LOG, ICEBERG_LOG = "_delta_log", "metadata"
_LOGS = {DELTA_LOG: "Delta Lake", ".hoodie": "Hudi"}
ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")


def starts_with_table(location: Location, log: str) -> bool:
    """Whether the first path is a folder that has this log."""
    first = next((path for paths in location.paths.values() for path in paths), None)
    if first is None or protocol_of(first) in ("http", "https", "hf") or "*" in first:
        return False
    return _is_log(f"{first}/{log}", location.storage_options)


def tables_around(uris: Collection[str], options: Options) -> dict[str, str]:
    """The kind of each table that has a log in a folder above these files, by that folder."""
    folders = {posixpath.dirname(uri) for uri in uris if uri.endswith((".parquet", ".orc", ".avro"))}
    folders |= {os.path.realpath(folder) for folder in folders if protocol_of(folder) == "file"}
    logs = sorted({log for folder in folders for log in _possible_logs(folder)}, reverse=True)
    with ThreadPoolExecutor(16) as pool:
        found = [posixpath.split(log) for log in compress(logs, pool.map(lambda log: _is_log(log, options), logs))]
    return dict(sorted({root: _LOGS.get(name, "Iceberg") for root, name in found}.items()))


def refuse_table_files(uris: Collection[str], options: Options) -> None:
    for root, kind in tables_around(uris, options).items():
        remedy = "Export a snapshot to Parquet" if kind == "Hudi" else "Name just this folder, with no `format`"
        raise InputError(
            f"{without_secrets(root)}: this is a {kind} table. Its loose files may hold deleted rows, so they are not "
            f"read. {remedy}."
        )


def _possible_logs(folder: str) -> Iterator[str]:
    names = folder.split("/")
    for depth in range({"file": 1, "hf": 5}.get(protocol_of(folder), 3), len(names) + 1):
        # A partition folder is never a table's root, and a bucket may have thousands.
        if "=" not in names[depth - 1]:
            root = "/".join(names[:depth])
            yield from (f"{root}/{log}" for log in _LOGS)
            if names[depth : depth + 1] == ["data"]:
                yield f"{root}/{ICEBERG_LOG}"


def _is_log(uri: str, options: Options) -> bool:
    filesystem, path = open_filesystem(uri, options)
    # Credentials may reach the source and not the folders above it.
    with suppress(FileNotFoundError, StoreError), store_errors(uri):
        if posixpath.basename(uri) in _LOGS:
            return bool(filesystem.isdir(path))
        return any(map(ICEBERG_METADATA.search, filesystem.ls(path, detail=False)))
    return False
