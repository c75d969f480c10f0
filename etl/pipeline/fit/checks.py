"""Run the spec's `checks` on the new segments before anything is published."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import CheckError, suggest
from etl.features.base import Encoder, matching
from etl.features.protocols import Measures
from etl.joins.links import Link
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import read_entries
from etl.pipeline.fit.statistics import STATISTICS, SegmentStats
from etl.pipeline.prepare import summaries
from etl.progress import Progress
from etl.rows.mapping import listed_values
from etl.spec.checks import Checks
from etl.spec.problems import Problems
from etl.storage.manifest import Accounts, Manifest
from etl.storage.records import FileRef
from etl.vocabulary.ids import widened
from etl.vocabulary.ranking import most_frequent
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.table import ValueTable
from etl.vocabulary.values import canonical_type, to_python

# Drift compares the shares of this many of the commonest values on each side, and pools all the others.
_COMPARED = 25


def check_names(checks: Checks, encoders: Sequence[Encoder], links: Sequence[Link], problems: Problems) -> None:
    """Report the checks that name no column or label, because those would always pass."""
    counted = [rule.name for encoder in encoders for rule in encoder.vocabularies]
    measured = [name for encoder in encoders if isinstance(encoder, Measures) for name in encoder.inputs.names]
    for key, names in {"missing": _input_names(encoders), "unknown": counted, "drift": counted + measured}.items():
        for pattern in getattr(checks, key):
            if pattern not in names and not matching(pattern, names):
                hint = suggest(pattern, dict.fromkeys(names))
                problems.add(
                    ("checks", key, pattern), f"`{key}`: no column that it can check matches `{pattern}`. {hint}"
                )
    for pattern in checks.matched:
        if not _joins_like(pattern, links):
            hint = suggest(pattern, [link.name for link in links])
            problems.add(("checks", "matched", pattern), f"`matched`: there is no join like `{pattern}`. {hint}")
    single = {encoder.name: encoder for encoder in encoders if len(encoder.vocabularies) == 1}
    for name, rates in checks.label_rate.items():
        try:
            if name not in single:
                raise ValueError(f"there is no label `{name}`. {suggest(name, single)}"[:-1])
            listed_values(_label_field(single[name]), list(rates))
        except ValueError as error:
            problems.add(("checks", "label_rate", name), f"`label_rate`: {error}.")


def check_data(
    context: BuildContext,
    new_stats: Sequence[SegmentStats],
    vocabularies: Sequence[FileRef],
    previous: Manifest | None,
    executor: Executor,
    progress: Progress,
) -> list[str]:
    """Return a message for each check that the new rows' values fail. Drift is measured against `previous`."""
    checks, kept = context.spec.checks, sum(stats.audit.accounts.kept for stats in new_stats)
    failures = []
    for name, most in _limits(checks.missing, _input_names(context.encoders)).items():
        if (count := sum(stats.missing.get(name, 0) for stats in new_stats)) > most * kept:
            failures.append(
                f"missing: {_percent(count / kept)} of `{name}` is missing, and the most is {_percent(most)}."
            )

    read, links = (
        Accounts.total(stats.audit.accounts for stats in new_stats),
        context.joined.links if context.joined else (),
    )
    for name, least in {
        name: share for key, share in checks.matched.items() for name in _joins_like(key, links)
    }.items():
        if (share := read.match_rates.get(name, 1)) < least:
            failures.append(
                f"matched: {_percent(share)} of the records match `{name}`, and the least is {_percent(least)}."
            )

    def before(key: str) -> list[FileRef]:
        return [ref for segment in (previous.segments if previous else ()) for ref in segment.summaries.get(key, ())]

    tasks = []
    old, new = before(STATISTICS), [stats.statistics for stats in new_stats if stats.statistics]
    if checks.drift and old and new:
        sides = [summaries.premerge(context, refs, executor, progress) for refs in (old, new)]
        tasks.append(partial(_check_means, context, *sides))
    for index, vocabulary in enumerate(context.vocabularies):
        users = [encoder for encoder in context.encoders if index in context.vocabulary_indices.get(encoder.name, ())]
        columns = [
            rule.name
            for encoder in users
            for rule, used in zip(encoder.vocabularies, context.vocabulary_indices[encoder.name], strict=True)
            if used == index
        ]
        unknown, drift = (min(_limits(by, columns).values(), default=None) for by in (checks.unknown, checks.drift))
        rates = {
            text: (_label_field(encoder), bounds)
            for encoder in users
            for text, bounds in checks.label_rate.get(encoder.name, {}).items()
        }
        if rates or unknown is not None or drift is not None:
            counts = [part.file for stats in new_stats for part in stats.counts[index] if part.file]
            files = (counts, before(vocabulary.counts_key), vocabularies[index])
            tasks.append(partial(_check_values, context, vocabulary.rule, *files, unknown, drift, rates))
    return failures + [failure for found in executor.run("checks", tasks, progress) for failure in found]


def check_counts(checks: Checks, read: Accounts, rows: int | None) -> list[str]:
    """Return a message for each failed check on row counts. `rows` is None until the version's total is known."""
    failures = []
    for key, count, what in (("rows", rows, "the version would have"), ("records", read.read, "the build read")):
        if count is not None and (bound := _broken_bound(count, getattr(checks, key), "{:,}".format)):
            failures.append(f"{key}: {what} {count:,}, and {bound}.")
    if checks.rejected is not None and (bad := sum(read.rejected.values())) > checks.rejected * read.read:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in read.rejected.items())
        failures.append(
            f"rejected: {_percent(bad / read.read)} ({reasons}), and the most is {_percent(checks.rejected)}."
        )
    return failures


