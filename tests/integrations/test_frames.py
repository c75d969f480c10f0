"""`Dataset.frames`, against the shards as pyarrow reads them and against the raw rows."""

import datetime as dt
import pickle

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import InputError
from tests.tables import build, stored
from tests.text.talks import write_tokenizer

pd = pytest.importorskip("pandas")
ROWS = 50
RAW = {
    "id": list(range(ROWS)),
    "a": [None if n % 10 == 0 else n / 2 for n in range(ROWS)],
    "b": [float(n % 7) for n in range(ROWS)],
    "town": [["x", "y", "y"][n % 3] for n in range(ROWS)],
    "street": [f"s{n % 4}" for n in range(ROWS)],
    "when": [dt.datetime(2024, 1 + n % 12, 1, n % 24) for n in range(ROWS)],
    "items": [list(range(1, n % 4 + 1)) for n in range(ROWS)],
    "big": pa.array([None if n == 3 else 2**60 + n for n in range(ROWS)], pa.int64()),
}
FEATURES = {
    "id": {"type": "copy", "column": "id"},
    "dense": {"type": "number", "columns": ["a", "b"], "indicator": True},
    "binned": {"type": "bins", "columns": ["b"], "edges": [3]},
    "sparse": {"type": "category", "columns": ["town", "street"]},
    "hot": {"type": "category", "column": "town", "encoding": "one_hot"},
    "time": {"type": "date", "column": "when", "parts": ["month", "hour"]},
    "words": {"type": "copy", "columns": ["town", "street"]},
    "items": {"type": "copy", "column": "items"},
    "big": {"type": "copy", "column": "big"},
    "y": {"type": "label", "column": "street"},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    text = {"input_ids": {"type": "text", "column": "said", "tokenizer": write_tokenizer(folder / "tokenizer")}}
    return build(folder, FEATURES | text, RAW | {"said": ["z" * (1 + n % 5) for n in range(ROWS)]})


def test_each_value_lands_under_its_own_name(data):
    frame = pd.concat(data.frames(rows=16)).sort_values("id").reset_index(drop=True)
    assert set(frame) == {
        *("id", "a", "dense_b", "a_missing", "b_missing", "binned_b", "sparse_town", "sparse_street"),
        *(f"hot_{place}" for place in range(4)),
        *("when_month_sin", "when_month_cos", "when_hour_sin", "when_hour_cos", "words_town", "words_street"),
        *("items", "items_length", "big", "y", "input_ids", "attention_mask", "labels"),
    }
    np.testing.assert_array_equal(frame[["a", "dense_b"]], stored(data, by="id")["dense"].to_pylist())
    assert [str(frame[name].dtype) for name in ("a", "sparse_town", "y")] == ["float32", "int32", "int64"]
    assert frame["a_missing"].tolist() == [value is None for value in RAW["a"]]
    assert frame["binned_b"].tolist() == [2 + (value >= 3) for value in RAW["b"]]
    for name in ("town", "street"):
        assert data.decode("sparse", frame[f"sparse_{name}"], name) == frame[f"words_{name}"].tolist() == RAW[name]
    assert frame["hot_2"].tolist() == [town == "y" for town in RAW["town"]]
    np.testing.assert_allclose(frame["when_hour_cos"], np.cos(np.arange(ROWS) % 24 * np.pi / 12), atol=1e-6)
    assert [row.tolist() for row in frame["items"]] == RAW["items"]
    assert [len(row) for row in frame["labels"]] == [1 + n % 5 for n in range(ROWS)]
    assert frame["big"].tolist() == RAW["big"].to_pylist()


def test_frames_are_an_epoch_like_any_other(data):
    frames = data.frames(rows=16, columns=["id"], transform=lambda frame: frame["id"].tolist())
    batches = data.batches(batch_size=16)
    assert len(frames) == 4
    assert [*frames, *frames] == [batch["id"].tolist() for _ in range(2) for batch in batches]
    again = pickle.loads(pickle.dumps(data.frames(rows=16)))
    again.load_state_dict(frames.state_dict())
    assert [frame["id"].tolist() for frame in again] == [batch["id"].tolist() for batch in batches]


def test_a_stand_in_is_an_empty_frame(data):
    ranks = [list(data.frames(rows=1, rank=rank, world_size=3, columns=["id", "dense"])) for rank in range(3)]
    assert [len(frames) for frames in ranks] == [17] * 3
    assert sorted(pd.concat(frame for frames in ranks for frame in frames)["id"]) == RAW["id"]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"rows": 0}, "`rows` must be"), ({"batch_size": 4}, "takes `rows`"), ({"transform": 3}, "function of a frame")],
)
def test_bad_options(data, options, words):
    with pytest.raises(InputError, match=words):
        data.frames(**options)


def test_a_name_is_never_given_twice(data):
    with pytest.raises(InputError, match="Two columns of the frame would be named `a`"):
        next(iter(data.frames(mask_key="a")))
