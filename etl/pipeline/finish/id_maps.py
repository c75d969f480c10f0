"""Each prepared run holds ids that are its own. Its maps lead from those to the final ones."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from etl.features.state import VocabularyFile
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import Entries, read_each
from etl.progress import Progress
from etl.shuffle.runs import Maps, Run, read_staged
from etl.storage.ahead import fetched_ahead
from etl.vocabulary.rule import REFUSED

# Runs whose maps share a file and a task.
_LOT_RUNS = 64


def with_maps(
    context: BuildContext, files: list[VocabularyFile], runs: list[Run], executor: Executor, progress: Progress
) -> list[Run]:
    """`files` are by slot."""
    lots = [runs[first : first + _LOT_RUNS] for first in range(0, len(runs), _LOT_RUNS)]
    inputs = {
        (number, slot): [Entries(run.files[0].path, *run.dictionaries[slot]) for run in lot]
        for number, lot in enumerate(lots)
        for slot in range(len(files))
    }
    sizes = {key: files[key[1]].size_bytes + sum(each.size_bytes for each in own) for key, own in inputs.items()}
    order = sorted(inputs, key=lambda key: -sizes[key])
    tasks = [partial(_map, context, key[1], files[key[1]], inputs[key]) for key in order]
    results = executor.run_in_lots("finish: map ids", tasks, [sizes[key] for key in order], progress)
    done, mapped = dict(zip(order, results, strict=True)), []
    for number, lot in enumerate(lots):
        own = [done[number, slot] for slot in range(len(files))]
        paths, refusing = tuple(path for path, _ in own), {place for _, places in own for place in places}
        starts = np.zeros(len(files), np.int64)
        for place, run in enumerate(lot):
            mapped.append(replace(run, maps=Maps(paths, tuple(starts.tolist()), place in refusing)))
            starts += run.map_sizes
    return mapped


def load_maps(context: BuildContext, runs: Sequence[Run]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The maps of these runs in one array, and by the path of a run's file, where each slot's map starts in it."""
    prepared = [(run, run.maps) for run in runs if run.maps]
    maps = np.empty(sum(int(run.map_sizes.sum()) for run, _ in prepared), np.int32)
    starts, filled, reads = dict[str, np.ndarray](), 0, list[tuple[str, int, int, int]]()
    # Neighbouring runs of one lot are read with one request a slot.
    for lot in _neighbours(prepared):
        offsets = np.array([own.starts for _, own in lot], np.int64).reshape(len(lot), -1)
        counts = np.sum([run.map_sizes for run, _ in lot], axis=0)
        shifts = filled + np.cumsum(counts) - counts
        reads += zip(lot[0][1].paths, offsets[0].tolist(), counts.tolist(), shifts.tolist(), strict=True)
        starts |= {run.files[0].path: own - offsets[0] + shifts for (run, _), own in zip(lot, offsets, strict=True)}
        filled += int(np.sum(counts))

    def read(span: tuple[str, int, int, int]) -> None:
        path, first, count, at = span
        maps[at : at + count] = np.frombuffer(read_staged(context.staging, path, 4 * first, 4 * count), np.int32)

    list(fetched_ahead(read, reads, [4 * count for _, _, count, _ in reads], context.ahead_bytes))
    return maps, starts


def _neighbours(prepared: list[tuple[Run, Maps]]) -> list[list[tuple[Run, Maps]]]:
    lots: list[list[tuple[Run, Maps]]] = []
    for _, together in groupby(prepared, lambda pair: pair[1].paths):
        expected = None
        for run, maps in together:
            if maps.starts != expected:
                lots.append([])
            lots[-1].append((run, maps))
            expected = tuple((maps.starts + run.map_sizes).tolist())
    return lots


def _map(context: BuildContext, slot: int, file: VocabularyFile, dictionaries: list[Entries]) -> tuple[str, list[int]]:
    """The file of maps, and which of the runs hold a refused value."""
    rule = context.slots[slot].rule
    vocabulary = file.vocabulary(rule, context.dataset_store)
    path, refusing = f"maps/{uuid.uuid4().hex}", []
    with context.staging.draft("maps") as draft:
        for place, slices in enumerate(read_each(context, rule, dictionaries)):
            ids = [vocabulary.ids(values) for values, _ in slices]
            draft.write(np.concatenate([np.array([rule.missing_id], np.int32), *ids]))
            if any((part == REFUSED).any() for part in ids):
                refusing.append(place)
        draft.publish(path, durable=False)
    return path, refusing
