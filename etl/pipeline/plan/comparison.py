"""The first half of planning: take a snapshot of the source, and compare it and the spec with the previous version."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from etl.errors import InputError
from etl.features.base import Assets
from etl.options import OptionError
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.output import newest_manifests
from etl.pipeline.plan.benchmarks import ListedBenchmarks, list_benchmarks
from etl.pipeline.plan.corrections import Correction, find_corrections
from etl.pipeline.plan.diff import PreviousVersion
from etl.pipeline.plan.file_groups import ExpiredFile, FileGroup
from etl.pipeline.plan.fingerprint import (
    FUNCTION_INPUTS,
    SOURCE,
    SPLIT,
    Fingerprints,
    differences,
    spec_fingerprints,
    unmasked_fingerprints,
)
from etl.pipeline.plan.inputs import content_checksums, describe_files
from etl.pipeline.plan.mentioned import mentioned_names
from etl.pipeline.plan.reuse import categorical_columns
from etl.pipeline.plan.sources import NamedSources, by_source, known_columns, open_block
from etl.pipeline.plan.table_changes import with_table_changes
from etl.pipeline.plan.tables import ListedTables, block_function, list_tables
from etl.pipeline.prepare.linked_files import links_unchanged
from etl.progress import Progress
from etl.rows.function import RowFunction
from etl.sources.base import Format, Probing, Snapshot, Source
from etl.sources.listing import SourceFile
from etl.sources.stored_files import Versions
from etl.spec.load import LoadedSpec
from etl.spec.model import Spec
from etl.spec.problems import Problems
from etl.spec.split import TRAIN, Split
from etl.steps.base import Step
from etl.steps.registry import steps_for
from etl.storage.manifest import Manifest
from etl.storage.records import schema_from_text
from etl.storage.store import Store

PART_BYTES = 4 << 20
# Up to this size, reading the source in the calling process is quicker than starting workers.
SMALL_BYTES = 4 << 20
REWEIGHTED = "Only the weights or the order of the sources have changed, so no row is built again."


@dataclass(frozen=True)
class Comparison:
    spec: Spec
    limit: int | None
    stream: bool
    store: Store
    source: Source
    snapshot: Snapshot
    tables: ListedTables
    benchmarks: ListedBenchmarks
    steps: list[Step]
    assets: dict[str, Assets]
    function: RowFunction | None
    fingerprints: Fingerprints
    newest: Manifest | None
    """The latest version, complete or not."""
    previous: PreviousVersion | None
    """The version to build on: the latest complete one, unless that is a sample."""
    groups: list[FileGroup]
    corrections: list[Correction]
    rebuild_reason: str | None = None
    """Why no segment can be kept, whatever the files hold."""
    expired: list[ExpiredFile] = field(default_factory=list)
    """The files that are too old for `retain`. They are in no group."""
    leak: str | None = None
    """Why rows that the fitted state has seen may be held out now."""

    @property
    def may_move_rows(self) -> bool:
        """Whether a change of the source alone can take a row out of `train`."""
        return any(map(self.may_move_rows_of, self.source_names))

    def may_move_rows_of(self, source: str) -> bool:
        by_value = self.spec.split is not None and self.spec.split.column is not None
        return by_value or any(file.split != TRAIN for file in self.files_of(source))

    @property
    def source_names(self) -> list[str]:
        """The names in `sources`, or just the empty name if the spec has `source`."""
        return list(self.spec.sources) or [""]

    def files_of(self, source: str) -> list[SourceFile]:
        return self.snapshot.by_source.get(source, [])

    def reads_all(self, source: str) -> bool:
        return all(group.reason for group in self.groups if group.source == source)

    @property
    def recipes(self) -> dict[str, str]:
        return {name: files[0].recipe for name, files in self.snapshot.by_source.items()}

    @property
    def weights(self) -> dict[str, float | None]:
        return {name: entry.weight for name, entry in self.spec.sources.items()}

    @property
    def is_reweighted(self) -> bool:
        """Whether the newest version has other weights, or its sources in another order."""
        stored = self.newest.sources if self.newest else {}
        return [(name, source.weight) for name, source in stored.items()] != list(self.weights.items())

    @property
    def same_parts(self) -> bool:
        """Whether rows are divided as in the previous version, but perhaps for the fold that is held out."""
        if self.previous is None or self.is_unchanged(SPLIT):
            return self.previous is not None
        before, split = self.previous.manifest.spec, self.spec.split
        if not (split and split.folds and before.get("split") and before["seed"] == self.spec.seed):
            return False
        return Split.model_validate(before["split"]).model_copy(update={"fold": split.fold}) == split

    @property
    def fingerprint(self) -> str:
        return digest(sorted(self.fingerprints.items()), describe_files(self.snapshot.files), *self.tables.described)

    @property
    def snapshots(self) -> dict[str, dict[str, Any]]:
        """What each source and table was read at, for the manifest."""
        own = self.snapshot.read_at if self.spec.sources else {"source": self.snapshot.read_at}
        found = {**own, **self.tables.snapshots}
        return {key: dict(read_at) for key, read_at in found.items() if read_at}

    @property
    def correction_reason(self) -> str:
        return "an earlier release could " + "; and ".join(dict.fromkeys(found.fault for found in self.corrections))

    def is_unchanged(self, part: str) -> bool:
        """Whether the previous version has the same fingerprint for this part of the spec."""
        return self.previous is not None and self.previous.manifest.recipe.get(part) == self.fingerprints.get(part)

    def is_read_alike(self, source: str) -> bool:
        """Whether the previous version has this source, with the same format and options, and any rules of its own."""
        stored = self.previous.manifest.sources if self.previous else {}
        same = source in stored and stored[source].recipe == self.recipes.get(source)
        return same if source else self.is_unchanged(SOURCE)

    def probing(self, executor: Executor, progress: Progress) -> Probing:
        previous = self.previous if self.spec.update != "refit" and self.is_unchanged(SOURCE) else None
        # After a step, the manifest has the step's columns and not the source's.
        stored = previous.manifest.source_schema if previous and not self.steps else None
        retyped = {name for correction in self.corrections if correction.retyped for name in correction.columns}
        known = pa.schema(field for field in (schema_from_text(stored) if stored else ()) if field.name not in retyped)
        if self.spec.sources and previous:
            states = (previous.source_state(name, recipe) for name, recipe in self.recipes.items())
            known = known_columns(known, list(filter(None, states)))
        return Probing(
            PART_BYTES,
            self.spec.source.storage_options,
            lambda name, tasks: executor.run(name if name == "plan" else f"plan: {name}", tasks, progress),
            known,
            [*(previous.manifest.identity.columns if previous else ()), *mentioned_names(self.spec)],
            categorical=categorical_columns(self.spec, previous),
            parse_options=previous.state.habits if previous and previous.state else {},
            untrimmed={name for feature in self.spec.features.values() for name in feature.untrimmed_columns()},
        )


def compare(
    loaded: LoadedSpec, problems: Problems, executor: Executor, progress: Progress, limit: int | None, stream: bool
) -> Comparison:
    spec, store = loaded.spec, Store(loaded.spec.output, loaded.spec.storage_options)
    newest, complete = newest_manifests(store)
    if limit is not None and newest and newest.limit is None:
        raise InputError(f"{store}: this holds a full build, which a sample must not replace. Give another --output.")
    last = PreviousVersion(store, complete) if complete else None
    read_at = last.manifest.snapshots if last else {}
    versions = Versions()
    source = NamedSources.open(loaded, last, versions) if spec.sources else open_block(loaded, "", last, versions)
    snapshot = source.snapshot()
    assets = _assets(loaded, problems)
    function = block_function(spec.function, spec.source.storage_options, loaded.folder, problems)
    fingerprinted = spec, snapshot.format, assets, function.digest if function else None
    tables = list_tables(loaded, problems, source, snapshot, function.call if function else None, read_at, versions)
    fingerprints, groups = spec_fingerprints(*fingerprinted) | tables.fingerprints, []
    if function and function.inputs:
        fingerprints[FUNCTION_INPUTS] = function.inputs
    executor = executor.for_work(
        small=sum(file.size_bytes for file in snapshot.files) + tables.size_bytes <= SMALL_BYTES
    )
    benchmarks = list_benchmarks(loaded, problems)
    fingerprints |= benchmarks.fingerprints(loaded, executor, progress)
    expired = []
    if last:
        stored = last.manifest.recipe
        unmasked = unmasked_fingerprints(last.manifest.spec, *fingerprinted)
        stored.update({part: fingerprints[part] for part in unmasked if stored.get(part) == unmasked[part]})
        if stored == fingerprints and last.state and spec.update != "refit":
            # All shards have one schema, so the order of the features in the spec must not count.
            spec = spec.model_copy(update={"features": {name: spec.features[name] for name in last.state.features}})
        if not last.stores_file_names:
            snapshot = replace(snapshot, files=last.with_stored_names(snapshot.files))
        if last.splits_by_position and not _reads_names(snapshot.format, last):
            snapshot = replace(snapshot, files=last.with_names_before_renaming(snapshot.files))
        links = partial(links_unchanged, spec, store, executor, progress, snapshot.files)
        expired = last.still_expired(snapshot.files) if stored == fingerprints else []
        too_old = {old.file.key for old in expired}
        files = [file for file in snapshot.files if file.key not in too_old]
        groups = by_source(last.compare(files, links, partial(content_checksums, executor, progress)))
        groups = [_unless_removed(group, spec) for group in groups]
    found = Comparison(
        spec=spec,
        limit=limit,
        stream=stream,
        store=store,
        source=source,
        snapshot=snapshot,
        tables=tables.with_source_files(snapshot.files).within_memory(executor),
        benchmarks=benchmarks,
        steps=steps_for(snapshot.format),
        assets=assets,
        function=function.call if function else None,
        fingerprints=fingerprints,
        newest=newest,
        # A sample's fit is no good for more than that sample.
        previous=last if last and last.manifest.limit is None else None,
        groups=groups,
        corrections=[],
        expired=expired,
    )
    if found.previous and not problems:
        corrections = find_corrections(found.previous, snapshot, found.probing(executor, progress))
        found = replace(found, corrections=corrections)
    if last and not problems:
        groups = with_table_changes(groups, found.tables, last, fingerprints, found.probing(executor, progress))
    found = replace(found, groups=groups)
    return replace(found, rebuild_reason=_rebuild_reason(found, last) if last else "there is no version yet")


def _unless_removed(group: FileGroup, spec: Spec) -> FileGroup:
    is_removed = group.source and group.source not in spec.sources
    return replace(group, reason=f"the spec no longer has the source `{group.source}`") if is_removed else group


def _reads_names(source: Format, last: PreviousVersion) -> bool:
    """Whether rows may take values from their files' names."""
    stored = last.manifest.source_schema
    return source.tiny_files or bool(stored and "file" in schema_from_text(stored).names)


def _rebuild_reason(found: Comparison, last: PreviousVersion) -> str | None:
    manifest, changes = last.manifest, [group.reason for group in found.groups if group.reason]
    if changed := differences(manifest.recipe, found.fingerprints):
        return f"the spec has changed in {', '.join(changed)}"
    if found.corrections:
        return found.correction_reason
    if last.state is None:
        return "a file of the last fit is missing"
    if manifest.duplicates and not last.has_duplicates:
        return "a file of the last deduplication is missing"
    if manifest.limit is not None and (manifest.limit != found.limit or changes or found.newest is not manifest):
        return "the last version is a sample"
    if found.spec.update == "refit" and (manifest.inherits_fit or changes or found.newest is not manifest):
        return "`update` is `refit`"
    return changes[0] if changes and found.steps else None


def _assets(loaded: LoadedSpec, problems: Problems) -> dict[str, Assets]:
    assets: dict[str, Assets] = {}
    for name, feature in loaded.spec.features.items():
        try:
            assets[name] = feature.assets(loaded.folder)
        except OptionError as error:
            problems.add(("features", name, error.key), f"feature `{name}`: {error.message}")
    return assets
