import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.shuffle.take import RowBuffer
from etl.storage.arrays import as_lists, to_arrow

SMALL = st.integers(0, 99)
KINDS = [
    (pa.list_(pa.int16()), st.lists(SMALL)),
    (pa.list_(pa.field("element", pa.float64(), nullable=False)), st.lists(SMALL)),
    (pa.list_(pa.list_(pa.float32(), 2)), st.lists(st.tuples(SMALL, SMALL))),
    (pa.list_(pa.uint8()), st.none() | st.lists(st.none() | SMALL)),
    (pa.list_(pa.bool_()), st.lists(st.booleans())),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=[str(kind) for kind, _ in KINDS])
@given(data=st.data())
def test_it_gives_the_bytes_that_arrow_does(kind, values, data):
    column = pa.array(data.draw(st.lists(values, min_size=2)), kind)
    rows = pa.record_batch({"lists": column, "n": range(len(column))}).slice(1)
    indices = np.array(data.draw(st.lists(st.integers(0, len(rows) - 1))), np.int64)
    assert RowBuffer([rows]).take(indices).serialize().equals(rows.take(indices).serialize())


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=6), st.booleans(), st.integers(0, 99))
def test_rows_of_many_batches_are_those_of_their_concatenation(counts, holes, seed):
    rng, counts = np.random.default_rng(seed), [*counts, 4096]
    kind = pa.list_(pa.field("element", pa.list_(pa.int16(), 7)), 3)

    def batch(count):
        wide = to_arrow(rng.integers(0, 999, (count + 2, 3, 7), np.int16)).view(kind)
        wide = pa.concat_arrays([wide, pa.nulls(1, kind)])[1:] if holes else wide
        return pa.record_batch({"wide": wide, "floats": to_arrow(rng.random((count + 2, 40))), "n": range(count + 2)})

    batches = [batch(count).slice(2) for count in counts]
    whole, indices = pa.concat_batches(batches), rng.integers(0, sum(counts), 500)
    found = RowBuffer(batches).take(indices)
    assert found.schema == whole.schema
    assert found.serialize().equals(whole.take(indices).serialize())


@given(st.lists(st.lists(st.integers(0, 9000), max_size=5), min_size=1, max_size=4), st.sampled_from(["?", "i2"]))
def test_long_lists_are_taken_from_their_batches(lengths, dtype):
    rng = np.random.default_rng(0)
    parts = [as_lists(to_arrow(rng.integers(0, 2, 7 + sum(sizes)).astype(dtype)), [7, *sizes])[1:] for sizes in lengths]
    batches = [pa.record_batch({"clip": part}) for part in parts]
    whole = pa.concat_batches(batches)
    indices = rng.permutation(len(whole))
    assert RowBuffer(batches).take(indices).serialize().equals(whole.take(indices).serialize())


@pytest.mark.parametrize(("dtype", "shape"), [("?", ()), ("i8", ()), ("f4", (3,))])
def test_many_short_lists_are_taken_from_their_batches(dtype, shape):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(0, 9, 3000), np.zeros(9, int), rng.integers(0, 70, 2000)]
    parts = [as_lists(to_arrow(rng.integers(0, 9, (sum(own), *shape)).astype(dtype)), own)[1:] for own in lengths]
    batches = [pa.record_batch({"history": part}) for part in parts]
    whole, rows = pa.concat_batches(batches), RowBuffer(batches)
    for indices in (rng.permutation(len(whole)), np.array([3001]), np.zeros(0, int)):
        assert rows.take(indices).serialize().equals(whole.take(indices).serialize())
