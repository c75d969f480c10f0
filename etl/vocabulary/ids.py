"""Turn the values from an encoder's `prepare` into the ids that its `finish` takes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.vocabulary.hashing import hash_buckets
from etl.vocabulary.rule import REFUSED, VocabularyRule
from etl.vocabulary.table import ValueTable, kernels
from etl.vocabulary.values import canonical_text

# A map of so few ids stays in the cache, and fetching ahead would only cost time.
_CACHED_IDS = 1 << 13
# A run has far fewer than 2**31 values, so one int64 holds a value's counts in its training and its held-out rows.
HELD_OUT_BIT = 32


class Vocabulary:
    """Fitted values, ready to be looked up."""

    def __init__(
        self, rule: VocabularyRule, values: pa.Array, counts: np.ndarray | None = None, unused: np.ndarray | None = None
    ) -> None:
        """A rule that refuses unknown values refuses the `unused` ones too, which no training row has any longer."""
        self.rule = rule
        self._table = ValueTable(rule.value_type, len(values))
        self._table.add(values)
        known = np.arange(rule.first_id, rule.first_id + len(values), dtype=np.int32)
        if rule.gives_counts:
            assert counts is not None
            known = counts.astype(np.float32).view(np.int32)
        elif rule.unknown_id == REFUSED and unused is not None:
            known[unused] = REFUSED
        # By what the table finds: 0 for a null, and -1 for a value that it lacks.
        self._results = np.concatenate([[rule.missing_id], known, [rule.unknown_id]], dtype=np.int32)

    def ids(self, values: pa.Array) -> np.ndarray:
        found, rule = self._table.find(values), self.rule
        ids = self._results.take(found)
        if rule.unknown_ids > 1 and len(unknown := np.flatnonzero(found < 0)):
            ids[unknown] = fallback_ids(rule, values.take(to_arrow(unknown)))
        return ids

    def id_of(self, value: str | int | None) -> int | None:
        """Return the id of one text or int64, or None if only `ids` can compute it."""
        if value is None:
            return self.rule.missing_id
        try:
            data = value.encode() if isinstance(value, str) else value.to_bytes(8, "little", signed=True)
        except (UnicodeError, OverflowError):
            return None
        if (found := self._table.find_one(data)) > 0:
            return int(self._results[found])
        return self.rule.unknown_id if self.rule.unknown_ids == 1 else None


def widened(values: pa.Array, rule: VocabularyRule) -> pa.Array:
    """Cast the values that an earlier build stored to the type that their column has now."""
    if pa.types.is_floating(values.type) and rule.value_type == pa.string():
        return canonical_text(values)
    try:
        return values.cast(rule.value_type) if len(values) else pa.nulls(0, rule.value_type)
    except pa.ArrowException as error:
        raise InputError(
            f"Column `{rule.name}` now holds {rule.value_type}, which cannot hold its earlier values ({error}). "
            "Fix the new files, or build with `update: refit`."
        ) from None


def fallback_ids(rule: VocabularyRule, values: pa.Array) -> np.ndarray:
    """Return the out-of-vocabulary ids of `values`."""
    return hash_buckets(values, rule.unknown_ids) + np.int32(rule.unknown_id)


def local_ids(prepared: pa.Array, tables: Sequence[ValueTable], training: np.ndarray) -> pa.Array:
    """Return ids that are valid only within `tables`, and count the values."""
    weights = np.where(training, 1, 1 << HELD_OUT_BIT)
    columns = _value_columns(prepared)
    if pa.types.is_list(prepared.type):
        weights = np.repeat(weights, np.diff(offsets_of(prepared)))
    # Columns that lay a multiple of 4 KiB apart would push one another out of the cache while they are interleaved.
    ids = np.empty((len(columns), len(weights) // 32 * 32 + 48), np.int32)
    for table, values, out in zip(tables, columns, ids, strict=True):
        table.add(values, weights, out[: len(weights)])
    rows = np.empty((len(weights), len(columns)), np.int32)
    kernels().interleave(ids, rows)
    return _shaped_like(prepared, rows)


def no_ids(prepared: pa.Array) -> pa.Array:
    """Return the ids that `finish` gets for zero rows."""
    return _shaped_like(prepared, np.zeros((0, len(_value_columns(prepared))), np.int32))


def translated(staged: pa.Array, maps: Sequence[np.ndarray]) -> pa.Array:
    """Map local ids to final ids, by an int32 array for each vocabulary."""
    ids, addresses = _id_matrix(staged), np.array([own.ctypes.data for own in maps], np.int64)
    large = np.array([j for j, own in enumerate(maps) if len(own) > _CACHED_IDS], np.uint64)
    result = np.empty(ids.shape, np.int32)
    kernels().translate(ids, addresses, large, result)
    return _shaped_like(staged, result)


def final_ids(prepared: pa.Array, vocabularies: Sequence[Vocabulary]) -> pa.Array:
    """Map values directly to final ids, as `local_ids` and `translated` do together."""
    pairs = zip(vocabularies, _value_columns(prepared), strict=True)
    return _shaped_like(prepared, np.stack([vocabulary.ids(values) for vocabulary, values in pairs], axis=1))


def refused_rows(ids: pa.Array, vocabulary: int) -> np.ndarray:
    """Return the rows that hold a value which this vocabulary refuses."""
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
