from collections import Counter

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etl.storage.arrays import to_arrow, to_numpy
from etl.vocabulary.ids import translated
from etl.vocabulary.table import ValueTable, hashes_of

MASK, GOLDEN = 2**64 - 1, 0x9E3779B97F4A7C15
# Zero bytes and lengths around a word's are where values could be confused.
VALUES = st.none() | st.lists(st.sampled_from(b"\0a"), max_size=19).map(bytes) | st.binary(max_size=40)


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return word ^ word >> 31


def chained(value):
    word = 0
    for at in range(0, len(value) - 8, 8):
        word = mix(word + int.from_bytes(value[at : at + 8], "little") + GOLDEN & MASK)
    return word


def plain_hash(value):
    return mix(chained(value) + int.from_bytes(value[-8:], "little") + len(value) * GOLDEN & MASK)


@given(st.lists(st.lists(VALUES, max_size=120), min_size=1, max_size=3))
def test_the_table_numbers_and_counts_like_a_dict(batches):
    table, ids, counts = ValueTable(pa.binary()), {None: 0}, Counter()
    for batch in batches:
        array = pa.array([b"sliced off", *batch], pa.binary()).slice(1)
        assert table.find(array).tolist() == [ids.get(value, -1) for value in batch]
        found = table.add(array, np.ones(len(batch), np.int64))
        assert found.tolist() == [ids.setdefault(value, len(ids)) for value in batch]
        assert all(table.find_one(value) == ids[value] for value in batch if value is not None)
        assert hashes_of(array).tolist() == [0 if value is None else plain_hash(value) for value in batch]
        counts.update(value for value in batch if value is not None)
    assert list(zip(table.values().to_pylist(), table.counts(), strict=True)) == list(counts.items())


def test_two_values_with_the_same_hash_get_different_ids():
    first, start = b"AAAAAAAA" + bytes(8), b"BBBBBBBB"
    second = start + (chained(first) - chained(start + bytes(8)) & MASK).to_bytes(8, "little")
    values = pa.array([first, second, first, second])
    assert len(set(hashes_of(values))) == 1
    assert ValueTable(pa.binary()).add(values).tolist() == [1, 2, 1, 2]


def test_a_table_grows_through_many_doublings():
    values = np.random.default_rng(0).integers(0, 100_000, 300_000)
    table = ValueTable(pa.int64())
    ids = table.add(pa.array(values), np.ones(len(values), np.int64))
    assert (table.values().to_numpy()[ids - 1] == values).all()
    assert (table.counts() == np.bincount(values)[table.values().to_numpy()]).all()
    assert table.size == len(np.unique(values))


@given(st.lists(st.tuples(st.booleans(), st.permutations("abc"), st.lists(st.none() | st.integers(0, 2)))))
def test_dictionaries_that_repeat_or_change_give_the_ids_of_their_values(batches):
    table, plain = ValueTable(pa.string()), ValueTable(pa.string())
    for adds, values, indices in batches:
        array = pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)
        if adds and array.null_count < len(array):
            plain.add(array.dictionary)
        assert (table.add if adds else table.find)(array).tolist() == plain.find(array.cast(pa.string())).tolist()


@given(st.integers(0, 70), st.integers(1, 60))
def test_ids_are_translated_each_by_its_own_map(rows, columns):
    rng = np.random.default_rng(rows)
    size = 20_000
    ids = rng.integers(0, rng.choice([5, size], columns), (rows, columns), np.int32)
    starts, maps = size * rng.permutation(columns), rng.integers(0, 99, size * columns, np.int32)
    assert (to_numpy(translated(to_arrow(ids), [maps[start:][:size] for start in starts])) == maps[ids + starts]).all()


def test_a_table_tells_before_it_doubles():
    for width in (4, 40):
        table, sizes = ValueTable(pa.string()), set()
        for number in range(2000):
            foretold = table.next_size_bytes
            table.add(pa.array([f"{number:0{width}}"]))
            assert table.size_bytes <= foretold
            sizes.add(table.next_size_bytes / table.size_bytes)
        assert sizes == {1, 2}


def test_a_long_batch_is_numbered_like_a_dict_while_the_table_grows():
    numbers = np.random.default_rng(0).zipf(1.2, 30_000).tolist()
    values = [None if n % 11 == 3 else str(n) * (n % 4) for n in numbers]
    table, ids = ValueTable(pa.string()), {None: 0}
    assert table.add(pa.array(values[:20_000])).tolist() == [
        ids.setdefault(value, len(ids)) for value in values[:20_000]
    ]
    assert table.find(pa.array(values)).tolist() == [ids.get(value, -1) for value in values]
