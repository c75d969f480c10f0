"""What a format of export provides. An instance travels to the workers, so it holds little."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pyarrow as pa

from etl.exports.parts import Group, Part, by_bucket
from etl.storage.manifest import Shard
from etl.storage.store import Store


class Sink(Protocol):
    def write(self, data: Any) -> None: ...


class Format(ABC):
    """Its constructor raises InputError for data that does not fit it."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.notes: list[str] = []

    def groups(self, split: str, shards: Sequence[Shard]) -> list[Group]:
        """Rows of one bucket have about one size, so that files of equal rows have too."""
        return [Group(split, own) for own in by_bucket(shards)]

    @abstractmethod
    def files(self, part: Part) -> list[str]:
        """The paths of what `write` writes."""

    @abstractmethod
    def write(self, part: Part, blocks: Iterable[pa.RecordBatch], sinks: Sequence[Sink]) -> int:
        """Turn stored rows into the part's files. Returns the rows written."""

    def joined(self, parts: Sequence[Part]) -> dict[str, list[str]]:
        """Further files, each of which is some of the parts' files end to end."""
        return {}

    def descriptions(self, parts: Sequence[Part]) -> dict[str, str]:
        """Files from which a consumer learns what the export holds, by name."""
        return {}

    def settings(self, parts: Sequence[Part], destination: Store) -> dict[str, str]:
        """Files of settings for a trainer, by name. The first is also printed."""
        return {}
