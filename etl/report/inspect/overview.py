"""What `etl inspect` shows. It reads the manifest and the fitted state, and no shard."""

from itertools import groupby
from typing import Any

from etl.dataset import Dataset
from etl.reader.arguments import Count, checked
from etl.reader.epoch.sizing import Sizing
from etl.reader.mixing.weights import Weighting
from etl.report.inspect.forecast import Forecast, extent, forecast
from etl.report.inspect.sample import SampleRow
from etl.report.inspect.sources import SourceOverview, source_overviews
from etl.storage.inventory import SplitSize, all_shards, split_sizes
from etl.storage.manifest import Accounts, Manifest, Shard, list_versions
from etl.storage.records import Record
from etl.storage.token_counts import TokenCount, token_counts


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
    second_lengths: tuple[int, int] | None = None
    """The least and the most length of the second bucketed column."""


class Overview(Record):
    uri: str
    version: int
    versions: list[int]
    created: str
    accounts: Accounts
    splits: dict[str, SplitSize]
    sources: dict[str, SourceOverview]
    """What a training epoch takes of each."""
    features: dict[str, FeatureOverview]
    tokens: dict[str, TokenCount]
    buckets: list[BucketOverview]
    rate: float | None
    """The bucketed column's items a second, if it is a signal."""
    second_column: str | None
    """The second bucketed column."""
    forecasts: list[Forecast]
    """A forecast for each split, if a batch budget was given."""
    rejected_files: list[str]
    stage_seconds: dict[str, float]
    sample: tuple[SampleRow, ...] = ()


def overview(
    data: Dataset, sizing: Sizing | None = None, world_size: int = 1, weighting: Weighting | None = None
) -> Overview:
    manifest, weighting = data.manifest, weighting or Weighting()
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
        sources=source_overviews(data, weighting),
        features={name: FeatureOverview(**vars(feature)) for name, feature in data.features.items()},
        tokens=token_counts(manifest, shards),
        buckets=bucket_overviews(manifest, shards),
        rate=rate,
        second_column=manifest.buckets.second_column if manifest.buckets else None,
        forecasts=[forecast(data, split, sizing, ranks, weighting) for split in data.splits] if sizing else [],
        rejected_files=[data.store.place(ref.path) for segment in manifest.segments for ref in segment.rejected],
        stage_seconds=manifest.stage_seconds,
    )


def bucket_overviews(manifest: Manifest, shards: list[Shard]) -> list[BucketOverview]:
    if manifest.buckets is None:
        return []
    splits, columns = list(manifest.splits), {column.name: column for column in manifest.columns}
    first, *second = (columns[name] for name in manifest.buckets.columns)

    def sort_key(shard: Shard) -> tuple[int, int]:
        return splits.index(shard.split), shard.bucket

    groups = [(key, list(group)) for key, group in groupby(sorted(shards, key=sort_key), sort_key)]
    return [
        BucketOverview(
            split=splits[split],
            bucket=bucket,
            rows=sum(shard.rows for shard in group),
            min_length=(found := extent(group, first)).least,
            max_length=found.most,
            items=found.items,
            hours=found.items / first.rate / 3600 if first.rate else None,
            second_lengths=extent(group, second[0])[:2] if second else None,
        )
        for (split, bucket), group in groups
    ]
