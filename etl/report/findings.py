"""What in a report is worth a look, as sentences. docs/report.md lists the thresholds."""

from collections.abc import Iterator, Mapping

from etl.features.registry import traits_of
from etl.report.columns.distribution import Distribution
from etl.report.drift import NEW
from etl.report.figures import figure, percent
from etl.report.lengths import BATCH_ROWS
from etl.report.summary import Report

_REJECTED, _UNKNOWN, _MISSING, _PADDING, _FILL = 0.01, 0.05, 0.5, 0.25, 0.9
_NAMED = 4


def findings(report: Report) -> Iterator[str]:
    accounts = report.accounts
    if not report.complete:
        yield "This version is part of a streaming build, and not its last."
    if report.limit is not None:
        yield f"This is a sample of the source, built with --limit {report.limit}."
    yield from (f"The split `{name}` has no rows." for name, own in report.splits.items() if not own.rows)
    if (rejected := sum(accounts.rejected.values())) > _REJECTED * accounts.read:
        reason = max(accounts.rejected, key=accounts.rejected.__getitem__)
        share = "all" if accounts.rejected[reason] == rejected else "most often"
        yield f"{percent(rejected / accounts.read)} of the records were rejected, {share} for `{reason}`."
    yield from _of_columns(report)
    if (own := report.bucketing) and own.padding > _PADDING:
        remedy = "Try more buckets." if own.edges else "Try `bucket` in the spec."
        yield f"Batches of {BATCH_ROWS} rows are about {percent(own.padding)} padding in `{own.column}`. {remedy}"
    if report.packs and (train := report.packs.splits.get("train")) and train.fill < _FILL:
        yield f"The training packs are only {percent(train.fill)} full."
    if drift := report.drift:
        moved = {
            _name(own): own.distances[NEW].moved
            for own in _features(report, drift.distributions)
            if own.distances[NEW].notable
        }
        yield from _listed(f"The new rows differ from version {drift.previous} in", moved)
        if drift.refitted:
            names = ", ".join(f"`{name}`" for name in drift.refitted)
            yield f"Fitted afresh: {names}. A model of version {drift.previous} cannot read this one."


def _of_columns(report: Report) -> Iterator[str]:
    columns = _features(report, report.distributions)
    unknown = {_name(own): most for own in columns if (most := max(own.unknown.values(), default=0)) > _UNKNOWN}
    yield from _listed("Many values have no id, and are read as unknown, in", unknown)
    missing = {own.source: own.missing for own in columns if own.source and own.missing and own.missing > _MISSING}
    yield from _listed("Most values are missing in", missing)
    # Lengths, indicators and the parts of a date may well be constant.
    constant = {own.name: value for own in columns if own.name == own.source and (value := _only_value(own))}
    yield from _listed("Every training row that was read has one value in", constant)
    for split in report.splits:
        moved = {_name(own): found.moved for own in columns if (found := own.distances.get(split)) and found.notable}
        yield from _listed(f"`{split}` differs from `train` in", moved)


def _features(report: Report, distributions: list[Distribution]) -> list[Distribution]:
    """Copies are mostly keys and times, which are meant to differ."""
    compared = {name for name, feature in report.features.items() if traits_of(feature.type).kind != "copy"}
    return [own for own in distributions if own.feature in compared]


def _only_value(own: Distribution) -> str | None:
    if own.histogram and (spread := own.histogram.spreads.get("train")) and spread.min == spread.max:
        return figure(spread.min, own.unit)
    return next((head.value for head in own.heads if head.shares.get("train", 0) > 1 - 1e-9), None)


def _name(own: Distribution) -> str:
    return f"{own.feature}: {own.name}" if own.name in {"length", "tokens"} - {own.source} else own.name


def _listed(start: str, found: Mapping[str, float | str]) -> Iterator[str]:
    ranked = sorted(found.items(), key=lambda pair: 0 if isinstance(pair[1], str) else -pair[1])
    shown = [f"`{name}` ({own if isinstance(own, str) else percent(own)})" for name, own in ranked[:_NAMED]]
    if shown:
        yield f"{start} {', '.join(shown)}" + (f" and {len(found) - _NAMED:,} more." if len(found) > _NAMED else ".")
