"""Bring a vocabulary up to date with a version's rows, and find the stored segments that this would make wrong.

A stored segment has "unknown" for each value without an id. So a value gets its id only when no kept segment holds it.
Until then it waits, and once too many rows wait, the segments that are in the way are encoded again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from etl.features.state import FittedState, VocabularyFile
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.candidates import due_values, write_vocabulary
from etl.pipeline.fit.counts import Entries, read_entries
from etl.pipeline.fit.statistics import SegmentCounts, VersionCounts
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.changes import IdChanges
from etl.storage.records import get_record
from etl.vocabulary.entries import updated, versions_in
from etl.vocabulary.ids import widened
from etl.vocabulary.rule import REFUSED, VocabularyRule
from etl.vocabulary.table import ValueTable

# The largest share of a column's values that may be stored as unknown although they qualify for an id.
MAX_WAITING = 0.01
# A full vocabulary gets a note once it covers this much less of the training values than a fresh one would.
_NOTED_LOSS = 0.05


@dataclass(frozen=True)
class FittedVocabulary:
    file: VocabularyFile
    changes: IdChanges | None = None
    note: str | None = None
    stale: dict[int, str] = field(default_factory=dict)
    """The kept segments that must be encoded again first, with the reasons."""


def extend(
    context: BuildContext, index: int, totals: list[Entries], rows: VersionCounts, earlier: VocabularyFile, version: int
) -> FittedVocabulary:
    feature, rule = context.vocabularies[index]
    entries = earlier.entries(context.dataset_store)
    known = _table_of(widened(entries.column("value").combine_chunks(), rule), rule)
    for values, counts in read_entries(context, rule, totals):
        known.add_to_known(values, counts)
    in_use, refuses = known.counts() > 0, rule.unknown_id == REFUSED
    # A held-out row whose label is in no training row is rejected, so it keeps no label in use.
    if not refuses and not in_use.all():
        for values, _ in read_entries(context, rule, rows.held_out):
            found = known.find(values)
            in_use[found[found > 0] - 1] = True
    wanted = due_values(context, index, totals, known, rule.max_size)
    due = wanted if rule.max_size is None else wanted[: rule.max_size - int(in_use.sum())]

    stale, ready = _unrecorded(context, feature, rule, rows, earlier), due
    if refuses:
        flipped = known.values().filter(to_arrow(in_use == (versions_in(entries, "unused_since") > 0)))
        holders = _holders(context, rule, rows.kept, pa.concat_arrays([flipped, due.column("value")]))
        stale |= dict.fromkeys(holders, f"a value of `{rule.name}` has entered or left the training rows")
    elif any(earlier.cardinality <= most < _cardinality(earlier, len(due), rule) for most in rule.ceilings):
        stale |= dict.fromkeys(range(len(rows.kept)), f"the ids of `{rule.name}` need a wider type")
    elif len(due) and rows.kept:
        ready, holders = _without_waiting(context, rule, rows, due, int(known.counts().sum()))
        stale |= dict.fromkeys(holders, f"values of `{rule.name}` that were stored as unknown now get an id")
    if stale:
        return FittedVocabulary(earlier, stale=stale)

    entries, size = updated(entries, known.counts(), in_use, ready, rule, version), len(entries)
    sizes = earlier.sizes | (
        {version: rule.first_id + len(entries)} if len(entries) > size or not earlier.sizes else {}
    )
    changes = IdChanges(
        feature=feature, vocabulary=rule.name, added=len(ready), retired=len(ready) - (len(entries) - size)
    )
    note = _crowding(feature, rule, known.counts(), to_numpy(wanted.column("count")), len(due))
    return FittedVocabulary(write_vocabulary(context, rule, entries, sizes), changes if changes.added else None, note)


def _crowding(feature: str, rule: VocabularyRule, known: np.ndarray, wanted: np.ndarray, room: int) -> str | None:
    """A note, if rare values keep their ids while far commoner ones find no room. `known` and `wanted` are counts."""
    if room == len(wanted):
        return None
    covered = known.sum() + wanted[:room].sum()
    possible = np.sort(np.concatenate([known, wanted]))[::-1][: rule.max_size].sum()
    if covered >= (1 - _NOTED_LOSS) * possible:
        return None
    return (
        f"Feature `{feature}`: `{rule.name}` has reached `max_size` with values that are still in use. Their ids cover "
        f"{covered:,} training values, and those of the commonest would cover {possible:,}. Raise `max_size`, or build "
        "once with `update: refit`. Either gives new ids."
    )


def _table_of(values: pa.Array, rule: VocabularyRule) -> ValueTable:
    table = ValueTable(rule.value_type, len(values))
    table.add(values)
    return table


def _cardinality(earlier: VocabularyFile, added: int, rule: VocabularyRule) -> int:
    return rule.first_id + min(earlier.values + added, rule.max_size or earlier.values + added)


def _unrecorded(
    context: BuildContext, feature: str, rule: VocabularyRule, rows: VersionCounts, earlier: VocabularyFile
) -> dict[int, str]:
    """The segments of release 0.2.0 that were encoded with fewer ids. That release gave ids without regard to them."""
    stale = {}
    for number, segment in enumerate(rows.kept):
        if segment.held_out is None and segment.fit:
            files = get_record(context.store, segment.fit, FittedState).features[feature].vocabularies
            if any(file.name == rule.name and file.values < earlier.values for file in files):
                stale[number] = f"it may hold values of `{rule.name}` as unknown that have an id now"
    return stale


def _holders(context: BuildContext, rule: VocabularyRule, kept: Sequence[SegmentCounts], values: pa.Array) -> list[int]:
    """The kept segments that hold any of `values`, or may do."""
    table = _table_of(values, rule)
    return [
        number
        for number, segment in enumerate(kept if len(values) else ())
        if segment.held_out is None
        or any(
            (table.find(held) > 0).any()
            for held, _ in read_entries(context, rule, [*segment.training, *segment.held_out])
        )
    ]


def _without_waiting(
    context: BuildContext, rule: VocabularyRule, rows: VersionCounts, due: pa.RecordBatch, covered: int | None
) -> tuple[pa.RecordBatch, list[int]]:
    """Return the `due` values that can get an id now, and the segments to encode again if too many others wait.

    `covered` is how many training values have an id. It bounds the share that waits, which mostly spares reading the
    kept segments' training counts again.
    """
    if unrecorded := [number for number, segment in enumerate(rows.kept) if segment.held_out is None]:
        return due, unrecorded
    table, free = _table_of(due.column("value"), rule), len(rows.kept)
    # For each due value, the first segment that holds it. New segments come after all kept ones.
    first = np.full(len(due), free)
    counted, total = np.zeros((2, len(due)), np.int64), np.zeros(2, np.int64)
    for number, segment in enumerate([*rows.kept, *rows.new]):
        training = segment.training if covered is None or number >= free else ()
        for side, parts in enumerate((training, segment.held_out or ())):
            for values, counts in read_entries(context, rule, parts):
                found = table.find(values)
                places = found[found > 0] - 1
                first[places] = np.minimum(first[places], number)
                counted[side, places] += counts[found > 0]
                total[side] += counts.sum()
    if covered is not None:
        in_training = to_numpy(due.column("count"))
        first[in_training > counted[0]] = 0
        counted[0], total[0] = in_training, covered + in_training.sum()

    # The limit holds for the training rows and for all rows. Entry n: what waits if segments from n on are encoded.
    counted[1], total[1] = counted.sum(axis=0), total.sum()
    records = np.array([segment.records for segment in (*rows.kept, *rows.new)])
    # Where columns share the vocabulary, all that waits may be in the one with the fewest values.
    column_share = 1.0 if rows.columns == 1 else min(1 / rows.columns, records.sum() / total[1])
    shares = [np.bincount(first, counts, free + 1)[:free] / of for counts, of in zip(counted, total, strict=True)]
    waiting = np.append(0, np.cumsum(shares, axis=1).max(axis=0)) / column_share
    if waiting[free] <= MAX_WAITING:
        return due.filter(to_arrow(first == free)), []
    if covered is not None:
        return _without_waiting(context, rule, rows, due, None)
    # New values qualify in every build, so choose the segments that free the most values for each row encoded again.
    cost = np.cumsum(records[::-1])[::-1][:free]
    start = int(np.where(waiting[:free] <= MAX_WAITING, (waiting[free] - waiting[:free]) / (cost + 1), -1).argmax())
    freed = due.column("value").filter(to_arrow((first >= start) & (first < free)))
    return due, [start + number for number in _holders(context, rule, rows.kept[start:], freed)]
