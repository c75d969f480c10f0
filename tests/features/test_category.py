import unicodedata
from datetime import date

import numpy as np
import pyarrow as pa
import pytest

import etl
from tests.tables import ROW, build, build_cramped, rejected, spec_for, stored, write

CATEGORY = ROW | {"c": {"type": "category", "column": "c"}}
LABEL = ROW | {"y": {"type": "label", "column": "y"}}
RESERVED = [None] * 3


def test_ids_go_by_falling_count_then_by_value(tmp_path):
    columns = {
        "n": [10, 2, 2, 10, 7, 7, 7, None, 99],
        "s": ["b", "", "", "b", "é", "é", "é", None, "z"],
        "d": [date(2020, 1, day) for day in (2, 1, 1, 2, 3, 3, 3)] + [None, date(2020, 1, 9)],
    }
    features = ROW | {"c": {"type": "category", "columns": ["n", "s", "d"], "min_count": 2}}
    data = build(tmp_path, features, columns | {"row": range(9)})
    assert stored(data, by="row")["c"].to_pylist() == [[i] * 3 for i in (5, 4, 4, 5, 3, 3, 3, 1, 2)]
    assert data.vocabulary("c", "n") == [*RESERVED, 7, 2, 10]
    assert data.vocabulary("c", "s") == [*RESERVED, "é", "", "b"]
    assert data.features["c"].cardinalities == [6, 6, 6]
    with pytest.raises(etl.InputError, match=r"has several columns. Name one: `n`, `s`, `d`"):
        data.vocabulary("c")


def test_1_in_one_file_and_1_point_0_in_the_next_share_an_id(tmp_path):
    parts = {"row": [0, 1], "c": [1, 0]}, {"row": [2, 3, 4, 5], "c": [1.0, -0.0, float("nan"), 2.5]}
    data = build(tmp_path, CATEGORY, *parts)
    assert stored(data, by="row")["c"].to_pylist() == [4, 3, 4, 3, 1, 5]
    assert repr(data.vocabulary("c")[3:]) == "[0, 1, 2.5]"


def test_transform_takes_a_value_in_any_of_its_forms(tmp_path):
    features = {name: {"type": "category", "column": name} for name in ("int", "text", "single", "flag")}
    columns = {"int": [0, 7], "text": ["0", "7"], "single": pa.array([0.1, 7], pa.float32()), "flag": [False, True]}
    data = build(tmp_path, features, columns)
    given = [7, 7.0, "7", np.int8(7), 7.5, 1e30, float("nan"), None, 8]
    batch = data.transform([{"int": value, "text": value} for value in given])
    assert batch["int"].tolist() == batch["text"].tolist() == [4, 4, 4, 4, 2, 2, 1, 1, 2]
    assert {key: ids.tolist() for key, ids in data.transform({"single": 0.1, "flag": True}).items()} == {
        "int": [1],
        "text": [1],
        "single": [3],
        "flag": [4],
    }
    assert data.transform([])["int"].shape == (0,)
    with pytest.raises(etl.InputError, match=r"none of the dataset's columns, only `Text`. Did you mean `text`"):
        data.transform({"Text": "7"})


def test_validation_rows_give_no_ids_and_an_unseen_label_is_rejected(tmp_path):
    paths = {
        "train": str(write(tmp_path / "a", {"row": [0, 1, 2, 3], "c": list("aabz"), "y": [10, 2, 2, None]})),
        "validation": str(write(tmp_path / "b", {"row": [4, 5, 6, 7], "c": list("bbbz"), "y": [2, 5, 10, 10]})),
    }
    data = build(tmp_path, CATEGORY | LABEL, source=paths)
    assert (data.vocabulary("c"), data.vocabulary("y")) == ([*RESERVED, "a", "b"], [2, 10])
    assert stored(data, "validation", by="row").to_pydict() == {"row": [4, 6, 7], "c": [4, 4, 2], "y": [0, 1, 1]}
    assert [(row["file"], row["row"], row["reason"]) for row in rejected(data)] == [
        (paths["train"], 3, "missing label"),
        (paths["validation"], 1, "unseen label"),
    ]
    assert list(data.transform({"c": "a"})) == ["c"]
    with pytest.raises(etl.InputError, match="Row 1 would be rejected by a build: unseen label"):
        data.transform([{"y": 2}, {"y": 5}])


