"""Merge stored segments: their shards, and all that the manifest keeps about them."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import pyarrow as pa

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.compact.choice import source_bytes
from etl.pipeline.compact.shards import merge_shards
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.merging import merged_fit, merged_summaries
from etl.pipeline.plan.time_scan import sketch_to_bytes, stored_sketch
from etl.pipeline.prepare.row_lists import lists_of
from etl.progress import Progress
from etl.storage.manifest import Accounts, Segment, shards_of, with_shards
from etl.storage.records import get, load_json, put
from etl.storage.splits import ROWS, TIMES, united

Entry = TypeVar("Entry", bound=Segment | None)

# Up to this size, merging in the calling process is quicker than starting workers.
_SMALL_BYTES = 64 << 20


def compacted(
    context: BuildContext,
    schema: pa.Schema,
    layout: Sequence[Entry],
    sets: Sequence[Sequence[int]],
    executor: Executor,
    progress: Progress,
) -> tuple[list[Entry | Segment], dict[int, int]]:
    """Merge the segments at each set of places into one, which takes the first place. Its files are pending.

    Also returns, by the new place of each merged segment, how many it was made of.
    """
    entries: dict[int, tuple[Entry | Segment, int]] = {place: (entry, 1) for place, entry in enumerate(layout)}
    try:
        for places in sets:
            members = [entry for entry, _ in map(entries.pop, places) if isinstance(entry, Segment)]
            entries[places[0]] = _merged(context, schema, members, executor, progress), len(members)
    except BaseException:
        executor.stop_tasks()
        raise
    ordered = [entries[place] for place in sorted(entries)]
    return [entry for entry, _ in ordered], {place: count for place, (_, count) in enumerate(ordered) if count > 1}


def _merged(
    context: BuildContext, schema: pa.Schema, segments: list[Segment], executor: Executor, progress: Progress
) -> Segment:
    store, pending = context.dataset_store, context.pending
    shards = [shards_of(store, segment) for segment in segments]
    executor = executor.for_work(small=sum(shard.size_bytes for held in shards for shard in held) <= _SMALL_BYTES)
    lists = dict.fromkeys(segment.inputs for segment in segments if segment.inputs)
    files = [entry for ref in lists for entry in load_json(get(store, ref), ref.path)]
    summaries = merged_summaries(context, segments, executor, progress)
    if row_lists := lists_of(segments):
        summaries[ROWS] = tuple(row_lists)
    if sketch := stored_sketch(store, segments):
        summaries[TIMES] = (put(pending, "fitted/times", ".arrow", sketch_to_bytes(sketch), durable=False),)
    merged = Segment(
        source=segments[0].source,
        accounts=Accounts.total(segment.accounts for segment in segments),
        fit=merged_fit(context, segments),
        inputs=put(pending, "inputs/files", ".json", json.dumps(files).encode(), durable=False),
        source_bytes=sum(source_bytes(store, segment) for segment in segments),
        linked=tuple(dict.fromkeys(ref for segment in segments for ref in segment.linked)),
        rejected=tuple(ref for segment in segments for ref in segment.rejected),
        examples=tuple(ref for segment in segments for ref in segment.examples),
        summaries=summaries,
        missing=dict(sum((Counter(segment.missing) for segment in segments), Counter[str]())),
        times=united(segment.times for segment in segments),
    )
    return with_shards(pending, merged, merge_shards(context, schema, shards, executor, progress))
