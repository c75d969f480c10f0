"""`transform` with tables gives the bits of the shards."""

import csv
import pickle
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import etl
from etl.errors import InputError
from tests.joins.builds import build, full_spec, write_tables
from tests.joins.oracle import random_case

FORMS = [
    lambda table: table,
    pa.Table.to_pylist,
    pl.from_arrow,
    lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
]


def assert_same_bits(found, expected):
    assert list(found) == list(expected)
    for key, entry in expected.items():
        if isinstance(entry, np.ndarray):
            assert (key, found[key].dtype, found[key].tobytes()) == (key, entry.dtype, entry.tobytes())
        else:
            assert (key, list(found[key])) == (key, entry)


def stored_batch(data):
    [batch] = data.batches(batch_size=1000)
    return batch


@pytest.mark.parametrize("seed", range(3))
def test_random_joins_give_the_stored_bits_from_tables_in_any_form(tmp_path, seed):
    case, tables = random_case(seed)
    write_tables(tmp_path, tables, files=2)
    build(spec := full_spec(tmp_path, case))
    etl.Dataset(spec["output"]).save_fitted(tmp_path / "fitted")
    batch, fitted = stored_batch(etl.Dataset(spec["output"])), etl.Preprocessor(tmp_path / "fitted")
    rows = tables["source"].take(batch["row"])
    for form in FORMS:
        given = {name: form(table) for name, table in tables.items()}
        assert_same_bits(fitted.transform(form(rows), tables=given), batch)
    assert_same_bits(fitted.transform(rows, tables=fitted.index_tables(dict(reversed(tables.items())))), batch)


def at(minutes):
    return datetime(2024, 5, 1, tzinfo=UTC) + timedelta(minutes=minutes)


def in_cents(rows):
    return {"cents": pa.array([None if n is None else 100 * n for n in rows["amount"].to_pylist()], pa.int64())}


