"""What `etl init`, `etl plan`, `etl clean` and `etl schedule` say, as plain text."""

import shlex
from typing import TYPE_CHECKING

from etl.options import format_size
from etl.report.figures import counted
from etl.report.terminal.text import paragraphs, table

if TYPE_CHECKING:
    from etl.pipeline.result import CleanResult, PlanResult, ScheduleResult
    from etl.scaffold.draft import InitResult

_SHOWN = 6


def init_text(result: "InitResult") -> str:
    features = [
        [name, own["type"], _some(own.get("columns") or [own.get("column", "")])]
        for name, own in result.features.items()
    ]
    left_out = [f"  {name}: {why}" for name, why in result.left_out.items()]
    return paragraphs(
        [f"Wrote {result.spec}, for {counted(result.files, 'file')} in the format {result.format}."],
        table(["feature", "type", "columns"], features, left=3),
        ["Left out:", *left_out[: 2 * _SHOWN], *["  and more, as the spec says"] * (len(left_out) > 2 * _SHOWN)]
        if left_out
        else [],
        [f"Note: {remark}" for remark in result.remarks],
        ["Next, check the guesses that it marks, and then:", f"  etl build {shlex.quote(result.spec)}"],
    )


def plan_text(result: "PlanResult") -> str:
    reading = f"{counted(result.files_to_read, 'file')} ({format_size(result.bytes_to_read)})"
    head = f"A build would make version {result.version} of {result.uri}, reading {reading}."
    if result.up_to_date:
        head = f"Version {result.version} of {result.uri} is up to date. A build would write nothing."
    kept = [own for own in result.segments if own.action == "keep"]
    lines = [
        f"{own.action}{_numbered(own.segments)}: {counted(own.files, 'file')}, {format_size(own.size_bytes)}, "
        f"since {own.reason}" + f" ({_some(list(own.first_files), own.files)})" * (own.action == "add")
        for own in result.segments
        if own.action != "keep"
    ]
    if kept:
        files, size = counted(sum(own.files for own in kept), "file"), format_size(sum(own.size_bytes for own in kept))
        numbers = tuple(number for own in kept for number in own.segments)
        lines.insert(0, f"keep{_numbered(numbers)}: {files}, {size}, unchanged")
    lines += [
        f"skip {skipped.files:,} of {counted(result.files_listed, 'file')}: {skipped.rule} "
        f"({_some(list(skipped.first_files), skipped.files)})"
        for skipped in result.skipped
    ]
    meanings = {"fit": "fit afresh", "extend": "keep its ids and add further ones", "keep": "keep its fitted state"}
    return paragraphs(
        [head],
        lines,
        [f"feature `{name}`: {meanings[own.action]}, since {own.reason}" for name, own in result.features.items()],
        [f"Note: {note}" for note in result.notes],
    )


def clean_text(result: "CleanResult") -> str:
    verb, removed = "Would remove" if result.dry_run else "Removed", result.versions_removed
    parts = [f"{counted(len(removed), 'version')} ({_some(list(map(str, removed)))})"] * bool(removed)
    parts += [f"the staging of {counted(result.staging_removed, 'build')}"] * bool(result.staging_removed)
    among = f", with {' and '.join(parts)}" * bool(parts)
    head = f"{verb} {counted(result.files, 'file')} ({format_size(result.size_bytes)}) from {result.uri}{among}."
    return paragraphs(
        [head if result.files else f"Nothing to remove from {result.uri}."],
        [f"Versions that stay: {_some(list(map(str, reversed(result.versions_kept))))}"] * bool(result.versions_kept),
        [f"Note: {note}" for note in result.notes],
    )


def schedule_text(result: "ScheduleResult") -> str:
    runner = f"A worker of the pool `{result.pool}` runs it." if result.pool else "This command runs it, until Ctrl-C."
    return paragraphs(
        [f"Scheduled {result.deployments[0]} at `{result.cron}` ({result.timezone}). {runner}"],
        [f"{name} cleans up once a day." for name in result.deployments[1:]],
        ["For a run now:", f"  prefect deployment run {shlex.quote(result.deployments[0])}"],
    )


def _numbered(numbers: tuple[int, ...]) -> str:
    return f" segment{'s' * (len(numbers) > 1)} {_some(list(map(str, numbers)))}" if numbers else ""


def _some(names: list[str], count: int | None = None) -> str:
    rest = (count or len(names)) - len(names[:_SHOWN])
    return ", ".join(names[:_SHOWN]) + f" and {rest:,} more" * (rest > 0)
