"""Codes in a CSV file that look like numbers keep their spelling wherever a spec uses them as names."""

import io

import pandas as pd
import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored

CATEGORY = {"c": {"type": "category", "column": "code"}}


def built(folder, codes, features=CATEGORY, name="a.csv", first=0, **keys):
    (folder / "raw").mkdir(exist_ok=True)
    lines = "".join(f"{first + row},{code},x\n" for row, code in enumerate(codes))
    (folder / "raw" / name).write_text("row,code,other\n" + lines)
    return etl.Dataset(build_inline(spec_for(folder, ROW | features, **keys)).uri)


def groups(values):
    """For each value, the place of the first that equals it."""
    return [values.index(value) for value in values]


def test_codes_stay_apart_in_every_feature_and_in_transform(tmp_path):
    codes = [
        "250.1",
        "250.10",
        "1",
        "1.0",
        "1.00",
        "1e3",
        "1000",
        "12E4",
        "0.12345678901234567890",
        "0.12345678901234567891",
    ]
    features = CATEGORY | {
        "label": {"type": "label", "column": "code"},
        "hash": {"type": "hash", "columns": ["co*"], "buckets": 1 << 30},
        "cross": {"type": "cross", "columns": ["code", "other"]},
    }
    data = built(tmp_path, codes, features)
    rows, served = stored(data, by="row"), data.transform([{"code": code, "other": "x"} for code in codes])
    for name in features:
        assert groups(rows[name].to_pylist()) == [0, 1, 2, 2, 4, 5, 6, 7, 8, 9], name
        assert served[name].tolist() == rows[name].to_pylist(), name


@pytest.mark.parametrize("pair", [("1e3", "1000"), ("1.10", "1.1"), ("1234567890.1234567", "1234567890.1234568")])
def test_each_spelling_alone_shows_a_column_of_codes(tmp_path, pair):
    data = built(tmp_path, [*pair, "NA"])
    assert sorted(data.vocabulary("c")[3:]) == sorted(pair)
    assert stored(data, by="row")["c"][2].as_py() == data.transform({"code": "NA"})["c"][0] == 1


def test_numbers_that_lose_nothing_stay_numbers(tmp_path):
    data = built(tmp_path, ["1", "1.0", "2.5", f"{1:.18e}"])
    assert data.vocabulary("c")[3:] == [1, 2.5]
    assert data.transform({"code": 2.5})["c"].tolist() == [4]


def test_a_float_that_may_have_lost_its_zero_is_refused(tmp_path):
    data = built(tmp_path, ["7", "7", "250.1", "250.10"])
    assert data.transform(pd.read_csv(io.StringIO("code,other\n7,x\n,x\n")))["c"].tolist() == [3, 1]
    with pytest.raises(etl.InputError, match="Give it as text"):
        data.transform({"code": 250.1})


def test_a_split_by_codes_parts_them(tmp_path):
    codes = [f"{number}.1{zero}" for number in range(40) for zero in ("", "0")]
    data = built(tmp_path, codes, {}, split={"fractions": {"train": 0.5, "test": 0.5}, "by": "code"})
    train = set(stored(data)["row"].to_pylist())
    assert any((row in train) != (row + 1 in train) for row in range(0, 80, 2))


def test_init_takes_dotted_codes_for_categories(tmp_path):
    codes = ["250.1", "250.10", "401.9", "428.0"]
    lines = "".join(f"{codes[n % 4]},{n % 3}.5,{n % 7}.{n % 4 * 25:02}\n" for n in range(60))
    (tmp_path / "a.csv").write_text("first,icd9,weight\n" + lines)
    features = etl.init(tmp_path / "a.csv", tmp_path / "a.yaml").features
    assert (features["categories"]["columns"], features["numbers"]["columns"]) == (["first", "icd9"], ["weight"])
