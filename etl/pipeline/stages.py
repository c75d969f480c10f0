"""The prepare and fit stages of one commit. They hand one another references to staged files, never rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from etl.accounting import by_source, total_audit
from etl.features.numbers.quantiles import Sketch
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.together import run_together
from etl.pipeline.context import BuildContext, SplitBoundaries
from etl.pipeline.fit import checks
from etl.pipeline.fit.fit import Fit, fit, learns
from etl.pipeline.fit.statistics import SegmentStats, segment_stats
from etl.pipeline.joins.results import check_matches
from etl.pipeline.plan.commits import Base, Commit
from etl.pipeline.plan.file_groups import SegmentPlan
from etl.pipeline.plan.fingerprint import JOINS, RULES, feature_part
from etl.pipeline.plan.inputs import Checksums, content_checksums, inputs_data
from etl.pipeline.plan.plan import Plan
from etl.pipeline.prepare.departed import LeakError, find_departed
from etl.pipeline.prepare.linked_files import lists_unchanged
from etl.pipeline.prepare.prepare import prepare
from etl.pipeline.prepare.row_lists import lists_of
from etl.pipeline.prepare.stratify import balance, list_rows
from etl.pipeline.source_checks import check_each_source
from etl.pipeline.tolerance import check_rejected, check_training_rows
from etl.progress import Progress
from etl.shuffle.runs import Run
from etl.sources.source_file import with_sidecars
from etl.storage.dropped import Duplicates
from etl.storage.manifest import Accounts, Manifest
from etl.storage.records import FileRef, get_record, put


@dataclass(frozen=True)
class Build:
    """What is the same for every stage of a build."""

    plan: Plan
    context: BuildContext
    executor: Executor
    progress: Progress
    duplicates: Duplicates | None = None
    sketches: Mapping[str, Sketch] = field(default_factory=dict)
    """By the key of a new segment's first file: the times of the rows that curation and the joins leave."""


@dataclass(frozen=True)
class PreparedSegment:
    plan: SegmentPlan
    context: BuildContext
    """The build's context, with this segment's list of files and split boundaries."""
    name: str
    """A digest of the units and boundaries, which names the segment's checkpoints."""
    checksums: Checksums
    stats: SegmentStats
    row_lists: tuple[FileRef, ...]
    runs: list[Run] | None
    """None if they must be loaded again from the units' checkpoints."""
    resumed_units: int


@dataclass(frozen=True)
class _Counted:
    stats: SegmentStats
    row_lists: tuple[FileRef, ...]


def prepare_segments(build: Build, base: Base, commit: Commit) -> tuple[Base, list[PreparedSegment]]:
    """Prepare the commit's segments. Also returns the base, with any new exceptions to the random split."""
    plan, split = build.plan, build.plan.spec.split
    earlier = plan.previous.manifest if plan.previous and plan.keeps_draws else None
    known = [*lists_of(earlier.segments), *([earlier.departed] if earlier.departed else [])] if earlier else []
    known = [ref for ref in known if plan.previous and plan.previous.has([ref])]

    def balanced(lists: list[FileRef]) -> Base:
        context = _with_exceptions(build.context, base)
        return replace(base, exceptions=balance(context, lists, lists_of(base.kept), known, build.executor))

    if split and split.stratify is not None:
        segments = [(_segment_context(build, base, new), new) for new in commit.segments if not new.strata]
        units = [(context, unit) for context, segment in segments for unit in segment.units]
        base = balanced(list_rows(units, build.executor, build.progress)) if units else base
    prepared = prepare_each(build, base, commit, commit.segments)
    # A split rarely ends up without a group, so this is checked afterwards and not in a scan beforehand.
    if split and split.groups and split.stratify is None and plan.lists_rows and prepared:
        before, base = base, balanced([ref for segment in prepared for ref in segment.row_lists])
        prepared = (
            prepared if base.exceptions == before.exceptions else prepare_each(build, base, commit, commit.segments)
        )
    return base, prepared


def prepare_each(build: Build, base: Base, commit: Commit, segments: Sequence[SegmentPlan]) -> list[PreparedSegment]:
    calls = [partial(_prepare_segment, build, base, commit, segment) for segment in segments]
    return run_together(build.executor, calls, [len(segment.units) for segment in segments])


def _with_exceptions(context: BuildContext, base: Base) -> BuildContext:
    return replace(context, boundaries=context.boundaries.model_copy(update={"exceptions": base.exceptions}))


def _segment_context(build: Build, base: Base, segment: SegmentPlan) -> BuildContext:
    context = _with_exceptions(build.context, base)
    strata = get_record(context.store, segment.strata, SplitBoundaries).strata if segment.strata else {}
    boundaries = context.boundaries.model_copy(update={"strata": strata})
    identity, split = build.plan.identities[segment.source], context.spec.split
    return replace(
        context,
        source=segment.source,
        boundaries=boundaries,
        identity=identity,
        identity_schema=segment.identity_schema,
        # One of several sources may have no rows to follow.
        lists_rows=context.lists_rows and (identity.kind != "unused" or bool(split and split.groups)),
    )


