"""`vocabulary_version`: read newer rows with only the ids that an older model knows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etl.errors import InputError
from etl.reader.arguments import Count, checked
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column, IdHistory
from etl.storage.records import get, table_from_bytes
from etl.storage.store import Store


class OlderColumn(Column):
    """A column with ids that are newer than the model. This description is never stored."""

    known: tuple[int, ...]
    replacements: tuple[Any, ...]
    """For each entry of `ids`, what replaces each id from `known` on."""

    def known_ids(self, ids: np.ndarray) -> np.ndarray:
        table = ids.reshape(-1, len(self.known)).copy()
        for column_ids, known, replacements in zip(table.T, self.known, self.replacements, strict=True):
            newer = column_ids >= known
            column_ids[newer] = replacements[column_ids[newer] - known]
        return table.reshape(ids.shape)


def as_of(store: Store, columns: Sequence[Column], version: int | None) -> tuple[Column, ...]:
    if version is None:
        return tuple(columns)
    checked("vocabulary_version", version, Count)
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
    replacements = tuple(_replacements(store, history, size) for history, size in zip(column.ids, known, strict=True))
    return (
        OlderColumn(**vars(column), known=known, replacements=replacements) if any(map(len, replacements)) else column
    )


def _replacements(store: Store, history: IdHistory, known: int) -> np.ndarray:
    newer = max(history.sizes.values()) - known
    if history.fallbacks is None or not newer:
        return np.broadcast_to(history.unknown, newer)
    return to_numpy(table_from_bytes(get(store, history.fallbacks))["fallback"].combine_chunks())[-newer:]
