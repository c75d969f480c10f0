"""Compare the source files with the previous version, to find the segments that can be reused."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from etl.errors import DatasetError
from etl.features.state import FittedState, SourceState
from etl.implicit import is_implicit
from etl.pipeline.checkpoints import stamp_of
from etl.pipeline.plan.file_groups import ExpiredFile, FileGroup
from etl.pipeline.plan.fingerprint import blocks_of
from etl.pipeline.plan.inputs import Checksums, FileEntry, with_sidecar_entries
from etl.sources.source_file import SourceFile, own_name, printable_uri, with_sidecars
from etl.spec.split import TRAIN
from etl.storage.inventory import FOLDERS, files_of
from etl.storage.manifest import Manifest, Segment, shards_of
from etl.storage.records import FileRef, get, get_record, load_json, schema_from_text
from etl.storage.splits import Identity
from etl.storage.store import Store

LinksUnchanged = Callable[[str, Sequence[FileRef]], bool]
ChecksumsOf = Callable[[Sequence[SourceFile]], Checksums]


class PreviousVersion:
    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest

    @cached_property
    def state(self) -> FittedState | None:
        """The fitted state, or None if any of its files is lost."""
        try:
            state = get_record(self.store, self.manifest.fit, FittedState) if self.manifest.fit else None
        except DatasetError:
            return None
        exceptions = [self.manifest.exceptions] if self.manifest.exceptions else []
        return state if state and self.has([*state.files(), *exceptions]) else None

    @property
    def splits_by_position(self) -> bool:
        """Whether a row's split follows its file's name and its place there, as a random one of format 1 does."""
        split = self.manifest.spec.get("split") or {}
        is_random = bool(split) and not any(split.get(key) for key in ("by", "time", "column"))
        return is_random and self.manifest.identity.kind == "position"

    @property
    def stores_file_names(self) -> bool:
        """Whether rows have values from the implicit column `file`."""
        sources = self.state.sources.values() if self.state else ()
        schemas = filter(None, [self.manifest.source_schema, *(source.columns for source in sources)])
        return any(is_implicit(field) for schema in schemas for field in schema_from_text(schema))

    @property
    def file_count(self) -> int:
        return len(self._group_numbers)

    def has(self, refs: Sequence[FileRef]) -> bool:
        return all(ref.path in self._stored_paths for ref in refs)

    @cached_property
    def has_duplicates(self) -> bool:
        """Whether all files of the version's deduplication are still there."""
        stored = self.manifest.duplicates
        return bool(stored and self.has(stored.files()) and self.has(stored.listed_files(self.store)))

    def has_uri(self, uri: str) -> bool:
        return any((split, uri) in self._entries for split in self.manifest.splits)

    def predecessor(self, source: str, files: Iterable[SourceFile]) -> str | None:
        """The name that a source has in this version: its own, or else that of one which had some of its files."""
        if source in (self.manifest.sources or [""]):
            return source
        entries = (entry for file in files for entry in self._entries.get((file.split, str(file)), ()))
        return next((entry.get("source", "") for entry in entries), None)

    def format_of(self, source: str, files: list[SourceFile]) -> str | None:
        """The format that a source was read in, if the version was built from any of these files."""
        known = source in (blocks := blocks_of(self.manifest.spec)) and any(self.has_uri(str(file)) for file in files)
        return blocks[source].get("format") if known else None

    def identity_of(self, source: str) -> Identity:
        return self.manifest.sources[source].identity if source else self.manifest.identity

    def source_state(self, source: str, recipe: str) -> SourceState | None:
        """How the source was read, if with this recipe and in full."""
        same = source in self.manifest.sources and self.manifest.sources[source].recipe == recipe
        return self.state.sources.get(source) if same and self.state and self.manifest.limit is None else None

    def has_file(self, file: SourceFile) -> bool:
        """Whether the version was built from this file, wherever the source lies now."""
        return (file.split, file.name) in self._group_numbers

    def with_stored_names(self, files: list[SourceFile]) -> list[SourceFile]:
        """A file keeps the name that keyed its rows, though the list of paths around it has changed. A new file
        that would then have the name of another goes by its URI."""
        present, claimed = {file.source for file in files}, set[str]()

        def stored_name(file: SourceFile) -> str | None:
            entries = {entry.get("source", ""): entry for entry in self._entries.get((file.split, str(file)), ())}
            if file.source in entries:
                return entries[file.source]["name"]
            # The file's source has been given a name, or another one.
            left = [entry for source, entry in entries.items() if source not in present]
            if not left or file.uri in claimed:
                return None
            claimed.add(file.uri)
            return left[0]["name"] if file.source else own_name(left[0]["name"])

        stored = list(map(stored_name, files))
        taken = {(file.split, name) for file, name in zip(files, stored, strict=True) if name}
        return [
            replace(file, name=name or printable_uri(file.key)) if name or (file.split, file.name) in taken else file
            for file, name in zip(files, stored, strict=True)
        ]

    def with_names_before_renaming(self, files: list[SourceFile]) -> list[SourceFile]:
        """Where splits follow position, a renamed file keeps its old name, and so its rows' splits."""
        present = {(file.split, file.name) for file in files}
        gone = {
            (entry["split"], entry["size_bytes"], entry["stamp"], entry["name"].count("/")): entry["name"]
            for _, entries in self._groups
            for entry in entries
            if (entry["split"], entry["name"]) not in present
        }
        marks = [(file.split, file.size_bytes, file.stamp, file.name.count("/")) for file in files]
        return [
            file if self.has_file(file) else replace(file, name=gone.pop(mark, file.name))
            for file, mark in zip(files, marks, strict=True)
        ]

    def still_expired(self, files: list[SourceFile]) -> list[ExpiredFile]:
        """Those of the files that were too old for this version, and have not changed."""
        ref = self.manifest.timeline and self.manifest.timeline.expired
        listed = load_json(get(self.store, ref), ref.path) if ref and self.has([ref]) else {}
        return [ExpiredFile(file, listed[stamp]) for file in files if (stamp := stamp_of(file)) in listed]

    def left_training(self, files: list[SourceFile]) -> SourceFile | None:
        """A file that the version has in `train`, and that is only in another split now, here or under its old name."""
        present = {(file.split, str(file)) for file in files}
        marks = {(_base_name(file.name), file.size_bytes, file.stamp) for file in files if file.split == TRAIN}
        trained = [entry for _, entries in self._groups for entry in entries if entry["split"] == TRAIN]
        gone = [entry for entry in trained if (TRAIN, entry["uri"]) not in present]
        uris = {entry["uri"] for entry in gone}
        marks = {(_base_name(entry["name"]), entry["size_bytes"], entry["stamp"]) for entry in gone} - marks
        for file in files if gone else ():
            mark = _base_name(file.name), file.size_bytes, file.stamp
            if file.split != TRAIN and not self.has_file(file) and (str(file) in uris or mark in marks):
                return file
        return None

    def changed_source(self, files: list[SourceFile]) -> Iterator[tuple[SourceFile, str]]:
        """Each file that the version has in `train` of another source, which has lost it, with that source's name."""
        present = {(file.split, file.name) for file in files}
        entries = (entry for _, entries in self._groups for entry in entries if entry["split"] == TRAIN)
        gone = {
            (_base_name(entry["name"]), entry["size_bytes"], entry["stamp"]): entry.get("source", "")
            for entry in entries
            if (TRAIN, entry["name"]) not in present
        }
        for file in (file for file in files if gone and not self.has_file(file)):
            if (source := gone.get((_base_name(file.name), file.size_bytes, file.stamp), file.source)) != file.source:
                yield file, source

    def compare(
        self, files: list[SourceFile], links_unchanged: LinksUnchanged, checksums_of: ChecksumsOf
    ) -> list[FileGroup]:
        """A group for each stored list of files, in the segments' order, and then one of the new files, if any."""
        members: list[list[SourceFile]] = [[] for _ in range(len(self._groups) + 1)]
        for file in files:
            members[self._group_numbers.get((file.split, file.name), -1)].append(file)
        groups = []
        for (stored, entries), present in zip(self._groups, members, strict=False):
            group = replace(stored, files=present, lost_files=len(present) < len(entries))
            if reason := self._listed_change(group, entries, links_unchanged):
                groups.append(replace(group, reason=reason))
            else:
                groups.append(self._compare_content(group, entries, checksums_of))
        return [*groups, FileGroup(members[-1], reason="the files are new")] if members[-1] else groups

    def _listed_change(self, group: FileGroup, entries: list[FileEntry], links_unchanged: LinksUnchanged) -> str | None:
        """The first change that a listing shows."""
        now = {(file.split, file.name): file for file in group.files}
        linked = [ref for segment in group.stored for ref in segment.linked]
        for before in entries:
            if (after := now.get((before["split"], before["name"]))) is None:
                return f"{before['uri']} is gone"
            if before.get("recipe", "") != after.recipe:
                return f"the spec has changed in the source `{after.source}`"
            stamps = [(entry["size_bytes"], entry["stamp"]) for entry in with_sidecar_entries([before])]
            if stamps != [(file.size_bytes, file.stamp) for file in with_sidecars([after])]:
                return f"{before['uri']} has changed"
            if before["uri"] != str(after) and not str(after).endswith(own_name(before["name"])):
                return f"{before['uri']} has been renamed"
            if linked and before["uri"] != str(after):
                return f"{before['uri']} has moved, and its rows may name other files now"
        if not entries or not all(map(self._is_complete, group.stored)):
            return "a file of the segment is missing from the dataset"
        return None if links_unchanged(group.source, linked) else "a file that its rows name has changed"

    def _compare_content(self, group: FileGroup, entries: list[FileEntry], checksums_of: ChecksumsOf) -> FileGroup:
        """Compare the files whose ctime has moved, in a group whose sizes and stamps are unchanged."""
        now = {(file.split, file.name): file for file in group.files}
        files = with_sidecars([now[entry["split"], entry["name"]] for entry in entries])
        pairs = list(zip(with_sidecar_entries(entries), files, strict=True))
        touched = [(entry, file) for entry, file in pairs if entry.get("ctime_ns", 0) != file.ctime_ns]
        found = checksums_of([file for entry, file in touched if "checksum" in entry])
        # Releases up to 0.2.0 stored no ctime, so the version's creation time is used. That is cut to whole seconds.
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
    def _groups(self) -> list[tuple[FileGroup, list[FileEntry]]]:
        """The segments that share a stored list of files, with that list. A lost list is empty."""

        def load(numbered: list[tuple[int, Segment]]) -> tuple[FileGroup, list[FileEntry]]:
            numbers, segments = zip(*numbered, strict=True)
            group, ref = FileGroup([], segments, numbers), segments[0].inputs
            try:
                return group, load_json(get(self.store, ref), ref.path)
            except DatasetError:
                return group, []

        by_list: dict[FileRef | None, list[tuple[int, Segment]]] = {}
        for number, segment in enumerate(self.manifest.segments, 1):
            by_list.setdefault(segment.inputs, []).append((number, segment))
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(load, by_list.values()))

    @cached_property
    def _group_numbers(self) -> dict[tuple[str, str], int]:
        return {(entry["split"], entry["name"]): n for n, (_, entries) in enumerate(self._groups) for entry in entries}

    @cached_property
    def _entries(self) -> dict[tuple[str, str], list[FileEntry]]:
        """By split and URI: the file's entry in each source that has it."""
        found: dict[tuple[str, str], list[FileEntry]] = {}
        for entry in (entry for _, entries in self._groups for entry in entries):
            found.setdefault((entry["split"], entry["uri"]), []).append(entry)
        return found

    @cached_property
    def _stored_paths(self) -> set[str]:
        return {path for folder in (*FOLDERS, "shards") for path in self.store.files(folder)}

    def _is_complete(self, segment: Segment) -> bool:
        try:
            return self.has([*files_of(segment), *shards_of(self.store, segment)])
        except DatasetError:
            return False


def _base_name(name: str) -> str:
    return own_name(name).rpartition("/")[2]
