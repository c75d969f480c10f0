"""Record which rows of each table the stored segments could see, so that a later build knows which to rebuild.

A segment's rows see a range of a table's times, or, in a table without time, the rows of their keys. A version keeps
a digest of those rows for each file of the table. The digests of consecutive files combine, so it does not matter
how the rows are divided among files, or what was added beside them.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.joins.bound import BoundJoins
from etl.joins.keys import canonical_keys
from etl.joins.links import Link
from etl.joins.options import SOURCE
from etl.joins.times import EARLIEST, LATEST
from etl.pipeline.checkpoints import digest
from etl.pipeline.joins.work import key_hashes
from etl.rows.transforms import Columns
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef, Record, get, schema_to_text
from etl.storage.store import Store

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64


class Digest(NamedTuple):
    """A polynomial hash of rows, in their order."""

    rows: int = 0
    value: int = 0

    @classmethod
    def of(cls, hashes: np.ndarray) -> "Digest":
        return cls(len(hashes), int(np.dot(hashes, np.cumprod(np.full(len(hashes), _BASE, np.uint64)))))

    def followed_by(self, later: "Digest") -> "Digest":
        return Digest(self.rows + later.rows, (self.value + later.value * pow(_BASE, self.rows, _MODULUS)) % _MODULUS)


class View(Record):
    """Source files that were built together, and what their rows ask of the tables."""

    files: tuple[tuple[str, str], ...]
    """Each file's split and name."""
    times: tuple[int, int] | None
    """The earliest and the latest time of their rows, on the joins' scale."""
    keys: dict[str, FileRef] = {}  # noqa: RUF012
    """By link to a table without time: the sorted hashes of the rows' keys, unless those are too many."""


class Scope(NamedTuple):
    """The rows of one table that a view can see."""

    first: int = EARLIEST
    last: int = LATEST
    keys: tuple[tuple[str, FileRef], ...] = ()
    """Links, each with hashes of keys. If there are any, a row is seen only if it has one of those keys."""

    @property
    def name(self) -> str:
        return digest(self.first, self.last, [(link, ref.checksum) for link, ref in self.keys])


class Content(Record):
    """Consecutive rows of a table."""

    first: int = LATEST
    last: int = EARLIEST
    whole: Digest = Digest()
    parts: dict[str, Digest] = {}  # noqa: RUF012
    """By the name of each scope that may hold only some of the rows: their digest."""

    def overlaps(self, scope: Scope) -> bool:
        return max(self.first, scope.first) <= min(self.last, scope.last)

    def is_cut_by(self, scope: Scope) -> bool:
        return self.overlaps(scope) and (bool(scope.keys) or self.first < scope.first or self.last > scope.last)

    def seen(self, scope: Scope) -> Digest:
        return self.parts[scope.name] if self.is_cut_by(scope) else self.whole if self.overlaps(scope) else Digest()

    def followed_by(self, later: "Content", scopes: Iterable[Scope]) -> "Content":
        both = Content(first=min(self.first, later.first), last=max(self.last, later.last))
        parts = {
            scope.name: self.seen(scope).followed_by(later.seen(scope)) for scope in filter(both.is_cut_by, scopes)
        }
        return both.model_copy(update={"whole": self.whole.followed_by(later.whole), "parts": parts})


class TableFile(Record):
    stamp: str
    """A digest of the file's address, size and times of change."""
    uri: str
    content: Content = Content()
    accounts: Accounts = Accounts()
    rejected: tuple[FileRef, ...] = ()


class JoinRecord(Record):
    """The file that a manifest names as `joins`."""

    layout: str
    """A digest of the types that the record depends on."""
    views: tuple[View, ...]
    tables: dict[str, tuple[TableFile, ...]]

    def of_files(self, names: Collection[tuple[str, str]]) -> "JoinRecord":
        """The record without the views of other source files."""
        views = [
            view.model_copy(update={"files": tuple(filter(names.__contains__, view.files))}) for view in self.views
        ]
        return self.model_copy(update={"views": tuple(view for view in views if view.files)})

    def files(self) -> list[FileRef]:
        return [ref for view in self.views for ref in view.keys.values()]


