"""What `etl inspect` shows. It reads the manifest and the fitted state, and no shard."""

from itertools import groupby
from typing import Any

from etl.dataset import Dataset
from etl.reader.arguments import Count, checked
from etl.reader.epoch.sizing import Sizing
from etl.report.inspect.forecast import Forecast, forecast
from etl.report.inspect.sample import SampleRow
from etl.storage.inventory import SplitSize, all_shards, split_sizes
from etl.storage.manifest import Accounts, Shard, list_versions
from etl.storage.records import Record


class FeatureOverview(Record):
    type: str
    columns: list[str]
    layout: str
    dtype: str | None
    shape: tuple[int, ...]
    cardinalities: list[int]
    statistics: dict[str, Any]


class BucketOverview(Record):
    split: str
    bucket: int
    rows: int
    min_length: int
    max_length: int
    items: int
    hours: float | None
    """The total duration, if the bucketed column is a signal."""


class Overview(Record):
    uri: str
    version: int
    versions: list[int]
    created: str
    accounts: Accounts
    splits: dict[str, SplitSize]
    features: dict[str, FeatureOverview]
    buckets: list[BucketOverview]
    rate: float | None
    """The bucketed column's items a second, if it is a signal."""
    forecasts: list[Forecast]
    """A forecast for each split, if a batch budget was given."""
    rejected_files: list[str]
    stage_seconds: dict[str, float]
    sample: tuple[SampleRow, ...] = ()


def overview(data: Dataset, sizing: Sizing | None = None, world_size: int = 1) -> Overview:
    manifest = data.manifest
    shards = all_shards(data.store, manifest)
    bucketed = manifest.buckets.column if manifest.buckets else None
    rate = next((column.rate for column in manifest.columns if column.name == bucketed), None)
    ranks = checked("--world-size", world_size, Count)
    return Overview(
        uri=str(data.store),
        version=data.version,
        versions=list_versions(data.store),
        created=manifest.created,
        accounts=manifest.accounts,
        splits=split_sizes(manifest.splits, shards),
        features={name: FeatureOverview(**vars(feature)) for name, feature in data.features.items()},
        buckets=bucket_overviews(shards, data.splits, bucketed, rate) if bucketed else [],
        rate=rate,
        forecasts=[forecast(data, split, sizing, ranks) for split in data.splits] if sizing else [],
        rejected_files=[data.store.place(ref.path) for segment in manifest.segments for ref in segment.rejected],
        stage_seconds=manifest.stage_seconds,
    )


def bucket_overviews(shards: list[Shard], splits: list[str], column: str, rate: float | None) -> list[BucketOverview]:
    def sort_key(shard: Shard) -> tuple[int, int]:
        return splits.index(shard.split), shard.bucket

    groups = [(key, list(group)) for key, group in groupby(sorted(shards, key=sort_key), sort_key)]
    return [
        BucketOverview(
            split=splits[split],
            bucket=bucket,
            rows=sum(shard.rows for shard in group),
            min_length=min(shard.lengths[column].min for shard in group),
            max_length=max(shard.lengths[column].max for shard in group),
            items=(items := sum(shard.lengths[column].total for shard in group)),
            hours=items / rate / 3600 if rate else None,
        )
        for (split, bucket), group in groups
    ]
