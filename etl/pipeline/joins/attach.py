"""Add the joined columns to the chunks of a unit: from a small table in memory, or from the staged results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from etl.features.ledger import Ledger
from etl.joins.aggregates import take
from etl.joins.index import Ranges, TableIndex
from etl.joins.joiner import link_results
from etl.joins.links import Link, TableKey
from etl.pipeline.context import BuildContext
from etl.pipeline.joins.work import JoinWork
from etl.rows.transforms import Columns
from etl.shuffle.keys import salt
from etl.shuffle.merge import WordRange
from etl.shuffle.ranges import ALL_WORDS, RangeReader, in_word_order
from etl.shuffle.runs import BYTES, ORDER, Run, within
from etl.sources.base import Request
from etl.sources.listing import SourceFile
from etl.sources.units import POSITION_BITS, Chunk, Unit, check_file_count, split_origins
from etl.storage.arrays import columns_by_name, to_numpy
from etl.storage.manifest import Joins
from etl.storage.records import FileRef, get, put
from etl.storage.store import Store

T = TypeVar("T")

# Sorting a small table takes longer than a small unit does, so a worker keeps those of its last build.
_indexes: dict[tuple[str, str], TableIndex] = {}
# What grows with the source is staged, and not sent with every task. A worker keeps the last few that it has read.
_loaded: dict[FileRef, Any] = {}
_MOST_LOADED = 32


@dataclass(frozen=True)
class JoinStep:
    """Links that have the same key in the source, and so run together."""

    links: list[str]
    tables: list[list[Run]] | None = None
    """If the tables are broadcast: the staged runs of each link's table."""
    results: FileRef | None = None
    """Otherwise a staged list of runs: the links' columns, sorted by the rows' places in the source."""

    @classmethod
    def with_results(cls, links: list[str], staging: Store, runs: list[Run]) -> "JoinStep":
        return cls(
            links, results=put(staging, "results/runs", "", TypeAdapter(list[Run]).dump_json(runs), durable=False)
        )


@dataclass(frozen=True)
class FileNumbers:
    """Numbers the source files of all segments that are joined together."""

    staged: FileRef
    """The files' hashes in order, and then the number of each."""

    @classmethod
    def of(cls, staging: Store, files: Sequence[SourceFile]) -> "FileNumbers":
        check_file_count(len(files), "a join")
        hashes, numbers = np.unique(np.array([_hash(file) for file in files], np.uint64), return_index=True)
        return cls(
            put(staging, "files/numbers", "", np.append(hashes, numbers.astype(np.uint64)).tobytes(), durable=False)
        )

    def places(self, staging: Store, unit: Unit) -> np.ndarray:
        """The place of position 0 in each of the unit's files, indexed by file number less the first file's."""
        hashes, numbers = _load(staging, self.staged, lambda data: np.frombuffer(data, np.uint64).reshape(2, -1))
        words = np.zeros(unit.ranges[-1].number - unit.ranges[0].number + 1, np.uint64)
        for span in unit.ranges:
            number = int(numbers[hashes.searchsorted(_hash(span.file))])
            words[span.number - unit.ranges[0].number] = number << POSITION_BITS
        return words


@dataclass(frozen=True)
class Joined:
    """The joins of a build, ready for any task to add their columns to its rows."""

    work: JoinWork
    numbers: FileNumbers
    steps: tuple[JoinStep, ...] = ()
    chunk_rows: int = 1 << 62
    """The most rows in a chunk, given the size of their joined columns."""
    stored: Joins | None = None
    """What the new version stores of the joins."""

    @property
    def links(self) -> list[Link]:
        return self.work.joins.links

    @property
    def schema(self) -> pa.Schema:
        return self.work.joins.schema

    def reader(self, unit: Unit) -> "JoinedReader":
        return JoinedReader(self, unit)


class JoinedReader:
    """Adds the joined columns to the chunks of one unit, which must come in order."""

    def __init__(self, joined: Joined, unit: Unit) -> None:
        self._work, self._steps = joined.work, joined.steps
        self._links = {link.name: link for link in joined.work.joins.links}
        self._first, self._words = unit.ranges[0].number, joined.numbers.places(joined.work.context.staging, unit)
        self._readers: dict[int, RangeReader] = {}

    def places(self, origins: np.ndarray) -> np.ndarray:
        """Each row's place among all rows that are joined."""
        numbers, positions = split_origins(origins)
        return self._words[numbers - self._first] | positions

    def add_to(self, columns: Columns, times: np.ndarray | None, origins: np.ndarray) -> Columns:
        """`columns`, which hold the keys, with the results of all steps."""
        places = self.places(origins)
        for number, step in enumerate(self._steps):
            links = [self._links[name] for name in step.links]
            if step.results is not None:
                columns = columns | self._staged(number, links, step.results, places)
            for link, runs in zip(links, step.tables or (), strict=False):
                if link.matched not in columns:
                    columns = columns | link_results(
                        link, broadcast_index(self._work, link.theirs, runs), columns, times
                    )
        return columns

    def _staged(self, number: int, links: list[Link], results: FileRef, places: np.ndarray) -> Columns:
        if not len(places):
            return _unmatched(self._work, links, 0)
        if number not in self._readers:
            last = int(self._words.max()) | ((1 << POSITION_BITS) - 1)
            context, words = self._work.context, WordRange(int(places[0]), last)
            runs = _load(context.staging, results, lambda data: TypeAdapter(list[Run]).validate_json(data))
            self._readers[number] = RangeReader(context, within(runs, *words), words)
        # A unit that takes only some rows of its files passes over the others' results.
        for _ in self._readers[number].through(int(places[0]) - 1):
            pass
        if not (batches := list(self._readers[number].through(int(places[-1])))):
            return _unmatched(self._work, links, len(places))
        rows = in_word_order(batches)
        if np.array_equal(staged := to_numpy(rows.column(ORDER)), places):
            return {name: rows.column(name) for name in rows.schema.names if name not in (ORDER, BYTES)}
        picks, blank = staged.searchsorted(places), _unmatched(self._work, links, 1)
        picks[staged[picks % len(staged)] != places] = len(staged)
        return {name: take(pa.concat_arrays([rows.column(name), none]), picks) for name, none in blank.items()}


