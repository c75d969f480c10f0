"""What a build reports. The terminal, JSON and Prefect each render this."""

from etl.storage.census import SplitSize
from etl.storage.manifest import Accounts
from etl.storage.records import Record


class BuildResult(Record):
    uri: str
    version: int
    built: bool
    """False if the newest version was up to date, and nothing was written."""
    accounts: Accounts
    splits: dict[str, SplitSize]
    examples: dict[str, str]
    """For each reason of rejection, the first record that it applied to."""
    notes: tuple[str, ...]
    stage_seconds: dict[str, float]
