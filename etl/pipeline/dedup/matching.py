"""Apply one rule of `dedup`: sort the signatures by key, and find for each duplicate the row that it repeats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from etl.curation.minhash import Matcher
from etl.curation.options import Dedup
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.blocks import Arrays
from etl.pipeline.dedup.record import Span
from etl.pipeline.dedup.signatures import KEYS, ORDER, SKETCH, read_span
from etl.pipeline.dedup.verdicts import Verdicts
from etl.shuffle.exchange import Partition
from etl.shuffle.keys import KEY_BITS
from etl.shuffle.runs import Run, staged_rows, write_runs
from etl.sources.units import POSITION_BITS, split_origins
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import FileRef, get, put

PLACE, SURVIVOR, WORD = "place", "survivor", "word"
# The parts of a task's memory in which rows wait to be sorted: by key, and, beside a merge, by place.
_KEY_SHARE, PLACE_SHARE = 0.7, 0.3
_BATCH_BYTES = 4 << 20
# With n bits for each new key, the Bloom filter lets one in n of the other keys through.
_FILTER_BITS, _FEWEST_FILTER_BITS = 64, 4


@dataclass(frozen=True)
class Matching:
    context: BuildContext
    number: int
    rule: Dedup
    first_new: int
    """The place of the first new row. Rows before it keep their verdicts."""

    def key_filter(self, spans: Sequence[Span], keys: int) -> FileRef:
        """Stage a Bloom filter of the keys of these spans, of which there are about `keys`."""
        bits = np.zeros(min(keys * _FILTER_BITS // 8, self.context.task_bytes // 8), np.uint8)
        for _, arrays in (part for span in spans for part in self._rows(span)):
            np.bitwise_or.at(bits, *_bit_of(self._words(arrays).reshape(-1), len(bits)))
        return put(self.context.staging, "dedup/filter", "", bits.data, durable=False)

    def can_filter(self, keys: int) -> bool:
        return 0 < keys * _FEWEST_FILTER_BITS <= self.context.task_bytes

    def stage(self, spans: Sequence[Span], new_keys: FileRef | None) -> list[Run]:
        """Stage a row for each key. Those of earlier places matter only where a new row has the key too."""
        bits = None if new_keys is None else np.frombuffer(get(self.context.staging, new_keys), np.uint8)

        def batches() -> Iterator[pa.RecordBatch]:
            for places, arrays in (part for span in spans for part in self._rows(span)):
                words = self._words(arrays)
                wanted, width = np.arange(words.size), words.shape[1]
                if bits is not None and len(places) and places[-1] < self.first_new:
                    index, masks = _bit_of(words.reshape(-1), len(bits))
                    wanted = np.flatnonzero(bits[index] & masks)
                columns = {PLACE: places} | {n: v for n, v in arrays.items() if n != KEYS or not self.rule.near}
                step = _BATCH_BYTES // sum(values[:1].nbytes or 1 for values in columns.values())
                for picks in (wanted[first : first + step] for first in range(0, len(wanted), step)):
                    own, rows = words.reshape(-1)[picks], picks // width
                    staged = {name: to_arrow(values.take(rows, axis=0)) for name, values in columns.items()}
                    yield staged_rows(staged | {WORD: to_arrow(own)}, own)

        return write_runs(self.context, batches(), _KEY_SHARE)

    def match(self, partition: Partition, source_order: FileRef | None) -> list[Run]:
        """Stage the partition's duplicates by place, each with a row that it duplicates."""
        batches = map(_arrays, partition.batches(self.context))
        ranks = None if source_order is None else np.frombuffer(get(self.context.staging, source_order), np.uint64)
        pairs = _similar(batches, self.rule.near) if self.rule.near else _equal(batches, self.rule, ranks)
        rows = (
            staged_rows({SURVIVOR: to_arrow(survivors[new])}, places[new])
            for places, survivors in pairs
            for new in [places >= self.first_new]
        )
        return write_runs(self.context, rows, PLACE_SHARE)

    def _rows(self, span: Span) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Yield the places and signatures of a span's rows, except those that an earlier rule has dropped."""
        store = self.context.dataset_store
        verdicts = Verdicts.load(store, span.verdicts if self.number else None)
        for places, arrays in read_span(store, span, self.number, self.context.boundaries.horizon):
            hits, found = verdicts.find(places)
            if len(dropped := hits[verdicts.rule[found] < self.number]):
                places, arrays = np.delete(places, dropped), {n: np.delete(v, dropped, 0) for n, v in arrays.items()}
            yield places, arrays

    def _words(self, arrays: Arrays) -> np.ndarray:
        """Each row's sort words: one for each band, or one for its two words of hash."""
        return (arrays[KEYS] if self.rule.near else arrays[KEYS][:, :1]) >> np.uint64(64 - KEY_BITS)


def _arrays(batch: pa.RecordBatch) -> Arrays:
    report(0)
    return dict(zip(batch.schema.names, map(to_numpy, batch.columns), strict=True))


def _bit_of(words: np.ndarray, size_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    return (words >> np.uint64(3)) % np.uint64(size_bytes), np.uint8(1) << (words & np.uint64(7)).astype(np.uint8)


def _similar(batches: Iterable[Arrays], threshold: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    matcher = Matcher(threshold)
    for rows in batches:
        found = matcher.matches(rows[WORD], rows[PLACE], rows[SKETCH])
        yield rows[PLACE][found != rows[PLACE]], found[found != rows[PLACE]]


def _equal(batches: Iterable[Arrays], rule: Dedup, ranks: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the places of exact duplicates, and of the best row so far with the same key.

    A later batch may bring a better row. The earlier best then becomes a duplicate of that one.
    """
    carried: Arrays = {}
    for rows in batches:
        rows = {name: np.concatenate([carried[name], values]) for name, values in rows.items()} if carried else rows
        words = rows[WORD]
        repeats = np.append(words[1:] == words[:-1], True)
        repeats[1:] |= repeats[:-1].copy()
        rows = {name: values[repeats] for name, values in rows.items()}
        order = np.lexsort([*_preference(rows, rule, ranks), rows[KEYS][:, 1], rows[KEYS][:, 0]])
        keys, places = rows[KEYS][order], rows[PLACE][order]
        is_best = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
        yield places[~is_best], places[is_best][np.cumsum(is_best) - 1][~is_best]
        best = order[is_best]
        carried = {name: values[best[rows[WORD][best] == words[-1]]] for name, values in rows.items()}


def _preference(rows: Arrays, rule: Dedup, ranks: np.ndarray | None) -> list[np.ndarray]:
    """Keys for `np.lexsort` that put the row to keep first. `ranks` gives the files' order in the source."""
    numbers, positions = split_origins(rows[PLACE])
    turn = rows[PLACE] if ranks is None else ranks[numbers] << np.uint64(POSITION_BITS) | positions
    sign = -1 if rule.keep == "last" else 1
    # NaN sorts last under either sign.
    values = [np.where(np.isnan(rows[ORDER][:, 0]), 0, rows[ORDER][:, 1]), rows[ORDER][:, 0]] if rule.order else []
    return [~turn if sign < 0 else turn, *(sign * value for value in values)]
