"""Choose the values that should get an id, within a task's memory, and store a vocabulary."""

import pyarrow as pa

from etl.errors import BudgetError, InputError
from etl.features.state import VocabularyFile
from etl.options import format_size
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import Entries, read_entries
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import put, table_to_bytes
from etl.vocabulary.entries import ranked
from etl.vocabulary.ranking import most_frequent
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.table import ValueTable, dictionary_of, table_bytes


def due_values(
    context: BuildContext, index: int, totals: list[Entries], known: ValueTable, room: int | None
) -> pa.RecordBatch:
    """The `room` commonest values that reach `min_count` and are not `known`, ranked, with their counts."""
    feature, rule = context.vocabularies[index]
    held = [dictionary_of(known).slice(0, 0)]
    count = size = size_bytes = needed = 0
    for values, counts in read_entries(context, rule, totals):
        wanted = counts >= rule.min_count
        if known.size:
            wanted &= known.find(values) < 0
        latest = pa.RecordBatch.from_arrays([values, to_arrow(counts)], ["value", "count"]).filter(to_arrow(wanted))
        count, size_bytes = count + len(latest), size_bytes + latest.column("value").nbytes
        size = min(known.size + count, rule.max_size or known.size + count)
        value_bytes = known.values().nbytes + size_bytes * (size - known.size) // max(count, 1)
        needed = max(needed, table_bytes(size, value_bytes))
        # Past the budget, values are only counted, for the error message.
        if needed <= context.task_bytes:
            held.append(latest)
        if room is not None and sum(map(len, held)) > 1.5 * room:
            held = [commonest(held, room)]
    if needed > context.task_bytes:
        raise BudgetError(
            f"Feature `{feature}`: `{rule.name}` would have {size:,} values, which need "
            f"{format_size(needed)} where a task has {format_size(context.task_bytes)}. {rule.remedy} "
            "Or raise --memory, or lower --workers."
        )
    due = ranked(pa.concat_batches(held) if room is None else commonest(held, room), rule)
    try:
        due.validate(full=True)
    except pa.ArrowInvalid as error:
        raise InputError(f"Column `{rule.name}` holds a value that is not valid {rule.value_type}: {error}.") from None
    return due


def commonest(parts: list[pa.RecordBatch], count: int) -> pa.RecordBatch:
    joined = pa.concat_batches(parts)
    values, counts = most_frequent(joined.column("value"), to_numpy(joined.column("count")), count)
    return pa.RecordBatch.from_arrays([values, to_arrow(counts)], schema=joined.schema)


def write_vocabulary(
    context: BuildContext, rule: VocabularyRule, entries: pa.RecordBatch, sizes: dict[int, int]
) -> VocabularyFile:
    ref = put(context.pending, "fitted/vocabulary", ".arrow", table_to_bytes(entries), durable=False)
    reassigned = int(to_numpy(entries.column("since")).max()) if "since" in entries.schema.names else 0
    return VocabularyFile(
        **dict(ref), name=rule.name, first_id=rule.first_id, values=len(entries), sizes=sizes, reassigned=reassigned
    )
