"""What `etl plan`, `etl compact`, `etl clean` and `etl schedule` say, as plain text."""

import shlex
from typing import TYPE_CHECKING

from etl.options import format_size
from etl.report.figures import counted
from etl.report.terminal.joins import planned_joins
from etl.report.terminal.text import changes_text, first_few, paragraphs
from etl.storage.changes import Changes

if TYPE_CHECKING:
    from etl.pipeline.result import CleanResult, CompactResult, PlanResult, ScheduleResult


def plan_text(result: "PlanResult") -> str:
    reading = f"{counted(result.files_to_read, 'file')} ({format_size(result.bytes_to_read)})"
    head = f"A build would make version {result.version} of {result.uri}, reading {reading}."
    if result.up_to_date:
        head = f"Version {result.version} of {result.uri} is up to date. A build would write nothing."
    kept = [segment for segment in result.segments if segment.action == "keep"]
    lines = []
    for segment in (segment for segment in result.segments if segment.action != "keep"):
        size = f"{counted(segment.files, 'file')}, {format_size(segment.size_bytes)}"
        size += "" if segment.records is None else f", {counted(segment.records, 'record')}"
        names = f" ({first_few(segment.first_files, segment.files)})" if segment.action == "add" else ""
        size += f", of `{segment.source}`" if segment.source else ""
        lines.append(f"{segment.action}{_numbered(segment.segments)}: {size}, since {segment.reason}{names}")
    if kept:
        files = counted(sum(segment.files for segment in kept), "file")
        size = format_size(sum(segment.size_bytes for segment in kept))
        numbers = tuple(number for segment in kept for number in segment.segments)
        lines.insert(0, f"keep{_numbered(numbers)}: {files}, {size}, unchanged")
    lines += [
        f"skip {skipped.files:,} of {counted(result.files_listed, 'file')}: {skipped.rule} "
        f"({first_few(skipped.first_files, skipped.files)})"
        for skipped in result.skipped
    ]
    meanings = {"fit": "fit afresh", "extend": "keep its ids and add further ones", "keep": "keep its fitted state"}
    return paragraphs(
        [head],
        lines,
        planned_joins(result.joins),
        [f"feature `{name}`: {meanings[fit.action]}, since {fit.reason}" for name, fit in result.features.items()],
        [f"Note: {note}" for note in result.notes],
        _last_build(result.version - (not result.up_to_date), result.last_changes) if result.last_changes else [],
    )


def _last_build(version: int, changes: Changes) -> list[str]:
    lines = [f"The last build made version {version}.", *changes_text(changes)]
    for reason in dict.fromkeys(changes.refitted.values()):
        names = [name for name, why in changes.refitted.items() if why == reason]
        lines.append(f"  {first_few(names)}: fitted afresh, since {reason}")
    return lines


def compact_text(result: "CompactResult") -> str:
    segments, before = counted(result.segments, "segment"), result.segments_before
    if result.segments == before:
        return f"Nothing to merge in version {result.version} of {result.uri}, which has {segments}."
    return f"Version {result.version} of {result.uri} has the same rows in {segments}, down from {before:,}."


def clean_text(result: "CleanResult") -> str:
    verb, removed = "Would remove" if result.dry_run else "Removed", result.versions_removed
    parts = [f"{counted(len(removed), 'version')} ({first_few(removed)})"] if removed else []
    if result.staging_removed:
        parts.append(f"the staging of {counted(result.staging_removed, 'build')}")
    among = f", with {' and '.join(parts)}" if parts else ""
    head = f"{verb} {counted(result.files, 'file')} ({format_size(result.size_bytes)}) from {result.uri}{among}."
    return paragraphs(
        [head if result.files else f"Nothing to remove from {result.uri}."],
        [f"Versions that stay: {first_few(result.versions_kept[::-1])}"] if result.versions_kept else [],
        [f"Note: {note}" for note in result.notes],
    )


def schedule_text(result: "ScheduleResult") -> str:
    runner = f"A worker of the pool `{result.pool}` runs it." if result.pool else "This command runs it, until Ctrl-C."
    starts = [f"at `{result.cron}` ({result.timezone})"] * bool(result.cron) + [f"after {uri}" for uri in result.after]
    trouble = f"Trouble is reported to {result.notify}." if result.notify else "To hear of failures, add --notify."
    return paragraphs(
        [f"Scheduled {result.deployments[0]} {' and '.join(starts)}. {runner}"],
        [f"A run may take {result.timeout}. {trouble}"],
        [f"{name} cleans up once a day." for name in result.deployments[1:]],
        ["For a run now:", f"  prefect deployment run {shlex.quote(result.deployments[0])}"],
    )


def _numbered(numbers: tuple[int, ...]) -> str:
    return f" {'segments' if len(numbers) > 1 else 'segment'} {first_few(numbers)}" if numbers else ""
