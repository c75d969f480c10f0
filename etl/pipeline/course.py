"""The course of a build: the rounds in which it makes its segments, and what each version takes from the one before."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from etl.accounting import RowAudit
from etl.errors import InputError
from etl.features.state import FittedState
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext, SplitBoundaries
from etl.pipeline.derive import SetUp
from etl.pipeline.finish.schema import ShardSchema
from etl.pipeline.fit.fit import ReusedFit, learns
from etl.pipeline.plan.diff import Group, PreviousVersion
from etl.pipeline.plan.fingerprint import RULES, feature_part
from etl.pipeline.plan.inputs import content_checksums, inputs_data, with_sidecars
from etl.pipeline.plan.plan import Plan, Work
from etl.pipeline.plan.sampler import InputSampler
from etl.pipeline.prepare.read import request_of
from etl.pipeline.prepare.split_boundaries import find_boundaries
from etl.pipeline.segment import NewSegment
from etl.progress import Progress
from etl.sources.units import Unit
from etl.storage.manifest import Accounts, Manifest, Segment
from etl.storage.records import get_record, put
from etl.storage.store import Store


class Course:
    def __init__(self, plan: Plan, build: str, limit: int | None, stream: bool) -> None:
        self._plan, self._limit, self._stream = plan, limit, stream
        self.build, self.version = build, plan.newest.version + 1 if plan.newest else 1
        self.first_version = self.version if stream else None
        self.reused, self._cutoffs = plan.reused, plan.cutoffs
        self.standing = [own for step in plan.steps if not step.group.reason for own in step.group.segments]
        self.kept = len(self.standing)
        self._before = plan.previous.manifest if plan.previous and self.standing else None
        self._rounds: list[list[Work]] = []
        self._done = self._skipped = 0
        self.checksums: dict[str, str] = {}
        """Of the source files that are read. A sample and a stream take none, since they must begin quickly."""
        if stream and (died := plan.newest) and not died.complete and died.limit == limit:
            self._take_up(died)

    @property
    def rounds(self) -> int:
        return len(self._rounds)

    @property
    def is_last(self) -> bool:
        return self._done >= len(self._rounds) - 1

    @property
    def units(self) -> int:
        return sum(len(work.units) for works in self._rounds for work in works)

    @property
    def with_nulls(self) -> set[str]:
        """A column that had nulls in any segment keeps the layout that can show them."""
        return {column.name for column in self._before.columns if column.layout == "object"} if self._before else set()

    @property
    def comparable(self) -> Manifest | None:
        """The last version, if its summaries mean the same today."""
        previous, recipe = self._plan.previous, self._plan.recipe
        if previous is None:
            return None
        before, now = (
            {part: own for part, own in each.items() if part == RULES or part.startswith(feature_part(""))}
            for each in (previous.manifest.recipe, recipe)
        )
        return previous.manifest if before == now else None

    def lay_out(self, context: BuildContext, set_up: SetUp | None) -> None:
        plan = self._plan
        works = [replace(plan.works[0], units=set_up.derived.rows.units)] if set_up else plan.works
        if not works or (self._limit is None and not self._stream):
            self._rounds = [works]
            return
        assert plan.binding is not None
        [whole], encoders = works, plan.binding.encoders
        spread = InputSampler(context.format, whole.units, request_of(context), encoders)
        if self._limit is not None:
            spread.limit(self._limit)
        fitted = bool(plan.spec.bucket) or any(map(learns, encoders))
        parts = spread.segments(fitted=fitted) if self._stream else [spread.whole()]
        self._rounds = [[replace(whole, units=units)] for units in parts]

    def next_round(self, context: BuildContext, executor: Executor, progress: Progress) -> list[NewSegment]:
        works, split = self._rounds[self._done], context.spec.split
        if split and split.time is not None and self._cutoffs is None:
            self._cutoffs = _surveyed(
                context, [unit for work in works for unit in work.units], executor, progress
            ).times
        segments = []
        for work in works:
            cuts = SplitBoundaries(times=self._cutoffs or ())
            if split and split.stratify is not None:
                known = work.strata and get_record(context.store, work.strata, SplitBoundaries)
                cuts = known or _surveyed(context, work.units, executor, progress)
            if self._limit is None and not self._stream:
                self.checksums |= content_checksums(executor, progress, list(with_sidecars(work.files)))
            inputs = put(
                context.pending, "inputs/files", ".json", inputs_data(work.files, self.checksums), durable=False
            )
            segments.append(
                NewSegment(
                    replace(context, inputs=inputs, rows=_most_rows(context, work.units), boundaries=cuts), work.units
                )
            )
        return segments

    def check_layout(self, layout: ShardSchema) -> None:
        if self._before and not self._before.shard_schema.equals(layout.schema):
            raise InputError(
                f"The new rows would be stored as {layout.schema.types}, and those of version {self._before.version} "
                f"are {self._before.shard_schema.types}. Mend the new files, or build with `update: refit`."
            )

    def segments_with(self, context: BuildContext, new: list[NewSegment]) -> list[Segment]:
        """A segment that was rebuilt keeps its place."""
        built = iter(own.segment for own in new)
        if self._stream:
            return [*self.standing, *built]
        return [
            segment
            for step in self._plan.steps
            for segment in ([next(built) for _ in step.works] if step.group.reason else _kept(context, step.group))
        ]

    def accounts_with(self, audit: RowAudit) -> Accounts:
        """Of all that the build has read, in this attempt or, as a stream, before it died."""
        return Accounts.total([audit.accounts, *(own.accounts for own in self.standing[: self._skipped])])

    def details(self) -> dict[str, Any]:
        """Keys of the next manifest."""
        assert self._plan.binding is not None
        inherited = self._plan.reused
        learned = any(learns(own) and own.name in inherited.features for own in self._plan.binding.encoders)
        return {
            "build": self.build,
            "version": self.version,
            "complete": self.is_last,
            "first_version": self.first_version,
            "limit": self._limit,
            "cutoffs": self._cutoffs,
            "inherits_fit": learned or inherited.buckets is not None,
        }

    def advance(self, manifest: Manifest, state: FittedState) -> None:
        """The later segments of a stream change nothing in the fit."""
        self.version, self._done, self._before = manifest.version + 1, len(manifest.segments), manifest
        self.standing, self._cutoffs = list(manifest.segments), manifest.cutoffs
        self.reused = ReusedFit(state.features, buckets=manifest.buckets)

    def _take_up(self, died: Manifest) -> None:
        """A stream that died goes on where it was, under its own name, if its input is the same."""
        plan = self._plan
        previous = PreviousVersion(Store(plan.spec.output, plan.spec.storage_options), died)
        # Clips are not listed with the source, so a stream of them starts again.
        stands = not any(group.reason for group in previous.groups(plan.files, lambda linked: not linked, lambda _: {}))
        if died.fingerprint == plan.fingerprint and stands and previous.state:
            self.build, self.first_version, self._skipped = died.build, died.first_version, len(died.segments)
            self.advance(died, previous.state)


def _kept(context: BuildContext, group: Group) -> Sequence[Segment]:
    """Segments that stand, with their files' present ctimes, so that the next build need not compare the content."""
    if group.checksums is None:
        return group.segments
    inputs = put(context.pending, "inputs/files", ".json", inputs_data(group.files, group.checksums), durable=False)
    return [segment.model_copy(update={"inputs": inputs}) for segment in group.segments]


def _most_rows(context: BuildContext, units: list[Unit]) -> int:
    known = all(unit.rows for unit in units) and not any(own.needs.splits_records for own in context.encoders)
    return sum(unit.rows for unit in units) if known else 0


def _surveyed(context: BuildContext, units: list[Unit], executor: Executor, progress: Progress) -> SplitBoundaries:
    name = f"survey-{checkpoints.units_digest(units)}"
    known = checkpoints.load(context, name, SplitBoundaries) if context.resumed else None
    return known or checkpoints.save(
        context, name, SplitBoundaries, find_boundaries(context, units, executor, progress)
    )
