"""The commits of a build. An ordinary build or a sample has one, and a stream has one for each segment."""

import uuid
from dataclasses import dataclass, field, replace

from etl.accounting import RowAudit, total_audit
from etl.features.state import FittedState
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.fit import ReusedFit, learns
from etl.pipeline.plan.diff import PreviousVersion, SegmentPlan
from etl.pipeline.plan.fingerprint import SPLIT
from etl.pipeline.plan.plan import Plan
from etl.pipeline.plan.sampler import InputSampler
from etl.pipeline.prepare.read import request_of
from etl.steps.base import StepResult
from etl.storage.manifest import Accounts, Manifest, Segment


@dataclass(frozen=True)
class Commit:
    """The new segments of one version."""

    segments: list[SegmentPlan]
    is_last: bool
    takes_checksums: bool
    """Of the source files. A sample and a stream take none, since they must begin quickly."""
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
    cutoffs: tuple[float, ...] | None
    """The cut-offs of a split by time, once a build has found them."""
    audit: RowAudit = field(default_factory=lambda: total_audit([]))
    """The records that this run has committed so far."""
    commits_done: int = 0
    resumed: Accounts = field(default_factory=Accounts)
    """The records that a stream had committed before it died."""

    @property
    def kept(self) -> list[Segment]:
        return [segment for segment in self.segments if segment]

    def after(self, manifest: Manifest, state: FittedState, audit: RowAudit) -> "Base":
        """The base of a stream's next commit, which changes nothing in the fit."""
        return replace(
            self,
            version=manifest.version + 1,
            segments=list(manifest.segments),
            parent=manifest,
            reused=ReusedFit(state.features, buckets=manifest.buckets),
            cutoffs=manifest.cutoffs,
            audit=audit,
            commits_done=len(manifest.segments),
        )


def first_base(plan: Plan) -> Base:
    version, previous = plan.newest.version + 1 if plan.newest else 1, plan.previous.manifest if plan.previous else None
    segments = [kept for group in plan.groups for kept in ([None] * len(group.new) if group.reason else group.stored)]
    base = Base(
        build=uuid.uuid4().hex[:16],
        version=version,
        first_version=version if plan.stream else None,
        segments=segments,
        parent=previous if any(segments) else None,
        reused=plan.reused,
        cutoffs=previous.cutoffs if previous and plan.is_unchanged(SPLIT) else None,
    )
    died = plan.newest
    if not (
        plan.stream and died and not died.complete and (died.limit, died.fingerprint) == (plan.limit, plan.fingerprint)
    ):
        return base
    # A stream that died goes on under its own name. Clips are not listed with the source, so theirs starts again.
    published = PreviousVersion(plan.store, died)
    groups = published.compare(plan.snapshot.files, lambda linked: not linked, lambda _: {})
    if any(group.reason for group in groups) or published.state is None:
        return base
    base = replace(base, build=died.build, first_version=died.first_version, resumed=died.accounts)
    return base.after(died, published.state, base.audit)


def plan_commits(plan: Plan, context: BuildContext, stepped: StepResult | None) -> list[Commit]:
    """This follows the steps, since only they know their rows."""
    segments = [replace(plan.segments[0], units=stepped.rows.units)] if stepped else plan.segments
    audit = stepped.audit if stepped else None
    if not segments or (plan.limit is None and not plan.stream):
        return [Commit(segments, is_last=True, takes_checksums=True, step_audit=audit)]
    [whole] = segments
    sampler = InputSampler(context.format, whole.units, request_of(context), context.encoders)
    if plan.limit is not None:
        sampler.limit(plan.limit)
    fitted = bool(plan.spec.bucket) or any(map(learns, context.encoders))
    parts = sampler.segments(fitted=fitted) if plan.stream else [sampler.whole()]
    return [
        Commit(
            [replace(whole, units=units)],
            is_last=number == len(parts),
            takes_checksums=False,
            step_audit=total_audit([]) if audit and number > 1 else audit,
        )
        for number, units in enumerate(parts, 1)
    ]
