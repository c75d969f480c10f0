from collections import Counter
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


def test_fractions_hold_and_rows_stay_put_when_files_are_added(tmp_path):
    rows = 40_000
    first = build(tmp_path, ROW, {"row": range(rows)}, split={"fractions": FRACTIONS})
    for split, share in FRACTIONS.items():
        assert abs(first.rows(split) - rows * share) < 4 * np.sqrt(rows * share * (1 - share))
    write(tmp_path / "raw" / "a-new-file.parquet", {"row": range(rows, rows + 100)})
    assert split_of(first).items() < split_of(build(tmp_path, ROW, split={"fractions": FRACTIONS})).items()


def test_equal_values_share_a_split_whatever_their_type_or_file(tmp_path):
    users = np.arange(6000) % 300
    found = []
    for name, values in {"int": users.astype("int16"), "float": users[::-1] * 1.0, "text": users.astype(str)}.items():
        table = pa.table({"user": values, "row": values.astype(float).astype(int)})
        parts = table.slice(0, 1234), table.slice(1234)
        data = build(tmp_path / name, ROW, *parts, split={"fractions": FRACTIONS, "by": "user"})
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


def test_a_source_that_is_split_already_can_be_split_further(tmp_path):
    paths = {
        "test": str(write(tmp_path / "b" / "part.parquet", {"row": range(1000, 1100), "x": [100.0] * 100})),
        "train": [str(write(tmp_path / "a" / "part.parquet", {"row": range(1000), "x": [1.0] * 1000}).parent)],
    }
    features = ROW | {"x": {"type": "number", "column": "x"}}
    data = build(tmp_path, features, source=paths, split={"fractions": {"train": 0.5, "dev": 0.5}})
    assert data.splits == ["train", "dev", "test"]
    assert sorted(stored(data, "test")["row"].to_pylist()) == list(range(1000, 1100))
    assert 400 < data.rows("dev") == 1000 - data.rows("train") < 600
    assert data.features["x"].statistics["mean"] == [1.0]


def test_an_empty_split_is_mentioned_and_readable(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2]})
    spec = spec_for(tmp_path, ROW, split={"fractions": {"train": 0.999999, "test": 0.000001}})
    assert etl.build(spec).notes[0] == "The split `test` has no rows."
    assert list(etl.Dataset(spec["output"]).batches("test", batch_size=2)) == []


def rows_by_split(data):
    return {split: sorted(stored(data, split)["row"].to_pylist()) for split in data.splits}


@pytest.mark.parametrize("kind", ["timestamp", "zoned", "date", "text"])
def test_a_split_by_time_leaves_its_gap_and_moves_forward(tmp_path, kind):
    def days(numbers):
        times = pa.array(np.datetime64("2024-01-01", "s") + np.array(numbers) * 86_400)
        kinds = {"zoned": pa.timestamp("ms", "UTC"), "date": pa.date32(), "text": pa.string()}
        return {"row": numbers, "at": times.cast(kinds.get(kind, times.type))}

    split = {"time": "at", "fractions": {"train": 0.8, "validation": 0.1, "test": 0.1}, "gap": "2d"}
    first = build(tmp_path, ROW, days(list(range(0, 100, 2))), days(list(range(1, 100, 2))), split=split)
    expected = {"train": list(range(78)), "validation": list(range(80, 88)), "test": list(range(90, 100))}
    assert rows_by_split(first) == expected
    assert first.filtered == {"in the gap before test": 2, "in the gap before validation": 2}
    write(tmp_path / "raw" / "later", days(list(range(100, 500))))
    expected = {"train": list(range(398)), "validation": list(range(400, 448)), "test": list(range(450, 500))}
    for keys in ({}, {"update": "refit", "block_size": 999}):
        assert rows_by_split(build(tmp_path, ROW, split=split, **keys)) == expected
    given = {"time": "at", "cutoffs": {"test": "2024-01-11"}}
    assert rows_by_split(build(tmp_path, ROW, split=given))["train"] == list(range(10))


def test_a_split_by_value(tmp_path):
    split = {"column": "fold", "values": {"train": [0, 1], "test": 2}}
    data = build(tmp_path, ROW, {"row": range(5), "fold": [0.0, 1.0, 2.0, 3.0, None]}, split=split)
    assert (rows_by_split(data), data.filtered) == ({"train": [0, 1], "test": [2]}, {"`fold` is in no split": 2})


def test_a_stratified_split_is_exact_for_each_value_and_moves_no_row_later(tmp_path):
    labels = np.repeat(["a", "b", "c", None], [30_000, 1000, 10, 200])
    parts = [{"row": np.arange(n, len(labels), 7), "y": labels[n::7]} for n in range(7)]
    split = {"stratify": "y", "fractions": {"train": 0.7, "validation": 0.2, "test": 0.1}}
    before = rows_by_split(build(tmp_path, ROW, *parts, split=split))
    for name, share in split["fractions"].items():
        assert Counter(labels[before[name]]) == {y: round(count * share) for y, count in Counter(labels).items()}
    write(tmp_path / "raw" / "more", {"row": range(-10, 0), "y": ["new"] * 10})
    (tmp_path / "raw" / "part-0.parquet").unlink()
    for keys in ({}, {"block_size": 999}):
        after = rows_by_split(build(tmp_path, ROW, split=split, **keys))
        assert [sum(row < 0 for row in rows) for rows in after.values()] == [7, 2, 1]
        assert all(
            [row for row in after[name] if row >= 0] == [row for row in before[name] if row % 7] for name in after
        )


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"time": "row", "by": "row", "fractions": {"train": 1}}, "give `by` or `time`, not both"),
        ({"time": "row", "cutoffs": {"a": 5, "b": 2}}, "each must be later"),
        ({"time": "row", "cutoffs": {"a": "2024-01-01"}}, "holds int64, so `2024-01-01` must be a number"),
        ({"gap": 1, "fractions": {"train": 1}}, "it goes with `time`"),
        ({"column": "row", "values": {"train": [1], "test": [1]}}, "listed twice"),
        ({"stratify": "row", "fractions": {"train": 0.5, "test": 0.5}}, "more than 10,000 values"),
    ],
)
def test_an_invalid_split_is_named(tmp_path, split, message):
    with pytest.raises(etl.InputError, match=message):
        build(tmp_path, ROW, {"row": range(10_001)}, split=split)


def test_many_small_classes_fill_a_small_split_and_are_each_trained_on(tmp_path):
    labels = [number for number in range(80) for _ in range(1 + number % 5)]
    split = {"fractions": {"train": 0.8, "validation": 0.1, "test": 0.1}, "stratify": "y"}
    data = build(tmp_path, ROW, {"row": range(len(labels)), "y": labels}, split=split)
    assert [data.rows(name) for name in split["fractions"]] == [192, 24, 24]
    assert {labels[row] for row in stored(data)["row"].to_pylist()} == set(labels)
