"""Forecast an epoch's steps and padding for a batch budget, with and without buckets. No shard is read."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import lgamma
from typing import NamedTuple

import numpy as np

from etl.dataset import Dataset
from etl.reader.catalog import Bucket, Catalog
from etl.reader.epoch.pools import pooling
from etl.reader.epoch.sizing import Sizing
from etl.reader.epoch.state import Pooling
from etl.reader.epoch.steps import count_steps
from etl.reader.mixing.mixer import checked_mixer
from etl.reader.mixing.weights import Weighting
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column
from etl.storage.manifest import Shard
from etl.storage.records import Record, get, table_from_bytes

# The split whose lengths a build counts, and the columns of its summaries that hold the counts.
_COUNTED_SPLIT, _LENGTHS, _COUNTS = "train", "__lengths/length", "__lengths/count"


class BucketForecast(Record):
    bucket: int
    batch_size: int
    """The most rows in one rank's batch."""
    steps: int
    padding: float | None


class Forecast(Record):
    split: str
    world_size: int
    steps: int
    """Exactly what `len(loader)` will be."""
    padding: float | None
    """The share of the batches that is padding, in the bucketed column, or else the first whose length varies."""
    padding_is_bound: bool
    """Whether the paddings are upper bounds. Otherwise they are expected values, from the count of each length."""
    buckets: list[BucketForecast]
    unbucketed_steps: int | None = None
    """The steps with the same budget, if the dataset had no buckets."""
    unbucketed_padding: float | None = None
    """The padding without buckets, in random batches that hold as many rows on average."""


@dataclass(frozen=True)
class Lengths:
    """The lengths of some rows: distinct, ascending, and how many rows have each."""

    lengths: np.ndarray
    counts: np.ndarray

    def between(self, low: int, high: int) -> "Lengths":
        chosen = (self.lengths >= low) & (self.lengths <= high)
        return Lengths(self.lengths[chosen], self.counts[chosen])

    def cells(self, batches: int, rows: int | None = None) -> float:
        """Return the expected number of items, padding included, if the rows go at random into even `batches`.

        A bucket that shares these lengths with others, as with two bucketed features, has only `rows` of the rows.
        """
        rows = rows or int(self.counts.sum())
        size, larger = divmod(rows, batches)
        return (batches - larger) * size * self._longest(size) + larger * (size + 1) * self._longest(size + 1)

    def sorted_cells(self, pools: Pooling, world_size: int, rows: int | None = None) -> float:
        """`cells` for a loader that sorts each rank's rows of a pool by length."""
        rows = rows or int(self.counts.sum())
        if (size := rows / (pools.steps * world_size)) < 1 or pools.steps == pools.pools:
            return self.cells(min(rows, pools.steps * world_size), rows)
        cumulative = np.cumsum(self.counts)

        def widths(steps: int) -> float:
            # The k-th shortest of n rows lies, on average, k / (n + 1) of the way through all.
            ranks = np.arange(1, steps) * size / (steps * size + 1) * (cumulative[-1] + 1)
            shorter = self.lengths[np.searchsorted(cumulative, ranks.round().clip(max=cumulative[-1]))]
            return float(shorter.sum()) + self._longest(min(round(steps * size), cumulative[-1]))

        steps, larger = divmod(pools.steps, pools.pools)
        return world_size * size * ((pools.pools - larger) * widths(steps) + larger * widths(steps + 1))

    def _longest(self, size: int) -> float:
        """Return the expected maximum length among `size` rows, sampled without replacement."""
        cumulative = np.cumsum(self.counts)
        if not 0 < size <= cumulative[-1]:
            return 0.0
        # The chance that all come from the first n rows is C(n, size) / C(rows, size).
        ways = np.array([lgamma(n + 1) - lgamma(n - size + 1) if n >= size else -np.inf for n in cumulative.tolist()])
        return float(np.diff(np.exp(ways - ways[-1]), prepend=0) @ self.lengths)


class Extent(NamedTuple):
    least: int
    most: int
    items: int


def extent(shards: Sequence[Shard], column: Column) -> Extent:
    """The lengths of a column. A pair is as long as its longer row, and has the mean of the two rows' items."""
    sides = [[shard.lengths[name] for shard in shards] for name in (column.name, column.below) if name]
    return Extent(
        max(min(lengths.min for lengths in side) for side in sides),
        max(lengths.max for side in sides for lengths in side),
        sum(lengths.total for side in sides for lengths in side) // len(sides),
    )


