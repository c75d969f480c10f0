"""The plan stage: decide which segments are kept, bind the spec to the source's columns, and cut the rest into units.

It writes nothing, and reads no source file whose segment is kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from etl.errors import listed
from etl.features.state import SourceState
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.fit.fit import ReusedFit
from etl.pipeline.plan.benchmarks import BenchmarkFile
from etl.pipeline.plan.bind import Binding, bind
from etl.pipeline.plan.comparison import SMALL_BYTES, Comparison, compare
from etl.pipeline.plan.file_groups import FileGroup, SegmentPlan
from etl.pipeline.plan.fingerprint import SPLIT
from etl.pipeline.plan.held_out import leak_reason
from etl.pipeline.plan.identities import choose_identities, common_identity, identity_schemas, listed_sources
from etl.pipeline.plan.probe_findings import merged_parse_options, notes_on
from etl.pipeline.plan.pruning import pruning_notes
from etl.pipeline.plan.reuse import pinned_columns, reused_fit, stores_other_types
from etl.pipeline.plan.rule_changes import joins_changed
from etl.pipeline.plan.segments import SegmentCutter
from etl.pipeline.plan.source_columns import check_columns, retyped, source_notes, source_states
from etl.pipeline.plan.source_format import known_after, probed_sources
from etl.pipeline.plan.source_pruning import pruned_source
from etl.pipeline.plan.table_changes import stored_record
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.pipeline.plan.timeline import follow_time
from etl.progress import Progress, ongoing
from etl.sources.base import Probe
from etl.sources.file_column import probe_files
from etl.sources.lines.decoded import TextFormat
from etl.sources.schema import SourceSchema
from etl.sources.selection import no_rows_error
from etl.sources.source_file import SourceFile, longest_line_bytes
from etl.sources.units import Unit
from etl.spec.load import LoadedSpec
from etl.spec.problems import Problems
from etl.storage.splits import Identity, Timeline, TimeRanges

_SHORT_FILE_BYTES = 16 << 10
# A build this small runs sooner than workers start: its rows, and the counts that earlier builds stored.
# So few rows are also read without Polars, whose threads would hang a fork of the calling process.
_SMALL_ROWS, _SMALL_HISTORY_BYTES = 30_000, 32 << 20


@dataclass(frozen=True, kw_only=True)
class Plan(Comparison):
    """A comparison that found changes, with the work that they call for."""

    binding: Binding
    benchmark_files: list[BenchmarkFile]
    reused: ReusedFit
    step_inputs: pa.Schema
    """The source columns that the first step reads."""
    parse_options: dict[str, tuple[str, ...]]
    """By column of delimited text that is read: how its cells are parsed."""
    source_states: dict[str, SourceState]
    identities: dict[str, Identity]
    """By source."""
    timeline: Timeline | None
    cutoffs: tuple[float, ...] | None
    guesses_cutoffs: bool
    """Whether `cutoffs` are provisional, and are placed again once curation and the joins have run."""
    newest_row: str | None
    notes: list[str]

    @property
    def identity(self) -> Identity:
        return common_identity(self.identities)

    @property
    def lists_rows(self) -> bool:
        split = self.spec.split
        follows = self.identity.kind != "position" and (self.may_move_rows or bool(split and split.groups))
        return follows or bool(split and split.stratify)

    @property
    def keeps_draws(self) -> bool:
        """Whether the previous version's row lists and exceptions still say where its rows belong."""
        is_whole = self.previous is not None and self.previous.state is not None
        return is_whole and self.same_parts and not (self.leak and self.is_unchanged(SPLIT))

    @property
    def stream_grows(self) -> bool:
        """Whether a stream's later commits update the fitted state.

        `freeze` stops that only if there was one before.
        """
        return not self.steps and (self.spec.update != "freeze" or not self.reused.features)

    @property
    def segments(self) -> list[SegmentPlan]:
        return [segment for group in self.groups for segment in group.new]

    @property
    def units(self) -> list[Unit]:
        return [unit for segment in self.segments for unit in segment.units]

    @property
    def splits(self) -> tuple[str, ...]:
        named = self.spec.split.names if self.spec.split else ()
        made = (split for step in self.steps for split in step.splits)
        return tuple(dict.fromkeys([*named, *(file.split for file in self.snapshot.files), *made]))

    @property
    def is_small(self) -> bool:
        stored = self.previous.manifest.segments if self.previous else ()
        history = sum(ref.size_bytes for segment in stored for refs in segment.summaries.values() for ref in refs)
        if self.previous and (duplicates := self.previous.manifest.duplicates):
            history += duplicates.size_bytes
        most_rows = min(encoder.needs.unit_rows or _SMALL_ROWS for encoder in self.binding.encoders)
        rows, size_bytes = sum(unit.rows for unit in self.units), sum(unit.size_bytes for unit in self.units)
        small = size_bytes <= SMALL_BYTES and rows <= min(most_rows, _SMALL_ROWS)
        small = small and (self.binding.joins is None or self.binding.joins.is_small(SMALL_BYTES, _SMALL_ROWS))
        return small and len(self.units) <= len(self.segments) and history <= _SMALL_HISTORY_BYTES and not self.steps