def refuse(failures: Sequence[str]) -> None:
    if failures:
        head = f"The data fails {len(failures)} {'checks' if len(failures) > 1 else 'check'} of the spec:"
        raise CheckError("\n".join([head, *(f"  {failure}" for failure in failures)]))


def _input_names(encoders: Sequence[Encoder]) -> list[str]:
    return [name for encoder in encoders for name in encoder.inputs.names]


def _joins_like(pattern: str, links: Sequence[Link]) -> list[str]:
    """An aggregate is named `table.column`, and a pattern matches it only if it has the dot."""
    names = [link.name for link in links if link.is_join or "." in pattern]
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def _label_field(encoder: Encoder) -> pa.Field:
    """The type to read a `label_rate` value as: the vocabulary of a float32 column holds 0.7 as 0.699999988."""
    rule, stored = encoder.vocabularies[0], encoder.inputs.field(0).type
    return pa.field(rule.name, stored if canonical_type(stored) == rule.value_type else rule.value_type)


def _limits(by_pattern: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """The limit for each of the columns `names` that a pattern matches. The last matching pattern wins."""
    return {
        name: most for key, most in by_pattern.items() for name in ([key] if key in names else matching(key, names))
    }


def _broken_bound(value: float, bounds: tuple[Any, Any], shown: Any) -> str | None:
    low, high = bounds
    if low is not None and value < low:
        return f"the least is {shown(low)}"
    return f"the most is {shown(high)}" if high is not None and value > high else None


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _check_means(context: BuildContext, old: list[FileRef], new: list[FileRef]) -> list[str]:
    failures, before, after = [], summaries.merged(context, old), summaries.merged(context, new)
    for encoder in context.encoders:
        if not isinstance(encoder, Measures) or encoder.name not in before:
            continue
        then, now = encoder.measures(before[encoder.name]), encoder.measures(after[encoder.name])
        for name, most in _limits(context.spec.checks.drift, list(now)).items():
            first, second = then[name], now[name]
            shift = abs(second["mean"] - first["mean"])
            if first["count"] and (not second["count"] or shift > most * first["std"]):
                moved = f"{shift / first['std']:.3g} deviations" if first["std"] else "though it was constant"
                finding = f"went from {first['mean']:.6g} to {second['mean']:.6g}, {moved}"
                finding = finding if second["count"] else f"was {first['mean']:.6g}, and now it has no values"
                failures.append(f"drift: the mean of `{name}` in `{encoder.name}` {finding}. The most is {most:g}.")
    return failures


def _check_values(
    context: BuildContext,
    rule: VocabularyRule,
    new: list[FileRef],
    old: list[FileRef],
    vocabulary: FileRef,
    unknown: float | None,
    drift: float | None,
    rates: Mapping[str, tuple[pa.Field, tuple[float | None, float | None]]],
) -> list[str]:
    failures, name = [], rule.name
    if unknown is not None:
        shares = _shares(context, rule, [values for values, _ in read_entries(context, rule, [vocabulary])], new)
        if shares is not None and shares[-1] > unknown:
            failures.append(
                f"unknown: {_percent(shares[-1])} of `{name}` has no id, and the most is {_percent(unknown)}."
            )
    for text, (field, bounds) in rates.items():
        shares = _shares(context, rule, [listed_values(field, [text])], new)
        if shares is not None and (bound := _broken_bound(shares[0], bounds, _percent)):
            failures.append(f"label_rate: `{name}` is {text} in {_percent(shares[0])} of the rows, and {bound}.")
    if drift is not None and old:
        values = pa.concat_arrays([_commonest(context, rule, refs) for refs in (old, new)]).unique()
        then, now = (_shares(context, rule, [values], refs) for refs in (old, new))
        if then is not None and now is not None and (moved := np.abs(now - then).sum() / 2) > drift:
            most = int(np.abs(now - then)[:-1].argmax())
            failures.append(
                f"drift: the values of `{name}` moved by {moved:.3g}, and the most is {drift:g}. The share of "
                f"`{str(to_python(values)[most])[:80]}` went from {_percent(then[most])} to {_percent(now[most])}."
            )
    return failures


def _shares(
    context: BuildContext, rule: VocabularyRule, values: Sequence[pa.Array], refs: list[FileRef]
) -> np.ndarray | None:
    """The share of each distinct value in the counts `refs`, and last of all others. None if nothing was counted."""
    table, total = ValueTable(rule.value_type), 0
    for part in values:
        table.add(widened(part, rule))
    for found, counts in read_entries(context, rule, refs):
        table.add_to_known(found, counts)
        total += int(counts.sum())
    return np.append(table.counts(), total - table.counts().sum()) / total if total else None


def _commonest(context: BuildContext, rule: VocabularyRule, refs: list[FileRef]) -> pa.Array:
    """The values with the highest total counts, among those that are the commonest in at least one slice."""
    table = ValueTable(rule.value_type)
    for values, counts in read_entries(context, rule, refs):
        table.add(most_frequent(values, counts, _COMPARED)[0])
    for values, counts in read_entries(context, rule, refs):
        table.add_to_known(values, counts)
    return most_frequent(table.values(), table.counts(), _COMPARED)[0]
