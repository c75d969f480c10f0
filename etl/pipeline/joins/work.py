"""What every task of the joins is told, and reading a unit of the source or of a table for them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.features.ledger import Ledger
from etl.joins.bound import BoundJoins
from etl.joins.joiner import JoinState
from etl.joins.options import SOURCE
from etl.joins.tables import BoundTable
from etl.pipeline import checkpoints
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.rows.function import RowFunction
from etl.rows.transforms import Columns
from etl.shuffle.keys import KEY_BITS, mix
from etl.shuffle.runs import RunWriter
from etl.sources.base import Format, Request
from etl.sources.chunks import read_unit
from etl.sources.units import Chunk, Unit, split_origins
from etl.storage.arrays import to_numpy
from etl.storage.filesystems import Options
from etl.vocabulary.table import hashes_of

T = TypeVar("T")

CHUNK_BYTES = 16 << 20
# A task holds a page of every run. On a disk, small pages cost little more to read than large ones.
_LOCAL_PAGE_BYTES = 256 << 10
# With the low bits of a word free, the sort can pack a row's number into them.
_FREE_BITS = 8

# Binding parses every expression, so a worker keeps the joins of its last build.
_bound: dict[str, BoundJoins] = {}


class Reading(NamedTuple):
    """How the files of a table, or of the source, are read."""

    format: Format
    storage_options: Options


@dataclass(frozen=True)
class Definitions:
    """The joins in a form that can be sent to a task."""

    state: JoinState
    functions: Mapping[str, RowFunction | None]
    readings: Mapping[str, Reading]
    token: str
    """A random id, by which a worker knows whether it has bound these definitions already."""

    @property
    def joins(self) -> BoundJoins:
        if (joins := _bound.get(self.token)) is None:
            _bound.clear()
            joins = _bound[self.token] = self.state.bind(self.functions)
        return joins

    def chunks(self, table: BoundTable, unit: Unit) -> Iterator[tuple[Chunk, Columns, np.ndarray | None, Ledger]]:
        """Yield each chunk, its columns after the rules, its times, and the ledger of its dropped records."""
        (source, options), schema = self.readings[table.name], table.inputs
        request = Request(schema, CHUNK_BYTES, storage_options=options, nested=frozenset(schema.names))
        with errors_of_block(block_of_table(table.name)):
            for chunk in read_unit(source, unit, request):
                report(0)
                ledger = Ledger(len(chunk.origins))
                columns = table.transforms.apply(dict(zip(schema.names, chunk.rows.columns, strict=True)), ledger)
                yield chunk, columns, table.times(columns, ledger), ledger


@dataclass(frozen=True)
class JoinWork:
    context: BuildContext
    """The build's context, with a staging folder that the joins have to themselves."""
    definitions: Definitions

    @property
    def joins(self) -> BoundJoins:
        return self.definitions.joins

    @property
    def page_bytes(self) -> int | None:
        return min(_LOCAL_PAGE_BYTES, self.context.task_bytes // 256) if self.context.staging.is_local else None

    def writer(self, share: float) -> RunWriter:
        return RunWriter(self.context, share=share, page_size=self.page_bytes)

    def checkpointed(self, name: object, kind: type[T], compute: Callable[[], T]) -> T:
        return checkpoints.computed(self.context, checkpoints.digest(name), kind, compute)

    def note_files(self, table: str, names: list[str]) -> None:
        """Stage the names of a table's files, for `places`."""
        self.context.staging.write(_list_path(table), json.dumps(names).encode(), durable=False)

    def places(self, table: str, origins: np.ndarray) -> list[str]:
        names, (numbers, positions) = json.loads(self.context.staging.read(_list_path(table))), split_origins(origins)
        places, units = self.definitions.readings[table].format.places(positions.astype(np.int64))
        return [f"{names[number]}, {unit} {place}" for number, unit, place in zip(numbers, units, places, strict=True)]


def block_of_table(name: str) -> str:
    return name if name == SOURCE else f"tables.{name}"


def for_block(block: str, message: str) -> str:
    """In a format's message, replace "under `source`" with the name of the table or source that it concerns."""
    return re.sub(r"(?<=[Uu]nder )`source`", lambda _: f"`{block}`", message)


@contextmanager
def errors_of_block(block: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = tuple(for_block(block, part) if isinstance(part, str) else part for part in error.args)
        raise


def key_hashes(keys: pa.Array) -> np.ndarray:
    """A hash of each canonical key. Datasets store these, so they must never change."""
    return mix(to_numpy(keys, np.uint64)) if keys.type == pa.int64() else hashes_of(keys)


def key_words(keys: pa.Array) -> np.ndarray:
    """The words by which the exchange sorts rows with these canonical keys."""
    return key_hashes(keys) >> np.uint64(64 - KEY_BITS + _FREE_BITS) << np.uint64(_FREE_BITS)


def _list_path(table: str) -> str:
    return f"files/{checkpoints.digest(table)}"
