"""`number` and `bins` on lists, against scikit-learn and NumPy on the flattened items."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.preprocessing import RobustScaler, StandardScaler

from etl.errors import InputError, SpecError
from tests.tables import ROW, build, rejected, stored

ROWS = 300
RANDOM = np.random.default_rng(0)
LISTS = [
    None if row % 17 == 0 else [None if n < 0.1 else n for n in RANDOM.exponential(size=row % 7).tolist()]
    for row in range(ROWS)
]
FEATURES = ROW | {
    "x": {"type": "number", "column": "x", "transform": "log1p", "indicator": True},
    "recent": {"type": "number", "column": "x", "scale": "robust", "missing": "keep", "max_length": 2, "keep": "last"},
    "binned": {"type": "bins", "column": "x", "count": 4},
    "hot": {"type": "bins", "column": "x", "edges": [1], "encoding": "multi_hot"},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    table = pa.table({"row": range(ROWS), "x": LISTS})
    split = {"fractions": {"train": 0.7, "test": 0.3}}
    return build(tmp_path_factory.mktemp("lists"), FEATURES, table[:100], table[100:], split=split)


def items(rows, last=None):
    return np.array([item for row in rows for item in (LISTS[row] or [])[last and -last :]], float)[:, None]


@pytest.mark.parametrize("split", ["train", "test"])
def test_items_are_encoded_as_the_training_items_say(data, split):
    table, training = stored(data, split), stored(data)["row"].to_pylist()
    rows = table["row"].to_pylist()
    flat = {name: np.concatenate(table[name].to_pylist())[:, None] for name in ("x", "x_missing", "recent", "binned")}
    assert [len(row) for row in table["x"].to_pylist()] == [len(LISTS[row] or []) for row in rows]
    scaled = StandardScaler().fit(np.log1p(items(training))).transform(np.log1p(items(rows)))
    np.testing.assert_allclose(flat["x"], np.nan_to_num(scaled), atol=1e-6)
    np.testing.assert_array_equal(flat["x_missing"], np.isnan(items(rows)))
    recent = RobustScaler().fit(items(training, 2)).transform(items(rows, 2))
    assert np.isnan(recent).any()
    np.testing.assert_allclose(flat["recent"], recent, atol=1e-6)
    bins = np.digitize(items(rows), np.nanquantile(items(training), [0.25, 0.5, 0.75]))
    np.testing.assert_array_equal(flat["binned"], np.where(np.isnan(items(rows)), 1, 2 + bins))


@pytest.mark.parametrize("form", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_transform_gives_the_batch_and_the_frame(data, form):
    [batch], [frame] = data.batches("test", batch_size=ROWS), data.frames("test", rows=ROWS)
    rows = form([{"row": row, "x": LISTS[row]} for row in batch["row"].tolist()])
    served = data.transform(rows)
    assert list(served) == [
        "row",
        "x",
        "x_length",
        "x_missing",
        "recent",
        "recent_length",
        "binned",
        "binned_length",
        "hot",
    ]
    assert {key: entry.tobytes() for key, entry in served.items()} == {key: e.tobytes() for key, e in batch.items()}
    pd.testing.assert_frame_equal(data.transform(rows, frame=True), frame, check_exact=True)
    assert list(map(len, frame["x_missing"])) == frame["x_length"].tolist()


def test_single_rows(data):
    assert data.transform({"x": [0.5, None, 0.7]})["hot"].tolist() == [[1, 1, 0]]
    assert data.transform({"row": 1})["x_length"].tolist() == [0]
    np.testing.assert_allclose(data.decode("x", data.transform({"x": np.array([1, 4])})["x"]), [[1, 4]], rtol=1e-6)
    with pytest.raises(InputError, match="column `x` held list"):
        data.transform({"x": 3.5})


def test_text_is_cut_into_numbers(tmp_path):
    texts = ["1;2.5", "[3; NA]", "", None, "4;five;six", "1,5;2"]
    feature = {"type": "number", "column": "x", "separator": ";", "scale": "none", "missing": -1}
    data = build(tmp_path, ROW | {"x": feature}, {"row": range(6), "x": texts}, max_rejected=0.5)
    assert stored(data, by="row")["x"].to_pylist() == [[1, 2.5], [3, -1], [], []]
    assert [row["detail"].split(" in ")[0] for row in rejected(data)] == ["`five`", "`1,5`"]
    assert data.transform([{"x": "1;2.5"}])["x"].tolist() == data.transform({"x": [1, 2.5]})["x"].tolist() == [[1, 2.5]]


def test_drop_filters_the_row_of_a_missing_item(tmp_path):
    feature = {"type": "number", "column": "x", "missing": "drop", "scale": "none"}
    data = build(tmp_path, ROW | {"x": feature}, {"row": range(3), "x": [[1, 2], [3, None], []]})
    assert (stored(data, by="row")["x"].to_pylist(), data.filtered) == ([[1, 2], []], {"missing x": 1})


def test_lists_need_a_feature_of_their_own(tmp_path):
    with pytest.raises(SpecError, match="`x` gives lists, which need a feature of their own"):
        build(tmp_path, {"x": {"type": "number", "columns": ["a", "x"]}}, {"a": [1], "x": [[1]]})
