"""The result of an export, which is also stored in the export's last file."""

from etl.storage.records import Record


class ExportedSplit(Record):
    rows: int
    """The exported rows. For a packed dataset, these are documents."""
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
    """For NeMo, the YAML to merge into its configuration. For Megatron, the arguments that name the blend."""
    notes: tuple[str, ...] = ()
