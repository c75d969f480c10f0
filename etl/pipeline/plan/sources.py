"""Open the entries of a spec's `sources`, and list their files as those of one source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from etl.errors import InputError
from etl.features.state import SourceState
from etl.options import given_options
from etl.pipeline.checkpoints import digest
from etl.pipeline.plan.diff import PreviousVersion
from etl.pipeline.plan.file_groups import FileGroup
from etl.pipeline.plan.source_entry import Entry
from etl.pipeline.plan.source_format import Sources
from etl.pipeline.plan.tables import block_function
from etl.sources.base import Snapshot, Source
from etl.sources.schema import widen
from etl.sources.selection import name_of_format
from etl.sources.source_file import SourceFile, files_by_source, with_source
from etl.sources.stored_files import Versions
from etl.spec.load import LoadedSpec
from etl.spec.open_source import open_source, snapshot_key
from etl.steps.registry import steps_for
from etl.storage.credentials import masked_options
from etl.storage.records import schema_from_text


def open_block(loaded: LoadedSpec, name: str, last: PreviousVersion | None, versions: Versions) -> Source:
    """The entry of `sources` with this name, or `source` if the name is empty."""
    keys = ("sources", name) if name else ("source",)
    return open_source(
        loaded.spec.block_of(name),
        keys,
        loaded.problems(),
        loaded.spec.output,
        folder=loaded.folder,
        previous=last.manifest.snapshots.get(snapshot_key(keys)) if last else None,
        earlier_format=partial(last.format_of, name) if last else lambda files: None,
        versions=versions,
    )


@dataclass(frozen=True)
class NamedSources(Source):
    loaded: LoadedSpec
    last: PreviousVersion | None
    opened: dict[str, Source]

    @classmethod
    def open(cls, loaded: LoadedSpec, last: PreviousVersion | None, versions: Versions) -> "NamedSources":
        return cls(loaded, last, {name: open_block(loaded, name, last, versions) for name in loaded.spec.sources})

    def snapshot(self) -> Snapshot:
        """The files of all sources. `read_at` has an entry for each, under its key in the manifest's `snapshots`."""
        entries, files, skipped, listed, read_at = {}, [], dict[str, list[str]](), 0, dict[str, Any]()
        for name, source in self.opened.items():
            own = source.snapshot()
            entries[name], recipe = self._entry(name, own)
            files += [with_source(file, name, recipe) for file in own.files]
            skipped |= {rule: [*skipped.get(rule, ()), *uris] for rule, uris in own.skipped.items()}
            listed += own.listed
            read_at[snapshot_key(("sources", name))] = own.read_at
        _refuse_other_splits(files)
        features = self.loaded.spec.features.values()
        named = (getattr(feature, "column", "") for feature in features if feature.traits.takes_files)
        return Snapshot(Sources(entries=entries, file_columns=frozenset(named)), files, skipped, listed, read_at)

    def current_files(self) -> list[SourceFile]:
        return [file for source in self.opened.values() for file in source.current_files()]

    def _entry(self, name: str, snapshot: Snapshot) -> tuple[Entry, str]:
        """The entry, and a digest of all that decides the rows of its files. Its path and its weight do not."""
        spec, problems = self.loaded.spec, self.loaded.problems().within(("sources", name))
        options, format_name = spec.sources[name], name_of_format(snapshot.format)
        if steps_for(snapshot.format):
            problems.add(
                (),
                f"`{name}` has the format {format_name}, whose rows are made from the whole source, with ids of their "
                "own. Build it by itself, with `source`.",
            )
            problems.check()
        function = block_function(options.function, options.storage_options, self.loaded.folder, problems)
        given = masked_options(given_options(snapshot.format))
        rules = options.dumped_rules()
        rules.get("function", {}).pop("files", None)
        recipe = digest(name, format_name, given, rules, function and [function.digest, function.inputs])
        earlier = self.last.source_state(name, recipe) if self.last and spec.update != "refit" else None
        return Entry(name, options, snapshot.format, function and function.call, problems, earlier), recipe


def by_source(groups: Iterable[FileGroup]) -> list[FileGroup]:
    """Cut the groups so that none has files of two sources. The first part of each keeps its stored segments."""
    parts = []
    for group in groups:
        first, *rest = files_by_source(group.files).values() or [[]]
        parts += [replace(group, files=first), *(FileGroup(own, reason=group.reason) for own in rest)]
    return parts


def known_columns(stored: pa.Schema, kept: Sequence[SourceState]) -> pa.Schema:
    """The last version's columns, for a build that reads the `kept` sources as it did. Numbers that were read as text
    for another source's sake get their own type back."""
    gives = [schema_from_text(state.gives) for state in kept if state.gives]

    def known(field: pa.Field) -> pa.Field:
        kind: pa.DataType | None = pa.null()
        for own in (schema.field(field.name).type for schema in gives if field.name in schema.names):
            kind = None if kind is None else widen(kind, own)
        is_own = field.type == pa.string() and kind is not None and pa.types.is_primitive(kind)
        return field.with_type(kind) if is_own else field

    return pa.schema(map(known, stored) if gives else ())


def _refuse_other_splits(files: list[SourceFile]) -> None:
    """Refuse a file that two sources put in different splits. Otherwise they may share one, each with its `filter`."""
    firsts: dict[str, SourceFile] = {}
    for file in files:
        if (first := firsts.setdefault(file.uri, file)).split != file.split and first.source != file.source:
            raise InputError(
                f"{file}: the file is in `{first.split}` of the source `{first.source}`, and in `{file.split}` of "
                f"`{file.source}`. Leave it out of one."
            )
