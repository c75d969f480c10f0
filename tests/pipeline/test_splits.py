from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.vocabulary.values import canonical_text
from tests.tables import ROW, build, spec_for, stored, write

FRACTIONS = {"train": 0.7, "validation": 0.2, "test": 0.1}


def split_of(data, column="row"):
    return {value: split for split in data.splits for value in stored(data, split)[column].to_pylist()}


def test_fractions_hold_and_rows_stay_put_when_files_are_added(client, tmp_path):
    rows = 40_000
    first = build(client, tmp_path, ROW, {"row": range(rows)}, split={"fractions": FRACTIONS})
    for split, share in FRACTIONS.items():
        assert abs(first.rows(split) - rows * share) < 4 * np.sqrt(rows * share * (1 - share))
    write(tmp_path / "raw" / "a-new-file.parquet", {"row": range(rows, rows + 100)})
    assert split_of(first).items() < split_of(build(client, tmp_path, ROW, split={"fractions": FRACTIONS})).items()


def test_equal_values_share_a_split_whatever_their_type_or_file(client, tmp_path):
    users = np.arange(6000) % 300
    found = []
    for name, values in {"int": users.astype("int16"), "float": users[::-1] * 1.0, "text": users.astype(str)}.items():
        table = pa.table({"user": values, "row": values.astype(float).astype(int)})
        parts = table.slice(0, 1234), table.slice(1234)
        data = build(client, tmp_path / name, ROW, *parts, split={"fractions": FRACTIONS, "by": "user"})
        groups = [set(stored(data, split)["row"].to_pylist()) for split in FRACTIONS]
        assert sum(map(len, groups)) == 300
        assert all(abs(len(group) / 300 - share) < 0.1 for group, share in zip(groups, FRACTIONS.values(), strict=True))
        found.append(groups)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (pa.array([1, -0.0, 1.5, 1e15, float("nan")]), ["1", "0", "1.5", "1000000000000000", None]),
        (pa.array([Decimal("1.00"), Decimal("1.50"), Decimal("100.00")]), ["1", "1.5", "100"]),
        (pa.array([datetime(2020, 1, 1, 0, 0, 10)], pa.timestamp("ns", "Asia/Tokyo")), ["2020-01-01 00:00:10"]),
        (pa.array([datetime(2020, 1, 1, 0, 0, 10)], pa.timestamp("s")), ["2020-01-01 00:00:10"]),
    ],
)
def test_the_text_that_decides_a_split_survives_widening(values, text):
    assert canonical_text(values).to_pylist() == text


def test_a_source_that_is_split_already_can_be_split_further(client, tmp_path):
    paths = {
        "test": str(write(tmp_path / "b" / "part.parquet", {"row": range(1000, 1100), "x": [100.0] * 100})),
        "train": [str(write(tmp_path / "a" / "part.parquet", {"row": range(1000), "x": [1.0] * 1000}).parent)],
    }
    features = ROW | {"x": {"type": "number", "column": "x"}}
    data = build(client, tmp_path, features, source=paths, split={"fractions": {"train": 0.5, "dev": 0.5}})
    assert data.splits == ["train", "dev", "test"]
    assert sorted(stored(data, "test")["row"].to_pylist()) == list(range(1000, 1100))
    assert 400 < data.rows("dev") == 1000 - data.rows("train") < 600
    assert data.features["x"].statistics["mean"] == [1.0]


def test_an_empty_split_is_mentioned_and_readable(client, tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2]})
    spec = spec_for(tmp_path, ROW, split={"fractions": {"train": 0.999999, "test": 0.000001}})
    assert etl.build(spec, client=client).notes == ("The split `test` has no rows.",)
    assert list(etl.Dataset(spec["output"]).batches("test", batch_size=2)) == []
