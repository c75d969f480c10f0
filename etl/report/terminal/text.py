"""Results as plain text, for the terminal and for logs. Nothing in it is markup, so users' text stays text."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from etl.options import format_size
from etl.report.figures import counted
from etl.report.inspect.overview import FeatureOverview
from etl.report.terminal.joins import join_lines
from etl.storage.changes import Changes
from etl.storage.inventory import SplitSize
from etl.storage.manifest import Accounts
from etl.storage.token_counts import TokenCount

if TYPE_CHECKING:
    from etl.pipeline.result import BuildResult
    from etl.report.summary import Report

_SHOWN = 6


def printable(text: str) -> str:
    """Escape control characters, so that a file name or a value cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def build_text(result: "BuildResult") -> str:
    if result.built:
        head = f"Built version {result.version} of {result.uri} in {sum(result.stage_seconds.values()):.1f} s."
    else:
        head = f"Version {result.version} of {result.uri} is up to date. Nothing was written."
    kept = f"It read {result.records_read:,} records, and kept {result.segments_kept} of {result.segments} segments."

    return paragraphs(
        [head, kept] if result.built and result.segments_kept else [head],
        changes_text(result.changes) if result.changes else [],
        accounts_lines(result.accounts, result.examples),
        _source_accounts(result.sources),
        join_lines(result.accounts, result.tables),
        split_lines(result.splits),
        token_lines(result.tokens),
        [times_line(result.stage_seconds)] if result.built else [],
        [f"Note: {note}" for note in result.notes],
        [
            "Next:",
            f"  etl inspect {shlex.quote(result.uri)}",
            f"  etl report {shlex.quote(result.uri)}",
            f"  from etl.torch import Loader; loader = Loader({result.uri!r}, 'train', "
            f"batch_size={_batch_size(result)})",
        ],
    )


def changes_text(changes: Changes) -> list[str]:
    lines = [f"Since version {changes.previous}: {counted(changes.rows_in, 'row')} in, {changes.rows_out:,} out."]
    for ids in changes.ids[:_SHOWN]:
        name = ids.feature if ids.vocabulary == ids.feature else f"{ids.feature}/{ids.vocabulary}"
        lines.append(f"  {name}: {counted(ids.added, 'id')} added, {ids.retired:,} retired")
    if rest := changes.ids[_SHOWN:]:
        added, retired = sum(ids.added for ids in rest), sum(ids.retired for ids in rest)
        lines.append(f"  {counted(len(rest), 'other column')}: {counted(added, 'id')} added, {retired:,} retired")
    return lines


def _batch_size(result: "BuildResult") -> int:
    """Suggest a batch size: large for the small rows of a table, and small for text or clips."""
    splits = result.splits.values()
    small = sum(split.size_bytes for split in splits) <= 2048 * sum(split.rows for split in splits)
    return 1024 if small and not result.tokens else 8


def report_text(report: "Report") -> str:
    return paragraphs(
        [f"Note: {text}" for text in (*report.findings, *report.lacks)],
        [f"Open the report on version {report.version} in a browser: {report.file}"],
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> list[str]:
    """Return the lines of an aligned table. The first `left` columns are text, and the rest numbers."""
    lines = [header, *rows]
    widths = [max(len(line[i]) for line in lines) for i in range(len(header))]
    return [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line)).rstrip()
        for line in lines
    ]


def accounts_lines(accounts: Accounts, examples: Mapping[str, str]) -> list[str]:
    filtered, rejected = sum(accounts.filtered.values()), sum(accounts.rejected.values())
    lines = [f"Rows in: {accounts.read:,}   out: {accounts.stored:,}   rejected: {rejected:,}   filtered: {filtered:,}"]
    if accounts.stored != accounts.kept:
        lines.append(f"  {accounts.kept:,} kept records became {accounts.stored:,} rows")
    for reason, count in accounts.rejected.items():
        example = f" (first: {examples[reason]})" if reason in examples else ""
        lines.append(f"  {count:,} rejected: {reason}{example}")
    lines += [f"  {count:,} filtered: {reason}" for reason, count in accounts.filtered.items()]
    return lines + [f"  {count:,} {name}" for name, count in accounts.counters.items()]


def _source_accounts(sources: Mapping[str, Accounts]) -> list[str]:
    counts = {
        name: (own.read, own.stored, sum(own.rejected.values()), sum(own.filtered.values()))
        for name, own in sources.items()
    }
    rows = [[name, *(f"{count:,}" for count in own)] for name, own in counts.items()]
    return table(["source", "in", "out", "rejected", "filtered"], rows) if rows else []


def split_lines(splits: Mapping[str, SplitSize]) -> list[str]:
    rows = [[name, f"{size.rows:,}", f"{size.shards:,}", format_size(size.size_bytes)] for name, size in splits.items()]
    return table(["split", "rows", "shards", "size"], rows)


def tokens_phrase(count: TokenCount) -> str:
    made = f" by the tokenizer {count.tokenizer}" if count.tokenizer else ""
    return counted(sum(count.splits.values()), "token") + made


def token_lines(counts: Mapping[str, TokenCount]) -> list[str]:
    lines = []
    for name, count in counts.items():
        splits = ", ".join(f"{split} {tokens:,}" for split, tokens in count.splits.items())
        lines.append(f"{name}: {tokens_phrase(count)}" + (f" ({splits})" if len(count.splits) > 1 else ""))
    return lines


def times_line(stage_seconds: Mapping[str, float]) -> str:
    return "Time: " + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in stage_seconds.items())


def batch_entry(feature: FeatureOverview) -> str:
    if feature.layout == "object":
        return "list"
    axes = ["B", *(["length"] if feature.layout == "ragged" else []), *map(str, feature.shape)]
    return f"{feature.dtype} [{', '.join(axes)}]"


def first_few(values: Sequence[object], total: int | None = None) -> str:
    """List the first values, and count the rest of `total`, which defaults to the number of `values`."""
    shown = values[:_SHOWN]
    rest = (total or len(values)) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {rest:,} more" if rest > 0 else "")


def paragraphs(*paragraphs: Sequence[str]) -> str:
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))
