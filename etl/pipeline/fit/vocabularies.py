"""Turn counts into vocabularies: fit a new one, or add ids to an earlier one."""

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
    new_stats: Sequence[SegmentStats],
    old_segments: Sequence[Segment],
    earlier: Mapping[int, VocabularyFile],
    version: int,
    executor: Executor,
    progress: Progress,
    *,
    grows: bool,
) -> list[VocabularyFile]:
    """One file for each vocabulary. `earlier` ids are kept. Counts in `old_segments` add towards `min_count`."""
    growing = {n for n, vocabulary in enumerate(context.vocabularies) if grows and vocabulary.rule.grows}
    changing = [n for n in range(len(context.vocabularies)) if n not in earlier or n in growing]
    totals = {n: [part for stats in new_stats for part in stats.counts[n]] for n in changing}
    if len(new_stats) != 1 or old_segments:
        keys = {n: context.vocabularies[n].counts_key for n in changing}
        history = {n: [ref for segment in old_segments for ref in segment.summaries.get(keys[n], ())] for n in changing}
        ranges = [HashRange(n, inputs) for n, inputs in totals.items()]
        total = partial(_total, history=history, earlier={n: earlier[n] for n in changing if n in earlier})
        totals = add_up(context, ranges, total, "fit: add up segments", executor, progress)
    tasks = [partial(_rank, context, n, totals[n], earlier.get(n), version) for n in changing]
    sizes = [sum(part.size_bytes for part in totals[n]) for n in changing]
    ranked = dict(zip(changing, executor.run_batched("fit: rank values", tasks, sizes, progress), strict=True))
    return [ranked.get(n) or earlier[n] for n in range(len(context.vocabularies))]


def _total(
    context: BuildContext, hashes: HashRange, history: dict[int, list[FileRef]], earlier: dict[int, VocabularyFile]
) -> Entries:
    """Add up a range over all segments. Only values in new rows can gain an id, so old counts are only looked up."""
    index, rule = hashes.vocabulary, context.vocabularies[hashes.vocabulary].rule
    table = ValueTable(rule.value_type)
    for values, _ in read_entries(context, rule, [earlier[index]] if index in earlier else []):
        table.add(values.filter(to_arrow(hashes.holds(values))))
    numbered = table.size
    summed(context, hashes, table)
    for values, counts in read_entries(context, rule, history[index]):
        table.add_to_known(values, counts)
    entries, earned = dictionary_of(table), to_arrow(table.counts()[numbered:] >= rule.min_count)
    new = entries[numbered:].filter(earned)
    entries = pa.concat_batches([entries[:numbered], _most_frequent([new], rule.max_size or len(new))])
    return Entries.write(context.staging, "counts/total", entries)


def _rank(
    context: BuildContext, index: int, parts: list[Entries], earlier: VocabularyFile | None, version: int
) -> VocabularyFile:
    feature, rule = context.vocabularies[index]
    known = ValueTable(rule.value_type, earlier.values if earlier else 0)
    room = rule.max_size
    if earlier:
        known.add(widened(earlier.read(context.dataset_store), rule))
        ceilings = [ceiling - rule.first_id for ceiling in rule.ceilings if ceiling >= earlier.cardinality]
        room = min((most - known.size for most in (rule.max_size, *ceilings) if most is not None), default=None)
    held = [dictionary_of(known).slice(0, 0)]
    count = kept = size_bytes = needed = 0
    for values, counts in read_entries(context, rule, parts):
        wanted = counts >= rule.min_count
        if known.size:
            wanted &= known.add_to_known(values, counts) < 0
        latest = pa.RecordBatch.from_arrays([values, to_arrow(counts)], ["value", "count"]).filter(to_arrow(wanted))
        count, size_bytes = count + len(latest), size_bytes + latest.column("value").nbytes
        kept = count if room is None else min(count, room)
        needed = max(needed, table_bytes(known.size + kept, known.values().nbytes + size_bytes * kept // max(count, 1)))
        # Past the budget, values are only counted, for the error message.
        if needed <= context.task_bytes:
            held.append(latest)
        if room is not None and sum(map(len, held)) > 1.5 * room:
            held = [_most_frequent(held, room)]
    if needed > context.task_bytes:
        raise BudgetError(
            f"Feature `{feature}`: `{rule.name}` would have {known.size + kept:,} values, which need "
            f"{format_size(needed)} where a task has {format_size(context.task_bytes)}. {rule.remedy} "
            "Or raise --memory, or lower --workers."
        )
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
