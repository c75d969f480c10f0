"""The records that describe a copy of a frame or of a query's result. A dataset keeps that of a query with a cursor."""

from etl.storage.manifest import Manifest
from etl.storage.records import FileRef, Record, get_record
from etl.storage.store import Store

# The key, in an entry of the manifest's `snapshots`, of the file that holds a `Copy`.
COPY = "copy"


class Piece(FileRef):
    """A Parquet file."""

    # The rows of each row group, and about their size in memory.
    groups: tuple[tuple[int, int], ...]


class CopiedRows(Record):
    """Rows that a build takes for one source file: a frame, a query's result, or a range of its cursor."""

    name: str = ""
    rows: int
    # Changes with any value.
    digest: int
    size_bytes: int
    # An encoded Arrow schema. The pieces' columns are cast to it.
    columns: str = ""
    pieces: tuple[Piece, ...] = ()
    # For a range: the cursor's least and greatest value, as the database writes them.
    first: str | None = None
    last: str | None = None
    # For a range that a dataset keeps: the columns that its pieces lack. None while they are whole, and staged.
    left_out: tuple[str, ...] | None = None


class Copy(Record):
    # A digest of the result's columns and their types, and of which is the cursor.
    layout: str
    # In the cursor's order. The rows that have no cursor come last.
    ranges: tuple[CopiedRows, ...]


def copy_lists(manifest: Manifest) -> list[FileRef]:
    return [FileRef.model_validate(read_at[COPY]) for read_at in manifest.snapshots.values() if COPY in read_at]


def pieces_of(store: Store, ref: FileRef) -> list[Piece]:
    return [piece for rows in get_record(store, ref, Copy).ranges for piece in rows.pieces]
