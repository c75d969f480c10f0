"""The manifest: one immutable JSON file a version. docs/format.md describes the format."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pydantic import NonNegativeInt, PositiveInt

from etl.errors import DatasetError, InputError
from etl.storage.buckets import Buckets
from etl.storage.changes import Changes
from etl.storage.columns import Column
from etl.storage.dropped import Duplicates
from etl.storage.records import FileRef, Record, get_record, load_json, put, schema_from_text, validated
from etl.storage.splits import Identity, Timeline, TimeRanges
from etl.storage.store import Store

FORMAT = 2
INLINE_SHARDS = 256

_NAME = re.compile(r"manifests/(\d{8})\.json")


class Span(Record):
    """A checksummed range of a file."""

    offset: NonNegativeInt
    size_bytes: NonNegativeInt
    checksum: str


class Lengths(Record):
    """The lengths of one ragged column's rows in one shard."""

    min: NonNegativeInt
    max: NonNegativeInt
    total: NonNegativeInt


class Shard(FileRef):
    split: str
    bucket: NonNegativeInt = 0
    rows: PositiveInt
    # Every block has this many rows, but for the last.
    block_rows: PositiveInt
    # Where the footer keeps the list of blocks.
    index: Span
    lengths: dict[str, Lengths] = {}  # noqa: RUF012  (pydantic copies defaults)

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)


class Accounts(Record):
    """What became of the source's records: read = kept + filtered + rejected."""

    read: NonNegativeInt = 0
    kept: NonNegativeInt = 0
    # The rows that the kept records became: more where they were split, fewer where they were packed.
    stored: NonNegativeInt = 0
    filtered: dict[str, int] = {}  # noqa: RUF012
    rejected: dict[str, int] = {}  # noqa: RUF012
    # Whatever else the build counted, by name.
    counters: dict[str, int] = {}  # noqa: RUF012
    # By join or aggregate: the records that reached it and had a match, and those that had none.
    matched: dict[str, int] = {}  # noqa: RUF012
    unmatched: dict[str, int] = {}  # noqa: RUF012

    @property
    def match_rates(self) -> dict[str, float]:
        counts = {name: self.matched.get(name, 0) for name in sorted({*self.matched, *self.unmatched})}
        return {name: count / total for name, count in counts.items() if (total := count + self.unmatched.get(name, 0))}

    @property
    def balanced(self) -> bool:
        return self.read == self.kept + sum(self.filtered.values()) + sum(self.rejected.values())

    @classmethod
    def total(cls, parts: Iterable["Accounts"]) -> "Accounts":
        listed = list(parts)

        def summed(key: str) -> dict[str, int]:
            return dict(sorted(sum((Counter(getattr(part, key)) for part in listed), Counter[str]()).items()))

        return cls(
            read=sum(part.read for part in listed),
            kept=sum(part.kept for part in listed),
            stored=sum(part.stored for part in listed),
            filtered=summed("filtered"),
            rejected=summed("rejected"),
            counters=summed("counters"),
            matched=summed("matched"),
            unmatched=summed("unmatched"),
        )


class TableRows(Record):
    """What became of the records of a joined table."""

    files: NonNegativeInt
    accounts: Accounts
    rejected: tuple[FileRef, ...] = ()


class Joins(Record):
    tables: dict[str, TableRows]
    # What each segment could see of the tables, and the files of keys that this names.
    record: FileRef
    keys: tuple[FileRef, ...] = ()

    def files(self) -> list[FileRef]:
        return [self.record, *self.keys, *(ref for table in self.tables.values() for ref in table.rejected)]


class Segment(Record):
    """Rows that were shuffled together. Its shards are listed here, or in the file `shard_list`."""

    shards: tuple[Shard, ...] = ()
    shard_list: FileRef | None = None
    # Under `sources`: the one that all its rows come from.
    source: str | None = None
    accounts: Accounts = Accounts()
    # The fitted state that encoded the segment.
    fit: FileRef | None = None
    # The segment's source files, with their fingerprints.
    inputs: FileRef | None = None
    # About how many bytes of them it was built from, decompressed. 0 in a segment of format 1.
    source_bytes: NonNegativeInt = 0
    # Lists of the files that its rows named, such as clips, with their versions.
    linked: tuple[FileRef, ...] = ()
    rejected: tuple[FileRef, ...] = ()
    # Lists of some of the filtered records.
    examples: tuple[FileRef, ...] = ()
    summaries: dict[str, tuple[FileRef, ...]] = {}  # noqa: RUF012
    # For each column that a feature reads: the kept records that had no value in it.
    missing: dict[str, int] = {}  # noqa: RUF012
    # For a stratified split of format 1: where each value's rows are divided.
    strata: FileRef | None = None
    times: TimeRanges = {}  # noqa: RUF012


class NamedSource(Record):
    """An entry of the spec's `sources`."""

    # The weight as the spec gives it. Either all sources have one, or none has.
    weight: float | None = None
    # A digest of its format, its options and its rules.
    recipe: str = ""
    identity: Identity = Identity(kind="unused")


class Packing(Record):
    """Each row holds whole or cut documents, with at most `length` items of `column` in all."""

    column: str
    length: PositiveInt
    # How a row is batched before it is packed.
    columns: tuple[Column, ...]


