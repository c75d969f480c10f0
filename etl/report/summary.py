"""The data that `etl report` shows, from the stored metadata and a bounded sample of each split."""

from typing import Any

from etl.dataset import Dataset
from etl.report.columns.distribution import Distribution, distribution
from etl.report.columns.readings import read
from etl.report.drift import Drift, drift
from etl.report.examples import Example, examples
from etl.report.funnel import Funnel, funnel
from etl.report.inspect.overview import FeatureOverview
from etl.report.joins import Matches, matches
from etl.report.leaks import Leak, leaks
from etl.report.lengths import Bucketing, Packs, bucketing, packs
from etl.report.origins import Origin, expired_files, origins
from etl.report.overlap import Overlap, overlaps
from etl.report.rejections import Rejected, rejections
from etl.report.version import Version
from etl.storage.changes import Changes
from etl.storage.credentials import masked_spec
from etl.storage.inventory import SplitSize, split_sizes
from etl.storage.manifest import Accounts
from etl.storage.records import Record
from etl.storage.token_counts import TokenCount, token_counts


class SplitRead(SplitSize):
    rows_read: int
    """The number of rows that were sampled for the distributions."""
    exact: bool
    """Whether all rows of the split were read."""


class Report(Record):
    file: str = ""
    """Where the page was written."""
    uri: str
    version: int
    created: str
    complete: bool
    limit: int | None
    segments: int
    findings: tuple[str, ...] = ()
    """Sentences on what deserves attention."""
    lacks: tuple[str, ...]
    """What the report cannot show, and why."""
    sources: list[Origin]
    """The joined tables come last."""
    expired_files: int
    accounts: Accounts
    funnel: Funnel
    rejected: dict[str, list[Rejected]]
    joins: dict[str, Matches]
    splits: dict[str, SplitRead]
    features: dict[str, FeatureOverview]
    tokens: dict[str, TokenCount]
    distributions: list[Distribution]
    leaks: list[Leak]
    """The columns that all but determine a label in the training rows."""
    overlaps: dict[str, Overlap]
    """By held-out split, where more of its rows equal a training row than chance explains."""
    bucketing: Bucketing | None
    packs: Packs | None
    changes: Changes | None
    """What the build changed. None for a first build, and for one by an earlier release."""
    drift: Drift | None
    examples: list[Example]
    stage_seconds: dict[str, float]
    libraries: dict[str, str]
    spec: dict[str, Any]


def summarize(data: Dataset, samples: int) -> Report:
    manifest, version = data.manifest, Version(data)
    # The training split goes first, since the others are compared with the first.
    groups = {split: version.sampled(split) for split in sorted(data.splits, key=lambda split: split != "train")}
    train, sizes = next(iter(groups.values())), split_sizes(data.splits, version.shards())
    accounts, distributions = manifest.accounts, []
    for channel in version.channels:
        if readings := read(channel, {split: rows for split, rows in groups.items() if channel.column.is_in(split)}):
            missing = sum(segment.missing.get(channel.source or "", 0) for segment in manifest.segments)
            distributions.append(distribution(channel, readings, missing / accounts.kept if missing else None))
    drifted = drift(version)
    if not (manifest.stage_seconds or (manifest.changes and manifest.changes.merged)):
        version.lacks.append("The manifest holds no times of the build.")
    return Report(
        uri=str(data.store),
        version=data.version,
        created=manifest.created,
        complete=manifest.complete,
        limit=manifest.limit,
        segments=len(manifest.segments),
        lacks=tuple(version.lacks),
        sources=origins(data),
        expired_files=expired_files(data),
        accounts=accounts,
        funnel=funnel(data),
        rejected=rejections(data),
        joins=matches(manifest),
        splits={
            split: SplitRead(**dict(sizes[split]), rows_read=len(group.sample.weights), exact=group.sample.exact)
            for split, group in groups.items()
        },
        features={name: FeatureOverview(**vars(feature)) for name, feature in data.features.items()},
        tokens=token_counts(manifest, version.shards()),
        distributions=distributions,
        leaks=leaks(version, groups),
        overlaps=overlaps(version, groups),
        bucketing=bucketing(version, train),
        packs=packs(version, groups),
        changes=manifest.changes,
        drift=drifted,
        examples=examples(version, train.sample, samples),
        stage_seconds=manifest.stage_seconds,
        libraries=manifest.libraries,
        # Release 0.2.0 stored some addresses with their secrets.
        spec=masked_spec(manifest.spec),
    )
