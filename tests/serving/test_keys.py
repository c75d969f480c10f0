"""Rows for `transform` that lack a column or a label."""

import math

import pandas as pd
import pyarrow as pa
import pytest

import etl
from tests.inline import build_inline
from tests.tables import spec_for, write

ROW = {"price": 1.0, "f1": 1, "user_id": "a", "label": "x", "amount": 2.0}


def built(folder, features, row):
    write(folder / "raw" / "a.parquet", pa.Table.from_pylist([row] * 2))
    return etl.Dataset(build_inline(spec_for(folder, features)).uri)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    kinds = {"price": "number", "f1": "number", "user_id": "category", "label": "label", "amount": "target"}
    features = {name: {"type": kind, "column": name} for name, kind in kinds.items()}
    return built(tmp_path_factory.mktemp("keys"), features, ROW | {"prices": 3})


@pytest.mark.parametrize(
    ("key", "name"), [*((key, "price") for key in ("Price", "price ", "prise", "pirce", "pric")), ("userId", "user_id")]
)
def test_an_absent_column_beside_a_near_name_is_an_error(data, key, name):
    row = {key if column == name else column: value for column, value in ROW.items()}
    for rows in (row, [ROW, row], pd.DataFrame([row]), pa.Table.from_pylist([row])):
        with pytest.raises(etl.InputError, match=f"`{key}`, and lacks the column `{name}`"):
            data.transform(rows)
    assert list(data.transform(row, features=["f1"])) == ["f1"]
    assert name in data.transform(row | {name: None})


@pytest.mark.parametrize("key", ["f2", "request", 5, "prices"])
def test_other_keys_are_ignored(data, key):
    assert list(data.transform({"user_id": "a", key: 1})) == ["price", "f1", "user_id"]


def test_a_misspelled_field_of_a_struct_is_an_error(tmp_path):
    data = built(tmp_path, {"age": {"type": "number", "columns": ["n", "user.age"]}}, {"n": 1, "user": {"age": 3}})
    for row in ({"user": {"Age": 3}}, {"User": {"age": 3}}, {"user_age": 3}):
        with pytest.raises(etl.InputError, match="lacks the column `user"):
            data.transform({"n": 1} | row)


@pytest.mark.parametrize("missing", [None, math.nan])
@pytest.mark.parametrize("name", ["label", "amount"])
def test_a_label_is_in_the_batch_only_if_every_row_has_one(data, name, missing):
    row = ROW | {name: missing}
    for rows in (row, [row, row], [ROW, row], pd.DataFrame([ROW, row])):
        assert set(data.transform(rows)) == ROW.keys() - {name}
    assert data.transform(row, features=[name]) == {}
