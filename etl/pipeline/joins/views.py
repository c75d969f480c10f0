"""Scan the source for what each new segment asks of the tables: its range of times, and its keys."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from etl.joins.bound import BoundJoins
from etl.joins.keys import canonical_keys
from etl.joins.links import Link
from etl.pipeline.joins.visible import View, has_joined_history
from etl.pipeline.joins.work import JoinWork, key_hashes
from etl.pipeline.task_sizes import in_tasks
from etl.shuffle.context import RunTasks
from etl.sources.listing import SourceFile
from etl.sources.units import Unit
from etl.storage.arrays import to_arrow
from etl.storage.records import FileRef, get, put

# A segment with more keys than this is rebuilt by any change of a table without time.
_MOST_KEYS = 1 << 21


@dataclass(frozen=True)
class _Asked:
    times: list[int]
    keys: dict[str, FileRef | None]


def find_views(work: JoinWork, segments: Sequence[tuple[list[SourceFile], list[Unit]]], run: RunTasks) -> list[View]:
    """A view for each segment. Its files of keys are pending in `work.context`."""
    by_key = [link.name for link in _recorded_links(work.joins)]
    all_units = sum(len(units) for _, units in segments)
    groups = [in_tasks(units, all_units) for _, units in segments]
    tasks = [partial(_scan, work, units) for own in groups for units in own]
    found = iter(run("scan keys", tasks) if by_key or work.joins.scale else [_Asked([], {})] * len(tasks))
    parts = [list(islice(found, len(own))) for own in groups]
    merges = [partial(_merge_keys, work, [part.keys[name] for part in asked]) for asked in parts for name in by_key]
    merged, views = iter(run("merge keys", merges)), []
    for (files, _), asked in zip(segments, parts, strict=True):
        times = [time for part in asked for time in part.times]
        keys = {name: ref for name in by_key if (ref := next(merged))}
        names = tuple((file.split, file.name) for file in files)
        views.append(View(files=names, times=(min(times), max(times)) if times else None, keys=keys))
    return views


def _recorded_links(joins: BoundJoins) -> list[Link]:
    """The links to tables without time whose keys are known before any join."""
    direct = [link for link in joins.links if set(link.ours.columns).isdisjoint(joins.schema.names)]
    return [] if has_joined_history(joins) else [link for link in direct if link.scale is None]


def _scan(work: JoinWork, units: Sequence[Unit]) -> _Asked:
    links, ends = _recorded_links(work.joins), list[int]()
    staged: dict[str, np.ndarray | None] = {link.name: np.zeros(0, np.uint64) for link in links}
    for unit in units:
        hashes = {name: [keys] for name, keys in staged.items() if keys is not None}
        for _, columns, times, ledger in work.definitions.chunks(work.joins.source, unit):
            if times is not None and ledger.kept.any():
                ends += [int(times[ledger.kept].min()), int(times[ledger.kept].max())]
            for link in (link for link in links if link.name in hashes):
                keys = canonical_keys([columns[name] for name in link.ours.columns], link.ours.forms)
                hashes[link.name].append(_distinct(key_hashes(keys.filter(to_arrow(ledger.kept)).drop_null())))
        staged |= {name: _union(parts) for name, parts in hashes.items()}
    return _Asked(
        [min(ends), max(ends)] if ends else [],
        {
            name: None if keys is None else put(work.context.staging, "keys/unit", "", keys.tobytes(), durable=False)
            for name, keys in staged.items()
        },
    )


def _merge_keys(work: JoinWork, refs: list[FileRef | None]) -> FileRef | None:
    context = work.context
    keys = None if None in refs else _union(np.frombuffer(get(context.staging, ref), "<u8") for ref in refs if ref)
    return None if keys is None else put(context.pending, "inputs/keys", ".bin", keys.tobytes(), durable=False)


def _union(parts: Iterable[np.ndarray]) -> np.ndarray | None:
    """The distinct hashes in order, or None if they are too many."""
    held = [np.zeros(0, np.uint64)]
    for part in parts:
        held.append(part)
        if sum(map(len, held[1:])) > _MOST_KEYS // 2:
            held = [_distinct(np.concatenate(held))]
        if len(held[0]) > _MOST_KEYS:
            return None
    keys = _distinct(np.concatenate(held))
    return keys if len(keys) <= _MOST_KEYS else None


def _distinct(hashes: np.ndarray) -> np.ndarray:
    ordered = np.sort(hashes)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])] if len(ordered) else ordered
