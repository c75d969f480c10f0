"""The course of a build: the rounds in which it makes its segments, and what each version takes from the one before."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from etl.errors import InputError
from etl.features.state import FittedState
from etl.pipeline import memos
from etl.pipeline.accounts import Books
from etl.pipeline.cluster import Cluster
from etl.pipeline.derive import SetUp
from etl.pipeline.fit import Heritage, learns
from etl.pipeline.inputs import content_checksums, inputs_data, with_companions
from etl.pipeline.intake import request_of
from etl.pipeline.job import Cuts, Job
from etl.pipeline.layout import Layout
from etl.pipeline.past import Group, Past
from etl.pipeline.plan import Plan, Work
from etl.pipeline.recipe import RULES, feature_part
from etl.pipeline.segment import NewSegment
from etl.pipeline.spread import Spread
from etl.pipeline.survey import survey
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
        self.heritage, self._cutoffs = plan.heritage, plan.cutoffs
        self.standing = [own for step in plan.steps if not step.group.reason for own in step.group.segments]
        self.kept = len(self.standing)
        self._before = plan.past.manifest if plan.past and self.standing else None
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
        past, recipe = self._plan.past, self._plan.recipe
        if past is None:
            return None
        before, now = (
            {part: own for part, own in each.items() if part == RULES or part.startswith(feature_part(""))}
            for each in (past.manifest.recipe, recipe)
        )
        return past.manifest if before == now else None

    def lay_out(self, job: Job, set_up: SetUp | None) -> None:
        plan = self._plan
        works = [replace(plan.works[0], units=set_up.derived.units)] if set_up else plan.works
        if not works or (self._limit is None and not self._stream):
            self._rounds = [works]
            return
        assert plan.binding is not None
        [whole], encoders = works, plan.binding.encoders
        spread = Spread(job.format, whole.units, request_of(job), encoders)
        if self._limit is not None:
            spread.limit(self._limit)
        fitted = bool(plan.spec.bucket) or any(map(learns, encoders))
        parts = spread.segments(fitted=fitted) if self._stream else [spread.whole()]
        self._rounds = [[replace(whole, units=units)] for units in parts]

    def next_round(self, job: Job, cluster: Cluster, progress: Progress) -> list[NewSegment]:
        works, split = self._rounds[self._done], job.spec.split
        if split and split.time is not None and self._cutoffs is None:
            self._cutoffs = _surveyed(job, [unit for work in works for unit in work.units], cluster, progress).times
        segments = []
        for work in works:
            cuts = Cuts(times=self._cutoffs or ())
            if split and split.stratify is not None:
                known = work.strata and get_record(job.store, work.strata, Cuts)
                cuts = known or _surveyed(job, work.units, cluster, progress)
            if self._limit is None and not self._stream:
                self.checksums |= content_checksums(cluster, progress, list(with_companions(work.files)))
            inputs = put(job.pending, "inputs/files", ".json", inputs_data(work.files, self.checksums), durable=False)
            segments.append(
                NewSegment(replace(job, inputs=inputs, rows=_most_rows(job, work.units), cuts=cuts), work.units)
            )
        return segments

    def check_layout(self, layout: Layout) -> None:
        if self._before and not self._before.shard_schema.equals(layout.schema):
            raise InputError(
                f"The new rows would be stored as {layout.schema.types}, and those of version {self._before.version} "
                f"are {self._before.shard_schema.types}. Mend the new files, or build with `update: refit`."
            )

    def segments_with(self, job: Job, new: list[NewSegment]) -> list[Segment]:
        """A segment that was rebuilt keeps its place."""
        built = iter(own.segment for own in new)
        if self._stream:
            return [*self.standing, *built]
        return [
            segment
            for step in self._plan.steps
            for segment in ([next(built) for _ in step.works] if step.group.reason else _kept(job, step.group))
        ]

    def accounts_with(self, books: Books) -> Accounts:
        """Of all that the build has read, in this attempt or, as a stream, before it died."""
        return Accounts.total([books.accounts, *(own.accounts for own in self.standing[: self._skipped])])

    def details(self) -> dict[str, Any]:
        """Keys of the next manifest."""
        assert self._plan.binding is not None
        inherited = self._plan.heritage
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
        self.heritage = Heritage(state.features, buckets=manifest.buckets)

    def _take_up(self, died: Manifest) -> None:
        """A stream that died goes on where it was, under its own name, if its input is the same."""
        plan = self._plan
        past = Past(Store(plan.spec.output, plan.spec.storage_options), died)
        # Clips are not listed with the source, so a stream of them starts again.
        stands = not any(group.reason for group in past.groups(plan.files, lambda linked: not linked, lambda _: {}))
        if died.fingerprint == plan.fingerprint and stands and past.state:
            self.build, self.first_version, self._skipped = died.build, died.first_version, len(died.segments)
            self.advance(died, past.state)


def _kept(job: Job, group: Group) -> Sequence[Segment]:
    """Segments that stand, with their files' present ctimes, so that the next build need not compare the content."""
    if group.checksums is None:
        return group.segments
    inputs = put(job.pending, "inputs/files", ".json", inputs_data(group.files, group.checksums), durable=False)
    return [segment.model_copy(update={"inputs": inputs}) for segment in group.segments]


def _most_rows(job: Job, units: list[Unit]) -> int:
    known = all(unit.rows for unit in units) and not any(own.needs.splits_records for own in job.encoders)
    return sum(unit.rows for unit in units) if known else 0


def _surveyed(job: Job, units: list[Unit], cluster: Cluster, progress: Progress) -> Cuts:
    name = f"survey-{memos.units_digest(units)}"
    known = memos.recall(job, name, Cuts) if job.resumed else None
    return known or memos.note(job, name, Cuts, survey(job, units, cluster, progress))
