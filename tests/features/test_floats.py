"""Floats beside the numbers of a spec: narrow ones, ones that differ by rounding alone, and earlier fitted states."""

import json
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

import etl
from tests.inline import build_inline
from tests.tables import ROW, rejected, spec_for, stored, write


def built(folder, features, *parts, **keys):
    for number, part in enumerate(parts):
        write(folder / "raw" / f"{number}.parquet", part)
    return etl.Dataset(build_inline(spec_for(folder, features, **keys)).uri)


def copies(*names):
    return {name: {"type": "copy", "column": name} for name in names}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_numbers_of_a_spec_match_narrow_floats(tmp_path, dtype):
    x = np.array([-999.9, 0.1, 0.7, 0.9], dtype)
    features = (
        ROW
        | copies("mapped")
        | {
            "bins": {"type": "bins", "column": "x", "edges": [0.1, 0.7, 0.9]},
            "clipped": {"type": "number", "column": "high", "clip": [None, 0.7]},
            "filled": {"type": "number", "column": "gaps", "missing": 0.7},
        }
    )
    table = {"row": range(4), "x": x, "mapped": x, "high": x[[2, 3, 2, 3]], "gaps": np.array([0.7, np.nan] * 2, dtype)}
    data = built(tmp_path, features, table, map={"mapped": {-999.9: None}})
    found = stored(data, by="row").to_pydict()
    assert (found["mapped"], found["bins"]) == ([None, 0.1, 0.7, 0.9], [2, 3, 4, 5])
    assert found["clipped"] == found["filled"] == [0] * 4
    for name, split, rows in [
        ("values", {"column": "x", "values": {"train": [0.1, 0.9], "test": 0.7}}, [2]),
        ("time", {"time": "x", "cutoffs": {"test": 0.9}}, [3]),
    ]:
        assert stored(built(tmp_path, ROW, output=name, split=split), "test")["row"].to_pylist() == rows


def test_files_of_float32_and_float64_hold_the_same_numbers(tmp_path):
    values = [-999.9, 0.7, 2.0**30]
    parts = [{"row": [n, n + 1, n + 2], "x": pa.array(values, kind)} for n, kind in [(0, "f4"), (3, "f8")]]
    features = ROW | copies("x") | {"id": {"type": "category", "column": "x"}}
    data = built(tmp_path, features, *parts, map={"x": {-999.9: None}})
    found = stored(data, by="row").to_pydict()
    assert found["x"] == [None, 0.7, 2.0**30] * 2
    assert found["id"] == data.transform(pa.table(parts[0]))["id"].tolist() * 2


@pytest.mark.parametrize("scale", [2, 10])
def test_decimals_match_bin_edges_and_the_floats_of_other_files(tmp_path, scale):
    floats = [n / 100 for n in range(300)]
    values = pa.array([Decimal(str(number)) for number in floats], pa.decimal128(20, scale))
    features = ROW | copies("mixed") | {"bins": {"type": "bins", "column": "x", "edges": floats}}
    first, second = {"row": range(300), "x": values, "mixed": values}, {"row": [300], "mixed": [0.5]}
    found = stored(built(tmp_path, features, first, second), by="row").to_pydict()
    assert (found["bins"], found["mixed"]) == ([*range(3, 303), 1], [*floats, 0.5])


def test_map_changes_no_integer_that_it_does_not_list(tmp_path):
    data = built(tmp_path, ROW | copies("x"), {"row": range(3), "x": [1, 2**53, 2**53 + 1]}, map={"x": {1: 0.5}})
    assert stored(data, by="row")["x"].to_pylist() == [0.5, 2**53]
    assert [row["reason"] for row in rejected(data)] == ["inexact value"]
    with pytest.raises(etl.InputError, match="does not fit"):
        built(tmp_path, copies("x"), {"x": pa.array([1], pa.uint64())}, map={"x": {1: -1}}, output="unsigned")


def test_a_column_that_is_constant_but_for_rounding_is_not_blown_up(tmp_path):
    x = [0.3, 0.1 + 0.2] * 50
    scalers = {"standard": StandardScaler(), "minmax": MinMaxScaler(), "robust": RobustScaler()}
    options = {scale: {"scale": scale} for scale in (*scalers, "quantile", "quantile_normal")}
    options |= {name: {"transform": name} for name in ("log", "yeo-johnson", "box-cox")}
    options |= {"outlier": {"column": "outlier", "scale": "robust"}, "large": {"column": "large", "scale": "minmax"}}
    options |= {"tiny": {"column": "tiny", "scale": "minmax"}, "one": {"column": "one", "transform": "log"}}
    table = {"x": x, "outlier": [*x[1:], 1.3], "large": [2**52, 2**52 + 1] * 50, "tiny": [1e-20, 2e-20] * 50}
    table["one"] = [1, sum([0.1] * 10)] * 50
    data = built(tmp_path, {name: {"type": "number", "column": "x"} | each for name, each in options.items()}, table)
    found = {name: set(np.round(values, 6)) for name, values in stored(data).to_pydict().items()}
    assert found == {name: {0, 1} if name in ("outlier", "large", "tiny") else {0} for name in options}
    for scale, scaler in scalers.items():
        assert data.transform({"x": 0.4})[scale] == pytest.approx(scaler.fit(np.c_[x]).transform([[0.4]])[0])


def test_a_fitted_state_of_revision_1_keeps_its_meaning(tmp_path):
    table = pa.table({"x": pa.array([-999.9], pa.float32()), "y": [math.nan], "z": pa.array([0.7], pa.float32())})
    features = copies("x", "old") | {"z": {"type": "number", "column": "z", "clip": [0.7, None]}}
    data = built(
        tmp_path, features, table, map={"x": {-999.9: 0}}, derive={"old": "case when y > 60 then 1 else 0 end"}
    )
    assert {name: values.item() for name, values in data.transform(table).items()} == {"x": 0, "old": 0, "z": 0}
    data.save_fitted(tmp_path / "fitted")
    file = tmp_path / "fitted" / "fitted.json"
    file.write_text(json.dumps(json.loads(file.read_text())).replace('"revision": 2', '"revision": 1'))
    earlier = {name: values.item() for name, values in etl.Preprocessor(tmp_path / "fitted").transform(table).items()}
    assert earlier == {"x": float(np.float32(-999.9)), "old": 1, "z": pytest.approx(0.7 - float(np.float32(0.7)))}


@pytest.mark.parametrize("key", ["stratify", "by", "time"])
def test_one_split_takes_every_row(tmp_path, key):
    data = built(tmp_path, ROW, {"row": range(4), "y": [0, 1, 1, 2]}, split={"fractions": {"train": 1}, key: "y"})
    assert data.rows("train") == 4


def test_a_cut_off_among_large_integers_is_exact(tmp_path):
    table = {"row": range(3), "t": [2**60 + n for n in range(3)]}
    data = built(tmp_path, ROW, table, split={"time": "t", "cutoffs": {"test": 2**60 + 2}})
    assert stored(data, "test")["row"].to_pylist() == [2]
