"""From counts to vocabularies: fitting one afresh, or giving further ids to an earlier one."""

from collections.abc import Mapping, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import BudgetError, InputError
from etl.features.state import VocabularyFile
from etl.options import format_size
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import Entries, HashRange, add_up, read_entries, summed
from etl.pipeline.fit.statistics import SegmentStats
from etl.progress import Progress
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.manifest import Segment
from etl.storage.records import FileRef, put, table_to_bytes
from etl.vocabulary.ids import fallback_ids, widened
from etl.vocabulary.ranking import most_frequent
from etl.vocabulary.table import ValueTable, dictionary_of, table_bytes

_BY_COUNT = [("count", "descending"), ("value", "ascending")]


def fit_vocabularies(
    context: BuildContext,
    tallies: Sequence[SegmentStats],
    standing: Sequence[Segment],
    earlier: Mapping[int, VocabularyFile],
    version: int,
    executor: Executor,
    progress: Progress,
    *,
    grows: bool,
) -> list[VocabularyFile]:
    """By slot. The `earlier` ones keep their ids. The `standing` segments' counts help a value to earn one."""
    due = [n for n, slot in enumerate(context.slots) if n not in earlier or (grows and slot.rule.grows)]
    totals = {slot: [part for tally in tallies for part in tally.counts[slot]] for slot in due}
    if len(tallies) != 1 or standing:
        history = {
            n: [ref for own in standing for ref in own.summaries.get(context.slots[n].counts_key, ())] for n in due
        }
        shares = [HashRange(slot, inputs) for slot, inputs in totals.items()]
        total = partial(_total, history=history, earlier={n: earlier[n] for n in due if n in earlier})
        totals = add_up(context, shares, total, "fit: add up segments", executor, progress)
    tasks = [partial(_rank, context, slot, totals[slot], earlier.get(slot), version) for slot in due]
    sizes = [sum(part.size_bytes for part in totals[slot]) for slot in due]
    ranked = dict(zip(due, executor.run_in_lots("fit: rank values", tasks, sizes, progress), strict=True))
    return [ranked.get(slot) or earlier[slot] for slot in range(len(context.slots))]


def _total(
    context: BuildContext, share: HashRange, history: Mapping[int, list[FileRef]], earlier: Mapping[int, VocabularyFile]
) -> Entries:
    """Only a value of the new rows can newly earn an id, so the old counts are looked up and never held."""
    rule = context.slots[share.slot].rule
    table = ValueTable(rule.value_type)
    for values, _ in read_entries(context, rule, [earlier[share.slot]] if share.slot in earlier else []):
        table.add(values.filter(to_arrow(share.holds(values))))
    numbered = table.size
    summed(context, share, table)
    for values, counts in read_entries(context, rule, history[share.slot]):
        table.add_to_known(values, counts)
    entries, earned = dictionary_of(table), to_arrow(table.counts()[numbered:] >= rule.min_count)
    new = entries[numbered:].filter(earned)
    entries = pa.concat_batches([entries[:numbered], _most_frequent([new], rule.max_size or len(new))])
    return Entries.of_file(
        put(context.staging, "counts/total", ".arrow", table_to_bytes(entries), durable=False), len(entries)
    )


def _rank(
    context: BuildContext, slot: int, parts: list[Entries], earlier: VocabularyFile | None, version: int
) -> VocabularyFile:
    rule = context.slots[slot].rule
    known = ValueTable(rule.value_type, earlier.values if earlier else 0)
    room = rule.max_size
    if earlier:
        known.add(widened(earlier.read(context.dataset_store), rule))
        ceilings = [ceiling - rule.first_id for ceiling in rule.ceilings if ceiling >= earlier.cardinality]
        room = min((most - known.size for most in (rule.max_size, *ceilings) if most is not None), default=None)
    held = [dictionary_of(known).slice(0, 0)]
    count = size_bytes = needed = 0
    for values, counts in read_entries(context, rule, parts):
        wanted = counts >= rule.min_count
        if known.size:
            wanted &= known.add_to_known(values, counts) < 0
        latest = pa.RecordBatch.from_arrays([values, to_arrow(counts)], ["value", "count"]).filter(to_arrow(wanted))
        count, size_bytes = count + len(latest), size_bytes + latest.column("value").nbytes
        # Past the budget they are only counted, for the message.
        needed = max(needed, _needed_bytes(known, count, size_bytes, room))
        if needed <= context.task_bytes:
            held.append(latest)
        if room is not None and sum(map(len, held)) > 1.5 * room:
            held = [_most_frequent(held, room)]
    _check_size(context, slot, known.size + (count if room is None else min(count, room)), needed)
    new = pa.concat_batches(held) if room is None else _most_frequent(held, room)
    new = new.take(pc.sort_indices(new, _BY_COUNT if rule.order == "count" else _BY_COUNT[1:]))
    try:
        new.validate(full=True)
    except pa.ArrowInvalid as error:
        raise InputError(f"Column `{rule.name}` holds a value that is not valid {rule.value_type}: {error}.") from None
    ranked = pa.concat_batches([dictionary_of(known), new])
    if rule.unknown_ids > 1:
        ranked = ranked.append_column("fallback", to_arrow(fallback_ids(rule, ranked.column("value"))))
    ref = put(context.pending, "fitted/vocabulary", ".arrow", table_to_bytes(ranked), durable=False)
    sizes = dict(earlier.sizes) if earlier else {}
    sizes |= {version: rule.first_id + len(ranked)} if len(new) or not sizes else {}
    return VocabularyFile(**dict(ref), name=rule.name, first_id=rule.first_id, values=len(ranked), sizes=sizes)


def _most_frequent(parts: list[pa.RecordBatch], count: int) -> pa.RecordBatch:
    joined = pa.concat_batches(parts)
    values, counts = most_frequent(joined.column("value"), to_numpy(joined.column("count")), count)
    return pa.RecordBatch.from_arrays([values, to_arrow(counts)], schema=joined.schema)


def _needed_bytes(known: ValueTable, count: int, size_bytes: int, room: int | None) -> int:
    kept = count if room is None else min(count, room)
    return table_bytes(known.size + kept, known.values().nbytes + size_bytes * kept // max(count, 1))


def _check_size(context: BuildContext, slot: int, values: int, needed: int) -> None:
    if needed > context.task_bytes:
        feature, rule = context.slots[slot]
        raise BudgetError(
            f"Feature `{feature}`: `{rule.name}` would have {values:,} values, which need {format_size(needed)} where "
            f"a task has {format_size(context.task_bytes)}. {rule.remedy} Or raise --memory, or lower --workers."
        )