class Manifest(Record):
    format: int = FORMAT
    version: PositiveInt
    complete: bool = True
    # For a streaming build, which commits a version for each segment: the version of its first.
    first_version: PositiveInt | None = None
    # For a sample: the most records that it was to read.
    limit: PositiveInt | None = None
    build: str = ""
    created: str = ""
    libraries: dict[str, str] = {}  # noqa: RUF012
    # A digest of the resolved spec and the inputs: an equal one means that there is nothing to do.
    fingerprint: str = ""
    # Digests of the spec's parts, by which a later build tells what it can keep.
    recipe: dict[str, str] = {}  # noqa: RUF012
    spec: dict[str, Any] = {}  # noqa: RUF012
    # What a table or a database was read at, such as its version, by `source`, `sources.NAME` or `tables.NAME`.
    snapshots: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    # The source columns that were read, as a base64 Arrow schema.
    source_schema: str | None = None
    # For a split by time: where each split but the first begins, in microseconds since 1970 or in the column's numbers.
    cutoffs: tuple[float, ...] | None = None
    timeline: Timeline | None = None
    identity: Identity = Identity()
    # Row lists: of the identities that a random split puts in another part than drawn, and of rows that have left.
    exceptions: FileRef | None = None
    departed: FileRef | None = None
    # What a step keeps for the next build.
    step_state: FileRef | None = None
    changes: Changes | None = None
    # Whether any of the fitted state dates from an earlier version.
    inherits_fit: bool = False
    splits: tuple[str, ...]
    # The shards' Arrow schema, as a base64 IPC message.
    arrow_schema: str
    columns: tuple[Column, ...]
    buckets: Buckets | None = None
    packing: Packing | None = None
    fit: FileRef | None = None
    joins: Joins | None = None
    duplicates: Duplicates | None = None
    # In the spec's order. Empty for a spec with one `source`.
    sources: dict[str, NamedSource] = {}  # noqa: RUF012
    segments: tuple[Segment, ...]
    stage_seconds: dict[str, float] = {}  # noqa: RUF012

    @property
    def shard_schema(self) -> pa.Schema:
        return schema_from_text(self.arrow_schema)

    @property
    def accounts(self) -> Accounts:
        return Accounts.total(segment.accounts for segment in self.segments)

    @property
    def source_accounts(self) -> dict[str, Accounts]:
        return {
            name: Accounts.total(segment.accounts for segment in self.segments if segment.source == name)
            for name in self.sources
        }


def manifest_path(version: int) -> str:
    return f"manifests/{version:08}.json"


def list_versions(store: Store) -> list[int]:
    return [int(match[1]) for path in store.files("manifests") if (match := _NAME.fullmatch(path))]


def read_manifest(store: Store, version: int | None = None) -> Manifest:
    """The given version, or the newest complete one."""
    if version is not None:
        if manifest := find_manifest(store, version):
            return manifest
        known = ", ".join(map(str, _existing_versions(store)[-10:]))
        raise InputError(f"{store}: there is no version {version}. The newest are {known}.")
    for candidate in reversed(_existing_versions(store)):
        if (manifest := _parse(store, candidate)).complete:
            return manifest
    raise InputError(f"{store}: no version is complete yet. `Loader(..., follow=True)` trains while a build runs.")


def find_manifest(store: Store, version: int) -> Manifest | None:
    try:
        return _parse(store, version)
    except FileNotFoundError:
        return None


def publish_manifest(store: Store, manifest: Manifest) -> bool:
    """Make the version visible. False if another build took its number first."""
    path, data = manifest_path(manifest.version), manifest.model_dump_json(indent=1).encode()
    # The driver may have retried a request that had gone through, and lost the race against itself.
    return store.create(path, data) or store.read(path) == data


def shards_of(store: Store, segment: Segment) -> tuple[Shard, ...]:
    if segment.shard_list is None:
        return segment.shards
    return get_record(store, segment.shard_list, tuple[Shard, ...])


def with_shards(store: Store, segment: Segment, shards: list[Shard]) -> Segment:
    """The segment with its shards. A long list goes to a file of its own, which later versions share."""
    if len(shards) <= INLINE_SHARDS:
        return segment.model_copy(update={"shards": tuple(shards)})
    data = json.dumps([shard.model_dump(mode="json") for shard in shards], separators=(",", ":")).encode()
    return segment.model_copy(update={"shard_list": put(store, "shards/list", ".json", data, durable=False)})


def _existing_versions(store: Store) -> list[int]:
    if versions := list_versions(store):
        return versions
    raise InputError(f"{store}: no dataset here (there is no manifests/ folder with a version). `etl build` makes one.")


def _parse(store: Store, version: int) -> Manifest:
    path = manifest_path(version)
    place = store.place(path)
    content = load_json(store.read(path), place)
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise DatasetError(f"{place}: not a shard-etl manifest (it has no `format` number).")
    if found > FORMAT:
        raise DatasetError(f"{place}: format {found} is newer than this release reads ({FORMAT}). Upgrade shard-etl.")
    manifest = validated(Manifest, content, place)
    if manifest.version != version:
        raise DatasetError(f"{place}: the file says that it is version {manifest.version}.")
    return manifest
