"""Follow a streaming build: read its first version whole, and of each later one the segments that it adds.

The manifests alone say which those are, so all ranks get the same rows, each once, whenever they start.
"""

import time
from collections.abc import Iterator

from etl.errors import EtlError, InputError
from etl.reader.catalog import Catalog
from etl.storage.heartbeat import Beat, all_beats, read_beat
from etl.storage.manifest import Manifest, find_manifest, list_versions, read_manifest
from etl.storage.store import Store

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class BuildStoppedError(EtlError):
    """The build that a loader follows will not deliver the rest."""


def first_manifest(store: Store, silence_s: float) -> Manifest:
    """The version to start from: wait for the first of a running streaming build, or else take the newest."""
    watch = _HeartbeatWatch(silence_s)
    for _ in _polls():
        # Heartbeats first: a build that ends between the two listings has committed by the second.
        beats, versions = all_beats(store), list_versions(store)
        upcoming = [beat for beat in beats if (beat.first_version or 0) > max(versions, default=0)]
        if versions and not upcoming:
            return read_manifest(store, versions[-1])
        if watch.is_silent(upcoming):
            if upcoming:
                raise BuildStoppedError(_died_message(store, silence_s, 0))
            break
    raise InputError(f"{store}: no dataset here, and no `etl build --stream` started within {silence_s:g} s.")


def first_catalog(store: Store, known: Manifest, split: str, source: str | None) -> Catalog:
    """Where the first epoch begins, in the build that wrote `known`."""
    if known.first_version is None:
        return Catalog(store, known, split, source=source)
    versions = range(known.first_version, known.version)
    if missing := set(versions).difference(list_versions(store) if versions else ()):
        if known.complete:
            return Catalog(store, known, split, source=source)
        raise BuildStoppedError(_removed_message(store, min(missing)))
    first = read_manifest(store, versions[0]) if versions else known
    return Catalog(store, first, split, only_added=True, source=source)


def next_catalog(catalog: Catalog, silence_s: float) -> Catalog:
    """Wait for the build's next version, and return the rows that it adds."""
    manifest = _next_manifest(catalog.store, catalog.manifest, silence_s)
    return catalog.of(manifest, only_added=True)


def last_catalog(catalog: Catalog, silence_s: float) -> Catalog:
    """Wait for the build to end, and return all of its complete version."""
    manifest = catalog.manifest
    while not manifest.complete:
        manifest = _next_manifest(catalog.store, manifest, silence_s)
    return catalog.of(manifest)


def _next_manifest(store: Store, known: Manifest, silence_s: float) -> Manifest:
    version, segments, watch = known.version + 1, len(known.segments), _HeartbeatWatch(silence_s)
    for _ in _polls():
        beat = read_beat(store, known.build)
        if found := find_manifest(store, version):
            if found.build != known.build:
                raise BuildStoppedError(
                    f"{store}: the build stopped after {_segments(segments)}, and another has written version "
                    f"{version} since. Start the epoch afresh to read that one."
                )
            return found
        if beat is None:
            if max(list_versions(store), default=0) > version:
                raise BuildStoppedError(_removed_message(store, version))
            raise BuildStoppedError(f"{store}: the build failed after {_segments(segments)}. Its own output says why.")
        if watch.is_silent([beat]):
            break
    raise BuildStoppedError(_died_message(store, silence_s, segments))


class _HeartbeatWatch:
    """Tells when the heartbeats have stayed the same for too long, by this machine's clock alone."""

    def __init__(self, silence_s: float) -> None:
        self._silence_s, self._since = silence_s, time.monotonic()
        self._last: list[Beat] = []

    def is_silent(self, beats: list[Beat]) -> bool:
        if beats != self._last:
            self._last, self._since = beats, time.monotonic()
        return time.monotonic() - self._since > self._silence_s


def _polls() -> Iterator[None]:
    pause_s = _FIRST_PAUSE_S
    while True:
        yield
        time.sleep(pause_s)
        pause_s = min(1.2 * pause_s, _LONGEST_PAUSE_S)


def _segments(count: int) -> str:
    return f"{count} segment{'s' * (count != 1)}"


def _died_message(store: Store, silence_s: float, segments: int) -> str:
    return f"{store}: the build has died after {_segments(segments)}: no sign of life for {silence_s:g} s. Build again."


def _removed_message(store: Store, version: int) -> str:
    return (
        f"{store}: version {version} has been removed, and only it tells which rows came next. Start the epoch afresh "
        "once the build has ended. `etl clean` keeps more versions with a higher `--keep` or `--grace`."
    )
