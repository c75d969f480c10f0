"""Which rows of a span are duplicates, and dropping those when the source is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from etl.features.ledger import Ledger
from etl.pipeline.dedup.blocks import BlockFile, BlockReader, write_blocks
from etl.pipeline.dedup.record import DedupRecord, FileKey
from etl.sources.base import Format
from etl.sources.units import POSITION_BITS, Unit, split_origins
from etl.storage.records import FileRef, get_record
from etl.storage.store import Store

# A task that reads a unit fetches only the blocks of verdicts that cover it.
BLOCK_ROWS = 1 << 17
# Parsing the record takes longer than a small unit does, so a worker keeps that of its last build.
_records: dict[FileRef, tuple[DedupRecord, dict[FileKey, int], np.ndarray]] = {}


class Verdicts(NamedTuple):
    """The duplicates in order of place, each with its rule and the place of the row that is kept instead."""

    place: np.ndarray
    rule: np.ndarray
    survivor: np.ndarray

    @classmethod
    def load(cls, store: Store, file: BlockFile | None) -> "Verdicts":
        if file is None:
            return cls(np.zeros(0, np.uint64), np.zeros(0, np.uint8), np.zeros(0, np.uint64))
        blocks = [arrays for _, arrays in BlockReader(store, file).blocks(range(file.blocks))]
        return cls(*(np.concatenate([block[name] for block in blocks]) for name in cls._fields))

    def save(self, pending: Store) -> BlockFile | None:
        blocks = [
            (
                int(self.place[first]),
                {name: values[first : first + BLOCK_ROWS] for name, values in self._asdict().items()},
            )
            for first in range(0, len(self.place), BLOCK_ROWS)
        ]
        return write_blocks(pending, "inputs/verdicts", blocks, "zstd") if blocks else None

    def find(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of those of `places` that are duplicates, and their indices here."""
        if not len(self.place):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        found = self.place.searchsorted(places).clip(max=len(self.place) - 1)
        hits = np.flatnonzero(self.place[found] == places)
        return hits, found[hits]


def load_record(store: Store, ref: FileRef) -> DedupRecord:
    return _loaded(store, ref)[0]


def _loaded(store: Store, ref: FileRef) -> tuple[DedupRecord, dict[FileKey, int], np.ndarray]:
    if (known := _records.get(ref)) is None:
        record = get_record(store, ref, DedupRecord)
        firsts = np.array([span.first for span in record.spans], np.uint64)
        _records.clear()
        known = _records[ref] = record, {key: number for number, key in enumerate(record.files)}, firsts
    return known


@dataclass(frozen=True)
class DuplicateRows:
    """What a task needs in order to drop the duplicates among a unit's rows."""

    store: Store
    staging: Store
    record: FileRef
    """The staged result of `DedupRecord.for_tasks`."""
    reasons: tuple[str, ...]
    source: Format

    def reader(self, unit: Unit) -> "DuplicateReader":
        return DuplicateReader(self, unit)


class DuplicateReader:
    def __init__(self, rows: DuplicateRows, unit: Unit) -> None:
        self._rows, (self._record, numbers, self._firsts) = rows, _loaded(rows.staging, rows.record)
        self._first = unit.ranges[0].number
        # A file that has no number, such as one too old for `retain`, lies beyond all places.
        self._words = np.full(unit.ranges[-1].number - self._first + 1, len(numbers) << POSITION_BITS, np.uint64)
        for span in unit.ranges:
            if (number := numbers.get((span.file.split, span.file.name))) is not None:
                self._words[span.number - self._first] = number << POSITION_BITS
        self._reader = lru_cache(2)(partial(BlockReader, rows.store))
        self._block = lru_cache(2)(lambda reader, number: Verdicts(**next(reader.blocks([number]))[1]))

    def drop(self, origins: np.ndarray, ledger: Ledger) -> None:
        numbers, positions = split_origins(origins)
        places = self._words[numbers - self._first] | positions
        rules, survivors = np.full(len(places), -1), np.zeros(len(places), np.uint64)
        for verdicts in self._covering(places):
            hits, found = verdicts.find(places)
            rules[hits], survivors[hits] = verdicts.rule[found], verdicts.survivor[found]
        for number, reason in enumerate(self._rows.reasons):
            ledger.filter(rules == number, reason)
        members = (np.flatnonzero((survivors == place) & (rules >= 0)) for place in self._record.largest)
        ledger.cluster_rows = [int(rows[0]) for rows in members if len(rows)]
        ledger.survivor_of = lambda row: self._describe(int(survivors[row])) if rules[row] >= 0 else ""

    def _covering(self, places: np.ndarray) -> Iterator[Verdicts]:
        spans = self._firsts.searchsorted(places, "right") - 1
        for span in np.unique(spans[spans >= 0]).tolist():
            if file := self._record.spans[span].verdicts:
                reader = self._reader(file)
                for number in np.unique(reader.holding(places[spans == span])).tolist():
                    yield self._block(reader, number)

    def _describe(self, place: int) -> str:
        return self._record.describe(self._rows.source, place)
