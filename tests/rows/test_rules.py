"""Mapping, functions, derived columns, filters, downsampling, and fields by dotted name."""

import json
import sqlite3
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import etl
from etl.features.ledger import Ledger
from etl.rows.expression import Expression, ExpressionError
from tests.tables import ROW, build, rejected, spec_for, stored, write


def copies(*names):
    return {name.replace(".", "_"): {"type": "copy", "column": name} for name in names}


def test_derived_columns_and_filters_equal_sqlites(tmp_path):
    chance = np.random.default_rng(0)
    table = pa.table(
        {
            "row": range(500),
            "a": pa.array(chance.integers(-100, 100, 500).astype(np.int8), mask=chance.random(500) < 0.1),
            "the b": chance.integers(1, 9, 500) / 2,
            "s": chance.choice(["it's", "Select", "x"], 500),
        }
    )
    derive = {
        "big": "a * a * 1000",
        "ratio": 'coalesce(big, 0) / "the b"',
        "kind": "case when a > 0 then upper(s) else s || '!' end",
    }
    conditions = ["a <> 7", "s in ('it''s', 'Select') or a between 0 and 50"]
    data = build(tmp_path, ROW | copies(*derive), table, derive=derive, filter=conditions)

    database = sqlite3.connect(":memory:")
    database.execute('create table t (row, a, "the b", s)')
    database.executemany("insert into t values (?, ?, ?, ?)", zip(*table.to_pydict().values(), strict=True))
    inner = f"select *, {derive['big']} as big from t"
    query = f"select row, big, {derive['ratio']}, {derive['kind']} from ({inner}) where ({') and ('.join(conditions)})"
    expected = database.execute(query).fetchall()
    assert list(zip(*stored(data, by="row").to_pydict().values(), strict=True)) == expected
    assert sum(data.filtered.values()) == 500 - len(expected)
    assert (
        data.filtered["not a <> 7"] == database.execute("select count(*) from t where a is null or a = 7").fetchone()[0]
    )
    # Filters are skipped, and a row needs only its source columns.
    assert data.transform({"a": 7, "the b": 2, "s": "x"})["ratio"].tolist() == [24_500]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(select max(a) from read_csv('{file}'))", "no subquery"),
        ("a in (from read_csv('{file}'))", "no subquery"),
        ("a /* ' */ + (select 1) -- '", "no subquery"),
        ("s = E'\\'' or (select 1) = ''", "no subquery"),
        ("a - avg(a)", "looks at other rows"),
        ("lag(a) over (order by a)", "looks at other rows"),
        ("random()", "the same in every build"),
        ("current_date", "the same in every build"),
        ("__import__('os')", "not an SQL expression"),
        ("a +", "not an SQL expression"),
        ("A + 1", "Did you mean `a`?"),
        ("s > 1", "cannot be computed"),
    ],
)
def test_an_expression_sees_one_row_and_nothing_else(tmp_path, text, message):
    with pytest.raises(ExpressionError) as caught:
        Expression(text.format(file=tmp_path / "t.csv"), ["a", "s"]).bind({"a": pa.int64(), "s": pa.string()})
    assert message in str(caught.value)


@pytest.mark.parametrize("text", ["s in('x')", "s='x'", "s like 'x%' or'y'=s", "s ~ '^\\w$'", "(s = 'x') and 1 = 1"])
def test_ordinary_spellings_pass_the_guard(text):
    expression = Expression(text, ["s"])
    expression.bind({"s": pa.string()})
    assert expression.holds({"s": pa.array(["x", "zz", None])}, Ledger(3)).tolist() == [True, False, False]


def test_a_row_for_which_an_expression_fails_is_rejected_alone(tmp_path):
    texts = [str(n) if n % 40 else "n/a" for n in range(100)]
    data = build(tmp_path, ROW | copies("n"), {"row": range(100), "s": texts}, derive={"n": "cast(s as int)"})
    assert [(row["row"], row["reason"]) for row in rejected(data)] == [(n, "expression failed") for n in (0, 40, 80)]
    assert stored(data)["n"].to_pylist() == stored(data)["row"].to_pylist()


def test_values_are_mapped_in_place_or_to_another_kind(tmp_path):
    table = {
        "row": range(4),
        "age": [30, -999, 1, 50],
        "city": ["NYC", "Paris", None, "ny"],
        "ok": ["y", "n", None, "eh"],
    }
    mapping = {"age": {-999: None, 1: 0.5}, "city": {"NYC": "New York", "ny": "New York"}, "ok": {"y": 1.0, "n": 0.0}}
    data = build(tmp_path, ROW | copies("age", "city", "ok"), table, map=mapping)
    expected = {"row": [0, 1, 2], "age": [30, None, 0.5], "city": ["New York", "Paris", None], "ok": [1, 0, None]}
    assert stored(data, by="row").to_pydict() == expected
    assert [(row["reason"], row["detail"]) for row in rejected(data)] == [("unmapped value", "`ok` holds `eh`")]
    assert data.transform({"city": "ny"}) == {"city": ["New York"]}


