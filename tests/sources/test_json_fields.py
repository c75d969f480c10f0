"""A JSON field's type holds all its values, wherever they come, and NaN is a gap."""

import gzip
import json
from math import inf, nan

import pyarrow as pa
import pytest

import etl
from etl.errors import SpecError
from etl.sources.base import Probing
from etl.sources.lines.json import Json
from tests.inline import build_inline
from tests.tables import stored
from tests.text.test_sources import file_of, read

ROWS, LATE = 1500, 800
# By field: the usual value, the late one, and both as they are read.
WIDENED = {
    "price": (1, 9.5, 1.0, 9.5),
    "code": (1, "n/a", "1", "n/a"),
    "flag": (0.5, True, "0.5", "true"),
    "gap": (None, 3, None, 3),
    "id": (1, 2**63, 1, 2**63),
    "vector": ([1], [0.5], [1.0], [0.5]),
    "tags": ([], ["a"], [], ["a"]),
}


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def with_late(usual, late):
    """More records than a sample covers, with one that differs where no sample looks."""
    return [{"n": n, "pad": "x" * 400} | (late if n == LATE else usual) for n in range(ROWS)]


def build(tmp_path, features, **more):
    features = {"n": {"type": "copy", "column": "n"}} | features
    build_inline({"source": tmp_path / "raw", "output": tmp_path / "out", "features": features, **more})
    return stored(etl.Dataset(tmp_path / "out"), "train", "n")


def write(tmp_path, name, records):
    (tmp_path / "raw").mkdir(exist_ok=True)
    (tmp_path / "raw" / name).write_bytes(lines_of(records))


@pytest.mark.parametrize(
    "dump", [lines_of, lambda rows: gzip.compress(lines_of(rows)), lambda rows: json.dumps(rows).encode()]
)
def test_a_late_value_widens_its_field_and_a_late_field_is_found(tmp_path, dump):
    usual, late, read_usual, read_late = ({name: case[i] for name, case in WIDENED.items()} for i in range(4))
    rows, _, bad = read(Json(), file_of(tmp_path / "a", dump(with_late(usual, late | {"new": "é"}))))
    assert (rows, bad) == (with_late(read_usual | {"new": None}, read_late | {"new": "é"}), [])


@pytest.mark.parametrize(
    ("late", "options", "expected"),
    [
        ({"x": 9.5}, {"column": "x"}, 9.5),
        ({"new": 7}, {"column": "new"}, 7),
        ({"größe": 7}, {"column": "größe"}, 7),
        ({"user": {"age": 7}}, {"column": "user.age"}, 7),
        ({"a.b": {"c": 7}}, {"column": "a.b.c"}, 7),
        ({"x": 2, "x2": 5}, {"columns": ["x*"]}, [2, 5]),
    ],
    ids=str,
)
def test_a_build_reads_what_comes_late(tmp_path, late, options, expected):
    write(tmp_path, "a.jsonl", with_late({"x": 1}, late))
    table = build(tmp_path, {"v": {"type": "number", "scale": "none", "missing": 0, **options}})
    assert (len(table), table["v"][LATE].as_py()) == (ROWS, expected)


@pytest.mark.parametrize("usual", [1, 2**60, 0.5, True])
def test_a_late_value_gives_the_type_that_an_early_one_does(tmp_path, usual):
    def type_in(records):
        [probe] = Json().probe_all([file_of(tmp_path / "a", lines_of(records))], Probing(1 << 22, {}, mentioned=["x"]))
        return probe.schema.field("x").type

    for late in [-1, 1.0, "1", "true", False, None, nan, inf, 2**53 + 1, 2**63, 2**64, [1], {"a": 1}]:
        assert type_in(with_late({"x": usual}, {"x": late})) == type_in([{"x": usual}, {"x": late}]), late


def test_a_word_among_numbers_is_shown_and_a_declared_type_rejects_it(tmp_path):
    write(tmp_path, "a.jsonl", with_late({"x": 1}, {"x": "ask us"}))
    features = {"v": {"type": "number", "column": "x"}}
    with pytest.raises(SpecError, match=r'a\.jsonl holds "ask us"'):
        build(tmp_path, features)
    table = build(tmp_path, features, source={"path": tmp_path / "raw", "types": {"x": "float"}})
    assert table["n"].to_pylist() == [n for n in range(ROWS) if n != LATE]


def test_types_hold_across_files_and_builds(tmp_path):
    features = {name: {"type": "copy", "column": name} for name in ("code", "ids")}
    write(tmp_path, "a.jsonl", [{"n": 0, "code": 1, "ids": []}])
    write(tmp_path, "b.jsonl", [{"n": 1, "code": "B2", "ids": [4]}])
    build(tmp_path, features)
    write(tmp_path, "c.jsonl", [{"n": 2, "code": 3, "ids": []}])
    assert build(tmp_path, features).to_pydict() == {"n": [0, 1, 2], "code": ["1", "B2", "3"], "ids": [[], [4], []]}


@pytest.mark.parametrize("gap", [nan, inf, -inf])
@pytest.mark.parametrize("types", [{}, {"text": "string", "flag": "boolean", "tags": "list[string]", "deep": "json"}])
def test_nan_and_infinity_are_missing_beside_anything_but_numbers(tmp_path, gap, types):
    full = {"text": "NaN", "flag": True, "tags": ["a"], "vector": [0.5], "mixed": "a", "deep": {"a": "b"}}

    def rows_with(value):
        records = [full, dict.fromkeys(full, value), {"tags": ["a", value], "mixed": 1, "deep": {"a": value}}]
        return read(Json(types=types), file_of(tmp_path / "a", lines_of(records)))

    assert rows_with(gap) == rows_with(None)
    assert [row["text"] for row in rows_with(gap)[0]] == ["NaN", None, None]


def test_numbers_keep_their_values_beside_nan(tmp_path):
    records = [{"id": 2**60 + 1, "x": 1, "count": 1}, {"id": nan, "x": inf, "count": nan}]
    rows, _, _ = read(Json(types={"count": "integer"}), file_of(tmp_path / "a", lines_of(records)))
    assert rows == [records[0], {"id": None, "x": inf, "count": None}]


def test_a_map_gives_only_the_keys_that_are_named(tmp_path):
    file = file_of(tmp_path / "a", lines_of({"x": n, "m": {f"k{n}": 1}} for n in range(30_000)))
    [probe] = Json().probe_all([file], Probing(1 << 22, {}, mentioned=["x", "m.k5", "m.k15000"]))
    assert probe.schema == pa.schema({"x": pa.int64(), "m": pa.string(), "m.k5": pa.int64(), "m.k15000": pa.int64()})
