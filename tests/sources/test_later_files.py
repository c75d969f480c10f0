"""A later file shows more of a column than the first did: the build goes on, and gives what a fresh one gives."""

import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write


def save(folder, name, text):
    (path := folder / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def built(folder, feature, output="out", **keys):
    return etl.Dataset(build_inline(spec_for(folder, ROW | {"v": feature}, output=output, **keys)).uri)


CATEGORY = {"type": "category", "column": "v"}


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ({"a.csv": "row,v\n0,90001\n1,90000\n2,90001\n"}, {"b.csv": "row,v\n3,02139\n"}, ["02139"]),
        ({"a.csv": "row,v\n0,90001\n1,90000\n2,90001\n"}, {"b.csv": "row,v\n3,N1 9GU\n4,90000\n"}, ["N1 9GU", "90000"]),
        (
            {"a.jsonl": '{"row":0,"v":90001}\n{"row":1,"v":90000}\n{"row":2,"v":90001}\n'},
            {"b.jsonl": '{"row":3,"v":"02139"}\n'},
            ["02139"],
        ),
        (
            {"v=90001/a.csv": "row,x\n0,1\n2,1\n", "v=90000/a.csv": "row,x\n1,1\n"},
            {"v=N1/a.csv": "row,x\n3,1\n"},
            ["N1"],
        ),
    ],
)
def test_a_column_of_numbers_turns_out_to_be_text_and_keeps_its_ids(tmp_path, first, second, values):
    for name, text in first.items():
        save(tmp_path, name, text)
    assert built(tmp_path, CATEGORY).vocabulary("v")[3:] == [90001, 90000]
    for name, text in second.items():
        save(tmp_path, name, text)
    data = built(tmp_path, CATEGORY)
    ids = stored(data, by="row")["v"].to_pylist()
    assert (ids[:3], data.decode("v", ids)) == ([3, 4, 3], ["90001", "90000", "90001", *values])
    assert data.transform([{"v": 90000}, {"v": 90001}])["v"].tolist() == [4, 3]


def test_a_word_that_was_missing_among_numbers_is_a_value_among_text(tmp_path):
    save(tmp_path, "a.csv", "row,v\n0,47\n1,NA\n")
    built(tmp_path, CATEGORY)
    save(tmp_path, "b.csv", "row,v\n2,SE\n")
    for data in (built(tmp_path, CATEGORY), built(tmp_path, CATEGORY, "fresh")):
        assert data.decode("v", stored(data, by="row")["v"].to_pylist()) == ["47", "NA", "SE"]


def test_typed_files_that_disagree_are_both_named(tmp_path):
    write(tmp_path / "raw" / "a.parquet", {"row": [0], "v": [1]})
    built(tmp_path, CATEGORY)
    write(tmp_path / "raw" / "b.parquet", {"row": [1], "v": ["x"]})
    with pytest.raises(etl.InputError, match=r"b\.parquet: column `v` holds string, but int64 in .*a\.parquet"):
        built(tmp_path, CATEGORY)


@pytest.mark.parametrize(
    ("first", "second", "read"),
    [
        ("1/31/2024", "2/1/2024", "2024-02-01"),
        ("31/1/2024", "2/1/2024", "2024-01-02"),
        ("0,5", "1,200", "1.2"),
        ("0.5", "1.200", "1.2"),
    ],
)
def test_a_value_with_two_readings_follows_the_earlier_files(tmp_path, first, second, read):
    copy = {"type": "copy", "column": "v"}
    save(tmp_path, "a.csv", f"row;v\n0;{first}\n")
    built(tmp_path, copy)
    save(tmp_path, "b.csv", f"row;v\n1;{second}\n")
    for data in (built(tmp_path, copy), built(tmp_path, copy, "fresh")):
        assert str(stored(data, by="row")["v"][1]) == read
    # The dataset remembers what a file showed that has left it.
    (tmp_path / "raw" / "a.csv").unlink()
    save(tmp_path, "c.csv", f"row;v\n2;{second}\n")
    assert list(map(str, stored(built(tmp_path, copy))["v"])) == [read, read]


@pytest.mark.parametrize("other", [{"b.csv": "row,v\n1,31/1/2024\n"}, {}])
def test_files_that_disagree_or_have_another_delimiter_decide_nothing(tmp_path, other):
    last = "row,v\n2,2/1/2024\n" if other else "row;v\n2;2/1/2024\n"
    for name, text in {"a.csv": "row,v\n0,1/31/2024\n", **other, "c.csv": last}.items():
        save(tmp_path, name, text)
    with pytest.raises(etl.InputError, match="could be either of two dates"):
        built(tmp_path, {"type": "copy", "column": "v"})
