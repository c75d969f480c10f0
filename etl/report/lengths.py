"""The cost of variable-length rows: the padding that buckets leave, and how full the packs are."""

from collections.abc import Mapping

import numpy as np

from etl.reader.epoch.pools import pooling
from etl.report.columns.distribution import Histogram, histogram
from etl.report.columns.readings import DecodedSample, Numbers
from etl.report.inspect.forecast import Lengths, counted_lengths
from etl.report.inspect.overview import BucketOverview, bucket_overviews
from etl.report.version import Version
from etl.storage.records import Record

BATCH_ROWS = 32


class Bucketing(Record):
    """The lengths of the bucketed column, or else of the first column whose length varies."""

    column: str
    rate: float | None
    """Items a second, for a signal. The histogram and the edges are then in seconds."""
    edges: list[float]
    histogram: Histogram
    """The lengths of the training rows."""
    exact: bool
    """Whether the histogram counts all training rows, as a build does for a bucketed column."""
    padding: float
    """The expected share of padding in training batches of 32 rows."""
    unbucketed_padding: float
    buckets: list[BucketOverview]
    second_column: str | None = None
    """The column by whose length each range of this one's is divided."""


class Fill(Record):
    packs: int
    documents: int
    tokens: int
    fill: float


class Packs(Record):
    column: str
    length: int
    splits: dict[str, Fill]
    histogram: Histogram
    """The number of tokens in a pack."""


def bucketing(version: Version, train: DecodedSample) -> Bucketing | None:
    manifest, buckets = version.manifest, version.manifest.buckets
    ragged = [column for column in manifest.columns if column.layout == "ragged" and not column.one_hot]
    column = next((column for column in ragged if buckets is None or column.name == buckets.column), None)
    if column is None or manifest.packing or not train.sample.blocks:
        return None
    rows, rate = sum(shard.rows for shard in version.shards("train")), column.rate or 1
    counted = counted_lengths(version.data) if buckets else None
    exact = counted is not None and counted.counts.sum() == rows
    if counted is not None and exact:
        numbers = Numbers.of(counted.lengths, counted.counts, rows)
    else:
        numbers = Numbers.of(train.rows(column.name).lengths[column.name], train.sample.weights, rows)
    lengths = Lengths(numbers.values, numbers.weights.round().astype(np.int64))
    edges = buckets.edges if buckets else ()
    parts = [lengths.between(low + 1, high) for low, high in zip((-1, *edges), (*edges, 1 << 62), strict=True)]
    return Bucketing(
        column=column.name,
        rate=column.rate,
        edges=[edge / rate for edge in edges],
        histogram=histogram(
            {"train": Numbers(numbers.values / rate, numbers.weights, rows)}, even=True, tail=0.001, bins=130
        ),
        exact=exact or train.sample.exact,
        padding=_padding(parts, sorts=buckets is not None),
        unbucketed_padding=_padding([lengths], sorts=False),
        buckets=bucket_overviews(manifest, version.shards()),
        second_column=buckets.second_column if buckets else None,
    )


def packs(version: Version, groups: Mapping[str, DecodedSample]) -> Packs | None:
    if (packing := version.manifest.packing) is None:
        return None
    column = next(column for column in version.manifest.columns if column.name == packing.column)
    splits, sizes = {}, {}
    for split, sampled in groups.items():
        if shards := version.shards(split):
            count = sum(shard.rows for shard in shards)
            tokens, documents = (
                sum(shard.lengths[str(n)].total for shard in shards) for n in (column.name, column.documents)
            )
            splits[split] = Fill(packs=count, documents=documents, tokens=tokens, fill=tokens / count / packing.length)
            sizes[split] = Numbers.of(sampled.rows(column.name).lengths[column.name], sampled.sample.weights, count)
    return Packs(column=column.name, length=packing.length, splits=splits, histogram=histogram(sizes, even=True))


def _padding(buckets: list[Lengths], *, sorts: bool) -> float:
    filled = [bucket for bucket in buckets if bucket.counts.sum()]
    cells = 0.0
    for bucket in filled:
        pools = pooling(int(bucket.counts.sum()), 0, BATCH_ROWS, 1)
        cells += bucket.sorted_cells(pools, 1) if sorts else bucket.cells(pools.steps)
    return max(0.0, 1 - sum(float(bucket.lengths @ bucket.counts) for bucket in filled) / cells) if cells else 0.0
