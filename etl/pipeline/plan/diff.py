"""The version that a build follows, held against the source as it is now: which of its segments still stand."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from etl.errors import DatasetError
from etl.features.state import FittedState
from etl.pipeline.plan.inputs import Checksums, Described, with_sidecar_entries, with_sidecars
from etl.sources.listing import SourceFile
from etl.storage.inventory import files_of
from etl.storage.manifest import Manifest, Segment, shards_of
from etl.storage.records import FileRef, get, get_record, load_json
from etl.storage.store import Store


@dataclass(frozen=True)
class Group:
    """Source files, and the segments that hold them: one, or all those of a stream, or none if the files are new."""

    files: list[SourceFile]
    segments: tuple[Segment, ...] = ()
    numbers: tuple[int, ...] = ()
    """The segments' places in their version, from 1."""
    reason: str | None = None
    """Why it must be built. None if it stands."""
    checksums: Checksums | None = None
    """Of the files, if the segment stands and its stored list lacks their present ctimes."""


class _Held(NamedTuple):
    numbers: tuple[int, ...]
    segments: tuple[Segment, ...]
    files: list[Described]


class PreviousVersion:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest

    @cached_property
    def state(self) -> FittedState | None:
        """None if any of it is lost."""
        try:
            state = get_record(self.store, self.manifest.fit, FittedState) if self.manifest.fit else None
        except DatasetError:
            return None
        return state if state and self.has(state.files()) else None

    def has(self, refs: Sequence[FileRef]) -> bool:
        return all(ref.path in self._present for ref in refs)

    def holds_any(self, files: Sequence[SourceFile]) -> bool:
        return any(self.holds_uri(str(file)) for file in files)

    def holds_uri(self, uri: str) -> bool:
        return uri in self._by_uri

    def holds_file(self, file: SourceFile) -> bool:
        """Wherever the source lies now."""
        return (file.split, file.name) in self._owners

    @property
    def file_count(self) -> int:
        return len(self._owners)

    def named(self, files: list[SourceFile]) -> list[SourceFile]:
        """A file keeps the name that keyed its rows, though the list of paths around it has changed."""
        return [replace(file, name=known["name"]) if (known := self._by_uri.get(str(file))) else file for file in files]

    def groups(
        self,
        files: list[SourceFile],
        links_unchanged: Callable[[Sequence[FileRef]], bool],
        checksums_of: Callable[[Sequence[SourceFile]], Checksums],
    ) -> list[Group]:
        """In the order of the segments, and then one of the files that are new, if any."""
        members: list[list[SourceFile]] = [[] for _ in range(len(self._held) + 1)]
        for file in files:
            members[self._owners.get((file.split, file.name), -1)].append(file)
        groups = []
        for held, own in zip(self._held, members, strict=False):
            group = Group(own, held.segments, held.numbers, self._change(held, own, links_unchanged))
            groups.append(group if group.reason else self._with_content_compared(group, held, checksums_of))
        return [*groups, Group(members[-1], reason="the files are new")] if members[-1] else groups

    def _change(
        self, held: _Held, files: list[SourceFile], links_unchanged: Callable[[Sequence[FileRef]], bool]
    ) -> str | None:
        now = {(file.split, file.name): file for file in files}
        linked = [ref for segment in held.segments for ref in segment.linked]
        for before in held.files:
            if (after := now.get((before["split"], before["name"]))) is None:
                return f"{before['uri']} is gone"
            stamps = [(entry["size_bytes"], entry["stamp"]) for entry in with_sidecar_entries([before])]
            if stamps != [(file.size_bytes, file.stamp) for file in with_sidecars([after])]:
                return f"{before['uri']} has changed"
            if linked and before["uri"] != str(after):
                return f"{before['uri']} has moved, and its rows may name other files now"
        if not held.files or not all(map(self._is_whole, held.segments)):
            return "a file of the segment is missing from the dataset"
        return None if links_unchanged(linked) else "a file that its rows name has changed"

    def _with_content_compared(
        self, group: Group, held: _Held, checksums_of: Callable[[Sequence[SourceFile]], Checksums]
    ) -> Group:
        """For a group whose files have the sizes and stamps that they had."""
        now = {(file.split, file.name): file for file in group.files}
        files = with_sidecars([now[entry["split"], entry["name"]] for entry in held.files])
        pairs = list(zip(with_sidecar_entries(held.files), files, strict=True))
        touched = [(entry, file) for entry, file in pairs if entry.get("ctime_ns", 0) != file.ctime_ns]
        found = checksums_of([file for entry, file in touched if "checksum" in entry])
        # Releases up to 0.2.0 stored no ctime, so the version's own time stands in. It is cut to whole seconds.
        built_ns = (datetime.fromisoformat(self.manifest.created).timestamp() + 1) * 1e9
        for entry, file in touched:
            if "ctime_ns" not in entry:
                changed = entry["uri"] == str(file) and file.ctime_ns > built_ns
            else:
                changed = "checksum" not in entry or entry["checksum"] != found.get(file.uri)
            if changed:
                return replace(group, reason=f"{entry['uri']} has changed")
        known = {file.uri: entry["checksum"] for entry, file in pairs if "checksum" in entry}
        return replace(group, checksums=known) if touched else group

    @cached_property
    def _held(self) -> list[_Held]:
        def held(numbered: list[tuple[int, Segment]]) -> _Held:
            numbers, segments = zip(*numbered, strict=True)
            try:
                return _Held(numbers, segments, load_json(get(self.store, ref := segments[0].inputs), ref.path))
            except DatasetError:
                return _Held(numbers, segments, [])

        together = groupby(enumerate(self.manifest.segments, 1), lambda pair: pair[1].inputs)
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(held, [list(own) for _, own in together]))

    @cached_property
    def _owners(self) -> dict[tuple[str, str], int]:
        return {(own["split"], own["name"]): n for n, held in enumerate(self._held) for own in held.files}

    @cached_property
    def _by_uri(self) -> dict[str, Described]:
        return {own["uri"]: own for held in self._held for own in held.files}

    @cached_property
    def _present(self) -> set[str]:
        return {path for folder in ("fitted", "inputs", "rejected", "shards") for path in self.store.files(folder)}

    def _is_whole(self, segment: Segment) -> bool:
        try:
            return self.has([*files_of(segment), *shards_of(self.store, segment)])
        except DatasetError:
            return False
