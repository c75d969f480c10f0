"""From the values that an encoder prepares to the ids that it finishes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from etl.compiled import kernel
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.vocabulary.rule import REFUSED, VocabularyRule
from etl.vocabulary.table import ValueTable


class Vocabulary:
    """Fitted values, ready to be looked up."""

    def __init__(self, rule: VocabularyRule, values: pa.Array) -> None:
        self.rule = rule
        self._table = ValueTable(rule.value_type, len(values))
        self._table.add(values)

    def ids(self, values: pa.Array) -> np.ndarray:
        found, rule = self._table.find(values), self.rule
        reserved = np.where(found == 0, np.int32(rule.missing_id), np.int32(rule.unknown_id))
        return np.where(found > 0, found + np.int32(rule.first_id - 1), reserved)


def local_ids(prepared: pa.Array, tables: Sequence[ValueTable], training: np.ndarray) -> pa.Array:
    """Ids that hold within these tables. The values of training rows are counted on the way."""
    weights = training.astype(np.int64)
    columns = _value_columns(prepared)
    if pa.types.is_list(prepared.type):
        weights = np.repeat(weights, np.diff(offsets_of(prepared)))
    ids = np.empty((len(columns), len(weights)), np.int32)
    for table, values, out in zip(tables, columns, ids, strict=True):
        table.add(values, weights, out)
    return _shaped_like(prepared, _interleave(ids))


def translated(staged: pa.Array, starts: np.ndarray, maps: np.ndarray) -> pa.Array:
    """Final ids for local ones. The map of vocabulary j begins at `starts[j]` in `maps`."""
    return _shaped_like(staged, _translate(_id_matrix(staged), starts, maps))


def final_ids(prepared: pa.Array, vocabularies: Sequence[Vocabulary]) -> pa.Array:
    """Final ids straight from values: what `local_ids` and `translated` give together."""
    pairs = zip(vocabularies, _value_columns(prepared), strict=True)
    return _shaped_like(prepared, np.stack([vocabulary.ids(values) for vocabulary, values in pairs], axis=1))


def refused_rows(ids: pa.Array, vocabulary: int) -> np.ndarray:
    """The rows that hold a value which this vocabulary refuses."""
    found = np.flatnonzero(_id_matrix(ids)[:, vocabulary] == REFUSED)
    if pa.types.is_list(ids.type):
        offsets = offsets_of(ids)
        return np.unique(np.searchsorted(offsets - offsets[0], found, side="right") - 1)
    return found


def _value_columns(prepared: pa.Array) -> list[pa.Array]:
    return [prepared.flatten()] if pa.types.is_list(prepared.type) else prepared.flatten()


def _id_matrix(ids: pa.Array) -> np.ndarray:
    return to_numpy(ids.flatten())[:, None] if pa.types.is_list(ids.type) else to_numpy(ids)


def _shaped_like(array: pa.Array, ids: np.ndarray) -> pa.Array:
    if not pa.types.is_list(array.type):
        return to_arrow(ids)
    offsets = offsets_of(array)
    return pa.ListArray.from_arrays(to_arrow(offsets - offsets[0]), to_arrow(ids[:, 0]))


@kernel
def _translate(ids: np.ndarray, starts: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Look column j of `ids` up in the map that begins at `starts[j]`."""
    result = np.empty_like(ids)
    for i in range(ids.shape[0]):
        for j in range(ids.shape[1]):
            result[i, j] = maps[np.uint64(starts[j] + ids[i, j])]
    return result


@kernel
def _interleave(columns: np.ndarray) -> np.ndarray:
    """The transpose, contiguous. NumPy's is several times slower on rows this short."""
    rows = np.empty((columns.shape[1], columns.shape[0]), columns.dtype)
    for i in range(columns.shape[1]):
        for j in range(columns.shape[0]):
            rows[i, j] = columns[j, i]
    return rows
