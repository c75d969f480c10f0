"""Turn counts into vocabularies: fit a new one, or bring an earlier one up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from etl.features.state import VocabularyFile
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.candidates import commonest, due_values, write_vocabulary
from etl.pipeline.fit.counts import Entries, HashRange, add_up, read_entries, summed
from etl.pipeline.fit.extension import FittedVocabulary, extend
from etl.pipeline.fit.statistics import SegmentStats, VersionCounts
from etl.progress import Progress
from etl.storage.arrays import to_arrow
from etl.storage.manifest import Segment
from etl.vocabulary.entries import with_fallbacks
from etl.vocabulary.table import ValueTable, dictionary_of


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
) -> list[FittedVocabulary]:
    """Fit each vocabulary on all segments. The `earlier` ones keep their ids, and change only with `grows`."""
    changing = [n for n in range(len(context.vocabularies)) if grows or n not in earlier]
    counts = {n: VersionCounts.of(context, n, new_stats, old_segments) for n in changing}
    extended = {n: earlier[n] for n in changing if n in earlier and context.vocabularies[n].rule.grows}
    totals = {n: counts[n].training for n in changing}
    if len(new_stats) != 1 or old_segments:
        known = {n: Entries.of_file(file) for n, file in extended.items()}
        ranges = [HashRange(n, inputs, known=known.get(n)) for n, inputs in totals.items()]
        totals = add_up(context, ranges, partial(_total, earlier=extended), "fit: add up segments", executor, progress)
    tasks = [
        partial(extend, context, n, totals[n], counts[n], extended[n], version)
        if n in extended
        else partial(_fit_afresh, context, n, totals[n], earlier.get(n), version)
        for n in changing
    ]
    sizes = [sum(part.size_bytes for part in totals[n]) for n in changing]
    done = dict(zip(changing, executor.run_batched("fit: rank values", tasks, sizes, progress), strict=True))
    return [done.get(n) or FittedVocabulary(earlier[n]) for n in range(len(context.vocabularies))]


def _total(context: BuildContext, hashes: HashRange, earlier: dict[int, VocabularyFile]) -> Entries:
    """Add up a range over all segments, and keep the values that have an id or may get one."""
    index, rule = hashes.vocabulary, context.vocabularies[hashes.vocabulary].rule
    table = ValueTable(
        rule.value_type, earlier[index].values * (hashes.high - hashes.low) >> 32 if index in earlier else 0
    )
    for values, _ in read_entries(context, rule, [earlier[index]] if index in earlier else []):
        table.add(values.filter(to_arrow(hashes.holds(values))))
    numbered = table.size
    inputs = sorted(hashes.inputs, key=lambda part: part.size_bytes)
    summed(context, replace(hashes, inputs=inputs[:-1]), table)
    # An input lists a value once. So a rare value that only the largest input has can get no id, and needs no entry.
    for values, counts in read_entries(context, rule, inputs[-1:]):
        is_missing = table.add_to_known(values, counts) < 0
        if (wanted := is_missing & (counts >= max(rule.min_count, 1)) & hashes.holds(values)).any():
            table.add(values.filter(to_arrow(wanted)), counts[wanted])
    entries, earned = dictionary_of(table), to_arrow(table.counts()[numbered:] >= rule.min_count)
    new = entries[numbered:].filter(earned)
    entries = pa.concat_batches([entries[:numbered], commonest([new], rule.max_size or len(new))])
    return Entries.write(context.staging, "counts/total", entries)


def _fit_afresh(
    context: BuildContext, index: int, totals: list[Entries], earlier: VocabularyFile | None, version: int
) -> FittedVocabulary:
    """Rank the values anew. `earlier` is given only for a vocabulary of counts, which any version's model can use."""
    rule = context.vocabularies[index].rule
    entries = due_values(context, index, totals, ValueTable(rule.value_type), rule.max_size)
    sizes = {min(earlier.sizes, default=version) if earlier else version: rule.first_id + len(entries)}
    return FittedVocabulary(write_vocabulary(context, rule, with_fallbacks(entries, rule), sizes))
