"""Find what deserves attention in a report, as sentences. docs/report.md lists the findings."""

from collections.abc import Iterator, Mapping

from etl.errors import listed
from etl.features.registry import traits_of
from etl.report.columns.distribution import Distribution
from etl.report.drift import NEW
from etl.report.figures import figure, percent
from etl.report.lengths import BATCH_ROWS
from etl.report.summary import Report
from etl.storage.changes import Changes
from etl.storage.manifest import Accounts

_REJECTED, _UNKNOWN, _MISSING, _PADDING, _FILL = 0.01, 0.05, 0.5, 0.25, 0.9
_MATCHED = 0.5
_NAMED, _COMPARED = 4, 16


def findings(report: Report) -> Iterator[str]:
    yield from _of_leaks(report)
    yield from _of_overlaps(report)
    if not report.complete:
        yield "This version is part of a streaming build, and not its last."
    if report.limit is not None:
        yield f"This is a sample of the source, built with --limit {report.limit}."
    yield from (f"The split `{name}` has no rows." for name, split in report.splits.items() if not split.rows)
    yield from _of_rejected("the records", report.accounts)
    yield from _of_joins(report)
    yield from _of_columns(report)
    if (lengths := report.bucketing) and lengths.padding > _PADDING:
        remedy = "Try more buckets." if lengths.edges else "Try `bucket` in the spec."
        padding = percent(lengths.padding)
        yield f"Batches of {BATCH_ROWS} rows are about {padding} padding in `{lengths.column}`. {remedy}"
    if report.packs and (train := report.packs.splits.get("train")) and train.fill < _FILL:
        yield f"The training packs are only {percent(train.fill)} full."
    if drift := report.drift:
        moved = {
            _label(column): column.distances[NEW].moved
            for column in _features(report, drift.distributions)
            if column.distances[NEW].notable
        }
        yield from _listed(f"The new rows differ from version {drift.previous} in", moved)
        if drift.refitted and not report.changes:
            names = ", ".join(f"`{name}`" for name in drift.refitted)
            yield f"Fitted afresh: {names}. A model of version {drift.previous} cannot read this one."
    if report.changes:
        yield from _of_changes(report.changes)


def _of_changes(changes: Changes) -> Iterator[str]:
    version = changes.previous
    for reason in dict.fromkeys(changes.refitted.values()):
        names = listed([name for name, why in changes.refitted.items() if why == reason], _NAMED)
        yield f"Fitted afresh, since {reason}: {names}. A model of version {version} needs `version={version}`."
    if retired := sum(ids.retired for ids in changes.ids):
        yield (
            f"Ids that were retired: {retired:,}. A model of version {version} reads this one with "
            f"`vocabulary_version={version}`."
        )


def _of_leaks(report: Report) -> Iterator[str]:
    for label in dict.fromkeys(leak.label for leak in report.leaks):
        columns = {leak.column: leak.explained for leak in reversed(report.leaks) if leak.label == label}
        for sentence in _listed(f"The label `{label}` is all but determined by", columns):
            yield f"{sentence} A column that is not known when the prediction is made leaks the label: leave it out."


def _of_overlaps(report: Report) -> Iterator[str]:
    unit = "documents" if report.packs else "rows"
    for split, overlap in report.overlaps.items():
        found = f"{overlap.equal:,} of the {overlap.read:,} {unit} of `{split}`"
        if not (report.splits[split].exact and report.splits["train"].exact):
            found = f"At least {found} that were read"
        # Not `"*"`, under which an id or a partition's value tells such rows apart.
        columns = listed(overlap.columns, _COMPARED) if overlap.columns else "the columns that they share"
        yield f"{found} are training {unit} too, which flatters a model. `dedup` on {columns} removes them."


def _of_rejected(records: str, accounts: Accounts) -> Iterator[str]:
    if (rejected := sum(accounts.rejected.values())) > _REJECTED * accounts.read:
        reason = max(accounts.rejected, key=accounts.rejected.__getitem__)
        share = "all" if accounts.rejected[reason] == rejected else "most often"
        yield f"{percent(rejected / accounts.read)} of {records} were rejected, {share} for `{reason}`."


def _of_joins(report: Report) -> Iterator[str]:
    for table in (source for source in report.sources if source.joined):
        yield from _of_rejected(f"the records of `{table.name}`", table.accounts)
    # An aggregate of rare events rightly finds none for most rows.
    unmatched = {
        name: 1 - join.rate
        for name, join in report.joins.items()
        if (not join.matched if join.aggregate else join.rate < _MATCHED)
    }
    yield from _listed("Most records have no match in", unmatched)


def _of_columns(report: Report) -> Iterator[str]:
    columns = _features(report, report.distributions)
    unknown = {
        _label(column): most for column in columns if (most := max(column.unknown.values(), default=0)) > _UNKNOWN
    }
    yield from _listed("Many values have no id, and are read as unknown, in", unknown)
    missing = {
        column.source: column.missing
        for column in columns
        if column.source and column.missing and column.missing > _MISSING
    }
    yield from _listed("Most values are missing in", missing)
    # Lengths, indicators and the parts of a date may well be constant.
    constant = {
        column.name: value for column in columns if column.name == column.source and (value := _only_value(column))
    }
    yield from _listed("Every training row that was read has one value in", constant)
    for split in report.splits:
        moved = {
            _label(column): found.moved
            for column in columns
            if (found := column.distances.get(split)) and found.notable
        }
        yield from _listed(f"`{split}` differs from `train` in", moved)


def _features(report: Report, distributions: list[Distribution]) -> list[Distribution]:
    """Leave out what is meant to differ: copies, which are mostly keys and times, and what is encoded by fold."""
    traits = {name: traits_of(feature.type) for name, feature in report.features.items()}
    compared = {name for name, own in traits.items() if own.kind != "copy" and not own.identity}
    return [column for column in distributions if column.feature in compared]


def _only_value(column: Distribution) -> str | None:
    if column.histogram and (spread := column.histogram.spreads.get("train")) and spread.min == spread.max:
        return figure(spread.min, column.unit)
    return next((head.value for head in column.heads if head.shares.get("train", 0) > 1 - 1e-9), None)


def _label(column: Distribution) -> str:
    return f"{column.feature}: {column.name}" if column.name in {"length", "tokens"} - {column.source} else column.name


def _listed(start: str, found: Mapping[str, float | str]) -> Iterator[str]:
    ranked = sorted(found.items(), key=lambda pair: 0 if isinstance(pair[1], str) else -pair[1])
    shown = [f"`{name}` ({value if isinstance(value, str) else percent(value)})" for name, value in ranked[:_NAMED]]
    if shown:
        yield f"{start} {', '.join(shown)}" + (f" and {len(found) - _NAMED:,} more." if len(found) > _NAMED else ".")
