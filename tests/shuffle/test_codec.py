import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etl.shuffle.codec import page_from_bytes, page_to_bytes
from etl.storage.arrays import as_lists, to_arrow, to_numpy


def stored(rows):
    return pa.py_buffer(b"".join(bytes(memoryview(part)) for part in page_to_bytes(rows)))


@given(
    st.sampled_from(["u1", "i2", "i4", "i8", "f2", "f4", "f8"]),
    st.sampled_from([(), (1,), (3,), (9,), (2, 5)]),
    st.integers(1, 200),
    st.sampled_from([0, 0.2, 0.6, 1]),
    st.sampled_from([1, 3, 1000]),
    st.integers(0, 99),
)
def test_a_page_comes_back_bit_for_bit(dtype, shape, count, share, distinct, seed):
    """Random bits hold NaNs of every kind, and both zeros."""
    rng, width = np.random.default_rng(seed), np.dtype(dtype).itemsize * int(np.prod(shape))
    # Only columns of 64 KiB or more are compressed.
    count += (64 << 10) // max(width, 8) if seed % 4 else 0
    choices = rng.integers(0, 256, (distinct, width), np.uint8)
    data = np.where(rng.random(width) < share, choices[rng.integers(0, distinct, count + 1)], choices[0])
    column = to_arrow(data.view(dtype).reshape(-1, *shape))
    holes = pa.array([None, *range(count)], pa.int64())
    rows = pa.record_batch({"a": column, "text": ["x"] * (count + 1), "b": column, "holes": holes[::-1]}).slice(1)
    rows = rows.append_column("flag", pa.array([True] * count))
    back = page_from_bytes(stored(rows), rows.schema)
    back.validate(full=True)
    assert back.schema == rows.schema
    assert back.drop_columns(["a", "b"]).equals(rows.drop_columns(["a", "b"]))
    assert to_numpy(back["a"]).tobytes() == to_numpy(back["b"]).tobytes() == data[1:].tobytes()


def test_ids_and_scaled_counts_take_less_than_half():
    rng = np.random.default_rng(0)
    columns = {"ids": rng.integers(0, 200, (9000, 26), np.int32), "dense": np.log1p(rng.poisson(30, (9000, 13)))}
    for values in columns.values():
        rows = pa.record_batch({"x": to_arrow(values), "n": rng.random(9000)})
        assert stored(rows).size - 8 * 9000 < 0.3 * values.nbytes
        assert page_from_bytes(stored(rows), rows.schema).equals(rows)


def test_lists_of_small_integers_take_less_than_half():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 20, 3000)
    lists = as_lists(to_arrow(rng.integers(0, 70_000, lengths.sum())), lengths)
    rows = pa.record_batch({"history": lists}).slice(7)
    assert stored(rows).size < 0.5 * rows.nbytes
    for page in (rows, rows.append_column("holes", pa.concat_arrays([lists[8:], pa.nulls(1, lists.type)]))):
        assert page_from_bytes(stored(page), page.schema).equals(page)
