"""What a source format implements. The pipeline knows formats only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from etl.options import Options
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options as StorageOptions

# Rows in a chunk, however narrow they are: enough to hide the cost of a Python call, few enough to stay in cache.
CHUNK_ROWS = 1 << 15


class Part(NamedTuple):
    """A stretch of a file that can be read by itself. What `start` and `stop` count is the format's affair."""

    start: int
    stop: int
    size_bytes: int
    """About how large it is once decompressed."""
    rows: int | None = None
    detail: Any = None
    """Whatever else the probe learned that reading it needs."""


@dataclass(frozen=True)
class Probe:
    """What planning learns of a file without reading it through."""

    schema: pa.Schema
    parts: list[Part]


@dataclass(frozen=True)
class Request:
    schema: pa.Schema
    """The columns wanted, with the types that they will be cast to. A file gives those that it has."""
    chunk_bytes: int
    dictionaries: frozenset[str] = frozenset()
    """String columns that may come as dictionary arrays."""
    storage_options: StorageOptions = field(default_factory=dict)
    nested: frozenset[str] = frozenset()
    """String columns in which an object or a list may come as JSON text."""
    would_read: Callable[[str], bool] = lambda name: False
    """Whether the spec would have read a column, had the probe found it. A format that samples must not lose one."""
    may_stop: bool = False
    """The caller may well stop early, so nothing should be fetched far ahead."""

    @property
    def chunk_rows(self) -> int:
        """The most rows in a chunk. However narrow a value is in the file, a feature may widen it to eight bytes."""
        return max(1, min(CHUNK_ROWS, self.chunk_bytes // (8 * max(1, len(self.schema)))))


class BadRecord(NamedTuple):
    position: int
    reason: str
    detail: str


@dataclass(frozen=True)
class Records:
    """Consecutive records of one file."""

    rows: pa.RecordBatch
    positions: np.ndarray
    """Where each is in its file, as int64 below 2**40. It keys the shuffle, so it must not depend on the parts."""
    bad: Sequence[BadRecord] = ()
    """Records among them that could not be parsed."""


class Format(Options, ABC):
    """A source format, with the options that it adds to `source`."""

    # What a position counts, for messages and for the files of rejected records.
    position_unit: ClassVar[str] = "row"
    # Each file gives a few short rows, so remote ones are read side by side.
    tiny_files: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        """Whether a source is in this format, given its files and the first bytes of the first that is not empty."""

    def select(self, files: list[SourceFile], storage_options: StorageOptions) -> list[SourceFile]:
        """The files that hold records. A format whose layout has splits may assign them here."""
        return files

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Positions as a user is told them: numbers, and what each counts."""
        return positions, [self.position_unit] * len(positions)

    @abstractmethod
    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        """A file's columns, and its parts, of about `part_bytes` where it can be cut freely. Raises InputError."""

    @abstractmethod
    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        """Consecutive parts, streamed in bounded memory. The cuts must depend on the file and the request alone."""
