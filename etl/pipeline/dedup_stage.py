"""The dedup stage: find the duplicates among all rows of the new version, and the kept segments that this changes."""

from dataclasses import replace

from etl.joins.options import SOURCE
from etl.pipeline.dedup.record import DedupRecord, FileKey
from etl.pipeline.dedup.run import Deduplication
from etl.pipeline.dedup.verdicts import DuplicateRows
from etl.pipeline.plan.commits import Base, Commit, segments_read
from etl.pipeline.stages import Build
from etl.rows.rules import Rules
from etl.sources.listing import SourceFile
from etl.sources.units import check_file_count
from etl.storage.records import get_record, put_record


def deduplicate(build: Build, base: Base, commits: list[Commit]) -> tuple[Build, dict[int, str]]:
    """Return a build whose tasks drop the duplicates, and the stale segments.

    Each stale segment is given by its index in `base.kept`, with the reason.
    """
    plan, context, spec = build.plan, build.context, build.plan.spec
    check_file_count(len(plan.snapshot.files), "`dedup`")
    earlier = _earlier_record(build, base)
    pieces = earlier.pieces() if earlier else {}
    segments = segments_read(plan, commits)
    unsigned = [new for new in segments if not (new.again and all(_key(file) in pieces for file in new.files))]
    pieces |= {_key(file): [] for new in unsigned for file in new.files}

    derive = {name: text for name, text in spec.derive.items() if name not in plan.binding.joined}
    early = Rules.model_construct(map=spec.map, function=spec.function, derive=derive)
    work = Deduplication(context, plan.binding.dedup, build.executor, build.progress)
    pieces |= work.sign(plan.snapshot.files, [unit for new in unsigned for unit in new.units if not unit.share], early)
    kept = [group for group in plan.groups if not group.reason]
    present = {_key(file) for holder in (*kept, *segments) for file in holder.files}  # type: ignore[attr-defined]
    record, stored = work.judge([file for file in plan.snapshot.files if _key(file) in present], pieces, earlier)

    before, now = earlier.digests() if earlier else {}, record.digests()
    changed = {key for key, digest in now.items() if before.get(key, digest) != digest}
    # A row's aggregates over the source leave out its duplicates, in whichever file.
    sees_all = bool(changed and plan.binding.joins and SOURCE in plan.binding.joins.tables)
    stale = {id(old) for g in kept if sees_all or not changed.isdisjoint(map(_key, g.files)) for old in g.stored}
    staged = put_record(context.staging, "dedup/verdicts", record.for_tasks(), durable=False)
    reasons = [rule.reason for rule in spec.dedup]
    rows = DuplicateRows(context.dataset_store, context.staging, staged, tuple(reasons), context.format)
    boundaries = context.boundaries.model_copy(update={"duplicates": stored.record.checksum})
    build = replace(build, context=replace(context, duplicates=rows, boundaries=boundaries), duplicates=stored)
    return build, {n: "other rows are duplicates now" for n, old in enumerate(base.kept) if id(old) in stale}


def _earlier_record(build: Build, base: Base) -> DedupRecord | None:
    """The last version's record. Even a full rebuild takes the files' order from it, so the same rows survive."""
    previous = build.plan.previous
    if base.parent and base.parent.duplicates:
        return get_record(build.plan.store, base.parent.duplicates.record, DedupRecord)
    stored = previous.manifest.duplicates if previous and build.plan.spec.update != "refit" else None
    if not (previous and stored and previous.has([stored.record])):
        return None
    record = get_record(previous.store, stored.record, DedupRecord)
    return record if previous.has_duplicates else record.model_copy(update={"spans": ()})


def _key(file: SourceFile) -> FileKey:
    return file.split, file.name
