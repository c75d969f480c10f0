"""The plan stage: list the source, decide what stands of the last version, and cut the rest into units.

It writes nothing, and opens no source file whose segment stands.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from etl.errors import InputError, listed
from etl.features.base import Assets, Encoder
from etl.options import OptionError
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.fit.fit import ReusedFit
from etl.pipeline.output import newest_manifests
from etl.pipeline.plan.bind import Binding, bind, mentioned_names
from etl.pipeline.plan.corrections import Correction, find_corrections
from etl.pipeline.plan.diff import Group, PreviousVersion
from etl.pipeline.plan.fingerprint import (
    SOURCE,
    SPLIT,
    Fingerprints,
    differences,
    format_name,
    spec_fingerprints,
    unmasked_recipe,
)
from etl.pipeline.plan.inputs import content_checksums, describe_files
from etl.pipeline.plan.reuse import (
    categorical_columns,
    known_types,
    parse_options_of,
    pinned_columns,
    reused_fit,
    stores_other_types,
)
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.pipeline.prepare.linked_files import links_unchanged
from etl.progress import Progress
from etl.rows.function import Loaded, RowFunction, load_function
from etl.sources.base import WHOLE_FILE, Format, Probe, Probing
from etl.sources.detect import format_of
from etl.sources.lines.decoded import TextFormat
from etl.sources.listing import LONGEST_LINE_BYTES, SourceFile, list_source
from etl.sources.registry import FORMATS
from etl.sources.schema import SourceSchema
from etl.sources.selection import Selection, select_files
from etl.sources.units import Unit, cut_units
from etl.spec.load import LoadedSpec
from etl.spec.model import Spec
from etl.spec.problems import Problems
from etl.steps import base
from etl.steps.registry import steps_for
from etl.storage.manifest import Manifest
from etl.storage.records import FileRef, schema_from_text
from etl.storage.store import Store

PART_BYTES = 4 << 20
# Reading, decoding, parsing and staging a line of text take up to so many times its size.
_COPIES_OF_A_LINE, _SHORT_FILE_BYTES = 12, 16 << 10
# Work that takes less time than starting workers: of source, and of counts that earlier builds left.
# So few rows are also read without Polars, whose threads would hang a fork of the calling process.
_LITTLE_BYTES, _LITTLE_ROWS, _LITTLE_HISTORY_BYTES = 4 << 20, 30_000, 32 << 20


@dataclass(frozen=True)
class Work:
    """A segment to be built."""

    files: list[SourceFile]
    units: list[Unit]
    strata: FileRef | None = None
    """How a stratified split divided these files before."""


@dataclass(frozen=True)
class Step:
    """What becomes of a group of files. It stands if it has no reason, and goes if it has no work."""

    group: Group
    works: list[Work] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    spec: Spec
    format: Format
    files: list[SourceFile]
    selection: Selection
    recipe: Fingerprints
    fingerprint: str
    assets: dict[str, Assets]
    function: RowFunction | None
    newest: Manifest | None
    """The latest version, complete or not."""
    previous: PreviousVersion | None
    """The version that this one builds on."""
    steps: list[Step]
    binding: Binding | None = None
    """None if the newest version is up to date."""
    reused: ReusedFit = field(default_factory=ReusedFit)
    notes: list[str] = field(default_factory=list)
    habits: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """How delimited text has spelled the source columns that are read."""
    corrections: list[Correction] = field(default_factory=list)

    @property
    def correction_reason(self) -> str:
        return "an earlier release could " + "; and ".join(dict.fromkeys(each.fault for each in self.corrections))

    step_inputs: pa.Schema = None

    @property
    def row_steps(self) -> list[base.Step]:
        return steps_for(self.format)

    @property
    def works(self) -> list[Work]:
        return [work for step in self.steps for work in step.works]

    @property
    def units(self) -> list[Unit]:
        return [unit for work in self.works for unit in work.units]

    @property
    def is_little(self) -> bool:
        units, segments = self.units, self.previous.manifest.segments if self.previous else ()
        history = sum(ref.size_bytes for own in segments for refs in own.summaries.values() for ref in refs)
        small = len(units) <= 1 and all(own.size_bytes <= _LITTLE_BYTES and own.rows <= _LITTLE_ROWS for own in units)
        return small and history <= _LITTLE_HISTORY_BYTES and not self.row_steps

    @property
    def splits(self) -> tuple[str, ...]:
        own = self.spec.split.names if self.spec.split else ()
        return tuple(dict.fromkeys([*own, *(file.split for file in self.files)]))

    @property
    def cutoffs(self) -> tuple[float, ...] | None:
        """Of a split by time, if an earlier build has found them."""
        same = self.previous and self.previous.manifest.recipe.get(SPLIT) == self.recipe[SPLIT]
        return self.previous.manifest.cutoffs if self.previous and same else None


def make_plan(
    loaded: LoadedSpec, executor: Executor, progress: Progress, *, limit: int | None = None, stream: bool = False
) -> Plan:
    spec, problems = loaded.spec, loaded.problems()
    store, options = Store(spec.output, spec.storage_options), spec.source.storage_options
    listing = list_source(spec.source.path, options, spec.output)
    newest, complete = newest_manifests(store)
    if limit is not None and newest and newest.limit is None:
        raise InputError(f"{store}: this holds a full build, which a sample must not replace. Give another --output.")
    last = PreviousVersion(store, complete) if complete else None
    source = _format(loaded, listing.files, last)
    selection = select_files(listing, source, format_name(source), options)
    files = last.named(selection.files) if last else selection.files
    assets, function = _assets(loaded, problems), _function(loaded, problems)
    recipe = spec_fingerprints(spec, source, assets, function and function.digest)
    if complete:
        earlier = unmasked_recipe(complete.spec, spec, source, assets, function and function.digest)
        complete.recipe.update({part: recipe[part] for part in earlier if complete.recipe.get(part) == earlier[part]})
    comparisons = (
        partial(links_unchanged, spec, store, executor, progress),
        partial(content_checksums, executor, progress),
    )
    groups = last.groups(files, *comparisons) if last else []
    plan = Plan(
        spec=spec,
        format=source,
        files=files,
        selection=selection,
        recipe=recipe,
        fingerprint=digest(sorted(recipe.items()), describe_files(files)),
        assets=assets,
        function=function.call if function else None,
        newest=newest,
        # A sample's fit is no good for more than that sample.
        previous=last if last and last.manifest.limit is None else None,
        steps=[Step(group) for group in groups],
    )
    if plan.previous and not problems:
        executor.for_work(small=sum(file.size_bytes for file in files) <= _LITTLE_BYTES)
        found = find_corrections(
            plan.previous, source, replace(selection, files=files), _probing(plan, executor, progress)
        )
        plan = replace(plan, corrections=found)
    whole = _whole_reason(plan, last, limit, stream) if last else "there is no version yet"
    stands = whole is None and newest is complete
    if stands and not problems and not any(group.reason for group in groups):
        return plan
    # A sample and a stream cut their segments from the whole source.
    as_one = stream or limit is not None
    planner = _Planner(plan, executor, progress, problems, as_one)
    if whole is None and plan.previous is None:
        whole = "the last version is a sample"
    if whole is None and (later := planner.planned(groups)) and later.previous and later.binding:
        changes = later.works or any(step.group.reason and step.group.segments for step in later.steps)
        if stands and not changes:  # the new files have no rows
            return plan
        whole = _rebuilds_all(later, stream) or stores_other_types(later.binding, later.previous)
        if whole is None:
            return later
    return planner.planned(_regrouped(plan, groups, str(whole), as_one))


def _whole_reason(plan: Plan, last: PreviousVersion, limit: int | None, stream: bool) -> str | None:
    """Why no segment can stand, whatever the files hold."""
    manifest, changes = last.manifest, [step.group.reason for step in plan.steps if step.group.reason]
    if changed := differences(manifest.recipe, plan.recipe):
        return f"the spec has changed in {', '.join(changed)}"
    if plan.corrections:
        return plan.correction_reason
    if last.state is None:
        return "a file of the last fit is missing"
    if manifest.limit is not None and (manifest.limit != limit or changes):
        return "the last version is a sample"
    if manifest.first_version is not None and not stream:
        return "the last version was streamed, and is shuffled only within its segments"
    if plan.spec.update == "refit" and (manifest.inherits_fit or changes or plan.newest is not manifest):
        return "`update` is `refit`"
    return changes[0] if changes and plan.row_steps else None


def _rebuilds_all(plan: Plan, stream: bool) -> str | None:
    if stream:
        return "--stream goes through the whole source"
    refitted = plan.reused.refitted
    return next((f"feature `{name}` is fitted afresh" for name in refitted), None)


def _regrouped(plan: Plan, groups: list[Group], reason: str, as_one: bool) -> list[Group]:
    """All files, shuffled together. Only a stratified split keeps its groups, so that no row changes sides."""
    previous, split = plan.previous, plan.spec.split
    if (
        previous
        and split
        and split.stratify
        and previous.manifest.recipe.get(SPLIT) == plan.recipe[SPLIT]
        and not as_one
    ):
        return [replace(group, reason=reason) for group in groups]
    numbers = tuple(number for group in groups for number in group.numbers)
    return [Group(plan.files, numbers=numbers, reason=reason)]


def _probing(plan: Plan, executor: Executor, progress: Progress) -> Probing:
    previous, spec = plan.previous, plan.spec
    remembers = previous and spec.update != "refit" and previous.manifest.recipe.get(SOURCE) == plan.recipe[SOURCE]
    known = (
        schema_from_text(text)
        if previous and remembers and not plan.row_steps and (text := previous.manifest.source_schema)
        else []
    )
    retyped = {name for correction in plan.corrections if correction.retyped for name in correction.columns}
    return Probing(
        PART_BYTES,
        spec.source.storage_options,
        lambda step, tasks: executor.run(step if step == "plan" else f"plan: {step}", tasks, progress),
        pa.schema(field for field in known if field.name not in retyped),
        mentioned_names(spec),
        categorical=categorical_columns(spec, previous if remembers else None),
    )


class _Planner:
    def __init__(self, plan: Plan, executor: Executor, progress: Progress, problems: Problems, as_one: bool) -> None:
        self._plan, self._executor, self._problems, self._as_one = plan, executor, problems, as_one
        self._probing = _probing(plan, executor, progress)

    def planned(self, groups: list[Group]) -> Plan:
        plan, spec = self._plan, self._plan.spec
        files = [file for group in groups if group.reason for file in group.files]
        self._executor.for_work(small=sum(file.size_bytes for file in files) <= _LITTLE_BYTES)
        # Asking another cluster for its budget starts it, which a faulty spec on small files should not wait for.
        large = any(file.size_bytes > _SHORT_FILE_BYTES for file in files)
        if isinstance(plan.format, TextFormat) and (self._executor.is_local or large):
            longest = min(self._executor.budget.task_bytes // _COPIES_OF_A_LINE, LONGEST_LINE_BYTES)
            groups = [
                replace(group, files=[replace(file, longest_line_bytes=longest) for file in group.files])
                for group in groups
            ]
            files = [file for group in groups if group.reason for file in group.files]
        probes = plan.format.probe_all(files, self._probing)
        columns = SourceSchema(files, [probe.schema for probe in probes], known_types(self._probing.known, probes))
        step_inputs = None
        for step in plan.row_steps:
            step_inputs = columns.select(columns.names)
            columns = SourceSchema(files[:1], [step.schema(step_inputs)])
        hints = {name: hint for probe in reversed(probes) for name, hint in probe.hints.items()}
        pinned = pinned_columns(spec, plan.recipe, plan.previous)
        text = TextNumbers(plan.format, files, probes, self._probing)
        binding = bind(
            spec,
            [name for step in plan.row_steps for name in step.id_columns],
            columns,
            plan.assets,
            plan.function,
            pinned,
            hints,
            self._problems,
            text,
        )

        by_uri = dict(zip((file.uri for file in files), probes, strict=True))
        steps = [Step(group, list(self._works(group, by_uri, binding.encoders))) for group in groups]
        if not any(step.works or not step.group.reason for step in steps):
            raise InputError(
                f"{plan.files[0]}: the file has no rows" + (", nor has any other." if plan.files[1:] else ".")
            )
        guesses = {name: note for probe in reversed(probes) for name, note in probe.notes.items()}
        notes = [
            *binding.notes,
            *dict.fromkeys(guesses[name] for name in (WHOLE_FILE, *binding.schema.names) if name in guesses),
        ]
        if files and (absent := [name for name in binding.schema.names if name not in columns.found]):
            notes.append(f"No file that was read has {listed(absent)}, which is missing in all their rows.")
        if empty := [str(file) for file in files if not by_uri[file.uri].parts]:
            notes.append(f"These files have no rows: {listed(empty, 3)}.")
        if plan.corrections:
            notes.append(f"All rows are built again, since {plan.correction_reason}.")
        misread = {name for correction in plan.corrections for name in correction.columns}
        reused = reused_fit(spec, plan.recipe, binding, plan.previous, misread)
        habits = parse_options_of(binding, probes, plan.previous)
        return replace(
            plan, steps=steps, binding=binding, reused=reused, notes=notes, habits=habits, step_inputs=step_inputs
        )

    def _works(self, group: Group, probes: dict[str, Probe], encoders: Sequence[Encoder]) -> Iterator[Work]:
        unit_bytes = min(encoder.needs.unit_bytes for encoder in encoders)
        unit_rows = min((encoder.needs.unit_rows for encoder in encoders if encoder.needs.unit_rows), default=None)
        previous, strata = self._plan.previous, group.segments[0].strata if len(group.segments) == 1 else None
        # Lost cuts are found again, and come out the same from the same files.
        strata = strata if strata and previous and previous.has([strata]) else None
        most = None if self._as_one or self._plan.row_steps else self._plan.spec.segment_size
        for files in _within(group.files if group.reason else [], probes, most):
            if units := cut_units(files, [probes[file.uri] for file in files], unit_bytes, unit_rows):
                yield Work(files, units, strata)


def _within(files: list[SourceFile], probes: dict[str, Probe], most_bytes: int | None) -> list[list[SourceFile]]:
    """The files in lots of up to so many bytes. Each lot is drawn from across the list, and so is a fair sample."""
    sizes = [sum(part.size_bytes for part in probes[file.uri].parts) for file in files]
    count = min(len(files), -(-sum(sizes) // most_bytes) or 1 if most_bytes else 1)
    lots: list[list[SourceFile]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for file, size in zip(files, sizes, strict=True):
        load, number = loads[0]
        lots[number].append(file)
        heapq.heapreplace(loads, (load + size, number))
    return lots


def _format(loaded: LoadedSpec, files: list[SourceFile], last: PreviousVersion | None) -> Format:
    source, problems = loaded.spec.source, loaded.problems()
    earlier = last.manifest.spec.get("source", {}) if last and last.holds_any(files) else {}
    name = source.format or earlier.get("format") or format_of(files, source.storage_options, source.model_extra or ())
    kind = FORMATS.get(name)
    if kind is None:
        raise InputError(f"The dataset was built from the format `{name}`, which is not installed here.")
    checked = problems.validate(kind, source.model_extra, ("source",), f" for the format {name}")
    problems.check()
    assert checked is not None
    return checked


def _assets(loaded: LoadedSpec, problems: Problems) -> dict[str, Assets]:
    assets: dict[str, Assets] = {}
    for name, feature in loaded.spec.features.items():
        try:
            assets[name] = feature.assets(loaded.folder)
        except OptionError as error:
            problems.add(("features", name, error.key), f"feature `{name}`: {error.message}")
    return assets


def _function(loaded: LoadedSpec, problems: Problems) -> Loaded | None:
    try:
        return load_function(own.call, loaded.folder) if (own := loaded.spec.function) else None
    except ValueError as error:
        problems.add(("function",), f"`function`: {error}.")
        problems.check()
        raise
