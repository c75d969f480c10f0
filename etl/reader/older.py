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
    sizes = tuple(size_at(store, column.feature, history.sizes, version) for history in column.ids)
    found = [_replacements(store, history, size, version) for history, size in zip(column.ids, sizes, strict=True)]
    if not any(len(replacements) for _, replacements in found):
        return column
    known, replacements = zip(*found, strict=True)
    described: dict[str, Any] = vars(column) | {"one_hot": column.one_hot and sizes}
    return OlderColumn(**described, known=known, replacements=replacements)


def _replacements(store: Store, history: IdHistory, size: int, version: int) -> tuple[int, np.ndarray]:
    """The first id that may be unknown to a model with `size` ids, and what replaces each id from there on."""
    end = max(history.sizes.values())
    file = history.reassigned or (history.fallbacks if size < end else None)
    if file is None:
        return size, np.broadcast_to(history.unknown, end - size)
    entries = table_from_bytes(get(store, file))
    ids = np.arange(end - len(entries), end, dtype=np.int32)
    newer = ids >= size
    if history.reassigned:
        newer |= to_numpy(entries["since"].combine_chunks()) > version
    unknown = to_numpy(entries["fallback"].combine_chunks()) if history.fallbacks else history.unknown
    first = int(newer.argmax()) if newer.any() else len(ids)
    return end - len(ids) + first, np.where(newer, unknown, ids)[first:]
