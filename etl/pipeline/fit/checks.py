"""The spec's `checks`: held against the new segments before anything is published."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import CheckError, suggest
from etl.features.base import Encoder, matching
from etl.features.protocols import Measures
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
from etl.vocabulary.values import to_python

# Drift compares the shares of so many of the commonest values on either side, and takes all others as one.
_COMPARED = 25


def check_names(checks: Checks, encoders: Sequence[Encoder], problems: Problems) -> None:
    """A check of nothing would always pass."""
    counted = [rule.name for encoder in encoders for rule in encoder.vocabularies]
    measured = [name for own in encoders if isinstance(own, Measures) for name in own.inputs.names]
    known = {"missing": [name for own in encoders for name in own.inputs.names], "unknown": counted}
    for key, names in (known | {"drift": counted + measured}).items():
        for pattern in getattr(checks, key):
            if pattern not in names and not matching(pattern, names):
                hint = suggest(pattern, dict.fromkeys(names))
                problems.add(("checks", key, pattern), f"`{key}`: it can check no column like `{pattern}`. {hint}")
    single = {own.name: own.vocabularies[0] for own in encoders if len(own.vocabularies) == 1}
    for name, rates in checks.label_rate.items():
        try:
            if name not in single:
                raise ValueError(f"there is no label `{name}`. {suggest(name, single)}"[:-1])
            listed_values(pa.field(single[name].name, single[name].value_type), list(rates))
        except ValueError as error:
            problems.add(("checks", "label_rate", name), f"`label_rate`: {error}.")


def check_data(
    context: BuildContext,
    tallies: Sequence[SegmentStats],
    vocabularies: Sequence[FileRef],
    previous: Manifest | None,
    executor: Executor,
    progress: Progress,
) -> list[str]:
    """What the values of the new rows fail. `previous` is the version to judge drift against."""
    checks, kept = context.spec.checks, sum(tally.audit.accounts.kept for tally in tallies)
    failures = []
    for name, most in _limits(checks.missing, [name for own in context.encoders for name in own.inputs.names]).items():
        if (count := sum(tally.missing.get(name, 0) for tally in tallies)) > most * kept:
            failures.append(f"missing: {_share(count / kept)} of `{name}` is missing, and the most is {_share(most)}.")

    def before(key: str) -> list[FileRef]:
        return [ref for own in (previous.segments if previous else ()) for ref in own.summaries.get(key, ())]

    tasks = []
    if checks.drift and (old := before(STATISTICS)) and (new := [own.statistics for own in tallies if own.statistics]):
        sides = [summaries.narrow(context, refs, executor, progress) for refs in (old, new)]
        tasks.append(partial(_check_means, context, *sides))
    for number, slot in enumerate(context.slots):
        members = [
            (own.name, rule.name) for own in context.encoders for rule in own.vocabularies if _same(rule, own, slot)
        ]
        columns = [column for _, column in members]
        unknown, drift = (min(_limits(own, columns).values(), default=None) for own in (checks.unknown, checks.drift))
        rates = {value: own for name, _ in members for value, own in checks.label_rate.get(name, {}).items()}
        if rates or unknown is not None or drift is not None:
            counts = [part.file for tally in tallies for part in tally.counts[number] if part.file]
            files = (counts, before(slot.counts_key), vocabularies[number])
            tasks.append(partial(_check_values, context, slot.rule, *files, unknown, drift, rates))
    return failures + [failure for found in executor.run("checks", tasks, progress) for failure in found]


def check_counts(checks: Checks, read: Accounts, rows: int | None) -> list[str]:
    """`rows` is None until the version's are known."""
    failures = []
    for key, count, what in (("rows", rows, "the version would have"), ("records", read.read, "the build read")):
        if count is not None and (bound := _passed(count, getattr(checks, key), "{:,}".format)):
            failures.append(f"{key}: {what} {count:,}, and {bound}.")
    if checks.rejected is not None and (bad := sum(read.rejected.values())) > checks.rejected * read.read:
        reasons = ", ".join(f"{own:,} {reason}" for reason, own in read.rejected.items())
        failures.append(f"rejected: {_share(bad / read.read)} ({reasons}), and the most is {_share(checks.rejected)}.")
    return failures


