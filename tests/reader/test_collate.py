"""Arrow rows become the arrays that their columns describe."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.errors import InputError
from etl.reader.batches import Batches
from etl.reader.collate import collate
from etl.storage.columns import describe
from tests.reader.datasets import make

NAN = float("nan")
DAY, MOMENT = dt.date(2024, 2, 29), dt.datetime(2024, 2, 29, 12)


def one(array, **changes):
    column = describe("x", "x", array.type).model_copy(update=changes)
    return collate(pa.record_batch({"x": array}), [column])


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize(
    ("values", "kind", "expected", "dtype"),
    [
        ([1, 2, 3], pa.uint8(), [1, 2, 3], "uint8"),
        ([True, False, True], pa.bool_(), [True, False, True], "bool"),
        ([0.5, None, 2], pa.float32(), [0.5, NAN, 2], "float32"),
        ([None, None], pa.float64(), [NAN, NAN], "float64"),
        ([DAY, None, DAY], pa.date32(), [DAY, "NaT", DAY], "datetime64[D]"),
        ([MOMENT, None, MOMENT], pa.timestamp("us", "UTC"), [MOMENT, "NaT", MOMENT], "datetime64[us]"),
        ([3, None, 4], pa.duration("s"), [3, "NaT", 4], "timedelta64[s]"),
        ([[1, 2], [3, 4]], pa.list_(pa.int32(), 2), [[1, 2], [3, 4]], "int32"),
        ([[1, 2], None, [None, 4]], pa.list_(pa.float32(), 2), [[1, 2], [NAN, NAN], [NAN, 4]], "float32"),
        ([[1], None, [None, 4]], pa.large_list(pa.float32()), [[1, 0], [0, 0], [NAN, 4]], "float32"),
        ([[], [True]], pa.list_(pa.bool_()), [[False], [True]], "bool"),
        ([[], [[1, 2]]], pa.list_(pa.list_(pa.int8(), 2)), [[[0, 0]], [[1, 2]]], "int8"),
    ],
)
def test_types_and_nulls(values, kind, expected, dtype, skip):
    stored = pa.array(values, kind).slice(skip)
    found = one(stored)["x"]
    np.testing.assert_array_equal(found, np.array(expected, dtype)[skip:], strict=True)
    assert found.flags.writeable
    assert found.flags.c_contiguous
    assert not any(np.shares_memory(found, np.frombuffer(own, np.uint8)) for own in stored.buffers() if own)


@given(
    st.lists(st.none() | st.lists(st.integers(-99, 99), max_size=4), max_size=6),
    st.sampled_from([1, 60]),
    st.sampled_from([None, 0.25]),
)
def test_lists_are_cast_scaled_and_padded(rows, repeat, scale):
    rows = [row and row * repeat for row in rows]
    batch = one(pa.array(rows, pa.list_(pa.int16())), dtype="float32", scale=scale, pad=-1)
    plain = [[value * (scale or 1) for value in row or []] for row in rows]
    width = max(map(len, plain), default=0)
    assert batch["x"].tolist() == [row + [-1] * (width - len(row)) for row in plain]
    assert batch["x_length"].tolist() == [*map(len, plain)]
    assert (batch["x"].dtype, batch["x_length"].dtype) == (np.float32, np.int64)


def test_a_fixed_column_is_cast_and_scaled():
    found = one(pa.array([2, -4], pa.int8()), dtype="float32", scale=0.5)["x"]
    np.testing.assert_array_equal(found, np.float32([1, -2]), strict=True)


def test_a_null_list_that_spans_items_is_empty():
    array = pa.ListArray.from_arrays([0, 1, 3, 4], pa.array([1, None, 3, 4]), mask=pa.array([False, True, False]))
    assert one(array)["x"].tolist() == [[1], [0], [4]]


@pytest.mark.parametrize(
    ("values", "kind", "expected", "nulls"),
    [
        ([1, 2, None], pa.int64(), [1, 2, -(2**63)], [0, 0, 1]),
        ([None, 0, 2], pa.uint8(), [255, 0, 2], [1, 0, 0]),
        ([True, False, None], pa.bool_(), [True, False, False], [0, 0, 1]),
        ([[1], None, [None, 2]], pa.list_(pa.int8()), [[1, 0], [0, 0], [-128, 2]], [[0, 0], [0, 0], [1, 0]]),
        ([[1, None], None], pa.list_(pa.int8(), 2), [[1, -128], [-128, -128]], [[0, 1], [1, 1]]),
    ],
)
def test_a_null_integer_or_boolean_keeps_the_type_and_can_be_told(values, kind, expected, nulls, tmp_path):
    table = pa.table({"x": pa.array(values, kind), "id": range(len(values))})
    [batch] = Batches(make(tmp_path, table, block_rows=1), batch_size=3, shuffle=False)
    assert batch["x"].tolist() == one(table["x"].chunk(0))["x"].tolist() == expected
    assert batch["x"].dtype == str(getattr(kind, "value_type", kind))
    assert (batch.is_null("x").tolist(), batch.is_null("id").tolist()) == (nulls, [False] * len(values))


def test_a_null_label_is_not_trained(tmp_path):
    [batch] = Batches(make(tmp_path, pa.table({"labels": [2, None]})), batch_size=2, shuffle=False)
    assert batch["labels"].tolist() == [2, -100]


def test_a_time_beyond_pythons_names_its_column():
    with pytest.raises(InputError, match="`x` holds a time that Python has no value for"):
        one(pa.array([[2**55]], pa.list_(pa.timestamp("ms"))))


def test_the_reader_gives_what_collate_gives(tmp_path):
    rows = range(50)
    table = pa.table(
        {
            "id": pa.array(rows),
            "number": pa.array([row / 7 if row % 3 else None for row in rows], pa.float32()),
            "pair": pa.array([[row, -row] for row in rows], pa.list_(pa.int16(), 2)),
            "list": pa.array([[row] * (row % 5) if row % 7 else None for row in rows]),
            "text": pa.array([f"é{row}" if row % 4 else None for row in rows]),
            "record": pa.array([{"a": [str(row)]} for row in rows]),
            "flag": pa.array([row % 2 == 0 for row in rows]),
        }
    )
    columns = [describe(field.name, field.name, field.type) for field in table.schema]
    for batch in Batches(make(tmp_path, table), batch_size=11):
        source = table.take(batch["id"]).to_batches()[0]
        expected = collate(source, columns)
        assert list(batch) == list(expected)
        for name, entry in batch.items():
            if isinstance(entry, list):
                assert entry == expected[name] == source[name].to_pylist()
            else:
                assert (entry.shape, entry.tobytes()) == (expected[name].shape, expected[name].tobytes())