def with_keys(context: BuildContext, request: Request) -> Request:
    """The request, with the columns that the joins read."""
    needed = context.joined.work.joins.source.inputs.names if context.joined else []
    keys = [name for name in needed if name not in request.schema.names]
    return replace(request, schema=pa.schema([*request.schema, *map(context.schema.field, keys)]))


def joined_chunks(
    context: BuildContext, unit: Unit, chunks: Iterable[Chunk]
) -> Iterator[tuple[Chunk, Columns, Ledger]]:
    """Yield a unit's chunks, cut smaller where the joined columns are large. Each comes with all its columns, and a
    ledger of its duplicates and of the joins' matches and drops."""
    duplicates = context.duplicates.reader(unit) if context.duplicates else None
    joined, reader = context.joined, context.joined.reader(unit) if context.joined else None
    for chunk in _slices(chunks, joined.chunk_rows) if joined else chunks:
        columns = columns_by_name(chunk.rows)
        ledger = Ledger(len(chunk.origins))
        if duplicates:
            duplicates.drop(chunk.origins, ledger)
        if joined and reader:
            joins = joined.work.joins
            keyed = {field.name: columns[field.name].cast(field.type) for field in joins.source.inputs}
            keyed = joins.source.transforms.apply(keyed, ledger)
            keyed = reader.add_to(keyed, joins.source.times(keyed, ledger), chunk.origins)
            for link in joins.links:
                link.account(keyed, ledger)
            columns |= {name: keyed[name] for name in joins.schema.names}
        yield chunk, columns, ledger


def broadcast_index(work: JoinWork, key: TableKey, runs: list[Run]) -> TableIndex:
    # Each attempt, and each set of segments, stages its own part of the table.
    token = f"{work.definitions.token} {work.context.folder}"
    if (index := _indexes.get((token, str(key)))) is None:
        if any(other != token for other, _ in _indexes):
            release_tables()
        batches = list(RangeReader(work.context, runs).through(ALL_WORDS.last))
        links = [link for link in work.joins.links if link.theirs == key]
        index = _indexes[token, str(key)] = index_of(work, key, links, batches)
    return index


def release_tables() -> None:
    _indexes.clear()


def index_of(work: JoinWork, key: TableKey, links: Sequence[Link], batches: list[pa.RecordBatch]) -> TableIndex:
    """Index a table's prepared rows, as a `RangeReader` gave them."""
    rows = in_word_order(batches) if batches else work.joins.tables[key.table].no_rows(key.key)
    return TableIndex(rows, links, work.places)


def _load(staging: Store, ref: FileRef, parse: Callable[[bytes], T]) -> T:
    if (value := _loaded.get(ref)) is None:
        if len(_loaded) >= _MOST_LOADED:
            _loaded.clear()
        value = _loaded[ref] = parse(get(staging, ref))
    return value


def _unmatched(work: JoinWork, links: Sequence[Link], count: int) -> Columns:
    empty = np.zeros(count, np.int64)
    results: Columns = {}
    for link in links:
        rows = work.joins.tables[link.theirs.table].no_rows(link.theirs.key)
        results |= link.results({name: rows.column(name) for name in link.values}, *Ranges(empty, empty))
    return results


def _slices(chunks: Iterable[Chunk], most: int) -> Iterator[Chunk]:
    for chunk in chunks:
        if len(chunk.origins) <= most:
            yield chunk
            continue
        for first in range(0, len(chunk.origins), most):
            # A copy, since a slice would count as large as the whole chunk.
            rows, origins = pa.concat_batches([chunk.rows.slice(first, most)]), chunk.origins[first : first + most]
            yield Chunk(rows, origins, []) if first else replace(chunk, rows=rows, origins=origins)


def _hash(file: SourceFile) -> np.uint64:
    return salt(f"{file.split}/{file.name}", 0)
