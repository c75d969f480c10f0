"""`vocabulary_version`: newer rows with the ids that an older model knows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etl.errors import InputError
from etl.reader.arguments import whole
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column, IdHistory
from etl.storage.records import get, table_from_bytes
from etl.storage.store import Store


class OlderColumn(Column):
    """A column of ids, some of which are newer than the model. It is never stored."""

    known: tuple[int, ...]
    stand_ins: tuple[Any, ...]
    """For each entry of `ids`, what replaces each id from `known` on."""

    def known_ids(self, ids: np.ndarray) -> np.ndarray:
        table = ids.reshape(-1, len(self.known)).copy()
        for own, known, stand_ins in zip(table.T, self.known, self.stand_ins, strict=True):
            newer = own >= known
            own[newer] = stand_ins[own[newer] - known]
        return table.reshape(ids.shape)


def as_of(store: Store, columns: Sequence[Column], version: int | None) -> tuple[Column, ...]:
    if version is None:
        return tuple(columns)
    whole("vocabulary_version", version)
    return tuple(_older(store, column, version) for column in columns)


def size_at(store: Store, feature: str, sizes: Mapping[int, int], version: int) -> int:
    if version < min(sizes):
        raise InputError(
            f"{store}: the ids of `{feature}` were fitted afresh in version {min(sizes)}, so they mean nothing "
            f"to a model of version {version}. Read the rows of that version, with `version={version}`."
        )
    return max(size for since, size in sizes.items() if since <= version)


def _older(store: Store, column: Column, version: int) -> Column:
    known = tuple(size_at(store, column.feature, history.sizes, version) for history in column.ids)
    stand_ins = tuple(_stand_ins(store, history, size) for history, size in zip(column.ids, known, strict=True))
    return OlderColumn(**vars(column), known=known, stand_ins=stand_ins) if any(map(len, stand_ins)) else column


def _stand_ins(store: Store, history: IdHistory, known: int) -> np.ndarray:
    newer = max(history.sizes.values()) - known
    if history.fallbacks is None or not newer:
        return np.broadcast_to(history.unknown, newer)
    return to_numpy(table_from_bytes(get(store, history.fallbacks))["fallback"].combine_chunks())[-newer:]
