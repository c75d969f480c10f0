"""The results of `build`, `plan`, `clean` and `schedule`. The terminal, JSON and Prefect each render them."""

from typing import Literal

from etl.storage.inventory import SplitSize
from etl.storage.manifest import Accounts
from etl.storage.records import Record
from etl.storage.token_counts import TokenCount


class BuildResult(Record):
    uri: str
    version: int
    built: bool
    """False if the newest version was up to date, and nothing was written."""
    accounts: Accounts
    """The row counts of the whole version."""
    records_read: int
    """The records that this build read."""
    segments: int
    segments_kept: int
    splits: dict[str, SplitSize]
    tokens: dict[str, TokenCount] = {}  # noqa: RUF012
    """For each feature of tokens, its tokenizer and its tokens by split."""
    examples: dict[str, str]
    """For each reason of rejection, the first record that it applied to."""
    notes: tuple[str, ...]
    stage_seconds: dict[str, float]


class SegmentSummary(Record):
    action: Literal["keep", "add", "rebuild", "drop", "skip"]
    reason: str
    segments: tuple[int, ...]
    """The segments' numbers in the last version, from 1."""
    files: int
    first_files: tuple[str, ...]
    size_bytes: int
    records: int | None
    """None unless the format knows the count before reading."""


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
    """The version that a build would make, or that is up to date."""
    files_listed: int
    """All files that the spec's paths match: `files_used` plus `skipped`."""
    files_used: int
    """The files that rows come from, in this build or an earlier one, with sidecar files such as transcripts."""
    skipped: list[SkippedFiles]
    files_to_read: int
    bytes_to_read: int
    units: int
    segments: list[SegmentSummary]
    features: dict[str, FeaturePlan]
    """The features that have something to fit."""
    notes: tuple[str, ...]


class CleanResult(Record):
    uri: str
    dry_run: bool
    versions_removed: tuple[int, ...]
    versions_kept: tuple[int, ...]
    staging_removed: int
    """The number of staging folders of unfinished builds."""
    files: int
    size_bytes: int
    notes: tuple[str, ...]


class ScheduleResult(Record):
    deployments: tuple[str, ...]
    cron: str
    timezone: str
    pool: str | None
    """None if `etl schedule` itself serves the deployments."""
