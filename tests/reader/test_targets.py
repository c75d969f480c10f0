"""Pairs, renamed entries and targets: what a loss reads in a batch."""

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import InputError
from etl.reader.batches import Batches
from tests.reader.datasets import make

PAIR = {
    "x": {
        "dtype": "int64",
        "pad": 9,
        "below": "y",
        "mask": "x_trained",
        "keys": {"items": "input_ids", "attention_mask": "attention_mask", "completion_mask": "completion_mask"},
    },
    "y": {"dtype": "int64", "pad": 9, "mask": "y_trained"},
}


@pytest.fixture
def pairs(tmp_path):
    yes, no = True, False
    rows = {
        "x": [[1, 2], [3, 4, 5]],
        "x_trained": [[no, yes], [no, yes, yes]],
        "y": [[1, 6, 7, 8], [3]],
        "y_trained": [[no, yes, yes, yes], [no]],
        "id": [0, 1],
    }
    return make(tmp_path, pa.table(rows), changes=PAIR)


@pytest.mark.parametrize("columns", [None, ["input_ids", "id"]])
def test_a_pair_is_two_rows_with_the_chosen_first(pairs, columns):
    reader = Batches(pairs, batch_size=2, shuffle=False, columns=columns)
    [batch] = reader
    assert {key: entry.tolist() for key, entry in batch.items()} == {
        "input_ids": [[1, 2, 9, 9], [3, 4, 5, 9], [1, 6, 7, 8], [3, 9, 9, 9]],
        "attention_mask": [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]],
        "completion_mask": [[0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0]],
        "id": [0, 1],
    }
    assert {entry.dtype.name for entry in batch.values()} == {"int64"}
    assert (reader.stats.items, reader.stats.padding_items) == (10, 6)


def test_a_budget_counts_both_halves_of_a_pair(pairs):
    assert [Batches(pairs, max_tokens=budget).batch_sizes for budget in (8, 15, 16)] == [(1,), (1,), (2,)]
    with pytest.raises(InputError, match="Raise it to 8 or more"):
        Batches(pairs, max_tokens=7)


def test_a_stand_in_has_no_target(pairs, tmp_path):
    [batch] = Batches(pairs, batch_size=1, rank=2, world_size=3)
    assert batch.filler
    assert batch["attention_mask"].any(axis=1).tolist() == [True, True]
    assert not batch["completion_mask"].any()
    uri = make(tmp_path / "tags", pa.table({"x": [[1, 2], [3]]}), changes={"x": {"pad": -100}})
    assert next(iter(Batches(uri, batch_size=2, shuffle=False)))["x"].tolist() == [[1, 2], [3, -100]]
    assert set(next(iter(Batches(uri, batch_size=1, rank=2, world_size=3)))["x"].flat) == {-100}


def test_a_signal_has_an_attention_mask(tmp_path):
    table = pa.table({"x": pa.array([[0.5], [0.0, 0.25]], pa.list_(pa.float32()))})
    uri = make(tmp_path, table, changes={"x": {"keys": {"attention_mask": "attention_mask"}}})
    [batch] = Batches(uri, batch_size=2, shuffle=False)
    assert list(batch) == ["x", "attention_mask"]
    np.testing.assert_array_equal(batch["attention_mask"], np.int64([[1, 0], [1, 1]]), strict=True)
