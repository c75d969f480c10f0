"""What Delta Lake and Iceberg share as sources: one version of each table that the spec names, held for the build."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from etl.errors import EtlError, InputError
from etl.masking import without_secrets
from etl.sources.base import Location, Snapshot, SourceKind
from etl.sources.lake.columns import TableColumn
from etl.sources.lake.format import TableFile
from etl.sources.source_file import SourceFile, printable_uri
from etl.storage.store import checksum


class TableVersion(NamedTuple):
    root: str
    version: int | None
    columns: tuple[TableColumn, ...]
    files: list[TableFile]
    """The data files. `TableSource` fills in their names, splits and columns."""


@dataclass(frozen=True)
class TableSource(SourceKind):
    location: Location
    options: Any

    @classmethod
    def open(cls, location: Location, options: Any) -> Self:
        return cls(location, options)

    @abstractmethod
    def load(self, path: str | None) -> TableVersion:
        """The table at `path`, or else the one that the options name."""

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def current_files(self) -> list[SourceFile]:
        """A table never changes a file, so a commit during the build leaves this snapshot as it is."""
        return self._snapshot.files

    @cached_property
    def _snapshot(self) -> Snapshot:
        places = [(split, path) for split, paths in self.location.paths.items() for path in dict.fromkeys(paths)]
        if places[1:] and self.options.version is not None:
            raise InputError("`version` belongs to one table, and `path` names several. List them under `sources`.")
        tables = [(split, self.load(path)) for split, path in places] or [("train", self.load(None))]
        folder = "/".join(os.path.commonprefix([table.root.split("/") for _, table in tables]))  # noqa: RUF071
        files, read_at = dict[str, SourceFile](), {}
        for split, table in tables:
            root = printable_uri(table.root)
            previous = self.location.previous.get(root, {}) if tables[1:] else self.location.previous
            read_at[root] = {"version": table.version, "schema": (schema := _schema_record(table.columns, previous))}
            for file in sorted(table.files, key=lambda file: file.order):
                if file.uri in files:
                    raise InputError(f"{file}: the source has this file twice, so its rows would be read twice.")
                name, stamp = file.uri.removeprefix(f"{folder}/"), _digest([file.stamp, schema["since"]])
                files[file.uri] = replace(file, name=name, split=split, stamp=stamp, columns=table.columns)
        if not files:
            raise InputError(f"{root}: the table has no rows.")
        return Snapshot(self.options, list(files.values()), {}, len(files), read_at if tables[1:] else read_at[root])


def _schema_record(columns: Sequence[TableColumn], previous: Mapping[str, Any]) -> dict[str, Any]:
    """`since` is a digest of the schema that stays while columns are only added, and with it the files' stamps."""
    earlier, digest = previous.get("schema"), _digest(_described(columns))
    only_added = earlier and earlier["digest"] == _digest(_described(columns[: earlier["columns"]]))
    return {"columns": len(columns), "digest": digest, "since": earlier["since"] if earlier and only_added else digest}


def _described(columns: Sequence[TableColumn]) -> list[Any]:
    return [[name, str(kind), number, stored, _described(inner)] for name, kind, number, stored, inner, _ in columns]


def _digest(parts: list[Any]) -> str:
    return checksum(repr(parts).encode())


def plain_uri(uri: str) -> str:
    """An address from a table's metadata, as a spec would write it."""
    scheme, colon, rest = uri.partition(":")
    if colon and scheme == "file":
        return "/" + rest.lstrip("/")
    return f"s3:{rest}" if scheme in ("s3a", "s3n") else uri


@contextmanager
def library_errors(place: str, kind: str, *secrets: Any) -> Iterator[None]:
    """Report a failure of the table's library as a fault of the input, without the `secrets`."""
    try:
        yield
    except (EtlError, MemoryError):
        raise
    except Exception as error:  # the libraries, their catalogs and their drivers share no narrower base class
        cause = without_secrets(" ".join(str(error).split()), place, *secrets)[:500] or type(error).__name__
        cause = f"{cause} is missing" if isinstance(error, FileNotFoundError) and not error.strerror else cause
        raise InputError(f"{without_secrets(place)}: the {kind} table cannot be read: {cause}") from None
