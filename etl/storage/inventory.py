"""What a version holds: its rows by split, and every file that it needs."""

from collections.abc import Iterator, Sequence

from etl.storage.copies import copy_lists
from etl.storage.manifest import Manifest, Segment, Shard, shards_of
from etl.storage.records import FileRef, Record
from etl.storage.store import Store

# The folders of the files that a version names, but for its shards.
FOLDERS = ("fitted", "inputs", "rejected", "filtered")


class SplitSize(Record):
    rows: int
    shards: int
    size_bytes: int


def all_shards(store: Store, manifest: Manifest) -> list[Shard]:
    return [shard for segment in manifest.segments for shard in shards_of(store, segment)]


def split_sizes(splits: Sequence[str], shards: Sequence[Shard]) -> dict[str, SplitSize]:
    sizes = {}
    for split in splits:
        found = [shard for shard in shards if shard.split == split]
        rows, size_bytes = sum(shard.rows for shard in found), sum(shard.size_bytes for shard in found)
        sizes[split] = SplitSize(rows=rows, shards=len(found), size_bytes=size_bytes)
    return sizes


def named_files(manifest: Manifest) -> Iterator[FileRef]:
    """The files that the manifest names, but for shards. The fitted state and the shard lists name more."""
    expired = manifest.timeline and manifest.timeline.expired
    yield from (
        ref for ref in (manifest.fit, manifest.exceptions, manifest.departed, manifest.step_state, expired) if ref
    )
    yield from copy_lists(manifest)
    yield from manifest.joins.files() if manifest.joins else ()
    yield from manifest.duplicates.files() if manifest.duplicates else ()
    for segment in manifest.segments:
        yield from files_of(segment)


def files_of(segment: Segment) -> Iterator[FileRef]:
    yield from (ref for ref in (segment.fit, segment.inputs, segment.shard_list, segment.strata) if ref)
    yield from (*segment.linked, *segment.rejected, *segment.examples)
    yield from (ref for refs in segment.summaries.values() for ref in refs)
