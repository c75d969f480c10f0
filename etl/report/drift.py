"""How a version differs from the complete one before it."""

from etl.dataset import Dataset
from etl.errors import DatasetError
from etl.report.columns.distribution import Distribution, distribution
from etl.report.columns.readings import read
from etl.report.version import Version
from etl.storage.inventory import split_sizes
from etl.storage.manifest import Segment, find_manifest, list_versions
from etl.storage.records import Record

BEFORE, NEW = "before", "new"


class Drift(Record):
    previous: int
    rows_before: dict[str, int]
    segments_kept: int
    segments_new: int
    refitted: list[str]
    """The features whose ids or statistics changed. A model of the earlier version cannot read them."""
    new_ids: dict[str, int]
    """By column: the number of values that have gained an id."""
    exact: bool
    distributions: list[Distribution]
    """The training rows of the earlier version, as `before`, and those of the new segments, as `new`."""


def drift(version: Version) -> Drift | None:
    """Compare with the previous version. None if there is none, or if it is gone, which `version.lacks` reports."""
    data, manifest = version.data, version.manifest
    first = manifest.first_version or manifest.version
    earlier = (find_manifest(data.store, n) for n in reversed(list_versions(data.store)) if n < first)
    try:
        if previous := next((found for found in earlier if found and found.complete), None):
            old = Dataset(data.uri, previous.version, storage_options=data.storage_options)
            return _compared(Version(old, version), version)
    except DatasetError as error:
        version.lacks.append(f"The version before cannot be read, so there is no drift: {error}")
        return None
    if first > 1:
        version.lacks.append("No earlier complete version is left, so there is no drift.")
    return None


def _compared(old: Version, new: Version) -> Drift:
    known = {_identity(segment) for segment in old.manifest.segments}
    merged = new.manifest.changes.merged if new.manifest.changes else {}
    known |= {_identity(segment) for place, segment in enumerate(new.manifest.segments) if place in merged}
    kept = sum(_identity(segment) in known for segment in new.manifest.segments)
    before, added = old.sampled("train"), new.sampled("train", lambda segment: _identity(segment) not in known)
    earlier = {(channel.column.name, channel.name, channel.kind): channel for channel in old.channels}
    distributions = []
    for channel in (channel for channel in new.channels if channel.column.is_in("train")):
        other = earlier.get((channel.column.name, channel.name, channel.kind))
        if other and other.unit == channel.unit and (other.raw is None) == (channel.raw is None):
            readings = read(other, {BEFORE: before}) | read(channel, {NEW: added})
            if len(readings) == 2 and type(readings[BEFORE]) is type(readings[NEW]):
                distributions.append(distribution(channel, readings))

    refitted, new_ids = [], dict[str, int]()
    for name, new_state in new.data.fitted_state.features.items():
        if (old_state := old.data.fitted_state.features.get(name)) is None:
            continue
        pairs = list(zip(old_state.vocabularies, new_state.vocabularies, strict=False))
        # A vocabulary's sizes begin at the version that fitted it.
        if old_state.state != new_state.state or any(
            first.path != second.path and min(second.sizes, default=0) > old.data.version for first, second in pairs
        ):
            refitted.append(name)
        else:
            new_ids |= {f"{name}/{b.name}": b.values - a.values for a, b in pairs if b.values > a.values}
    # Copies are mostly keys and times, which are meant to move.
    copies = {name for name, feature in new.data.features.items() if feature.kind == "copy"}
    return Drift(
        previous=old.data.version,
        rows_before={name: size.rows for name, size in split_sizes(old.manifest.splits, old.shards()).items()},
        segments_kept=kept,
        segments_new=len(new.segments) - kept,
        refitted=refitted,
        new_ids=new_ids,
        exact=before.sample.exact and added.sample.exact,
        distributions=sorted(distributions, key=lambda found: (found.feature in copies, -found.distances[NEW].moved)),
    )


def _identity(segment: Segment) -> object:
    return segment.shard_list or tuple(shard.path for shard in segment.shards)