def make_plan(
    loaded: LoadedSpec,
    executor: Executor,
    progress: Progress,
    *,
    limit: int | None = None,
    stream: bool = False,
    leak: str | None = None,
) -> Comparison:
    """Return a `Plan`, or only the comparison if the newest version is up to date.

    With `leak`, which gives the reason, every feature is fitted afresh.
    """
    problems = loaded.problems()
    with ongoing(progress, "plan: listing the source and comparing it with the last version"):
        found = replace(compare(loaded, problems, executor, progress, limit, stream), leak=leak)
    reason, scanned = found.rebuild_reason or leak, dict[str, TimeRanges]()

    def planned(current: Comparison) -> Plan:
        with ongoing(progress, "plan: checking the columns and dividing the work"):
            while not isinstance(current := _plan(current, problems, executor, progress, scanned), Plan):
                pass
        return current

    is_current = reason is None and found.newest is not None and found.newest.complete
    is_current = is_current and found.newest is not None and found.newest.sources.keys() == found.weights.keys()
    if is_current and not problems and not any(group.reason for group in found.groups):
        return found
    if reason is None and found.previous:
        plan = planned(found)
        if is_current and not plan.segments and not any(group.reason and group.stored for group in plan.groups):
            return found  # the new files have no rows, or only such as are too old
        reason = _refit_reason(plan) or stores_other_types(plan.binding, plan.parse_options, found.previous)
        if reason is None:
            return plan
    return planned(_all_rebuilt(found, reason or "the last version is a sample"))


def _refit_reason(plan: Plan) -> str | None:
    if plan.previous and plan.identity.columns != plan.previous.manifest.identity.columns:
        return "rows are told apart in another way now"
    if plan.leak and plan.reused.refitted:
        return plan.leak
    if plan.binding.joins and plan.binding.joins.earlier is None:
        return "the columns that are joined have other types now"
    return next((f"feature `{name}` is fitted afresh" for name in plan.reused.refitted), None)


def _all_rebuilt(found: Comparison, reason: str) -> Comparison:
    """Mark every file for a rebuild, in one group for each source.

    Files that a stratified split of format 1 has divided keep their groups.
    """
    apart = [group for group in found.groups if group.strata and found.is_unchanged(SPLIT) and found.limit is None]
    others = {(file.split, file.key) for group in apart for file in group.files}
    others |= {(old.file.split, old.file.key) for old in found.expired}
    groups, rest = list(apart), [group for group in found.groups if group not in apart]
    for source in dict.fromkeys([*found.source_names, *(group.source for group in rest)]):
        files = [file for file in found.files_of(source) if (file.split, file.key) not in others]
        numbers = tuple(number for group in rest if group.source == source for number in group.numbers)
        groups += [FileGroup(files, numbers=numbers)] if files or numbers else []
    return replace(found, groups=[replace(group, reason=reason, again=False) for group in groups])


def with_line_limit(found: Comparison, groups: list[FileGroup], executor: Executor) -> list[FileGroup]:
    largest = max((file.size_bytes for group in groups if group.reason for file in group.files), default=0)
    formats = [found.snapshot.format.format_of(group.source) for group in groups if group.files]
    is_text = any(isinstance(own, TextFormat) for own in formats)
    # Asking another cluster for its budget starts it, which a faulty spec on small files should not wait for.
    if not is_text or not (executor.is_local or largest > _SHORT_FILE_BYTES):
        return groups
    longest = longest_line_bytes(executor.budget.task_bytes)
    return [
        replace(group, files=[replace(file, longest_line_bytes=longest) for file in group.files]) for group in groups
    ]


