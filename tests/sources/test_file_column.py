"""The column `file`, which a spec gets only by naming it."""

import runpy

import pyarrow as pa
import pytest

import etl
from tests.inline import build_inline
from tests.sources import kinds
from tests.tables import ROW, spec_for, stored, write

FILE = {"file": {"type": "copy", "column": "file"}}
ROLES = pytest.mark.parametrize("role", ["source", "sources"])


def built(tmp_path, features, role="source", output="out", path="raw", **keys):
    spec = spec_for(tmp_path, features, path, output, **keys)
    if role == "sources":
        spec["sources"] = {"only": spec.pop("source")}
    return etl.Dataset(build_inline(spec).uri)


def files_of(data):
    return stored(data, by="row")["file"].to_pylist()


@pytest.mark.parametrize("add", [kinds.add_parquet, kinds.add_arrow, kinds.add_csv, kinds.add_json, kinds.add_excel])
def test_every_format_gives_the_path_within_the_source(tmp_path, add):
    for folder, rows in [("a", [0, 1]), ("b", [2])]:
        add(tmp_path / "raw" / folder, pa.table({"row": rows, "word": ["x"] * len(rows)}))
    a, b = (str(path.relative_to(tmp_path / "raw")) for path in sorted(tmp_path.glob("raw/*/*")))
    sheet = "/Data" * (add is kinds.add_excel)
    assert sorted(stored(built(tmp_path, FILE))["file"].to_pylist()) == [a + sheet, a + sheet, b + sheet]


@ROLES
@pytest.mark.slow
def test_naming_it_changes_no_pattern_no_function_and_no_split(tmp_path, role):
    (tmp_path / "code.py").write_text(
        "import numpy\ndef count(rows):\n    return {'given': numpy.full(len(rows), len(rows.schema))}\n"
    )
    features = ROW | {
        "all": {"type": "hash", "columns": ["*"], "buckets": 99},
        "n": {"type": "copy", "column": "given"},
    }
    keys = {"split": {"fractions": {"train": 0.5, "test": 0.5}}, "function": f"{tmp_path}/code.py:count"}
    for part in "ab":
        write(tmp_path / "raw" / part, {"row": [n // 4 for n in range(40)], "x": [n % 4 for n in range(40)]})
        plain = built(tmp_path, features, role, "plain", **keys)
        named = built(tmp_path, features | FILE, role, filter="file <> 'z'", **keys)
        for split in plain.splits:
            assert stored(named, split).drop_columns("file").equals(stored(plain, split))
    count = runpy.run_path(str(tmp_path / "code.py"))["count"]
    given = {"row": 1, "x": 2, "file": "a"} | ({"source": "only"} if role == "sources" else {})
    assert named.transform(given, function=count)["n"].tolist() == stored(plain)["n"].to_pylist()[:1]


@ROLES
def test_a_real_column_wins_also_when_it_comes_later(tmp_path, role):
    write(tmp_path / "raw" / "a", {"row": [0]})
    assert files_of(built(tmp_path, ROW | FILE, role)) == ["a"]
    write(tmp_path / "raw" / "b", {"row": [1], "file": ["own"]})
    assert files_of(built(tmp_path, ROW | FILE, role)) == [None, "own"]
    write(tmp_path / "raw" / "c", {"row": [2]})
    assert files_of(built(tmp_path, ROW | FILE, role)) == [None, "own", None]


@ROLES
def test_a_later_build_gives_the_names_that_a_fresh_one_does(tmp_path, role):
    paths = [str(write(tmp_path / "raw" / name / "x", {"row": [row]})) for row, name in enumerate("ab")]
    assert files_of(built(tmp_path, ROW | FILE, role, path=paths[:1])) == ["x"]
    assert files_of(built(tmp_path, ROW | FILE, role, path=paths)) == ["a/x", "b/x"]


def test_rules_and_splits_can_use_it_and_a_derived_column_takes_its_place(tmp_path):
    for n in range(8):
        write(tmp_path / "raw" / f"user{n}.parquet", {"row": [2 * n, 2 * n + 1]})
    split = {"fractions": {"train": 0.5, "test": 0.5}, "by": "file"}
    features = ROW | {"file": {"type": "copy", "column": "file"}, "f": {"type": "category", "columns": ["f*"]}}
    data = built(tmp_path, features, derive={"file": "substr(file, 1, 5)"}, split=split)
    train, test = (stored(data, split).to_pylist() for split in ("train", "test"))
    assert all(row["file"] == f"user{row['row'] // 2}" for row in train + test)
    assert test
    assert {row["file"] for row in train}.isdisjoint(row["file"] for row in test)


@pytest.mark.parametrize(
    ("own", "join", "expected"),
    [({}, {}, "a"), ({}, {"columns": ["file"]}, "t"), ({"file": ["own"]}, {}, "own"), ({}, {"prefix": "t_"}, "a")],
)
def test_a_join_brings_a_table_s_file_only_by_name(tmp_path, own, join, expected):
    write(tmp_path / "raw" / "a", {"row": [0]})
    table = str(write(tmp_path / "t", {"row": [0], "x": [5], **own}))
    features = ROW | FILE | {"rest": {"type": "category", "columns": ["*"]}}
    data = built(tmp_path, features, tables={"t": table}, join=[{"table": "t", "key": "row", **join}])
    assert files_of(data) == [expected]
    assert len(stored(data)["rest"][0]) == 2 + len(own)
