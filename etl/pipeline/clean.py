"""`etl clean`: removing old versions, the files that only they needed, and what builds have abandoned."""

import time
from collections.abc import Iterator

from etl.errors import InputError
from etl.features.state import FittedState
from etl.options import parse_duration
from etl.pipeline.result import CleanResult
from etl.reader.arguments import Count, checked
from etl.storage.copies import copy_lists, pieces_of
from etl.storage.file_names import BEAT, STAGED, WRITTEN
from etl.storage.heartbeat import FOLDER, STAGING, all_beats
from etl.storage.inventory import named_files
from etl.storage.manifest import Manifest, list_versions, manifest_path, read_manifest, shards_of
from etl.storage.pins import read_pins
from etl.storage.records import get_record
from etl.storage.running import running_builds
from etl.storage.store import Store

_BATCH_FILES = 64
# A build that has been silent for so long is dead, however long old versions are kept.
_BUILD_GRACE_S = 24 * 3600


def clean(store: Store, keep: int, grace: str | float, *, dry_run: bool) -> CleanResult:
    checked("--keep", keep, Count)
    grace_s = grace_seconds(grace)
    build_grace_s = min(grace_s, _BUILD_GRACE_S)
    running = running_builds(store, build_grace_s)
    files, versions = store.ages(), list_versions(store)
    if not versions and not any(path.startswith(f"{STAGING}/") for path in files):
        read_manifest(store)
    old = {path for path, (_, changed) in files.items() if time.time() - changed >= grace_s}
    idle = {path for path, (_, changed) in files.items() if time.time() - changed >= build_grace_s}

    staged: dict[str, list[str]] = {}
    for path in files:
        if match := STAGED.fullmatch(path):
            staged.setdefault(match[1], []).append(path)
    busy = {name for beat in running for name in (beat.staging, beat.build)}
    abandoned = [name for name, paths in staged.items() if name not in busy and idle.issuperset(paths)]
    to_remove = [path for name in abandoned for path in staged[name]]
    to_remove += [
        path
        for path in sorted(idle)
        if (match := BEAT.fullmatch(path)) and (match[2] not in busy if match[2] else not busy)
    ]

    removed, notes, pinned = [], [], set(read_pins(store).values())
    if running:
        # A running build may reuse any file, and may write one that has the name of an old one.
        notes.append("A build is running, or died lately, so only abandoned staging was removed.")
    else:
        manifests = [read_manifest(store, version) for version in versions]
        expired = _old_versions(manifests, keep, old)
        removed = [version for version in expired if version not in pinned]
        if spared := sorted(pinned.intersection(expired)):
            notes.append(f"Pinned, and so kept: version {', '.join(map(str, spared))}. `etl unpin` removes a pin.")
        needed = {
            path for manifest in manifests if manifest.version not in removed for path in _needed(store, manifest)
        }
        to_remove += [
            *map(manifest_path, removed),
            *(path for path in sorted(old - needed) if WRITTEN.fullmatch(path)),
        ]
    if not dry_run:
        known = {beat.build for beat in all_beats(store) if f"{FOLDER}/{beat.build}.json" in files}
        if len(gone := _remove(store, to_remove, known, versions, removed)) < len(to_remove):
            notes.append("A build began or a version was pinned meanwhile, so the rest was left for another time.")
            to_remove, removed = gone, [version for version in removed if manifest_path(version) in gone]
        elif not running:
            for name in abandoned:
                store.remove_tree(f"{STAGING}/{name}")
        store.remove_if_empty(FOLDER)
        store.remove_if_empty(STAGING)
    return CleanResult(
        uri=str(store),
        dry_run=dry_run,
        versions_removed=tuple(removed),
        versions_kept=tuple(version for version in versions if version not in removed),
        staging_removed=len(abandoned),
        files=len(to_remove),
        size_bytes=sum(files[path][0] for path in to_remove),
        notes=tuple(notes),
    )


def grace_seconds(grace: str | float) -> float:
    try:
        return parse_duration(grace if isinstance(grace, str) else f"{grace:f}s")
    except ValueError as error:
        raise InputError(f"--grace: {error}.") from None


def _old_versions(manifests: list[Manifest], keep: int, old: set[str]) -> list[int]:
    """The versions to remove. A version's grace period starts when the next complete one is published."""
    complete = [manifest.version for manifest in manifests if manifest.complete]
    replaced = [version for version in complete[: len(complete) - keep + 1] if manifest_path(version) in old]
    return [
        manifest.version
        for manifest in manifests
        if len(complete) >= keep and manifest.version < max(replaced, default=0)
    ]


def _needed(store: Store, manifest: Manifest) -> Iterator[str]:
    yield from (ref.path for ref in named_files(manifest))
    yield from (shard.path for segment in manifest.segments for shard in shards_of(store, segment))
    yield from (piece.path for ref in copy_lists(manifest) for piece in pieces_of(store, ref))
    if manifest.duplicates:
        yield from (ref.path for ref in manifest.duplicates.listed_files(store))
    # The version's own state reads all its segments, so the files of the states that encoded them may go.
    if manifest.fit:
        yield from (ref.path for ref in get_record(store, manifest.fit, FittedState).files())


def _remove(store: Store, paths: list[str], builds: set[str], versions: list[int], removed: list[int]) -> list[str]:
    """Remove `paths` in order, so no manifest outlives its files, and return those that went.

    Stops if a build starts, or if one of the `removed` versions is pinned.
    """
    manifests = {version: store.read(manifest_path(version)) for version in removed}
    first_file = max((paths.index(manifest_path(version)) + 1 for version in removed), default=0)
    starts = [*range(0, first_file, _BATCH_FILES), *range(first_file, len(paths), _BATCH_FILES)]
    for start, stop in zip(starts, [*starts[1:], len(paths)], strict=False):
        # A version can only be pinned while it has a manifest, so its other files are all still there.
        if start <= first_file and (pinned := manifests.keys() & read_pins(store).values()):
            for version in pinned:
                store.create(manifest_path(version), manifests[version])
            return [path for path in paths[:start] if path not in map(manifest_path, pinned)]
        if {beat.build for beat in all_beats(store)} - builds or set(list_versions(store)) - set(versions):
            return paths[:start]
        store.remove_all(paths[start:stop])
    return paths
