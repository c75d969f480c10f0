"""The results of `build`, `plan` and the other commands. The terminal, JSON and Prefect each render them."""

from typing import Literal

from etl.storage.changes import Changes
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
    sources: dict[str, Accounts] = {}  # noqa: RUF012
    """The row counts of each of `sources`."""
    tables: dict[str, Accounts] = {}  # noqa: RUF012
    """The row counts of each joined table."""
    records_read: int
    """The records that this build read."""
    segments: int
    segments_kept: int
    splits: dict[str, SplitSize]
    tokens: dict[str, TokenCount] = {}  # noqa: RUF012
    """For each feature of tokens, its tokenizer and its tokens by split."""
    examples: dict[str, str]
    """For each reason of rejection, the first record that it applied to."""
    changes: Changes | None = None
    """What the build changed of the version before."""
    notes: tuple[str, ...]
    stage_seconds: dict[str, float]


class SegmentSummary(Record):
    action: Literal["keep", "add", "rebuild", "drop", "skip"]
    reason: str
    source: str | None = None
    """Under `sources`: the name of the source that the files belong to."""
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


class JoinSummary(Record):
    name: str
    kind: Literal["lookup", "as-of join", "aggregate"]
    table: str
    key: tuple[str, ...]
    columns: tuple[str, ...]
    """The columns that it adds and that are used."""
    method: Literal["broadcast", "exchange"]
    exchange: int | None
    """The number of its exchange, from 1. Joins with one number share an exchange."""
    files: int
    size_bytes: int
    records: int | None
    """The table's records, or None unless the format knows the count before reading."""
    staged_bytes: int
    """About how large the table's columns are that are broadcast or exchanged."""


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
    last_changes: Changes | None = None
    """What the build of the newest version changed. Only a build can tell which ids it adds."""
    joins: tuple[JoinSummary, ...] = ()
    notes: tuple[str, ...]


class CompactResult(Record):
    uri: str
    version: int
    """The newest version. It is a new one only if there are fewer segments than before."""
    segments_before: int
    segments: int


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
    cron: str | None
    timezone: str
    after: tuple[str, ...]
    """The datasets whose runs it follows."""
    timeout: str
    notify: str | None
    pool: str | None
    """None if `etl schedule` itself serves the deployments."""