def refuse(failures: Sequence[str]) -> None:
    if failures:
        head = f"The data fails {len(failures)} check{'s' * (len(failures) > 1)} of the spec:"
        raise CheckError("\n".join([head, *(f"  {failure}" for failure in failures)]))


def _same(rule: VocabularyRule, encoder: Encoder, slot: tuple[str, VocabularyRule]) -> bool:
    return rule.shared == slot[1].shared if rule.shared else (encoder.name, rule.name) == (slot[0], slot[1].name)


def _limits(by_pattern: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """Of two patterns that match a column, the later holds."""
    return {n: most for own, most in by_pattern.items() for n in ([own] if own in names else matching(own, names))}


def _passed(value: float, bounds: tuple[Any, Any], shown: Any) -> str | None:
    low, high = bounds
    if low is not None and value < low:
        return f"the least is {shown(low)}"
    return f"the most is {shown(high)}" if high is not None and value > high else None


def _share(share: float) -> str:
    return f"{100 * share:.4g}%"


def _check_means(context: BuildContext, old: list[FileRef], new: list[FileRef]) -> list[str]:
    failures, before, after = [], summaries.merged(context, old), summaries.merged(context, new)
    for encoder in (
        encoder for encoder in context.encoders if isinstance(encoder, Measures) and encoder.name in before
    ):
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
    rates: Mapping[str, tuple[float | None, float | None]],
) -> list[str]:
    failures, name = [], rule.name
    if unknown is not None:
        shares = _shares(context, rule, [values for values, _ in read_entries(context, rule, [vocabulary])], new)
        if shares is not None and shares[-1] > unknown:
            failures.append(f"unknown: {_share(shares[-1])} of `{name}` has no id, and the most is {_share(unknown)}.")
    for text, bounds in rates.items():
        shares = _shares(context, rule, [listed_values(pa.field(name, rule.value_type), [text])], new)
        if shares is not None and (bound := _passed(shares[0], bounds, _share)):
            failures.append(f"label_rate: `{name}` is {text} in {_share(shares[0])} of the rows, and {bound}.")
    if drift is not None and old:
        values = pa.concat_arrays([_commonest(context, rule, refs) for refs in (old, new)]).unique()
        then, now = (_shares(context, rule, [values], refs) for refs in (old, new))
        if then is not None and now is not None and (moved := np.abs(now - then).sum() / 2) > drift:
            most = int(np.abs(now - then)[:-1].argmax())
            failures.append(
                f"drift: the values of `{name}` moved by {moved:.3g}, and the most is {drift:g}. The share of "
                f"`{str(to_python(values)[most])[:80]}` went from {_share(then[most])} to {_share(now[most])}."
            )
    return failures


def _shares(
    context: BuildContext, rule: VocabularyRule, values: Sequence[pa.Array], refs: list[FileRef]
) -> np.ndarray | None:
    """Of each of the distinct values, and last of all others. None without any training value."""
    table, total = ValueTable(rule.value_type), 0
    for own in values:
        table.add(widened(own, rule))
    for found, counts in read_entries(context, rule, refs):
        table.add_to_known(found, counts)
        total += int(counts.sum())
    return np.append(table.counts(), total - table.counts().sum()) / total if total else None


def _commonest(context: BuildContext, rule: VocabularyRule, refs: list[FileRef]) -> pa.Array:
    """Those that lead in some file, by their counts in all."""
    table = ValueTable(rule.value_type)
    for values, counts in read_entries(context, rule, refs):
        table.add(most_frequent(values, counts, _COMPARED)[0])
    for values, counts in read_entries(context, rule, refs):
        table.add_to_known(values, counts)
    return most_frequent(table.values(), table.counts(), _COMPARED)[0]