def _plan(
    found: Comparison, problems: Problems, executor: Executor, progress: Progress, scanned: dict[str, TimeRanges]
) -> Comparison:
    """A `Plan`, or the comparison with further groups to read, where the new rows have moved a boundary in time."""
    spec, source = found.spec, found.snapshot.format
    size_bytes = sum(file.size_bytes for group in found.groups if group.reason for file in group.files)
    executor = executor.for_work(small=size_bytes + found.tables.size_bytes <= SMALL_BYTES)
    found = replace(found, groups=with_line_limit(found, found.groups, executor))
    files = [file for group in found.groups if group.reason for file in group.files]
    probing = found.probing(executor, progress)
    probes = source.probe_all(files, probing) if found.steps else probe_files(source, files, probing)
    columns = SourceSchema(files, [probe.schema for probe in probes], known_after(probing.known, probes))
    if files and not columns.names and not any(file.size_bytes for file in files):
        raise no_rows_error(files)
    if found.steps and spec.dedup:
        problems.add(("dedup",), "this format generates its rows, so they cannot be deduplicated.")
    if found.steps and (spec.retain or (spec.split and spec.split.moves_forward)):
        key = "retain" if spec.retain else "split"
        problems.add((key,), "this format generates its rows, so they have no times to go by.")
    step_inputs = columns.select(columns.names if found.steps else ())
    for step in found.steps:
        if spec.split and step.splits:
            problems.add(("split",), f"`source` fills {listed(step.splits)} already. Remove `split`.")
        columns = SourceSchema(found.snapshot.files[:1], [step.schema(columns.select(columns.names))])
    # Files that are too old for `retain` are in no group, and what they could see of the tables no longer matters.
    record = stored_record(found.previous, found.fingerprints)
    benchmark_files = found.benchmarks.probed(probing, problems)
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
        record and record.of_files({(file.split, file.name) for group in found.groups for file in group.files}),
    )
    sources = probed_sources(probes)
    check_columns(found, binding, sources, problems)
    if not any(probe.parts for probe in probes) and all(group.reason for group in found.groups) and not found.expired:
        raise no_rows_error(found.snapshot.files)
    unruled = listed_sources(found, binding, columns, files, probes, probing)
    states = source_states(found, binding, sources)
    identities, notes = choose_identities(found, unruled)
    for name in (name for name in sources if not found.reads_all(name)):
        is_other = found.previous and identities[name].columns != found.previous.identity_of(name).columns
        if reason := "rows are told apart in another way now" if is_other else retyped(sources[name], states[name]):
            groups = [
                replace(g, reason=g.reason or reason, again=False) if g.source == name else g for g in found.groups
            ]
            return replace(found, groups=groups)
    probes = pruned_source(found, binding, identities, files, probes)
    by_key = {file.key: probe for file, probe in zip(files, probes, strict=True)}
    cutter = SegmentCutter(found, by_key, binding.encoders, identity_schemas(unruled, identities))
    timed = follow_time(found, binding, cutter, probing, common_identity(identities).kind == "position", scanned)
    if not timed.is_final:
        return timed.found
    found = replace(timed.found, leak=found.leak or leak_reason(found, binding, sources, identities, timed.cutoffs))
    rejoined = joins_changed(found, binding)
    reused = reused_fit(
        spec, found.fingerprints, binding, found.previous, found.corrections, found.leak, joins_changed=rejoined
    )
    stored_options = found.previous.state.habits if found.previous and found.previous.state else {}
    return Plan(
        **vars(found),
        binding=binding,
        benchmark_files=benchmark_files,
        reused=reused,
        step_inputs=step_inputs,
        parse_options={} if spec.sources else merged_parse_options(binding.schema.names, probes, stored_options),
        source_states=states,
        identities=identities,
        timeline=timed.timeline,
        cutoffs=timed.cutoffs,
        guesses_cutoffs=timed.is_guess,
        newest_row=timed.newest_row,
        notes=[*_notes(found, binding, columns, files, probes), *notes, *timed.notes],
    )


def _notes(
    found: Comparison, binding: Binding, columns: SourceSchema, files: list[SourceFile], probes: list[Probe]
) -> Iterator[str]:
    yield from binding.notes
    yield from dict.fromkeys(notes_on(binding.schema.names, probes))
    yield from source_notes(binding, probed_sources(probes))
    if (
        files
        and not found.spec.sources
        and (absent := [name for name in binding.schema.names if name not in columns.found])
    ):
        yield f"No file that was read has {listed(absent)}, which is missing in all their rows."
    if empty := [str(file) for file, probe in zip(files, probes, strict=True) if not probe.parts]:
        yield f"These files have no rows: {listed(empty, 3)}."
    yield from pruning_notes(probes)
    if found.corrections:
        yield f"All rows are built again, since {found.correction_reason}."
