"""What a build and a plan report. The terminal, JSON and Prefect each render these."""

from typing import Literal

from etl.storage.inventory import SplitSize
from etl.storage.manifest import Accounts
from etl.storage.records import Record


class BuildResult(Record):
    uri: str
    version: int
    built: bool
    """False if the newest version was up to date, and nothing was written."""
    accounts: Accounts
    """Of the whole version."""
    records_read: int
    """By this build."""
    segments: int
    segments_kept: int
    splits: dict[str, SplitSize]
    examples: dict[str, str]
    """For each reason of rejection, the first record that it applied to."""
    notes: tuple[str, ...]
    stage_seconds: dict[str, float]


class SegmentPlan(Record):
    action: Literal["keep", "add", "rebuild", "drop", "skip"]
    reason: str
    segments: tuple[int, ...]
    """Their numbers in the last version, from 1."""
    files: int
    first_files: tuple[str, ...]
    size_bytes: int
    records: int | None
    """If the format tells them beforehand."""


class FeaturePlan(Record):
    action: Literal["fit", "extend", "keep"]
    reason: str


class SkippedFiles(Record):
    rule: str
    files: int
    first_files: tuple[str, ...]


class PlanResult(Record):
    uri: str
    up_to_date: bool
    version: int
    """The one that a build would make, or that is up to date."""
    files_listed: int
    """All that the spec's paths lead to: `files_used`, and those `skipped`."""
    files_used: int
    """Those that rows come from, in this build or an earlier one, with their transcripts and the like."""
    skipped: list[SkippedFiles]
    files_to_read: int
    bytes_to_read: int
    units: int
    segments: list[SegmentPlan]
    features: dict[str, FeaturePlan]
    """Those that have something to fit."""
    notes: tuple[str, ...]


class CleanResult(Record):
    uri: str
    dry_run: bool
    versions_removed: tuple[int, ...]
    versions_kept: tuple[int, ...]
    staging_removed: int
    """Folders of builds that did not end."""
    files: int
    size_bytes: int
    notes: tuple[str, ...]


class ScheduleResult(Record):
    deployments: tuple[str, ...]
    cron: str
    timezone: str
    pool: str | None
    """None if the command itself serves them."""
