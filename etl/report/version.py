"""A dataset version as the report reads it, with its shard lists fetched once."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from etl.dataset import Dataset
from etl.report import sampling
from etl.report.columns.channels import channels_of
from etl.report.columns.readings import DecodedSample
from etl.storage.manifest import Segment, Shard, shards_of

# The most columns of one feature that are charted.
_MAX_CHANNELS = 60
# With more splits than this, they share the byte budget of this many.
_FULL_SPLITS = 4


class Version:
    def __init__(self, data: Dataset, other: "Version | None" = None) -> None:
        """Shard lists that the `other` version has fetched already are reused."""
        self.data, self.manifest = data, data.manifest
        known = {segment.shard_list: shards for segment, shards in other.pairs() if segment.shard_list} if other else {}

        def shard_list_of(segment: Segment) -> tuple[Shard, ...]:
            return (segment.shard_list and known.get(segment.shard_list)) or shards_of(data.store, segment)

        with ThreadPoolExecutor(16) as pool:
            self.segments: list[tuple[Shard, ...]] = list(pool.map(shard_list_of, data.manifest.segments))
        self.lacks: list[str] = []
        self.channels, counts = [], Counter[str]()
        for channel in channels_of(data, self.lacks):
            counts[channel.column.feature] += 1
            if counts[channel.column.feature] <= _MAX_CHANNELS:
                self.channels.append(channel)
        self.lacks += [
            f"Of the {count:,} columns of `{name}`, the first {_MAX_CHANNELS} are shown."
            for name, count in counts.items()
            if count > _MAX_CHANNELS
        ]

    def pairs(self) -> Iterable[tuple[Segment, tuple[Shard, ...]]]:
        return zip(self.manifest.segments, self.segments, strict=True)

    def shards(self, split: str | None = None) -> list[Shard]:
        return [shard for segment in self.segments for shard in segment if split in (None, shard.split)]

    def sampled(self, split: str, wanted: Callable[[Segment], bool] = lambda _: True) -> DecodedSample:
        chosen = [shards for segment, shards in self.pairs() if wanted(segment)]
        shards = [[shard for shard in segment if shard.split == split] for segment in chosen]
        budget = sampling.BUDGET_BYTES * _FULL_SPLITS // max(_FULL_SPLITS, len(self.manifest.splits))
        found = sampling.sample_blocks(self.data.store, self.manifest.shard_schema, shards, budget)
        return DecodedSample(found, {column.name: column for column in self.manifest.columns})