def _prepare_segment(
    build: Build, base: Base, commit: Commit, segment: SegmentPlan, executor: Executor
) -> PreparedSegment:
    context, progress, units = _segment_context(build, base, segment), build.progress, segment.units
    read = list(with_sidecars(segment.read_files)) if commit.takes_checksums else []
    checksums = content_checksums(executor, progress, read)
    inputs = put(context.pending, "inputs/files", ".json", inputs_data(segment.files, checksums), durable=False)
    counted = all(unit.rows for unit in units) and not any(encoder.needs.splits_records for encoder in context.encoders)
    context = replace(context, inputs=inputs, rows=sum(unit.rows for unit in units) * counted)
    name = checkpoints.digest(checkpoints.units_digest(units), context.boundaries.model_dump())
    known = checkpoints.load(context, f"stats-{name}", _Counted) if context.resumed else None
    if known and lists_unchanged(
        context.spec, segment.source, context.dataset_store, known.stats.linked, segment.files
    ):
        return PreparedSegment(segment, context, name, checksums, known.stats, known.row_lists, None, len(units))
    prepared = prepare(context, units, executor, progress)
    stats = segment_stats(context, prepared, executor, progress)
    checkpoints.save(context, f"stats-{name}", _Counted, _Counted(stats, prepared.row_lists))
    # Holding the runs of many segments would make the driver's memory grow with the source.
    runs = prepared.runs if len(commit.segments) == 1 or len(units) == 1 else None
    return PreparedSegment(segment, context, name, checksums, stats, prepared.row_lists, runs, prepared.reused)


def fit_segments(build: Build, base: Base, commit: Commit, prepared: list[PreparedSegment]) -> Fit:
    """Fit on the training rows. Unless that shows kept segments to be stale, run every check that needs no shards."""
    context, executor, progress = build.context, build.executor, build.progress
    stats = [segment.stats for segment in prepared]
    rows = total_audit([segment.audit for segment in stats])
    if commit.is_last:
        check_matches(context.joined, Accounts.total([rows.accounts, *(kept.accounts for kept in base.kept)]))
    check_training_rows(
        context.store, base.kept, sum(segment.training_rows for segment in stats), rows, build.plan.newest_row
    )
    new = [segment.stats for segment in prepared if not segment.plan.again]
    rows = total_audit([segment.audit for segment in new])
    records = total_audit([base.audit, commit.step_audit.followed_by(rows) if commit.step_audit else rows])
    check_rejected(context.spec.max_rejected, records)
    own = ((segment.plan.source, segment.stats.audit) for segment in prepared if not segment.plan.again)
    check_each_source(context.spec, by_source([*base.source_audits.items(), *own]), is_last=commit.is_last)
    fitted = fit(context, stats, base.reused, base.kept, base.version, executor, progress)
    if fitted.stale:
        return fitted
    # Under a split by time the new rows are held out, and those that become training rows are read again.
    trained = new if any(segment.training_rows for segment in new) else stats
    failures = checks.check_data(context, trained, fitted.vocabularies, _comparable(build.plan), executor, progress)
    if commit.is_last:
        failures += checks.check_counts(context.spec.checks, Accounts.total([records.accounts, base.resumed]), None)
    checks.refuse(failures)
    return fitted


def departed_rows(build: Build, base: Base, commit: Commit, prepared: list[PreparedSegment]) -> FileRef | None:
    """The list of the rows that have left the source. Raises LeakError if the fit has seen one that is held out."""
    plan, previous = build.plan, build.plan.previous
    if not (previous and commit.is_last and plan.keeps_draws):
        return None
    has_fit = any(learns(encoder) and encoder.name in plan.reused.features for encoder in build.context.encoders)
    if has_fit and previous.splits_by_position and _lost_rows(plan, prepared):
        raise LeakError("a file has lost rows, and the splits of release 0.2.0 follow a row's place in its file")
    if not plan.lists_rows:
        return None
    current = [*lists_of(base.kept), *(ref for segment in prepared for ref in segment.row_lists)]
    earlier, unchanged = [*lists_of(previous.manifest.segments), previous.manifest.departed], set(current)
    gone = [ref for ref in earlier if ref and ref not in unchanged and previous.has([ref])]
    # Rows that are equal to others cannot be followed.
    follows = plan.may_move_rows and plan.identity.kind not in ("numbered", "position") and not plan.leak
    found = find_departed(build.context, gone, current, build.executor, refitted=not follows)
    if found.leaked and has_fit:
        unit = "groups" if plan.spec.split and plan.spec.split.groups else "rows"
        raise LeakError(f"{unit} that were trained on are held out now ({found.leaked:,})")
    return found.file


def _lost_rows(plan: Plan, prepared: list[PreparedSegment]) -> bool:
    """Whether the same files have fewer records than a stored segment read."""
    read = {id(segment.plan): segment.stats.audit.accounts.read for segment in prepared}
    return any(
        sum(read[id(new)] for new in group.new) < sum(stored.accounts.read for stored in group.stored)
        for group in plan.groups
        if group.new and not group.lost_files and all(id(new) in read for new in group.new)
    )


def _comparable(plan: Plan) -> Manifest | None:
    """The previous version, if the rules and features that made its summaries are unchanged."""
    if plan.previous is None:
        return None
    parts = {*plan.fingerprints, *plan.previous.manifest.recipe}
    encoding = [part for part in parts if part in (RULES, JOINS) or part.startswith(feature_part(""))]
    return plan.previous.manifest if all(map(plan.is_unchanged, encoding)) else None
