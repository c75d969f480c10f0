"""The commits of a build. An ordinary build or a sample has one, and a stream has one for each segment."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

from etl.accounting import RowAudit, total_audit
from etl.features.state import FittedState
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.fit import ReusedFit, learns
from etl.pipeline.plan.diff import PreviousVersion
from etl.pipeline.plan.file_groups import SegmentPlan
from etl.pipeline.plan.plan import Plan
from etl.pipeline.plan.sampler import InputSampler
from etl.pipeline.prepare.read import request_of
from etl.steps.base import StepResult
from etl.storage.changes import Changes
from etl.storage.manifest import FORMAT, Accounts, Manifest, Segment
from etl.storage.records import FileRef


@dataclass(frozen=True)
class Commit:
    """The new segments of one version."""

    segments: list[SegmentPlan]
    is_last: bool
    takes_checksums: bool
    """Whether the source files are checksummed. A sample and a stream skip that, since they must begin quickly."""
    step_audit: RowAudit | None
    """After a step: what became of the source's records. The first commit has them all."""


@dataclass(frozen=True)
class Base:
    """What a commit builds on."""

    build: str
    version: int
    """The version that the commit makes."""
    first_version: int | None
    """The first version of a stream."""
    segments: list[Segment | None]
    """The segments that are kept, with None in the place of each that is rebuilt or added."""
    parent: Manifest | None
    """The version that the kept segments come from."""
    reused: ReusedFit
    exceptions: FileRef | None
    """The rows or groups that a random split has so far moved to another part than the one drawn."""
    audit: RowAudit = field(default_factory=lambda: total_audit([]))
    """The records that this run has committed so far, but for those that it only encoded again."""
    source_audits: Mapping[str, RowAudit] = field(default_factory=dict)
    resumed: Accounts = field(default_factory=Accounts)
    """The records that a stream had committed before it died."""
    changes: Changes = field(default_factory=Changes)
    """What a stream's earlier commits have changed."""

    @property
    def kept(self) -> list[Segment]:
        return [segment for segment in self.segments if segment]

    @property
    def commits_done(self) -> int:
        return self.version - (self.first_version or self.version)

    def filled(self, new: Sequence[Segment]) -> list[Segment]:
        """The version's segments: the new ones fill the empty places, and the rest of them follow."""
        waiting = iter(new)
        return [kept or next(waiting) for kept in self.segments] + list(waiting)

    def after(self, manifest: Manifest, state: FittedState, audit: RowAudit, *, grows: bool) -> "Base":
        """The base of a stream's next commit."""
        return replace(
            self,
            version=manifest.version + 1,
            segments=list(manifest.segments),
            parent=manifest,
            reused=ReusedFit(state.features, grows, manifest.buckets),
            exceptions=manifest.exceptions,
            audit=audit,
            changes=manifest.changes or Changes(),
        )

    def with_replaced(self, commit: Commit, new: Mapping[int, Sequence[SegmentPlan]]) -> tuple["Base", Commit]:
        """The base and the commit, with segments to build in the place of some kept ones, by index in `kept`."""
        waiting, numbers = iter(commit.segments), iter(range(len(self.kept)))
        layout: list[Segment | SegmentPlan] = []
        for kept in self.segments:
            layout += new.get(next(numbers), [kept]) if kept else [next(waiting)]
        segments = [entry if isinstance(entry, Segment) else None for entry in layout]
        plans = [entry for entry in layout if isinstance(entry, SegmentPlan)]
        base = replace(self, segments=segments, parent=self.parent if any(segments) else None)
        return base, replace(commit, segments=[*plans, *waiting])


def segments_read(plan: Plan, commits: Sequence[Commit]) -> Sequence[SegmentPlan]:
    """The plan's new segments, or a sample's, which only its commits have."""
    return plan.segments if plan.limit is None else [new for commit in commits for new in commit.segments]


def first_base(plan: Plan) -> Base:
    version, previous = plan.newest.version + 1 if plan.newest else 1, plan.previous.manifest if plan.previous else None
    segments = [kept for group in plan.groups for kept in ([None] * len(group.new) if group.reason else group.stored)]
    base = Base(
        build=uuid.uuid4().hex[:16],
        version=version,
        first_version=version if plan.stream else None,
        # A follower takes a version's last segment for the new one.
        segments=[kept for kept in segments if kept or not (plan.stream or plan.limit)],
        parent=previous if any(segments) else None,
        reused=plan.reused,
        changes=Changes(previous=previous.version if previous else None),
        exceptions=previous.exceptions if previous and plan.keeps_draws else None,
    )
    died = plan.newest
    if not (plan.stream and died and not died.complete):
        return base
    # A stream that died goes on under its own name. Clips are not listed with the source, so theirs starts again.
    published, expired = PreviousVersion(plan.store, died), {old.file.key for old in plan.expired}
    files = [file for file in plan.snapshot.files if file.key not in expired]
    same = (died.limit, died.fingerprint, died.format) == (plan.limit, plan.fingerprint, FORMAT)
    if not same or any(group.reason for group in published.compare(files, lambda _, linked: not linked, lambda _: {})):
        return base
    if published.state is None:
        return base
    base = replace(base, build=died.build, first_version=died.first_version)
    base = base.after(died, published.state, base.audit, grows=plan.stream_grows)
    count = base.commits_done + len({segment.source for segment in plan.segments}) - 1
    return replace(base, resumed=Accounts.total(segment.accounts for segment in died.segments[-count:]))


def plan_commits(plan: Plan, context: BuildContext, stepped: StepResult | None) -> list[Commit]:
    """Divide the plan's segments into commits. Call it after the steps, since they decide how many rows there are."""
    segments = [replace(plan.segments[0], units=stepped.rows.units)] if stepped else plan.segments
    audit = stepped.audit if stepped else None
    if not segments or (plan.limit is None and not plan.stream):
        return [Commit(segments, is_last=True, takes_checksums=True, step_audit=audit)]
    sampler_of = partial(InputSampler, context.format, request=request_of(context), encoders=context.encoders)
    if plan.limit is None:
        samplers = [sampler_of(whole.units) for whole in segments]
    else:
        # A sample has one segment for each source, and is drawn from all together.
        sample = sampler_of([unit for whole in segments for unit in whole.units])
        sample.limit(plan.limit)
        samplers = [sample.of(whole.source) for whole in segments]
    fitted = bool(plan.spec.bucket) or any(map(learns, context.encoders))
    by_source: dict[str, list[SegmentPlan]] = {}
    for whole, sampler in zip(segments, samplers, strict=True):
        cuts = sampler.segments(fitted=fitted) if plan.stream else filter(None, [sampler.whole()])
        by_source.setdefault(whole.source, []).extend(
            replace(whole, units=units, sketch=None if number else whole.sketch) for number, units in enumerate(cuts)
        )
    # The first commit has a segment of every source, so that buckets and scalers suit all. Then they take turns.
    first, *later = (list(filter(None, turn)) for turn in zip_longest(*by_source.values()))
    parts = [first, *([segment] for turn in later for segment in turn)]
    return [
        Commit(
            part,
            is_last=number == len(parts),
            takes_checksums=False,
            step_audit=total_audit([]) if audit and number > 1 else audit,
        )
        for number, part in enumerate(parts, 1)
    ]