VISITS = [{"row": n, "user": n % 3, "item": n % 2, "at": at(10 * n)} for n in range(12)]
TABLES = {
    "users": [{"user": 0, "age": 30, "country": "UK"}, {"user": 1, "age": 50, "country": "NO"}],
    "items": [{"item": 0, "kind": "tea"}, {"item": 1, "kind": "jam"}],
    "events": [{"user": n % 2, "at": at(7 * n), "amount": n} for n in range(15)],
}
JOINS = {
    "tables": {
        "users": {"map": {"country": {"UK": "GB"}}},
        "items": {},
        "events": {"time": "at", "delay": "10m", "filter": "amount <> 2", "function": in_cents},
    },
    "join": [{"table": "users", "key": "user"}, {"table": "items", "key": "item"}],
    "aggregate": [{"table": "events", "key": "user", "columns": {"spend": "sum(cents)", "amounts": "list(amount)"}}],
    "derive": {"spend_a_year": "spend / age"},
    "features": {
        "row": {"type": "copy", "column": "row"},
        "dense": {"type": "number", "columns": ["age", "spend_a_year"], "missing": "keep"},
        "country": {"type": "category", "column": "country"},
        "amounts": {"type": "number", "column": "amounts", "scale": "none"},
        "kind": {"type": "label", "column": "kind"},
    },
}
EVERYTHING = {"tables": TABLES, "function": {"events": in_cents}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    tables = {name: pa.Table.from_pylist(rows) for name, rows in (TABLES | {"source": VISITS}).items()}
    in_milliseconds = tables["source"]["at"].cast(pa.timestamp("ms", "UTC"))
    write_tables(folder, tables | {"source": tables["source"].set_column(3, "at", in_milliseconds)})
    build(spec := full_spec(folder, JOINS, names=[]))
    return etl.Dataset(spec["output"])


def test_tables_take_their_rules_and_their_delay(data):
    batch = stored_batch(data)
    assert_same_bits(data.transform([VISITS[row] for row in batch["row"]], **EVERYTHING), batch)
    # The event of minute 28 is known from minute 38, and that of minute 14 is filtered out.
    rows = [{"user": 0, "at": time} for time in (at(38), at(38.001), "2024-05-01T02:38:01+02:00")]
    served = data.transform(rows, **EVERYTHING)
    assert (served["amounts"].tolist(), served["amounts_length"].tolist()) == ([[0, 0], [0, 4], [0, 4]], [1, 2, 2])
    assert data.decode("country", served["country"]) == ["GB"] * 3


def test_a_time_is_rounded_down_to_the_unit_of_its_column(data):
    row = {"user": 0, "at": at(38) + timedelta(microseconds=999)}
    assert data.transform(row, **EVERYTHING)["amounts"].tolist() == [[0]]


def test_a_row_that_brings_joined_columns_needs_no_table(data):
    brought = {"age": 30, "country": "GB", "spend": 400, "amounts": [0, 4]}
    expected = data.transform({"user": 0, "at": at(39)}, **EVERYTHING)
    assert "kind" not in expected
    assert_same_bits(data.transform(brought), expected)
    row = {"user": 0, "spend": 400, "amounts": [0, 4]}
    assert_same_bits(data.transform(row, tables={"users": TABLES["users"]}, function={"events": in_cents}), expected)
    older = data.transform({"user": 0, "at": at(39), "age": 50}, **EVERYTHING)
    assert data.decode("dense", older["dense"])[0] == pytest.approx([50, 8])


def test_only_the_tables_of_the_chosen_features_are_needed(data):
    options = EVERYTHING | {"tables": {"users": TABLES["users"]}, "features": ["country"]}
    assert data.decode("country", data.transform({"user": 1}, **options)["country"]) == ["NO"]


def test_indexed_and_fresh_tables_go_together(data):
    indexed = data.index_tables({"users": TABLES["users"], "items": TABLES["items"]}, function={"events": in_cents})
    options = EVERYTHING | {"tables": indexed | {"events": TABLES["events"]}}
    assert_same_bits(
        pickle.loads(pickle.dumps(data)).transform(VISITS, **options), data.transform(VISITS, **EVERYTHING)
    )
    assert data.transform(VISITS[5], **EVERYTHING | {"tables": indexed | {"events": []}})["amounts_length"] == [0]
    with pytest.raises(InputError, match="`events` was indexed under another name"):
        data.transform(VISITS, **EVERYTHING | {"tables": indexed | {"events": indexed["users"]}})


@pytest.mark.parametrize(
    ("rows", "tables", "words"),
    [
        (VISITS, None, r"add `age`, `country`, `spend`.*lack.*`tables=\{'users': \.\.\., 'events': \.\.\.\}`"),
        ({"age": 3, "country": "GB", "user": 1}, {}, r"`tables=\{'events': \.\.\.\}`"),
        ([VISITS[0] | {"age": 3}, VISITS[1]], TABLES, "Row 1 lacks the joined column `age`"),
        ({"user": 1}, TABLES, "Row 0 would be rejected by a build: missing time"),
        ({"User": 1, "at": at(0)}, TABLES, "has the key `User`, and lacks the column `user`"),
        ({"user": 1, "at": datetime(2024, 5, 1)}, TABLES, "`at` held times with the zone UTC, and .* has none"),
        (pd.DataFrame({"user": [1], "at": [datetime(2024, 5, 1)]}), TABLES, "Give it with a zone"),
        ({"user": 1, "at": 1714521600}, TABLES, "column `at` held timestamp"),
        (VISITS, TABLES | {"user": []}, "without a table `user`. Did you mean `users`"),
        (VISITS, [TABLES["users"]], "must be a dict"),
        (VISITS, TABLES | {"users": "users.csv"}, "The table `users`: transform takes a dict"),
        (VISITS, TABLES | {"users": TABLES["users"] * 2}, "a key twice: `user` is `0` in row 0 and in row 2"),
        (VISITS, TABLES | {"users": pa.table({"user": [1], "age": [2]})}, "`users`: it has no column `country`"),
        (VISITS, TABLES | {"users": [{"id": 1, "age": 2}]}, "`users`: it has no column `user`"),
        (VISITS, TABLES | {"users": [{"user": 1, "Age": 2}]}, "`users`: A row has the key `Age`"),
        (VISITS, TABLES | {"events": [{"user": 1, "at": "soon"}]}, "`events`: Row 0: column `at` held timestamp"),
    ],
)
def test_bad_input(data, rows, tables, words):
    with pytest.raises(InputError, match=words):
        data.transform(rows, **EVERYTHING | {"tables": tables})


def test_a_function_of_a_table_must_be_passed(data):
    with pytest.raises(InputError, match=r"`events` was read with the function .*function=\{'events': \.\.\.\}"):
        data.transform(VISITS, tables=TABLES)


def test_the_lines_of_csv_files_give_the_stored_bits(tmp_path):
    texts = {
        "source": "row;User;at\n0;007;2024-05-01 10:00\n1;7;2024-05-02 10:00\n2;007;2024-05-03 10:00\n",
        "events": "User;at;amount\n007;2024-05-01 09:00;1.5\n7;2024-05-01 09:00;NA\n007;2024-05-02 09:00;2.25\n",
    }
    for name, text in texts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").write_text(text)
    aggregate = {"table": "events", "key": "User", "columns": {"spend": "sum(amount)", "events": "count(*)"}}
    build(spec := full_spec(tmp_path, {"tables": {"events": {"time": "at"}}, "aggregate": [aggregate]}))
    lines = {name: list(csv.DictReader(text.lower().splitlines(), delimiter=";")) for name, text in texts.items()}
    batch = stored_batch(data := etl.Dataset(spec["output"]))
    assert sorted(batch["events"]) == [1, 1, 2]
    served = data.transform([lines["source"][row] for row in batch["row"]], tables={"events": lines["events"]})
    assert_same_bits(served, batch)


def test_codes_that_were_read_as_numbers_are_refused(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("user\n007\n120\n")
    (users := tmp_path / "users.csv").write_text("user,age\n007,30\n120,40\n")
    spec = {"source": str(rows), "output": str(tmp_path / "out"), "tables": {"users": str(users)}}
    build(spec | {"join": {"table": "users", "key": "user"}, "features": {"age": {"type": "copy", "column": "age"}}})
    data, as_text = etl.Dataset(tmp_path / "out"), pd.read_csv(users, dtype={"user": str})
    assert data.transform({"user": "007"}, tables={"users": as_text})["age"].tolist() == [30]
    for user, table in [("007", pd.read_csv(users)), (7, as_text)]:
        with pytest.raises(etl.InputError, match="Column `user` held text, in which `007` and `7` differ"):
            data.transform({"user": user}, tables={"users": table})
