"""One split of one version, arranged for reading: its shards by bucket, and a digest of their content."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from etl.errors import DatasetError, InputError, suggest
from etl.reader.tokens import helper_columns, items_key
from etl.storage.columns import Column
from etl.storage.manifest import Manifest, Shard, shards_of
from etl.storage.store import Store


@dataclass
class Bucket:
    """A bucket's shards in stored order, and how many blocks each segment that has any contributes."""

    shards: list[Shard] = field(default_factory=list)
    segment_blocks: list[int] = field(default_factory=list)
    rows: int = 0

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)

    def add_segment(self, shards: Sequence[Shard]) -> None:
        self.shards += shards
        self.segment_blocks.append(sum(shard.blocks for shard in shards))
        self.rows += sum(shard.rows for shard in shards)


class SourceRows(NamedTuple):
    """One source's part of a split, and a digest of it."""

    buckets: list[Bucket]
    content: str

    @property
    def rows(self) -> int:
        return sum(bucket.rows for bucket in self.buckets)


class Catalog:
    """A split's shards, from the manifest alone. With `only_added`, those of the last segment, which a stream adds."""

    def __init__(
        self, store: Store, manifest: Manifest, split: str, *, only_added: bool = False, source: str | None = None
    ) -> None:
        self.store = store
        self.manifest = manifest
        # With `only_added`: how many of the stream's versions came before this one.
        self.followed = manifest.version - (manifest.first_version or manifest.version) if only_added else None
        self.split = split
        self.version = manifest.version
        if split not in manifest.splits:
            raise InputError(f"{store}: there is no split `{split}`. {suggest(str(split), manifest.splits)}")
        if source is not None and source not in manifest.sources:
            raise InputError(f"{store}: there is no source `{source}`. {suggest(str(source), manifest.sources)}")
        self.source = source
        self.schema = manifest.shard_schema
        self.columns = tuple(column for column in manifest.columns if column.is_in(split))
        self.bucket_column = manifest.buckets.column if manifest.buckets else None
        self.bucket_columns = manifest.buckets.columns if manifest.buckets else ()
        # The columns whose lengths decide a row's bucket, or the first of its two ranges. A pair of rows has two.
        ragged = [own for own in self.columns if own.name == self.bucket_column and own.layout == "ragged"]
        self.length_columns = [own for own in self.columns if any(own.name in (up.name, up.below) for up in ragged)]
        self.buckets = [Bucket() for _ in range(manifest.buckets.count if manifest.buckets else 1)]
        content = xxhash.xxh3_64()
        # A dataset without `sources` has one, with an empty name.
        names = list(manifest.sources or [""]) if source is None else [source]
        sources = {name: ([Bucket() for _ in self.buckets], xxhash.xxh3_64()) for name in names}
        for segment in manifest.segments[-1:] if self.followed else manifest.segments:
            if source not in (None, segment.source):
                continue
            if (segment.source or "") not in sources:
                raise DatasetError(f"{store}: the manifest has a segment of `{segment.source}`, which is no source.")
            own_buckets, own_content = sources[segment.source or ""]
            grouped: dict[int, list[Shard]] = {}
            for shard in shards_of(store, segment):
                if shard.split == split:
                    grouped.setdefault(shard.bucket, []).append(shard)
            for number, shards in sorted(grouped.items()):
                if number >= len(self.buckets):
                    raise DatasetError(
                        f"{store.place(shards[0].path)}: the manifest puts it in bucket {number}, "
                        f"but has edges for {len(self.buckets)} buckets."
                    )
                listed = ",".join(f"{shard.checksum}/{shard.rows}/{shard.block_rows}" for shard in shards)
                for buckets, digest in ((self.buckets, content), (own_buckets, own_content)):
                    buckets[number].add_segment(shards)
                    digest.update(f"{number}:{listed};".encode())
        # Saved states hold this digest. It covers all that the order depends on, but not the location or the time.
        self.content = content.hexdigest()
        self.sources = {name: SourceRows(buckets, digest.hexdigest()) for name, (buckets, digest) in sources.items()}

    def of(self, manifest: Manifest, *, only_added: bool = False) -> "Catalog":
        """The same split and source in another version."""
        return Catalog(self.store, manifest, self.split, only_added=only_added, source=self.source)

    @property
    def bucket_rows(self) -> tuple[int, ...]:
        return tuple(bucket.rows for bucket in self.buckets)

    def select(self, names: Sequence[str] | None) -> tuple[Column, ...]:
        """The columns with these names or batch keys, or of the features with these names. None selects all."""
        if names is None:
            return self.columns
        if isinstance(names, str) or not names:
            raise InputError(f"`columns` must be a list of one or more names, not {names!r}.")
        chosen: dict[str, Column] = {}
        for name in names:
            found = {
                column.name: column
                for column in self.columns
                if name in (column.name, column.feature, items_key(column))
            }
            if not found:
                hint = suggest(str(name), [column.name for column in self.columns])
                raise InputError(f"{self.store}: there is no column `{name}`. {hint}")
            chosen |= found
        # The second round finds the mask of the rows below.
        for _ in range(2):
            needed = helper_columns(list(chosen.values()))
            chosen |= {column.name: column for column in self.columns if column.name in needed}
        return tuple(chosen.values())
