"""Row lists: which identities a segment holds, and in which split. A later build recognises rows by them.

A list is an Arrow file with an entry for each `identity`, `stratum` and `part` of the split: its number of `rows`, and
whether they are `trained` on. With `by`, the identity is that of the group.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.shuffle.keys import mix
from etl.storage.arrays import from_values, to_arrow, to_numpy
from etl.storage.manifest import Segment
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes
from etl.storage.splits import ROWS
from etl.storage.store import Store

# The part of a row whose file belongs to another split than `train`.
NO_PART = 255
MAX_STRATA = 10_000
_LIST_ROWS = 1 << 18
_NUMBERS = ("identity", "part", "trained", "rows")


@dataclass(frozen=True)
class RowList:
    """Sorted by identity."""

    identity: np.ndarray
    part: np.ndarray
    trained: np.ndarray
    rows: np.ndarray
    stratum: np.ndarray
    """Indices into `strata`."""
    strata: Sequence[str]

    def has(self, identities: np.ndarray, *, trained: bool | None = None) -> np.ndarray:
        """Which of `identities` are listed, among all rows or among those that are `trained` on or not."""
        return is_among(identities, self.identity if trained is None else self.identity[self.trained == trained])

    def write(self, store: Store, stem: str) -> FileRef:
        strata = pa.DictionaryArray.from_arrays(to_arrow(self.stratum), from_values(self.strata, pa.string()))
        columns = [*(to_arrow(getattr(self, name)) for name in _NUMBERS), strata]
        data = table_to_bytes(pa.RecordBatch.from_arrays(columns, [*_NUMBERS, "stratum"]), "zstd")
        return put(store, stem, ".arrow", data, durable=False)

    @classmethod
    def of_identities(cls, identity: np.ndarray, part: np.ndarray, trained: np.ndarray) -> "RowList":
        order, ones = np.argsort(identity, kind="stable"), np.ones(len(identity), np.uint32)
        return cls(identity[order], part[order].astype(np.uint8), trained[order], ones, 0 * ones.view(np.int32), [""])


def is_among(wanted: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.take(ordered.searchsorted(wanted), mode="clip") == wanted if len(ordered) else wanted != wanted


def read_lists(store: Store, refs: Iterable[FileRef]) -> Iterator[RowList]:
    for ref in refs:
        table = table_from_bytes(get(store, ref))
        strata = table.column("stratum").combine_chunks()
        numbers = {name: to_numpy(table.column(name).combine_chunks()) for name in _NUMBERS}
        yield RowList(**numbers, stratum=to_numpy(strata.indices), strata=strata.dictionary.to_pylist())


def lists_of(segments: Iterable[Segment]) -> list[FileRef]:
    return [ref for segment in segments for ref in segment.summaries.get(ROWS, ())]


def check_strata(count: int, column: str | None) -> None:
    if count > MAX_STRATA:
        raise InputError(
            f"`stratify`: column `{column}` has more than {MAX_STRATA:,} values. Stratify by a coarser one, "
            "which `derive` can make."
        )


class RowListWriter:
    def __init__(self, store: Store, stem: str, stratify: str | None) -> None:
        self._store, self._stem, self._stratify = store, stem, stratify
        self._strata: dict[str, int] = {}
        self._held: list[tuple[np.ndarray, ...]] = []
        self._files: list[FileRef] = []

    def add(
        self, identity: np.ndarray, part: np.ndarray, trained: np.ndarray, stratum: np.ndarray, strata: Sequence[str]
    ) -> None:
        used, numbers = np.unique(stratum), np.zeros(len(strata), np.int32)
        numbers[used] = [self._strata.setdefault(strata[place], len(self._strata)) for place in used.tolist()]
        check_strata(len(self._strata), self._stratify)
        self._held.append((identity, part.astype(np.uint8), trained, numbers[stratum]))
        if sum(len(held[0]) for held in self._held) >= _LIST_ROWS:
            self._flush()

    def close(self) -> tuple[FileRef, ...]:
        self._flush()
        return tuple(self._files)

    def _flush(self) -> None:
        held, self._held = self._held, []
        if not any(len(arrays[0]) for arrays in held):
            return
        identity, part, trained, stratum = map(np.concatenate, zip(*held, strict=True))
        entry = identity ^ mix(stratum.astype(np.uint64) << np.uint64(8) | part)
        _, firsts, rows = np.unique(entry, return_index=True, return_counts=True)
        order = np.argsort(identity[firsts], kind="stable")
        picks, rows = firsts[order], rows[order].astype(np.uint32)
        listed = RowList(identity[picks], part[picks], trained[picks], rows, stratum[picks], list(self._strata))
        self._files.append(listed.write(self._store, self._stem))
