"""What a source and a source format implement. The pipeline knows them only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from etl.options import Options
from etl.sources.source_file import SourceFile, files_by_source
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import Options as StorageOptions
from etl.storage.filesystems import protocol_of

T = TypeVar("T")

# The key in `Probe.notes` of a note about the file rather than about a column.
WHOLE_FILE = ""
# Rows in a chunk, however narrow they are: enough to hide the cost of a Python call, few enough to stay in cache.
CHUNK_ROWS = 1 << 16
# Up to this size, opening a file costs about as much as decoding it.
TINY_FILE_BYTES = 256 << 10
# The files that one task probes, or up to four times as many if that leaves 16 tasks. The driver probes up to this many
# itself, which is quicker than starting a cluster.
_FILES_PER_TASK = 256


class Skipped(NamedTuple):
    """Why a filter drops every record of a file, and how many those are, if that is known without reading them."""

    reason: str
    rows: int | None


class Part(NamedTuple):
    """A range of a file that can be read by itself. The format decides what `start` and `stop` count."""

    start: int
    stop: int
    size_bytes: int
    """About how large it is once decompressed."""
    rows: int | None = None
    detail: Any = None
    """Whatever else the probe learned that reading it needs."""
    skipped: Skipped | None = None
    """Planning sets this in the only part of a file that is not read. No format is given such a part."""


@dataclass(frozen=True)
class Probe:
    """What planning learns about a file: its columns, and its parts."""

    schema: pa.Schema
    parts: list[Part]
    hints: Mapping[str, str] = field(default_factory=dict)
    """By column: why it has its type. An error about the type quotes this."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """By column: a guess to tell the user if the column is read. A note under WHOLE_FILE is always told."""
    parse_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By column of delimited text: the parse options that `transform` must apply too."""
    unparsed_rows: int = 0
    """The rows of delimited text that will be rejected whichever columns are read."""


def _run_here(step: str, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    return [task() for task in tasks]


class Categorical(NamedTuple):
    """The columns whose values a spec uses as names, so that `250.1` and `250.10` must stay apart."""

    patterns: Collection[str]
    codes: Collection[str]
    """The columns whose numbers earlier builds kept as text."""


@dataclass(frozen=True)
class Probing:
    """What a format is told when it probes files."""

    part_bytes: int
    storage_options: StorageOptions
    run: Callable[[str, Sequence[Callable[[], Any]]], list[Any]] = _run_here
    """Runs tasks under a name, on the cluster if there is one."""
    known: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """The types that earlier builds gave their columns."""
    mentioned: Collection[str] = ()
    """Words of the spec that may name columns."""
    sampled: bool = False
    """Only a sample will be read, so parts need not cover their file."""
    categorical: Categorical | None = None
    """None where there is no spec yet."""
    parse_options: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By column: the parse options that earlier builds found."""
    untrimmed: Collection[str] = ()
    """The columns of text that keep the spaces around their cells."""


@dataclass(frozen=True)
class Request:
    """What a format is asked to read."""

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
    is_partial: bool = False
    """The spec reads further columns, so a file that has none of these is not at fault."""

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
    """Each row's place in its file, as int64 below 2**40. It keys the shuffle, so it must not depend on the parts."""
    bad: Sequence[BadRecord] = ()
    """The records in the same range that could not be parsed."""

    def in_slices(self, most: int) -> Iterator["Records"]:
        if len(self.rows) <= most:
            yield self
            return
        for first in range(0, len(self.rows), most):
            picks = np.arange(first, min(first + most, len(self.rows)))
            low, high = self.positions[first] if first else -1, self.positions[first + most :][:1]
            between = [bad for bad in self.bad if low <= bad.position and (not len(high) or bad.position < high[0])]
            yield Records(self.rows.take(to_arrow(picks)), self.positions[picks], between)


class Format(Options, ABC):
    """A source format, with the options that it adds to `source`. It implements `probe` or `probe_all`, and `read`."""

    # What a position counts, for messages and for the files of rejected records.
    position_unit: ClassVar[str] = "row"
    # Each file gives a few short rows, so remote ones are read side by side.
    tiny_files: ClassVar[bool] = False
    # It implements `read_together`, so a tiny file costs little and a unit may hold more of them.
    reads_together: ClassVar[bool] = False
    # All files have the same columns, so a column that one lacks has left the source.
    has_one_schema: ClassVar[bool] = False
    # Whether it reads the sheets of workbooks. To any other format, a sheet would be a file of XML.
    reads_sheets: ClassVar[bool] = False
    # The options that say where the data is. A spec that gives one of them needs no `path`.
    instead_of_path: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abstractmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        """Whether a source is in this format, given its files and the first bytes of the first that is not empty."""

    @property
    def identity_columns(self) -> tuple[str, ...]:
        """Columns that tell rows apart, in place of those that a build would choose. `init` leaves them out."""
        return ()

    def select(self, files: list[SourceFile], storage_options: StorageOptions) -> list[SourceFile]:
        """The files that hold records. A format whose layout has splits may assign them here."""
        return files

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: StorageOptions
    ) -> dict[str, str]:
        """By URI: why `select` left a file out. A file with no rule stops the build if it looks like data."""
        return {file.uri: "the format does not read it" for file in unread}

    def format_of(self, source: str) -> "Format":
        """The format of the named source's files. That is this format itself, unless the spec has `sources`."""
        return self

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Positions as a user is told them: numbers, and what each counts."""
        return positions, [self.position_unit] * len(positions)

    def missing_values(self, field: pa.Field) -> tuple[str, ...]:
        """The texts that are read as a missing value of this column. `transform` then reads them so too."""
        return ()

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        """A probe for each file. A format whose files must be judged together overrides this."""
        return probe_each(self.probe, files, probing)

    def probe(self, file: SourceFile, part_bytes: int, storage_options: StorageOptions) -> Probe:
        """A file's columns, and its parts, of about `part_bytes` where it can be cut freely. Raises InputError."""
        return self.probe_all([file], Probing(part_bytes, storage_options))[0]

    @abstractmethod
    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        """Stream consecutive parts in bounded memory. Only the file and the request may decide where batches end."""

    def read_together(
        self, files: Sequence[SourceFile], rows: Sequence[int], request: Request
    ) -> pa.RecordBatch | None:
        """Many tiny files of one part each as one batch, if the format can read them so in less time.

        They have so many `rows`, at positions from 0. With None, or if a file has other rows, each is `read` by itself.
        """
        return None


