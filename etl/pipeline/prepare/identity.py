"""Hash a row's identity from its values. Stored datasets depend on these hashes, so they must never change.

A hash stays the same when a column is widened or arrives as text, and a missing value adds nothing to it.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.joins.times import instants
from etl.parsing.floats import needs_widening, widen_floats
from etl.parsing.numbers import pattern, read_floats
from etl.parsing.times import DAY_US, NO_TIME, POSIX_EARLIEST_YEAR, read_times
from etl.parsing.typed import is_time
from etl.parsing.words import FALSE, MISSING, TRUE
from etl.shuffle.keys import derived_keys, mix, salt
from etl.storage.arrays import to_arrow, to_numpy, validity
from etl.storage.splits import Identity
from etl.vocabulary.table import hashes_of
from etl.vocabulary.values import canonical_text, canonical_type, composed

_WORDS = dict.fromkeys(MISSING) | {
    spell(word): meaning
    for words, meaning in ((TRUE, "true"), (FALSE, "false"))
    for word in words
    for spell in (str.lower, str.title, str.upper)
}
_NUMBER = f"{pattern('.', lossless=True)}|{pattern(',', lossless=True)}"


def content_hashes(identity: Identity, columns: Mapping[str, pa.Array], count: int) -> np.ndarray:
    """A hash for each of `count` rows, which is 0 for a row that has no value in any column of the identity."""
    total = np.zeros(count, np.uint64)
    for name in identity.columns:
        if (values := columns.get(name)) is not None:
            hashes = _time_hashes(values) if name in identity.times else _cell_hashes(values)
            total += _named(identity.renamed.get(name, name), hashes)
    return total


def value_hashes(values: pa.Array, hash_texts: Callable[[pa.Array], np.ndarray] = hashes_of) -> np.ndarray:
    """A hash for each value of any type, and 0 for a missing one."""
    kind, hashed = values.type, partial(value_hashes, hash_texts=hash_texts)
    if pa.types.is_dictionary(kind):
        return _picked(hashed(values.dictionary), values)
    if pa.types.is_struct(kind):
        fields = (_named(field.name, hashed(inner)) for field, inner in zip(kind, values.flatten(), strict=True))
        return sum(fields, np.zeros(len(values), np.uint64))
    if pa.types.is_map(kind):
        return hashed(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = to_numpy(pc.list_value_length(values).fill_null(0)).astype(np.int64)
        ends = np.cumsum(lengths)
        places = np.arange(lengths.sum()) - np.repeat(ends - lengths, lengths)
        sums = np.append(np.uint64(0), np.cumsum(derived_keys(hashed(values.flatten()), places)))
        return sums[ends] - sums[ends - lengths]
    if canonical_type(kind) is None:
        return np.zeros(len(values), np.uint64)
    return hash_texts(composed(canonical_text(widen_floats(values) if needs_widening(kind) else values)))


def occurrences(hashes: np.ndarray) -> np.ndarray:
    """For each hash, how many equal ones come before it."""
    order, places = np.argsort(hashes, kind="stable"), np.arange(len(hashes))
    ordered, numbers = hashes[order], np.empty(len(hashes), np.int64)
    starts = np.where(np.append(True, ordered[1:] != ordered[:-1])[: len(places)], places, 0)
    numbers[order] = places - np.maximum.accumulate(starts)
    return numbers


def _named(name: str, hashes: np.ndarray) -> np.ndarray:
    return mix(hashes ^ salt(name, 0)) * (hashes != 0)


def _cell_hashes(values: pa.Array) -> np.ndarray:
    """Hash cells so that `True`, `NA` and `1.50` give the same as text and as values.

    One stray word turns a whole column of a CSV file into text.
    """
    if pa.types.is_dictionary(values.type):
        return _picked(_cell_hashes(values.dictionary), values)
    hashes = value_hashes(values)
    if values.type != pa.string():
        return hashes
    words = pc.index_in(values, pa.array(list(_WORDS)))
    if words.null_count < len(words):
        meanings = value_hashes(pa.array(list(_WORDS.values())))
        hashes = np.where(validity(words), meanings[to_numpy(words.fill_null(0))], hashes)
    # Bare digits have their number's hash already.
    spelled = pc.and_not(pc.match_substring_regex(values, _NUMBER), pc.ascii_is_decimal(values))
    if len(rows := np.flatnonzero(to_numpy(spelled.fill_null(False)))):
        texts, hashes = values.take(to_arrow(rows)), hashes.copy()
        numbers = pc.coalesce(read_floats(texts, "."), read_floats(texts, ","))
        # Hexadecimal ids such as `12e999` must stay apart.
        hashes[rows] = np.where(np.isfinite(to_numpy(numbers)), value_hashes(numbers), hashes[rows])
    return hashes


def _picked(hashes: np.ndarray, values: pa.DictionaryArray) -> np.ndarray:
    """The rows' hashes, from those of the dictionary."""
    return np.append(hashes, np.uint64(0))[to_numpy(values.indices.fill_null(len(hashes)))]


def _time_hashes(values: pa.Array) -> np.ndarray:
    """The hashes leave out the century, and which of day and month comes first, since text may not tell either."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if is_time(values.type):
        values = values.cast(pa.timestamp("us"), safe=False) if getattr(values.type, "unit", "") == "ns" else values
        micros = np.where(validity(values), instants(values, "us"), NO_TIME)
    elif values.type == pa.string():
        micros = np.maximum(*read_times(pc.utf8_trim_whitespace(values), POSIX_EARLIEST_YEAR)[:2])
    else:
        return value_hashes(values)
    days, within = np.divmod(micros, DAY_US)
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    day, (year, month) = days - months.astype("datetime64[D]").view(np.int64), np.divmod(months.view(np.int64), 12)
    date = (year % 100 * 32 + np.minimum(day, month)) * 32 + np.maximum(day, month)
    return derived_keys(np.uint64(0), date * DAY_US + within) * (micros != NO_TIME)
