"""Results as plain text, for the terminal and for logs. Nothing in it is markup, so users' text stays text."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from etl.options import format_size
from etl.report.figures import counted
from etl.report.inspect.forecast import Forecast
from etl.report.inspect.overview import FeatureOverview, Overview
from etl.report.inspect.sample import SampleRow
from etl.report.inspect.sources import SourceOverview
from etl.report.inspect.verify import Verdict
from etl.report.terminal.joins import join_lines
from etl.storage.changes import Changes
from etl.storage.inventory import SplitSize
from etl.storage.manifest import Accounts
from etl.storage.token_counts import TokenCount

if TYPE_CHECKING:
    from etl.pipeline.result import BuildResult
    from etl.report.summary import Report

_SHOWN = 6
_BUDGET_HINT = "For batch sizes and steps, add --max-seconds, --max-tokens or --batch-size, and --world-size."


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
        _accounts(result.accounts, result.examples),
        _source_accounts(result.sources),
        join_lines(result.accounts, result.tables),
        _splits(result.splits),
        _tokens(result.tokens),
        [_times(result.stage_seconds)] if result.built else [],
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


def overview_text(overview: Overview) -> str:
    features = [
        [name, feature.type, batch_entry(feature), first_few(feature.columns), first_few(feature.cardinalities)]
        for name, feature in overview.features.items()
    ]
    return paragraphs(
        [overview.uri, f"Version {overview.version} of {overview.versions[-1]}, built {overview.created}"],
        _accounts(overview.accounts, {}),
        [f"Rejected records are listed in {overview.uri}/rejected/."] if overview.rejected_files else [],
        _splits(overview.splits),
        _tokens(overview.tokens),
        _epoch_of_sources(overview.sources),
        table(["feature", "type", "in a batch", "source columns", "ids"], features, left=5),
        _buckets(overview),
        [line for forecast in overview.forecasts for line in _forecast(forecast)],
        [_BUDGET_HINT] if overview.buckets and not overview.forecasts else [],
        [_times(overview.stage_seconds)] if overview.stage_seconds else [],
    )


def report_text(report: "Report") -> str:
    return paragraphs(
        [f"Note: {text}" for text in (*report.findings, *report.lacks)],
        [f"Open the report on version {report.version} in a browser: {report.file}"],
    )


def sample_text(rows: Sequence[SampleRow], *, colour: bool) -> str:
    """Render sample rows, to follow the overview. Without colour, brackets mark the trained tokens."""
    before, after = ("\x1b[32m", "\x1b[0m") if colour else ("⟦", "⟧")
    lines = []
    for number, row in enumerate(rows, 1):
        lines += ["", f"== Row {number}", *(printable(f"{name}: {value}") for name, value in row.values.items())]
        for name, documents in row.documents.items():
            for document in documents:
                trained = f", {document.trained_tokens:,} trained" if document.trained_tokens else ""
                spans = [
                    (printable(span.text + f"/{span.tag}" * bool(span.tag)), span.trained) for span in document.pieces
                ]
                text = "".join(before + span + after if is_trained else span for span, is_trained in spans)
                lines += [printable(f"-- {name}: {document.tokens:,} tokens{trained}"), text]
    return "".join(f"\n{line}" for line in lines)


def verdict_text(verdict: Verdict) -> str:
    name = f"Version {verdict.version} of {verdict.uri}"
    if verdict.ok:
        return f"{name} is valid: {verdict.rows:,} rows, {verdict.files:,} files, {format_size(verdict.size_bytes)}."
    advice = "Restore those files from a copy, or delete them and build again."
    return paragraphs(verdict.problems, [f"{name} is damaged. {advice}"])


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> list[str]:
    """Return the lines of an aligned table. The first `left` columns are text, and the rest numbers."""
    lines = [header, *rows]
    widths = [max(len(line[i]) for line in lines) for i in range(len(header))]
    return [
        "  ".join(cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line)).rstrip()
        for line in lines
    ]


def _accounts(accounts: Accounts, examples: Mapping[str, str]) -> list[str]:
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


def _splits(splits: Mapping[str, SplitSize]) -> list[str]:
    rows = [[name, f"{size.rows:,}", f"{size.shards:,}", format_size(size.size_bytes)] for name, size in splits.items()]
    return table(["split", "rows", "shards", "size"], rows)


def tokens_phrase(count: TokenCount) -> str:
    made = f" by the tokenizer {count.tokenizer}" if count.tokenizer else ""
    return counted(sum(count.splits.values()), "token") + made


def _tokens(counts: Mapping[str, TokenCount]) -> list[str]:
    lines = []
    for name, count in counts.items():
        splits = ", ".join(f"{split} {tokens:,}" for split, tokens in count.splits.items())
        lines.append(f"{name}: {tokens_phrase(count)}" + (f" ({splits})" if len(count.splits) > 1 else ""))
    return lines


def _buckets(overview: Overview) -> list[str]:
    rate = overview.rate
    planned = {
        (forecast.split, bucket.bucket): bucket for forecast in overview.forecasts for bucket in forecast.buckets
    }
    rows = []
    for bucket in overview.buckets:
        low, high = bucket.min_length, bucket.max_length
        span = f"{low / rate:,.2f} to {high / rate:,.2f}" if rate else f"{low:,} to {high:,}"
        second = ["{:,} to {:,}".format(*bucket.second_lengths)] if bucket.second_lengths else []
        row = [bucket.split, str(bucket.bucket), span, *second, f"{bucket.rows:,}"]
        row += [f"{bucket.hours:,.3f}"] if rate else []
        if plan := planned.get((bucket.split, bucket.bucket)):
            rows.append([*row, f"{plan.batch_size:,}", f"{plan.steps:,}", f"{plan.padding or 0:.1%}"])
        else:
            rows.append([*row, f"{1 - bucket.items / (bucket.rows * high) if high else 0:.1%}"])
    spans = ["seconds" if rate else "lengths", *filter(None, [overview.second_column])]
    header = ["split", "bucket", *spans, "rows", *(["hours"] if rate else [])]
    header += ["batch size", "steps", "padding"] if planned else ["most padding"]
    return table(header, rows, left=2 + len(spans)) if rows else []


def _epoch_of_sources(sources: Mapping[str, SourceOverview]) -> list[str]:
    if not sources:
        return []
    first = next(iter(sources.values()))
    unit = [] if first.length is None else ["length" if first.hours is None else "hours"]
    rows = [
        [
            name,
            f"{own.rows:,}",
            *(f"{own.length:,}" if own.hours is None else f"{own.hours:,.2f}" for _ in unit),
            f"{100 * own.share:.3g}%",
            _rounded(own.epoch_rows),
            _rounded(own.repeats),
        ]
        for name, own in sources.items()
    ]
    return table(["source", "training rows", *unit, "share", "rows an epoch", "repeats an epoch"], rows)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _forecast(forecast: Forecast) -> list[str]:
    about = "at most" if forecast.padding_is_bound else "about"
    head = f"{forecast.split}: {counted(forecast.steps, 'step')} an epoch on {counted(forecast.world_size, 'rank')}"
    lines = [f"{head}." if forecast.padding is None else f"{head}, with {about} {forecast.padding:.1%} padding."]
    if forecast.unbucketed_steps is not None:
        lines.append(
            f"  Without buckets: {counted(forecast.unbucketed_steps, 'step')} within this budget, "
            f"or {about} {forecast.unbucketed_padding or 0:.1%} padding in batches of as many rows."
        )
    return lines


def _times(stage_seconds: Mapping[str, float]) -> str:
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
