"""Fit the tables of out-of-fold encoders: merge the staged sums by key, in bounded memory and in a fixed order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import BudgetError
from etl.features.base import Summary
from etl.features.folds import TABLE, OutOfFoldEncoder, added_up, sums_type
from etl.features.state import FeatureState
from etl.options import format_size
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.statistics import STATISTICS, SegmentStats
from etl.pipeline.prepare import summaries
from etl.progress import Progress
from etl.shuffle.staged import read_staged
from etl.storage.manifest import Segment
from etl.storage.records import FileRef, put, table_to_bytes

_FAN_IN = 16
# Every task that finishes rows holds all the tables, which may take this share of its memory.
_TABLES_SHARE = 0.25
_REASON = "its training rows have changed"


@dataclass(frozen=True)
class TargetMeans:
    features: dict[str, FeatureState] = field(default_factory=dict)
    stale: dict[int, str] = field(default_factory=dict)
    """The old segments that must be encoded again, by index, with the reasons."""
    refitted: dict[str, str] = field(default_factory=dict)
    """For each feature that had a table, why it has a new one."""


def fit_target_means(
    context: BuildContext,
    new_stats: Sequence[SegmentStats],
    old_segments: Sequence[Segment],
    earlier: Mapping[str, FeatureState],
    executor: Executor,
    progress: Progress,
) -> TargetMeans:
    """Keep each `earlier` table that still fits. A new one changes every row, and so makes all old segments stale."""
    encoders = _encoders(context)
    if not encoders:
        return TargetMeans()
    new_refs = [stats.statistics for stats in new_stats if stats.statistics]
    old_refs = [ref for segment in old_segments for ref in segment.summaries.get(STATISTICS, ())]
    new_rows, old_rows = (_summaries(context, refs, executor, progress) for refs in (new_refs, old_refs))
    features, refitted = dict[str, FeatureState](), dict[str, str]()
    for name, encoder in encoders.items():
        parts = [rows[name] for rows in (old_rows, new_rows) if name in rows]
        every_row, before = encoder.merge(*parts) if len(parts) == 2 else parts[0], earlier.get(name)
        if before and context.spec.update == "freeze":
            features[name] = before
        elif before and (state := encoder.kept_state(before.state, every_row, new_rows.get(name))):
            features[name] = before.model_copy(update={"state": state})
        elif old_segments:
            reason = f"the means of feature `{name}` have changed"
            return TargetMeans(stale=dict.fromkeys(range(len(old_segments)), reason))
        else:
            files, state = [ref for stats in new_stats for ref in stats.sums.get(name, ())], encoder.fit(every_row)
            table = _fit_table(context, name, files, state, executor, progress)
            features[name] = context.features[name].model_copy(update={"state": state, "assets": {TABLE: table}})
            refitted |= {name: _REASON} if before else {}
    return TargetMeans(features, refitted=refitted)


def _encoders(context: BuildContext) -> dict[str, OutOfFoldEncoder]:
    return {encoder.name: encoder for encoder in context.encoders if isinstance(encoder, OutOfFoldEncoder)}


def _summaries(
    context: BuildContext, refs: list[FileRef], executor: Executor, progress: Progress
) -> dict[str, Summary]:
    if not refs:
        return {}
    task = partial(_merged_summaries, context, summaries.premerge(context, refs, executor, progress))
    return executor.run("fit: merge summaries", [task], Progress())[0]


def _merged_summaries(context: BuildContext, refs: list[FileRef]) -> dict[str, Summary]:
    merged = summaries.merged(context, refs)
    return {name: merged[name] for name in _encoders(context)}


def _fit_table(
    context: BuildContext,
    name: str,
    files: list[FileRef],
    state: dict[str, Any],
    executor: Executor,
    progress: Progress,
) -> FileRef:
    while len(files) > _FAN_IN:
        groups = [files[start : start + _FAN_IN] for start in range(0, len(files), _FAN_IN)]
        tasks = [partial(_merge_files, context, name, group) for group in groups]
        files = executor.run("fit: add up targets", tasks, progress)
    return executor.run("fit: target means", [partial(_write_table, context, name, files, state)], progress)[0]


def _merged(context: BuildContext, name: str, files: list[FileRef]) -> Iterator[np.ndarray]:
    """Yield the sums over all `files`, in the order of their keys."""
    kind = sums_type(_encoders(context)[name].folds)
    step = kind.itemsize * max(1, min(context.task_bytes // (16 * _FAN_IN), 4 << 20) // kind.itemsize)
    held, read = [np.zeros(0, kind) for _ in files], [0] * len(files)
    while True:
        for n, file in enumerate(files):
            if not len(held[n]) and (size_bytes := min(step, file.size_bytes - read[n])):
                held[n] = np.frombuffer(read_staged(context.staging, file.path, read[n], size_bytes), kind)
                read[n] += size_bytes
        if not any(map(len, held)):
            return
        # No unread entry has a key up to this one.
        last = min(entries["key"][-1] for entries in held if len(entries))
        cuts = [entries["key"].searchsorted(last, "right") for entries in held]
        yield added_up([entries[:cut] for entries, cut in zip(held, cuts, strict=True)])
        held = [entries[cut:] for entries, cut in zip(held, cuts, strict=True)]


def _merge_files(context: BuildContext, name: str, files: list[FileRef]) -> FileRef:
    with context.staging.draft("counts") as draft:
        for sums in _merged(context, name, files):
            draft.write(sums.tobytes())
        ref = FileRef(path=f"counts/sums-{draft.checksum}", size_bytes=draft.size_bytes, checksum=draft.checksum)
        draft.publish(ref.path, durable=False)
    return ref


def _write_table(context: BuildContext, name: str, files: list[FileRef], state: dict[str, Any]) -> FileRef:
    encoders = _encoders(context)
    encoder, room = encoders[name], int(context.task_bytes * _TABLES_SHARE) // len(encoders)
    held = [encoder.table(np.zeros(0, sums_type(encoder.folds)), state)]
    values = size_bytes = 0
    for sums in _merged(context, name, files):
        rows = encoder.table(sums, state)
        values, size_bytes = values + len(rows), size_bytes + rows.nbytes
        # Past the budget, values are only counted, for the error message.
        if size_bytes <= room:
            held.append(rows)
    if size_bytes > room:
        raise BudgetError(
            f"Feature `{name}` would have means for {values:,} values, which need {format_size(size_bytes)} where a "
            f"task has {format_size(room)} for them. Raise `min_count`. Or raise --memory, or lower --workers."
        )
    return put(context.pending, "fitted/asset", ".bin", table_to_bytes(pa.concat_batches(held)), durable=False)
