"""One version as the report reads it. Its shard lists are fetched once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from etl.dataset import Dataset
from etl.report import draw
from etl.report.columns.channels import channels_of
from etl.report.columns.readings import Drawn
from etl.storage.manifest import Segment, Shard, shards_of

# Of one feature. Further columns are counted, and not drawn.
MOST_CHANNELS = 60
# With more splits than this, they share the bytes that so many may take.
_FULL_SPLITS = 4


class Version:
    def __init__(self, data: Dataset, other: "Version | None" = None) -> None:
        """The lists that it shares with the `other` version are taken from there."""
        self.data, self.manifest = data, data.manifest
        known = {segment.shard_list: own for segment, own in other.pairs() if segment.shard_list} if other else {}

        def listed(segment: Segment) -> tuple[Shard, ...]:
            return (segment.shard_list and known.get(segment.shard_list)) or shards_of(data.store, segment)

        with ThreadPoolExecutor(16) as pool:
            self.segments: list[tuple[Shard, ...]] = list(pool.map(listed, data.manifest.segments))
        self.lacks: list[str] = []
        self.channels, counts = [], dict[str, int]()
        for channel in channels_of(data, self.lacks):
            counts[channel.column.feature] = counts.get(channel.column.feature, 0) + 1
            self.channels += [channel] * (counts[channel.column.feature] <= MOST_CHANNELS)
        self.lacks += [
            f"Of the {count:,} columns of `{name}`, the first {MOST_CHANNELS} are shown."
            for name, count in counts.items()
            if count > MOST_CHANNELS
        ]

    def pairs(self) -> Iterable[tuple[Segment, tuple[Shard, ...]]]:
        return zip(self.manifest.segments, self.segments, strict=True)

    def shards(self, split: str | None = None) -> list[Shard]:
        return [shard for own in self.segments for shard in own if split in (None, shard.split)]

    def drawn(self, split: str, wanted: Callable[[Segment], bool] = lambda _: True) -> Drawn:
        shards = [[shard for shard in own if shard.split == split] for segment, own in self.pairs() if wanted(segment)]
        budget = draw.BUDGET_BYTES * _FULL_SPLITS // max(_FULL_SPLITS, len(self.manifest.splits))
        found = draw.draw(self.data.store, self.manifest.shard_schema, shards, budget)
        return Drawn(found, {column.name: column for column in self.manifest.columns})
