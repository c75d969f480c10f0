"""Fitting vocabularies exactly, in bounded memory.

Each run holds ids that are its own, and a dictionary of their values and counts. Three rounds of tasks follow: add up
the counts, a hash range at a time; rank the values that earned an id; and map each run's ids to the final ones.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import BudgetError, InputError
from etl.features.state import VocabularyFile
from etl.options import format_size
from etl.pipeline.cluster import Cluster
from etl.pipeline.job import Job
from etl.pipeline.runs import Run, read_staged
from etl.progress import Progress
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes
from etl.vocabulary.ids import Vocabulary
from etl.vocabulary.rule import REFUSED, VocabularyRule
from etl.vocabulary.table import ValueTable, hashes_of, table_bytes

# Runs whose maps share a file and a task.
_LOT_RUNS = 64
_SLICE_VALUES = 1 << 16


@dataclass(frozen=True)
class Maps:
    """Where each run's ids are mapped to the final ones: in a file for each slot and lot of runs."""

    paths: dict[tuple[int, int], str]
    starts: np.ndarray
    """By run and slot: the map's first entry in its file."""
    sizes: np.ndarray
    refusing: frozenset[int]
    """The runs that hold a value which is refused."""

    def size_bytes(self, run: Run) -> int:
        return 0 if run.number is None else 4 * int(self.sizes[run.number].sum())

    def load(self, job: Job, runs: Sequence[Run]) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The maps of these runs in one array, and by run, where each slot's map starts in it."""
        numbers = np.array([run.number for run in runs if run.number is not None], np.int64)
        maps = np.empty(int(self.sizes[numbers].sum()), np.int32)
        starts = np.zeros((len(numbers), self.sizes.shape[1]), np.int64)
        filled = 0
        # Neighbouring runs of one lot are read with one request.
        breaks = 1 + np.flatnonzero((np.diff(numbers) != 1) | (np.diff(numbers // _LOT_RUNS) != 0))
        for places in np.split(np.arange(len(numbers)), breaks) if len(numbers) else ():
            lot = numbers[places]
            for slot in range(self.sizes.shape[1]):
                first, count = int(self.starts[lot[0], slot]), int(self.sizes[lot, slot].sum())
                data = read_staged(job.staging, self.paths[slot, lot[0] // _LOT_RUNS], 4 * first, 4 * count)
                maps[filled : filled + count] = np.frombuffer(data, np.int32)
                starts[places, slot] = self.starts[lot, slot] - first + filled
                filled += count
        return maps, dict(zip(numbers.tolist(), starts, strict=True))


@dataclass(frozen=True)
class Vocabularies:
    files: list[VocabularyFile]
    """By slot."""
    counts: list[list[FileRef]]
    """By slot: the count of every training value, those too rare for an id included."""
    maps: Maps


@dataclass(frozen=True)
class _Dictionary:
    path: str
    offset: int
    size_bytes: int
    entries: int


@dataclass(frozen=True)
class _Counted:
    file: FileRef
    candidates: int
    candidate_bytes: int


def dictionary_of(table: ValueTable) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([table.values(), to_arrow(table.counts())], ["value", "count"])


def fit_vocabularies(
    job: Job, runs: list[Run], frozen: list[VocabularyFile] | None, cluster: Cluster, progress: Progress
) -> Vocabularies:
    """With `frozen` vocabularies, by slot, the values are counted and mapped but not ranked."""
    rules = [rule for _, rule in job.vocabularies]
    slots = range(len(rules))
    dictionaries = [
        [_Dictionary(run.files[0].path, *run.dictionaries[slot].tolist()) for run in runs] for slot in slots
    ]
    # The largest first, so that no worker is left with one at the end.
    by_size = sorted(slots, key=lambda slot: -sum(own.size_bytes for own in dictionaries[slot]))

    ranges = [
        (slot, part, parts) for slot in by_size for parts in [_parts(job, dictionaries[slot])] for part in range(parts)
    ]
    tasks = [partial(_count, job, slot, dictionaries[slot], part, parts) for slot, part, parts in ranges]
    counted: list[list[_Counted]] = [[] for _ in slots]
    for (slot, _, _), result in zip(ranges, cluster.run("fit: count values", tasks, progress), strict=True):
        counted[slot].append(result)

    refs = [[part.file for part in own] for own in counted]
    if (files := frozen) is None:
        for slot in slots:
            _check_size(job, slot, counted[slot])
        files = cluster.run("fit: rank values", [partial(_rank, job, slot, refs[slot]) for slot in slots], progress)

    lots = [(slot, first) for slot in by_size for first in range(0, len(runs), _LOT_RUNS)]
    mappers = [
        partial(_map, job, slot, files[slot], dictionaries[slot][first : first + _LOT_RUNS]) for slot, first in lots
    ]
    mapped = dict(zip(lots, cluster.run("fit: map ids", mappers, progress), strict=True))
    sizes = np.array([run.dictionaries[:, 2] + 1 for run in runs], np.int64).reshape(len(runs), len(rules))
    starts = np.concatenate(
        [np.cumsum(lot, axis=0) - lot for lot in np.split(sizes, range(_LOT_RUNS, len(runs), _LOT_RUNS))]
    )
    paths = {(slot, first // _LOT_RUNS): path for (slot, first), (path, _) in mapped.items()}
    refusing = frozenset(first + place for (_, first), (_, places) in mapped.items() for place in places)
    return Vocabularies(files, refs, Maps(paths, starts, sizes, refusing))


def _parts(job: Job, dictionaries: list[_Dictionary]) -> int:
    """Enough hash ranges for each to fit in memory, even if no two runs share a value."""
    entries, size_bytes = sum(own.entries for own in dictionaries), sum(own.size_bytes for own in dictionaries)
    free_bytes = max(job.task_bytes - max(own.size_bytes for own in dictionaries), job.task_bytes // 2)
    return 1 + table_bytes(entries, size_bytes - 8 * entries) // min(free_bytes, 1 << 32)


def _check_size(job: Job, slot: int, counted: list[_Counted]) -> None:
    feature, rule = job.vocabularies[slot]
    values, size_bytes = sum(part.candidates for part in counted), sum(part.candidate_bytes for part in counted)
    kept = min(values, rule.max_size or values)
    needed = table_bytes(kept, size_bytes * kept // max(values, 1))
    if needed > job.task_bytes:
        raise BudgetError(
            f"Feature `{feature}`: `{rule.name}` would have {kept:,} values, which need {format_size(needed)} where a "
            f"task has {format_size(job.task_bytes)}. {rule.remedy} Or raise --memory, or lower --workers."
        )


def _read(job: Job, rule: VocabularyRule, dictionary: _Dictionary) -> Iterator[pa.RecordBatch]:
    data = read_staged(job.staging, dictionary.path, dictionary.offset, dictionary.size_bytes)
    entries = pa.ipc.read_record_batch(data, pa.schema({"value": rule.value_type, "count": pa.int64()}))
    return (entries.slice(first, _SLICE_VALUES) for first in range(0, entries.num_rows, _SLICE_VALUES))


def _count(job: Job, slot: int, dictionaries: list[_Dictionary], part: int, parts: int) -> _Counted:
    rule = job.vocabularies[slot][1]
    table = ValueTable(rule.value_type, max(own.entries for own in dictionaries) // parts)
    for entries in (entries for dictionary in dictionaries for entries in _read(job, rule, dictionary)):
        wanted = to_numpy(entries.column("count")) > 0
        if parts > 1:
            # The table's slots go by the hash's low bits, so the ranges go by its high ones.
            wanted &= (hashes_of(entries.column("value")) >> np.uint64(32)) * np.uint64(parts) >> np.uint64(32) == part
        own = entries if wanted.all() else entries.filter(to_arrow(wanted))
        table.add(own.column("value"), to_numpy(own.column("count")))
    counts = dictionary_of(table)
    del table
    candidates = _candidates(counts, rule)
    file = put(job.pending, "fitted/counts", ".arrow", table_to_bytes(counts), durable=False)
    return _Counted(file, candidates.num_rows, candidates.column("value").nbytes)


def _candidates(counts: pa.RecordBatch, rule: VocabularyRule) -> pa.RecordBatch:
    return counts.filter(to_arrow(to_numpy(counts.column("count")) >= rule.min_count))


def _rank(job: Job, slot: int, files: list[FileRef]) -> VocabularyFile:
    rule = job.vocabularies[slot][1]
    by_count = [("count", "descending"), ("value", "ascending")]
    kept: list[pa.RecordBatch] = []
    for file in files:
        kept += [_candidates(counts, rule) for counts in table_from_bytes(get(job.pending, file)).to_batches()]
        if rule.max_size is not None and sum(part.num_rows for part in kept) > rule.max_size:
            joined = pa.concat_batches(kept)
            kept = [joined.take(pc.select_k_unstable(joined, rule.max_size, by_count))]
    joined = pa.concat_batches(kept)
    ranked = joined.take(pc.sort_indices(joined, by_count if rule.order == "count" else by_count[1:]))
    try:
        ranked.validate(full=True)
    except pa.ArrowInvalid as error:
        raise InputError(f"Column `{rule.name}` holds a value that is not valid {rule.value_type}: {error}.") from None
    ref = put(job.pending, "fitted/vocabulary", ".arrow", table_to_bytes(ranked), durable=False)
    return VocabularyFile(**dict(ref), name=rule.name, first_id=rule.first_id, values=ranked.num_rows)


def _map(job: Job, slot: int, file: VocabularyFile, dictionaries: list[_Dictionary]) -> tuple[str, list[int]]:
    """The file of maps, and which of the runs hold a refused value."""
    rule = job.vocabularies[slot][1]
    vocabulary = Vocabulary(rule, file.read(job.kept))
    path, refusing = f"maps/{uuid.uuid4().hex}", []
    with job.staging.draft("maps") as draft:
        for place, dictionary in enumerate(dictionaries):
            ids = [vocabulary.ids(entries.column("value")) for entries in _read(job, rule, dictionary)]
            draft.write(np.concatenate([[rule.missing_id], *ids]).astype(np.int32).tobytes())
            if any((part == REFUSED).any() for part in ids):
                refusing.append(place)
        draft.publish(path, durable=False)
    return path, refusing
