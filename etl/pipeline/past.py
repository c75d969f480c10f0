"""The version that a build follows, held against the source as it is now: which of its segments still stand."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from etl.errors import DatasetError
from etl.features.state import FittedState
from etl.sources.listing import SourceFile
from etl.storage.census import files_of
from etl.storage.manifest import Manifest, Segment, shards_of
from etl.storage.records import FileRef, get, get_record, load_json
from etl.storage.store import Store

Described = dict[str, Any]


@dataclass(frozen=True)
class Group:
    """Source files, and the segments that hold them: one, or all those of a stream, or none if the files are new."""

    files: list[SourceFile]
    segments: tuple[Segment, ...] = ()
    numbers: tuple[int, ...] = ()
    """The segments' places in their version, from 1."""
    reason: str | None = None
    """Why it must be built. None if it stands."""


class _Held(NamedTuple):
    numbers: tuple[int, ...]
    segments: tuple[Segment, ...]
    files: list[Described]


def describe_files(files: Sequence[SourceFile]) -> list[Described]:
    described = [vars(file) | {"uri": str(file), "companions": describe_files(file.companions)} for file in files]
    return [{key: value for key, value in file.items() if value != []} for file in described]


def inputs_data(files: Sequence[SourceFile]) -> bytes:
    return json.dumps(describe_files(files)).encode()


class Past:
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
        return any(str(file) in self._by_uri for file in files)

    def named(self, files: list[SourceFile]) -> list[SourceFile]:
        """A file keeps the name that keyed its rows, though the list of paths around it has changed."""
        return [replace(file, name=known["name"]) if (known := self._by_uri.get(str(file))) else file for file in files]

    def groups(self, files: list[SourceFile], links_unchanged: Callable[[Sequence[FileRef]], bool]) -> list[Group]:
        """In the order of the segments, and then one of the files that are new, if any."""
        owners = {(own["split"], own["name"]): n for n, held in enumerate(self._held) for own in held.files}
        members: list[list[SourceFile]] = [[] for _ in range(len(self._held) + 1)]
        for file in files:
            members[owners.get((file.split, file.name), -1)].append(file)
        groups = [
            Group(own, held.segments, held.numbers, self._change(held, own, links_unchanged))
            for held, own in zip(self._held, members, strict=False)
        ]
        return [*groups, Group(members[-1], reason="the files are new")] if members[-1] else groups

    def _change(
        self, held: _Held, files: list[SourceFile], links_unchanged: Callable[[Sequence[FileRef]], bool]
    ) -> str | None:
        now = {(own["split"], own["name"]): own for own in describe_files(files)}
        for before in held.files:
            after = now.get((before["split"], before["name"]))
            if after is None or _stamps(after) != _stamps(before):
                return f"{before['uri']} {'is gone' if after is None else 'has changed'}"
        if not held.files or not all(map(self._is_whole, held.segments)):
            return "a file of the segment is missing from the dataset"
        linked = [ref for segment in held.segments for ref in segment.linked]
        return None if links_unchanged(linked) else "a file that its rows name has changed"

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


def _stamps(file: Described) -> object:
    return file["size_bytes"], file["stamp"], [_stamps(own) for own in file.get("companions", ())]
