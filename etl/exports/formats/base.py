"""The interface of an export format. An instance is pickled for the workers, so keep it small."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pyarrow as pa

from etl.dataset import Dataset
from etl.exports.parts import Group, Part, by_bucket
from etl.storage.manifest import Shard
from etl.storage.store import Store


class Sink(Protocol):
    def write(self, data: Any) -> None: ...


class Format(ABC):
    """A subclass's constructor raises InputError for data that does not fit the format."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.notes: list[str] = []

    def identity(self) -> list[Any]:
        """What the export depends on beside the options, the shards and the fitted state."""
        return []

    def parts(self, data: Dataset, splits: Sequence[str]) -> list[Part] | None:
        """The files, if the format decides them itself. Otherwise `groups` are cut by size."""
        return None

    def groups(self, split: str, shards: Sequence[Shard]) -> list[Group]:
        """Group shards by bucket: a bucket's rows are of similar size, so files with equally many are too."""
        return [Group(split, bucket) for bucket in by_bucket(shards)]

    @abstractmethod
    def files(self, part: Part) -> list[str]:
        """The paths of what `write` writes."""

    @abstractmethod
    def write(self, part: Part, blocks: Iterable[pa.RecordBatch], sinks: Sequence[Sink]) -> int:
        """Turn stored rows into the part's files. Returns the rows written."""

    def joined(self, parts: Sequence[Part]) -> dict[str, list[str]]:
        """Further files, each with the parts' files that are concatenated to make it."""
        return {}

    def descriptions(self, parts: Sequence[Part]) -> dict[str, str]:
        """Files from which a consumer learns what the export holds, by name."""
        return {}

    def settings(self, parts: Sequence[Part], destination: Store) -> dict[str, str]:
        """Files of settings for a trainer, by name. The first is also printed."""
        return {}
