from datetime import datetime

import numpy as np
import pyarrow as pa

from etl.pipeline import finish_stage
from etl.pipeline.staging import LIBRARIES
from etl.storage.arrays import to_arrow
from tests.tables import ROW, build, rejected, stored


def test_each_kind_of_column_arrives_in_its_natural_form(tmp_path):
    columns = {
        "row": [0, 1],
        "text": ["<b>é</b>", None],
        "real": pa.array([1.5, None], pa.float32()),
        "holed": [2**60 + 1, None],
        "when": [datetime(2020, 1, 2), None],
        "items": [[1, 2], None],
        "a": pa.array([1, 2], pa.int8()),
        "b": pa.array([3, 4], pa.int8()),
    }
    features = {name: {"type": "copy", "column": name} for name in list(columns)[:-2]}
    data = build(tmp_path, features | {"pair": {"type": "copy", "columns": ["b", "a"]}}, columns)
    [batch] = data.batches(batch_size=2)
    first = int(batch["row"].argmin())
    found = {key: [values[first], values[1 - first]] for key, values in batch.items()}
    expected = {
        "row": [0, 1],
        "text": ["<b>é</b>", None],
        "real": [1.5, np.nan],
        "holed": [2**60 + 1, -(2**63)],
        "when": [np.datetime64("2020-01-02", "us"), np.datetime64("NaT", "us")],
        "items": [[1, 2], [0, 0]],
        "items_length": [2, 0],
        "pair": [[3, 1], [4, 2]],
    }
    np.testing.assert_equal(found, expected)
    assert (batch["real"].dtype, batch["pair"].dtype) == (np.float32, np.int8)


def test_text_that_is_not_utf8_is_rejected_in_the_build_and_not_in_the_trainer(tmp_path):
    text = pa.array([b"fine", b"\xff\xfe", b"too"]).view(pa.string())
    data = build(tmp_path, ROW | {"text": {"type": "copy", "column": "text"}}, {"row": [0, 1, 2], "text": text})
    assert stored(data, by="row")["text"].to_pylist() == ["fine", "too"]
    assert [(row["row"], row["reason"]) for row in rejected(data)] == [(1, "invalid value")]


def test_matrices_keep_their_values_when_a_long_arrow_batch_is_cut(tmp_path):
    """pyarrow's `take` misreads a slice of nested fixed-size lists."""
    values = np.arange(140_000 * 6, dtype=np.int32).reshape(-1, 2, 3)
    table = pa.table({"row": range(len(values)), "matrix": to_arrow(values)})
    (tmp_path / "raw").mkdir()
    with pa.ipc.new_file(tmp_path / "raw" / "a.arrow", table.schema) as writer:
        writer.write(table)
    data = build(tmp_path, ROW | {"matrix": {"type": "copy", "column": "matrix"}}, filter="row % 5 > 0")
    for batch in data.batches(batch_size=30_000):
        assert (batch["matrix"] == values[batch["row"]]).all()
    assert data.rows() == 112_000


def test_matrices_that_the_first_release_stored_are_built_again(tmp_path, monkeypatch):
    table = {"row": [0, 1], "matrix": to_arrow(np.ones((2, 2, 3)))}
    for name, features, rebuilt in [("a", ROW, False), ("b", {"matrix": {"type": "copy", "column": "matrix"}}, True)]:
        with monkeypatch.context() as patch:
            patch.setitem(LIBRARIES, "shard-etl", "0.1.0")
            patch.setattr(finish_stage, "REVISION", 1)
            build(tmp_path / name, features, table)
        assert [build(tmp_path / name, features).version for _ in range(2)] == [1 + rebuilt] * 2


def test_a_later_null_changes_no_type_and_frames_still_show_it(tmp_path):
    features = {name: {"type": "copy", "column": name} for name in ("n", "flag", "filled")}
    parts = {"n": [1, 2], "flag": [True, False]}, {"n": [3, None], "flag": [None, True]}
    for count in (1, 2):
        data = build(tmp_path, features, *parts[:count], derive={"filled": "coalesce(n, -1)"})
        [batch] = data.batches(batch_size=4, shuffle=False)
        for given in (batch, data.transform({"n": None, "flag": None})):
            assert [given[name].dtype for name in features] == [np.int64, np.bool_, np.int64]
    assert batch["filled"][batch.is_null("n")].tolist() == [-1]
    assert batch["n"][batch.is_null("flag")].tolist() == [3]
    [frame] = data.frames(shuffle=False)
    assert set(zip(frame["n"], frame["flag"], strict=True)) == {(1, True), (2, False), (3, None), (None, True)}