def layout_of(joins: BoundJoins) -> str:
    schemas = {name: schema_to_text(table.inputs) for name, table in joins.tables.items()}
    return digest(schemas, joins.scale, [(link.name, link.ours) for link in joins.links])


def has_joined_history(joins: BoundJoins) -> bool:
    """Whether aggregates of the source's own rows read joined columns. A row then depends on other rows' joins."""
    return SOURCE in joins.tables and bool(joins.tables[SOURCE].joined_inputs)


def scope_of(joins: BoundJoins, table: str, view: View) -> Scope:
    links, indirect = [link for link in joins.links if link.theirs.table == table], has_joined_history(joins)
    if links[0].scale is None:
        by_key = not indirect and all(link.name in view.keys for link in links)
        return Scope(keys=tuple((link.name, view.keys[link.name]) for link in links if by_key))
    if view.times is None:
        return Scope(LATEST, EARLIEST)
    edges = [link.edges(np.array(view.times)) for link in links]
    first = min(EARLIEST if earliest is None or indirect else int(earliest[0]) for earliest, _ in edges)
    return Scope(first, max(int(latest[1]) for _, latest in edges))


def seen_in(files: Iterable[TableFile], scope: Scope) -> Digest:
    return reduce(Digest.followed_by, (file.content.seen(scope) for file in files), Digest())


class Digester:
    """Adds up the `content` of a table's chunks. `store` holds the scopes' files of keys."""

    def __init__(self, joins: BoundJoins, scopes: Sequence[Scope], store: Store) -> None:
        self._links = {link.name: link for link in joins.links}
        self._scopes, self._store = scopes, store
        self._last_keys: dict[str, tuple[FileRef, np.ndarray]] = {}
        self.content = Content()

    def add(self, read: pa.RecordBatch, columns: Columns, times: np.ndarray | None, kept: np.ndarray) -> None:
        """`read` has the rows as they were read, and `columns` after the rules."""
        if not kept.any():
            return
        import polars as pl

        # Another release of Polars may hash differently, which costs a needless rebuild and no more.
        hashes, picks = pl.DataFrame(read).hash_rows().to_numpy(), slice(None) if kept.all() else kept
        hashes, times = hashes[picks], None if times is None else times[picks]
        first, last = (0, 0) if times is None else (int(times.min()), int(times.max()))
        chunk, parts, keys = Content(first=first, last=last, whole=Digest.of(hashes)), {}, dict[str, np.ndarray]()
        for scope in filter(chunk.is_cut_by, self._scopes):
            seen = np.zeros(len(hashes), np.bool_) if times is None else (times >= scope.first) & (times <= scope.last)
            for name, ref in scope.keys:
                if name not in keys:
                    keys[name] = _hashed_keys(self._links[name], columns)[picks]
                if len(known := self._keys(name, ref)):
                    seen |= known[known.searchsorted(keys[name]) % len(known)] == keys[name]
            parts[scope.name] = Digest.of(hashes[seen])
        self.content = self.content.followed_by(chunk.model_copy(update={"parts": parts}), self._scopes)

    def _keys(self, link: str, ref: FileRef) -> np.ndarray:
        if link not in self._last_keys or self._last_keys[link][0] != ref:
            self._last_keys[link] = ref, np.frombuffer(get(self._store, ref), "<u8")
        return self._last_keys[link][1]


def _hashed_keys(link: Link, columns: Mapping[str, pa.Array]) -> np.ndarray:
    key = link.theirs.key
    keys = canonical_keys([columns[name] for name in key.columns], key.forms)
    # What lies under a null is undefined.
    return key_hashes(keys.fill_null(0) if keys.null_count and keys.type == pa.int64() else keys)
