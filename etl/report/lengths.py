"""What rows of several lengths cost: the padding that buckets leave, and how full packs are."""

from collections.abc import Mapping

import numpy as np

from etl.report.columns.distribution import Histogram, histogram
from etl.report.columns.readings import Drawn, Numbers
from etl.report.inspect.forecast import Lengths, counted_lengths
from etl.report.inspect.overview import BucketOverview, bucket_overviews
from etl.report.version import Version
from etl.storage.records import Record

BATCH_ROWS = 32


class Bucketing(Record):
    """Of the bucketed column, or else of the first whose length varies."""

    column: str
    rate: float | None
    """Items a second. With one, the histogram and the edges are in seconds."""
    edges: list[float]
    histogram: Histogram
    """Of the training rows."""
    exact: bool
    """Whether it counts all of them, as a build does for a bucketed column."""
    padding: float
    """Expected, in random training batches of 32 rows."""
    unbucketed_padding: float
    buckets: list[BucketOverview]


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
    """Of the tokens in a pack."""


def bucketing(version: Version, train: Drawn) -> Bucketing | None:
    manifest, buckets = version.manifest, version.manifest.buckets
    ragged = [own for own in manifest.columns if own.layout == "ragged" and not own.one_hot]
    column = next((own for own in ragged if buckets is None or own.name == buckets.column), None)
    if column is None or manifest.packing or not train.draw.blocks:
        return None
    rows, rate = sum(shard.rows for shard in version.shards("train")), column.rate or 1
    counted = counted_lengths(version.data) if buckets else None
    if exact := counted is not None and counted.counts.sum() == rows:
        assert counted is not None
        numbers = Numbers.of(counted.lengths, counted.counts, rows)
    else:
        numbers = Numbers.of(train.rows(column.name).lengths[column.name], train.draw.weights, rows)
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
        exact=exact or train.draw.exact,
        padding=_padding(parts),
        unbucketed_padding=_padding([lengths]),
        buckets=bucket_overviews(version.shards(), list(manifest.splits), column.name, column.rate) if buckets else [],
    )


def packs(version: Version, groups: Mapping[str, Drawn]) -> Packs | None:
    if (packing := version.manifest.packing) is None:
        return None
    column = next(own for own in version.manifest.columns if own.name == packing.column)
    splits, sizes = {}, {}
    for split, drawn in groups.items():
        if shards := version.shards(split):
            count = sum(shard.rows for shard in shards)
            tokens, documents = (
                sum(own.lengths[str(n)].total for own in shards) for n in (column.name, column.documents)
            )
            splits[split] = Fill(packs=count, documents=documents, tokens=tokens, fill=tokens / count / packing.length)
            sizes[split] = Numbers.of(drawn.rows(column.name).lengths[column.name], drawn.draw.weights, count)
    return Packs(column=column.name, length=packing.length, splits=splits, histogram=histogram(sizes, even=True))


def _padding(buckets: list[Lengths]) -> float:
    filled = [own for own in buckets if own.counts.sum()]
    cells = sum(own.cells(-(-int(own.counts.sum()) // BATCH_ROWS)) for own in filled)
    return max(0.0, 1 - sum(float(own.lengths @ own.counts) for own in filled) / cells) if cells else 0.0
