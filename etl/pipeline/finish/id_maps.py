"""Map the local ids of each prepared run to the final ids of the vocabularies."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from etl.features.state import VocabularyFile
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.fit.counts import Entries, read_each
from etl.progress import Progress
from etl.shuffle.runs import IdMaps, Run
from etl.shuffle.staged import map_staged
from etl.storage.ahead import prefetched
from etl.vocabulary.rule import REFUSED

# The maps of this many runs share a file and a task.
_RUNS_PER_FILE = 64


def with_maps(
    context: BuildContext, files: list[VocabularyFile], runs: list[Run], executor: Executor, progress: Progress
) -> list[Run]:
    """Stage the id maps of `runs`, and return the runs with `maps` set. `files` has one entry for each vocabulary."""
    groups = [runs[first : first + _RUNS_PER_FILE] for first in range(0, len(runs), _RUNS_PER_FILE)]
    tasks, sizes = {}, {}
    for number, group in enumerate(groups):
        for index, file in enumerate(files):
            inputs = [Entries.of_run(run, index) for run in group]
            tasks[number, index] = partial(_map, context, index, file, inputs)
            sizes[number, index] = file.size_bytes + sum(entries.size_bytes for entries in inputs)
    order = sorted(tasks, key=lambda key: -sizes[key])
    results = executor.run_batched("finish: map ids", [tasks[k] for k in order], [sizes[k] for k in order], progress)
    done, mapped = dict(zip(order, results, strict=True)), []
    for number, group in enumerate(groups):
        written = [done[number, index] for index in range(len(files))]
        paths, refused = tuple(path for path, _ in written), {place for _, places in written for place in places}
        starts = np.zeros(len(files), np.int64)
        for place, run in enumerate(group):
            mapped.append(replace(run, maps=IdMaps(paths, tuple(starts.tolist()), place in refused)))
            starts += run.map_sizes
    return mapped


def load_maps(context: BuildContext, runs: Sequence[Run]) -> dict[str, list[np.ndarray]]:
    """Load the id maps: for each run that has any, by its path, one map for each vocabulary."""
    groups, spans = _neighbours(runs), list[tuple[str, int, int]]()
    for group in groups:
        first, counts = group[0][1], np.sum([run.map_sizes for run, _ in group], axis=0)
        spans += zip(first.paths, (4 * start for start in first.starts), (4 * counts).tolist(), strict=True)
    sizes = [size_bytes for _, _, size_bytes in spans]
    buffers = prefetched(lambda span: map_staged(context.staging, *span), spans, sizes, context.ahead_bytes)
    maps: dict[str, list[np.ndarray]] = {}
    for group in groups:
        for ends in np.cumsum([run.map_sizes for run, _ in group], axis=0).T:
            for (run, _), own in zip(group, np.split(np.frombuffer(next(buffers), np.int32), ends[:-1]), strict=True):
                maps.setdefault(run.files[0].path, []).append(own)
    return maps


def _neighbours(runs: Sequence[Run]) -> list[list[tuple[Run, IdMaps]]]:
    """Group the runs whose maps lie side by side, so that one request for each vocabulary reads them all."""
    groups: list[list[tuple[Run, IdMaps]]] = []
    expected = None
    for run in runs:
        if maps := run.maps:
            if (maps.paths, maps.starts) != expected:
                groups.append([])
            groups[-1].append((run, maps))
            expected = maps.paths, tuple((maps.starts + run.map_sizes).tolist())
    return groups


def _map(context: BuildContext, index: int, file: VocabularyFile, dictionaries: list[Entries]) -> tuple[str, list[int]]:
    """Write one vocabulary's maps for several runs. Returns the path, and which of the runs hold a refused value."""
    rule = context.vocabularies[index].rule
    vocabulary = file.vocabulary(rule, context.dataset_store)
    path, refused = f"maps/{uuid.uuid4().hex}", []
    with context.staging.draft("maps") as draft:
        for place, slices in enumerate(read_each(context, rule, dictionaries)):
            ids = [vocabulary.ids(values) for values, _ in slices]
            draft.write(np.concatenate([np.array([rule.missing_id], np.int32), *ids]))
            if any((part == REFUSED).any() for part in ids):
                refused.append(place)
        draft.publish(path, durable=False)
    return path, refused