def forecast(
    data: Dataset, split: str, sizing: Sizing, world_size: int, weighting: Weighting | None = None
) -> Forecast:
    catalog = Catalog(data.store, data.manifest, split)
    ragged = (column for column in catalog.columns if column.layout == "ragged")
    column = next((column for column in ragged if catalog.bucket_column in (None, column.name)), None)
    counted = counted_lengths(data) if split == _COUNTED_SPLIT and catalog.bucket_column else None
    if counted is not None and counted.counts.sum() != sum(catalog.bucket_rows):
        counted = None

    def padding(bucket: Bucket, batches: int, pools: Pooling | None = None) -> tuple[int, float]:
        """Return the bucket's number of items, without and with padding."""
        if column is None or not bucket.rows:
            return 0, 0.0
        low, high, items = extent(bucket.shards, column)
        found = Lengths(np.array([high]), np.array([bucket.rows])) if counted is None else counted.between(low, high)
        rounded = Lengths(-(-found.lengths // sizing.multiple) * sizing.multiple, found.counts)
        if pools:
            return items, rounded.sorted_cells(pools, world_size, bucket.rows)
        return items, rounded.cells(min(batches, bucket.rows), bucket.rows)

    sizes = sizing.batch_sizes(catalog, catalog.columns)
    steps = [-(-rows // (size * world_size)) for rows, size in zip(catalog.bucket_rows, sizes, strict=True)]
    rows, total = list(catalog.bucket_rows), count_steps(catalog.bucket_rows, sizes, world_size)
    weighting = weighting or Weighting()
    if weighted := weighting.applies(catalog, shuffle=True):
        rows, steps = checked_mixer(catalog, weighting, [size * world_size for size in sizes]).first_epoch(world_size)
        total = sum(steps)
    padded = []
    for bucket, size, count, taken in zip(catalog.buckets, sizes, steps, rows, strict=True):
        # Under weights, an epoch takes more or fewer of a bucket's rows than it has.
        times = taken / (bucket.rows or 1)
        pools = pooling(bucket.rows, bucket.size_bytes, size * world_size, world_size)
        sorts = counted is not None and not weighted
        items, cells = padding(bucket, max(1, round(count * world_size / (times or 1))), pools if sorts else None)
        padded.append((round(items * times), cells * times))
    result = Forecast(
        split=split,
        world_size=world_size,
        steps=total,
        padding=_share(sum(items for items, _ in padded), sum(cells for _, cells in padded)),
        padding_is_bound=counted is None,
        buckets=[
            BucketForecast(bucket=number, batch_size=size, steps=count, padding=_share(*totals))
            for number, (size, count, totals) in enumerate(zip(sizes, steps, padded, strict=True))
            if count
        ],
    )
    if catalog.bucket_column is None or not result.steps:
        return result
    whole = Bucket([shard for bucket in catalog.buckets for shard in bucket.shards], [], sum(catalog.bucket_rows))
    unbucketed = {
        "unbucketed_steps": -(-sum(rows) // (min(bucket.batch_size for bucket in result.buckets) * world_size)),
        "unbucketed_padding": _share(*padding(whole, max(1, result.steps * world_size * whole.rows // sum(rows)))),
    }
    return result.model_copy(update=unbucketed)


def counted_lengths(data: Dataset) -> Lengths | None:
    """Return the lengths of the bucketed column's training rows, as the build counted them."""
    refs = [ref for segment in data.manifest.segments for ref in segment.summaries.get("statistics", ())]
    with ThreadPoolExecutor(16) as pool:
        tables = list(pool.map(lambda ref: table_from_bytes(get(data.store, ref)), refs))
    if not tables or not all(_LENGTHS in table.column_names for table in tables):
        return None
    lengths, counts = (
        np.concatenate([to_numpy(table.column(name).chunk(0).flatten()) for table in tables])
        for name in (_LENGTHS, _COUNTS)
    )
    order = np.argsort(lengths)
    return Lengths(lengths[order], counts[order])


def _share(items: int, cells: float) -> float | None:
    return max(0.0, 1 - items / cells) if cells else None
