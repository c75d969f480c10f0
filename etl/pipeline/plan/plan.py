"""The plan stage: decide which segments are kept, bind the spec to the source's columns, and cut the rest into units.

It writes nothing, and reads no source file whose segment is kept.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from etl.errors import listed
from etl.features.base import Encoder
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.fit.fit import ReusedFit
from etl.pipeline.plan.bind import Binding, bind
from etl.pipeline.plan.comparison import SMALL_BYTES, Comparison, compare
from etl.pipeline.plan.diff import FileGroup, SegmentPlan
from etl.pipeline.plan.fingerprint import SPLIT
from etl.pipeline.plan.reuse import known_types, parse_options_of, pinned_columns, reused_fit, stores_other_types
from etl.pipeline.plan.table_changes import stored_record
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.progress import Progress
from etl.sources.base import WHOLE_FILE, Probe
from etl.sources.lines.decoded import TextFormat
from etl.sources.listing import LONGEST_LINE_BYTES, SourceFile
from etl.sources.schema import SourceSchema
from etl.sources.selection import no_rows_error
from etl.sources.units import Unit, cut_units
from etl.spec.load import LoadedSpec
from etl.spec.problems import Problems

# Reading, decoding, parsing and staging a line of text take up to so many times its size.
_COPIES_OF_A_LINE, _SHORT_FILE_BYTES = 12, 16 << 10
# A build this small runs sooner than workers start: its rows, and the counts that earlier builds stored.
# So few rows are also read without Polars, whose threads would hang a fork of the calling process.
_SMALL_ROWS, _SMALL_HISTORY_BYTES = 30_000, 32 << 20


@dataclass(frozen=True, kw_only=True)
class Plan(Comparison):
    """A comparison that found work to do, with that work."""

    binding: Binding
    reused: ReusedFit
    step_inputs: pa.Schema
    """The source columns that the first step reads."""
    parse_options: dict[str, tuple[str, ...]]
    """By column of delimited text that is read: how its cells are parsed."""
    notes: list[str]

    @property
    def segments(self) -> list[SegmentPlan]:
        return [segment for group in self.groups for segment in group.new]

    @property
    def units(self) -> list[Unit]:
        return [unit for segment in self.segments for unit in segment.units]

    @property
    def splits(self) -> tuple[str, ...]:
        named = self.spec.split.names if self.spec.split else ()
        return tuple(dict.fromkeys([*named, *(file.split for file in self.snapshot.files)]))

    @property
    def is_small(self) -> bool:
        stored = self.previous.manifest.segments if self.previous else ()
        history = sum(ref.size_bytes for segment in stored for refs in segment.summaries.values() for ref in refs)
        small = all(unit.size_bytes <= SMALL_BYTES and unit.rows <= _SMALL_ROWS for unit in self.units)
        small = small and (self.binding.joins is None or self.binding.joins.is_small(SMALL_BYTES, _SMALL_ROWS))
        return small and len(self.units) <= 1 and history <= _SMALL_HISTORY_BYTES and not self.steps


def make_plan(
    loaded: LoadedSpec, executor: Executor, progress: Progress, *, limit: int | None = None, stream: bool = False
) -> Comparison:
    """A `Plan`, or the bare comparison if the newest version is up to date."""
    problems = loaded.problems()
    found = compare(loaded, problems, executor, progress, limit, stream)
    reason = found.rebuild_reason
    is_current = reason is None and found.newest is not None and found.newest.complete
    if is_current and not problems and not any(group.reason for group in found.groups):
        return found
    if reason is None and found.previous:
        plan = _plan(found, found.groups, problems, executor, progress)
        if is_current and not plan.segments and not any(group.reason and group.stored for group in plan.groups):
            return found  # the new files have no rows
        reason = _refit_reason(plan) or stores_other_types(plan.binding, plan.parse_options, found.previous)
        if reason is None:
            return plan
    return _plan(found, _all_rebuilt(found, reason or "the last version is a sample"), problems, executor, progress)


def _refit_reason(plan: Plan) -> str | None:
    if plan.stream:
        return "--stream goes through the whole source"
    if plan.binding.joins and plan.binding.joins.earlier is None:
        return "the columns that are joined have other types now"
    return next((f"feature `{name}` is fitted afresh" for name in plan.reused.refitted), None)


def _all_rebuilt(found: Comparison, reason: str) -> list[FileGroup]:
    """All files in one group. Only a stratified split keeps its groups, so that no row changes sides."""
    stratified = found.spec.split and found.spec.split.stratify and found.is_unchanged(SPLIT)
    if stratified and not found.stream and found.limit is None:
        return [replace(group, reason=reason) for group in found.groups]
    numbers = tuple(number for group in found.groups for number in group.numbers)
    return [FileGroup(found.snapshot.files, numbers=numbers, reason=reason)]


def _plan(
    found: Comparison, groups: list[FileGroup], problems: Problems, executor: Executor, progress: Progress
) -> Plan:
    spec, source = found.spec, found.snapshot.format
    sizes = [file.size_bytes for group in groups if group.reason for file in group.files]
    executor = executor.for_work(small=sum(sizes) + found.tables.size_bytes <= SMALL_BYTES)
    # Asking another cluster for its budget starts it, which a faulty spec on small files should not wait for.
    if isinstance(source, TextFormat) and (executor.is_local or max(sizes, default=0) > _SHORT_FILE_BYTES):
        longest = min(executor.budget.task_bytes // _COPIES_OF_A_LINE, LONGEST_LINE_BYTES)
        groups = [
            replace(group, files=[replace(file, longest_line_bytes=longest) for file in group.files])
            for group in groups
        ]
    files, probing = (
        [file for group in groups if group.reason for file in group.files],
        found.probing(executor, progress),
    )
    probes = source.probe_all(files, probing)
    columns = SourceSchema(files, [probe.schema for probe in probes], known_types(probing.known, probes))
    if files and not columns.names and not any(file.size_bytes for file in files):
        raise no_rows_error(files)
    step_inputs = columns.select(columns.names if found.steps else ())
    for step in found.steps:
        columns = SourceSchema(found.snapshot.files[:1], [step.schema(columns.select(columns.names))])
    binding = bind(
        spec,
        [name for step in found.steps for name in step.id_columns],
        columns,
        found.assets,
        found.function,
        pinned_columns(spec, found.fingerprints, found.previous),
        {name: hint for probe in reversed(probes) for name, hint in probe.hints.items()},
        problems,
        TextNumbers(source, files, probes, probing),
        found.tables,
        stored_record(found.previous, found.fingerprints),
    )
    by_uri = {file.uri: probe for file, probe in zip(files, probes, strict=True)}
    groups = [replace(group, new=tuple(_segments(found, group, by_uri, binding.encoders))) for group in groups]
    if not any(group.new or not group.reason for group in groups):
        raise no_rows_error(found.snapshot.files)
    return Plan(
        **vars(replace(found, groups=groups)),
        binding=binding,
        reused=reused_fit(spec, found.fingerprints, binding, found.previous, found.corrections),
        step_inputs=step_inputs,
        parse_options=parse_options_of(binding, probes, found.previous),
        notes=list(_notes(found, binding, columns, files, probes)),
    )


def _notes(
    found: Comparison, binding: Binding, columns: SourceSchema, files: list[SourceFile], probes: list[Probe]
) -> Iterator[str]:
    yield from binding.notes
    guesses = {name: note for probe in reversed(probes) for name, note in probe.notes.items()}
    yield from dict.fromkeys(guesses[name] for name in (WHOLE_FILE, *binding.schema.names) if name in guesses)
    if files and (absent := [name for name in binding.schema.names if name not in columns.found]):
        yield f"No file that was read has {listed(absent)}, which is missing in all their rows."
    if empty := [str(file) for file, probe in zip(files, probes, strict=True) if not probe.parts]:
        yield f"These files have no rows: {listed(empty, 3)}."
    if found.corrections:
        yield f"All rows are built again, since {found.correction_reason}."


def _segments(
    found: Comparison, group: FileGroup, probes: dict[str, Probe], encoders: Sequence[Encoder]
) -> Iterator[SegmentPlan]:
    unit_bytes = min(encoder.needs.unit_bytes for encoder in encoders)
    unit_rows = min((encoder.needs.unit_rows for encoder in encoders if encoder.needs.unit_rows), default=None)
    strata = group.stored[0].strata if len(group.stored) == 1 else None
    # Lost strata are found again, and come out the same from the same files.
    strata = strata if strata and found.previous and found.previous.has([strata]) else None
    # A sample, a stream and a step each draw on the whole source.
    most_bytes = None if found.limit is not None or found.stream or found.steps else found.spec.segment_size
    for files in _balanced(group.files if group.reason else [], probes, most_bytes):
        if units := cut_units(files, [probes[file.uri] for file in files], unit_bytes, unit_rows):
            yield SegmentPlan(files, units, strata)


def _balanced(files: list[SourceFile], probes: dict[str, Probe], most_bytes: int | None) -> list[list[SourceFile]]:
    """The files in sets of up to about `most_bytes`. Each is drawn from across the list, and so is a fair sample."""
    sizes = [sum(part.size_bytes for part in probes[file.uri].parts) for file in files]
    count = min(len(files), -(-sum(sizes) // most_bytes) or 1 if most_bytes else 1)
    sets: list[list[SourceFile]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for file, size in zip(files, sizes, strict=True):
        load, number = loads[0]
        sets[number].append(file)
        heapq.heapreplace(loads, (load + size, number))
    return sets