@dataclass(frozen=True)
class Snapshot:
    """A source's content at one moment."""

    format: Format
    files: list[SourceFile]
    skipped: dict[str, list[str]]
    """By rule: the files that it skips, as they are printed."""
    listed: int
    """The number of files that the spec leads to: those read, such as clips and transcripts, and those skipped."""
    read_at: Mapping[str, Any] = field(default_factory=dict)
    """The moment, as JSON data without secrets, such as a table's version. The manifest keeps it in `snapshots`."""

    @cached_property
    def by_source(self) -> dict[str, list[SourceFile]]:
        return files_by_source(self.files)


@dataclass(frozen=True)
class Location:
    """Where a block of a spec says that its data is."""

    paths: Mapping[str, Sequence[str]]
    """By split, and absolute. Empty if one of the format's `instead_of_path` is given."""
    options: Mapping[str, Any]
    """The block's keys that belong to its format, unchecked."""
    storage_options: StorageOptions = field(repr=False)
    output: str
    folder: str
    """The folder that the spec's relative paths start from."""
    previous: Mapping[str, Any]
    """The `read_at` of the snapshot that the last version was built from, if there is one."""


class Source(ABC):
    """Where a build's records come from: files, or one version of a table or a database, described as files."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The files to build from. Raises InputError."""

    @abstractmethod
    def current_files(self) -> list[SourceFile]:
        """The files as they are now, by which the commit tells whether one changed while it was read."""


class SourceKind(Source):
    """A source that is no mere list of files. It is in SOURCES, under the name that its format has in FORMATS."""

    @classmethod
    @abstractmethod
    def recognises(cls, location: Location) -> bool:
        """Whether a block without `format` means this kind. Every such block is asked, so this must be quick."""

    @classmethod
    @abstractmethod
    def open(cls, location: Location, options: Any) -> Source:
        """`options` is the kind's `Format`, checked. Reading waits for `snapshot`."""


def probe_each(probe: Callable[..., Probe], files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
    look = partial(probe, part_bytes=probing.part_bytes, storage_options=probing.storage_options)
    probes = for_each_file("plan", look, files, probing)
    # Files mostly share a schema, and sharing the object too saves memory.
    for i in range(1, len(probes)):
        schema, before = probes[i].schema, probes[i - 1].schema
        if schema is not before and schema.equals(before):
            probes[i] = replace(probes[i], schema=before)
    return probes


def for_each_file(name: str, look: Callable[[SourceFile], T], files: Sequence[SourceFile], probing: Probing) -> list[T]:
    """The result of `look` for each file. Many files are spread over the cluster, in tasks called `name`."""
    if len(files) <= _FILES_PER_TASK:
        return look_at(look, files)
    step = _FILES_PER_TASK * min(4, len(files) // (16 * _FILES_PER_TASK) or 1)
    tasks = [partial(look_at, look, files[start : start + step]) for start in range(0, len(files), step)]
    return [found for results in probing.run(name, tasks) for found in results]


def look_at(look: Callable[[SourceFile], T], files: Sequence[SourceFile]) -> list[T]:
    """The result of `look` for each file, in this process. Remote files are looked at side by side."""
    remote = bool(files) and protocol_of(files[0].uri) != "file"
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(look, files) if remote else map(look, files))