def test_a_source_without_one_usable_row_says_why(tmp_path):
    with pytest.raises(etl.InputError, match=r"(?s)No training rows.*2 rejected: missing label.*part-0.parquet, row 0"):
        build(tmp_path, LABEL, {"row": [0, 1], "y": pa.nulls(2)})


@pytest.mark.parametrize("option", [{"min_count": 2}, {"max_size": 10}], ids=["min_count", "max_size"])
def test_the_exact_top_ten_of_two_million_unique_values_in_little_memory(tmp_path, option):
    frequent = np.repeat(-np.arange(1, 11), np.arange(2, 12))
    write(tmp_path / "raw" / "a", {"c": np.random.default_rng(0).permutation(np.r_[np.arange(2_000_000), frequent])})
    data = build_cramped(spec_for(tmp_path, {"c": {"type": "category", "column": "c", **option}}), 64 << 20)
    assert data.vocabulary("c") == RESERVED + list(range(-10, 0))
    assert np.bincount(stored(data)["c"]).tolist() == [0, 0, 2_000_000, *range(11, 1, -1)]


def test_dictionary_pages_and_plain_pages_give_the_same_ids(tmp_path):
    rng = np.random.default_rng(0)
    words = pa.array([f"w{n}" for n in rng.zipf(2, 70_000)], mask=rng.random(70_000) < 0.2)
    found = []
    for dictionary in (True, False):
        write(tmp_path / str(dictionary) / "raw" / "a", {"row": range(70_000), "c": words}, use_dictionary=dictionary)
        data = build(tmp_path / str(dictionary), CATEGORY)
        found.append(stored(data, by="row")["c"])
    assert found[0] == found[1]
    vocabulary = data.vocabulary("c")
    assert [vocabulary[i] for i in found[0].to_pylist()] == words.to_pylist()


@pytest.mark.parametrize(
    "feature",
    [
        {"type": "category", "column": "c"},
        {"type": "category", "column": "c", "shared": "places"},
        {"type": "category", "column": "c", "encoding": "frequency"},
        {"type": "category", "column": "c", "separator": ";"},
        {"type": "label", "column": "c"},
        {"type": "cross", "columns": ["c", "k"]},
        {"type": "cross", "columns": ["c", "k"], "buckets": 1000},
        {"type": "hash", "column": "c", "buckets": 1000},
        {"type": "hash", "column": "c", "buckets": 1000, "separator": ";"},
    ],
)
@pytest.mark.parametrize("as_dictionary", [False, True])
def test_the_two_forms_of_an_accent_are_one_value(tmp_path, feature, as_dictionary):
    names = ["Z\xfcrich", "Z\xfcrich", "Z\xfcrich", "\ud55c", "Bern", "Bern"] * 50
    mixed = [unicodedata.normalize("NFD", name) if row % 5 < 2 else name for row, name in enumerate(names)]
    found = []
    for folder, values in (("clean", pa.array(names)), ("mixed", pa.array(mixed))):
        columns = {"row": range(300), "k": [1] * 300, "c": values.dictionary_encode() if as_dictionary else values}
        data = build(tmp_path / folder, ROW | {"c": feature}, columns)
        found.append(stored(data, by="row")["c"].to_pylist())
    assert found[0] == found[1]
    for name in (mixed[0], names[0]):
        assert data.transform({"row": 0, "k": 1, "c": name})["c"].ravel().tolist() == np.ravel(found[0][0]).tolist()


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_map_and_split_find_a_value_in_both_forms_of_its_accent(tmp_path, form):
    listed, names = unicodedata.normalize(form, "Z\xfcrich"), ["Z\xfcrich", "Zu\u0308rich", "Gene\u0300ve"]
    columns, copy = {"row": range(3), "c": names, "city": names}, ROW | {"c": {"type": "copy", "column": "c"}}
    split = {"column": "city", "values": {"train": "Gen\xe8ve", "test": listed}}
    data = build(tmp_path, copy, columns, map={"c": {listed: "ZH"}}, split=split)
    assert [stored(data, name)["c"].to_pylist() for name in ("train", "test")] == [names[2:], ["ZH", "ZH"]]
