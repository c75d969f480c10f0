"""What `etl inspect` and `etl verify` print."""

from collections.abc import Mapping, Sequence

from etl.options import format_size
from etl.report.figures import counted
from etl.report.inspect.forecast import Forecast
from etl.report.inspect.overview import Overview
from etl.report.inspect.sample import SampleRow
from etl.report.inspect.sources import SourceOverview
from etl.report.inspect.verify import Verdict
from etl.report.terminal.text import (
    accounts_lines,
    batch_entry,
    first_few,
    paragraphs,
    printable,
    split_lines,
    table,
    times_line,
    token_lines,
)

_BUDGET_HINT = "For batch sizes and steps, add --max-seconds, --max-tokens or --batch-size, and --world-size."


def overview_text(overview: Overview) -> str:
    features = [
        [name, feature.type, batch_entry(feature), first_few(feature.columns), first_few(feature.cardinalities)]
        for name, feature in overview.features.items()
    ]
    return paragraphs(
        [overview.uri, f"Version {overview.version} of {overview.versions[-1]}, built {overview.created}"],
        accounts_lines(overview.accounts, {}),
        [f"Rejected records are listed in {overview.uri}/rejected/."] if overview.rejected_files else [],
        split_lines(overview.splits),
        token_lines(overview.tokens),
        _epoch_of_sources(overview.sources),
        table(["feature", "type", "in a batch", "source columns", "ids"], features, left=5),
        _buckets(overview),
        [line for forecast in overview.forecasts for line in _forecast(forecast)],
        [_BUDGET_HINT] if overview.buckets and not overview.forecasts else [],
        [times_line(overview.stage_seconds)] if overview.stage_seconds else [],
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
