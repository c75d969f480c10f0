"""What an export did. It is also kept in the export, as its last file."""

from etl.storage.records import Record


class ExportedSplit(Record):
    rows: int
    """As exported: documents, where the dataset has packs."""
    files: int
    size_bytes: int


class ExportResult(Record):
    destination: str
    to: str
    uri: str
    version: int
    written: bool
    """False if the destination held this export already."""
    splits: dict[str, ExportedSplit]
    settings: str | None = None
    """For NeMo: the YAML to merge into its configuration."""
    notes: tuple[str, ...] = ()