def test_downsampling_thins_only_training_rows_and_its_weights_make_good(tmp_path):
    table = {"row": range(20_000), "y": np.arange(20_000) % 10 == 0}
    keys = {"split": {"fractions": {"train": 0.5, "test": 0.5}}}
    whole = build(tmp_path, ROW | copies("y"), table, output="whole", **keys)
    data = build(tmp_path, ROW | copies("y"), downsample={"where": "not y", "keep": 0.25}, **keys)
    train, before = stored(data).to_pandas(), stored(whole).to_pandas()
    assert stored(data, "test")["row"].equals(stored(whole, "test")["row"])
    assert set(stored(data, "test")["weight"].to_pylist()) == {1}
    assert set(train.row[train.y]) == set(before.row[before.y])
    assert (train.weight == np.where(train.y, 1, 4)).all()
    assert train.weight.sum() == pytest.approx(len(before), rel=0.06)
    assert data.filtered == {"downsampled": len(before) - len(train)}
    assert "weight" not in data.transform({"y": False})


FUNCTION = """
import pathlib, pyarrow.compute as pc
pathlib.Path({mark!r}).touch()

def double(rows):
    return {{"twice": pc.multiply(rows["x"], {factor})}}
"""


def test_a_function_runs_in_the_build_and_is_never_loaded_from_the_dataset(tmp_path):
    mark, file = tmp_path / "loaded", tmp_path / "shaping.py"
    file.write_text(FUNCTION.format(mark=str(mark), factor=2))
    keys = {"function": f"{file}:double", "derive": {"more": "twice + 1"}}
    data = build(tmp_path, ROW | copies("more"), {"row": [0, 1], "x": [5, 6]}, **keys)
    assert stored(data, by="row")["more"].to_pylist() == [11, 13]
    mark.unlink()
    with pytest.raises(etl.InputError, match=r"shaping\.py:double`, which is never loaded from a dataset"):
        data.transform({"x": 1})
    assert not mark.exists()
    assert "shaping" not in sys.modules
    assert data.transform({"x": 1}, function=lambda rows: {"twice": pc.multiply(rows["x"], 2)})["more"].tolist() == [3]

    assert not etl.build(spec_for(tmp_path, ROW | copies("more"), **keys)).built
    file.write_text(FUNCTION.format(mark=str(mark), factor=3))
    assert stored(build(tmp_path, ROW | copies("more"), **keys), by="row")["more"].to_pylist() == [16, 19]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"function": lambda rows: rows.slice(1)}, "made 1 rows of 2. Leave rows out with `filter`"),
        (
            {"function": lambda rows: {"n": pa.array(rows["row"].to_pylist())}},
            "the same columns and types for any rows",
        ),
        ({"function": lambda rows: 1 / 0}, "failed: ZeroDivisionError"),
        ({"function": "no_such_module:f"}, "cannot be loaded: ModuleNotFoundError"),
        ({"filter": "row + 1"}, "`filter`: `row + 1` gives int64, not true or false"),
        ({"filter": "row > 5"}, "2 filtered: not row > 5"),
        ({"map": {"row": {"x": 1}}}, "holds int64, and `x` is not that"),
        ({"map": {"rows": {1: 2}}}, "Did you mean `row`?"),
        ({"downsample": {"keep": 0.5, "weight": "row"}, "features": {"r": ROW["row"]}}, "a column is named `row` too"),
    ],
)
def test_faulty_rules_are_named(tmp_path, keys, message):
    write(tmp_path / "raw" / "a", {"row": [0, 1]})
    with pytest.raises(etl.InputError) as caught:
        etl.build(spec_for(tmp_path, ROW) | keys)
    assert message in str(caught.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl"])
def test_nested_fields_are_read_by_dotted_name(tmp_path, kind):
    rows = [
        {"row": 0, "user": {"age": 30, "home": {"city": "Oslo"}}},
        {"row": 1, "user": {"age": None, "home": None}},
        {"row": 2, "user": None},
    ]
    table, path = pa.Table.from_pylist(rows), tmp_path / "raw" / f"a.{kind}"
    write(path, table)
    if kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write(table)
    features = ROW | copies("user.home.city", "older") | {"n": {"type": "number", "columns": ["user.a*"]}}
    data = build(tmp_path, features, derive={"older": "user.age + 1.0"})
    found = stored(data, by="row").to_pydict()
    assert (found["user_home_city"], found["older"]) == (["Oslo", None, None], [31, None, None])
    for given in (rows, table, [{"user.home.city": "Oslo"}, {}, {}]):
        assert data.transform(given)["user_home_city"] == ["Oslo", None, None]


def test_a_dotted_name_through_a_list_gives_a_list(tmp_path):
    rows = [
        {"row": 0, "cart": [{"sku": "a"}, {"sku": "b"}]},
        {"row": 1, "cart": None},
        {"row": 2, "cart": [{"sku": "b"}]},
    ]
    data = build(tmp_path, ROW | {"skus": {"type": "category", "column": "cart.sku"}}, pa.Table.from_pylist(rows))
    assert stored(data, by="row")["skus"].to_pylist() == [[4, 3], [], [3]]
    assert data.transform(rows)["skus"].tolist() == [[4, 3], [0, 0], [3, 0]]
