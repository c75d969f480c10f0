"""What stops a build with joins, and what it says."""

import json
from datetime import date, datetime, timedelta

import pytest

import etl
from tests.joins.builds import CRAMPED, build, stored_rows
from tests.joins.oracle import START
from tests.tables import write

USERS, COUNT = {"table": "users", "key": "user"}, {"table": "events", "key": "user", "columns": {"n": "count(*)"}}
NAIVE = datetime(2024, 1, 1)


def message(spec, *arguments):
    with pytest.raises(etl.InputError) as caught:
        build(spec, *arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("keys", "place", "finding"),
    [
        ({"join": USERS | {"table": "user"}}, "join.0.table", "no table `user` in `tables`. Did you mean `users`?"),
        ({"join": []}, "tables.users", "no `join` or `aggregate` uses the table `users`"),
        (
            {"join": USERS | {"key": {"usr": "user"}}},
            "join.0.key",
            "the source has no column `usr`. Did you mean `user`?",
        ),
        ({"join": USERS | {"key": "row"}}, "join.0.key", "the table `users` has no column `row`"),
        (
            {"join": USERS | {"key": {"user": "fee"}, "columns": "age"}},
            "join.0.key",
            "holds numbers and `fee` of `users` holds text",
        ),
        ({"join": USERS | {"key": {"n": "user"}, "columns": "age"}}, "join.0.key", "`n` is added later"),
        ({"join": USERS | {"columns": ["agee"]}}, "join.0.columns", "Did you mean `age`?"),
        ({"join": USERS | {"max_age": "1d"}}, "join.0.max_age", "Give the table `users` a `time`"),
        ({"join": USERS | {"columns": ["user"]}}, "join.0", "a column `user`, and the source has one. Set `prefix`"),
        ({"join": [USERS, USERS]}, "join.1", "a column `age`, and `join` number 1 adds one. Set `prefix`"),
        ({"join": [USERS, {"table": "source", "key": "user"}]}, "join.1.table", "a row would be joined to itself"),
        ({"aggregate": COUNT | {"columns": {"y": "count(*)"}}}, "aggregate.0", "Give it another name"),
        ({"aggregate": COUNT | {"columns": {"n": "mean(v)"}}}, "aggregate.0.columns.n", "from `count`, `sum`, `avg`"),
        ({"aggregate": COUNT | {"columns": {"n": "sum(v) / count(*)"}}}, "aggregate.0.columns.n", "with `derive`"),
        ({"aggregate": COUNT | {"columns": {"n": "sum(v)"}}}, "aggregate.0.columns.n", "needs numbers, and `v` holds"),
        ({"aggregate": COUNT | {"columns": {"n": "max(kin)"}}}, "aggregate.0.columns.n", "Did you mean `kind`?"),
        ({"aggregate": COUNT | {"where": "kind"}}, "aggregate.0.where", "not true or false"),
        ({"aggregate": COUNT | {"window": 7}}, "aggregate.0.window", "`7` is not a length of time"),
        ({"aggregate": COUNT | {"window": ["1d", "a week"]}}, "aggregate.0.window", "`a week` is not a length of time"),
        ({"aggregate": COUNT | {"window": "1M"}}, "aggregate.0.window", "`1M` could be months or minutes"),
        ({"join": [USERS | {"how": "left"}]}, "join.0.how", "unknown option `how` in `join`"),
        ({"map": {"age": {30: 31}}}, "map.age", "Give its table a `map`"),
        ({"checks": {"matched": {"user": "9%"}}}, "checks.matched.user", "Did you mean `users`?"),
    ],
)
def test_an_error_in_the_spec_has_its_place_and_a_remedy(shop, keys, place, finding):
    [line] = message(
        shop(["age", "n"] if "y" not in str(keys.get("aggregate", {}).get("columns")) else [], **keys)
    ).splitlines()
    assert line.startswith(f"spec.{place}: ")
    assert finding in line


def test_a_table_with_a_time_cannot_be_joined_without_one(shop, tmp_path):
    spec = shop()
    del spec["source"]["time"]
    (path := tmp_path / "spec.yaml").write_text("\n".join(f"{key}: {json.dumps(own)}" for key, own in spec.items()))
    line = 1 + list(spec).index("aggregate")
    assert message(path).startswith(
        f"{path}:{line}: a row may see the table `events`, which has a `time`, only in its past"
    )


@pytest.mark.parametrize(
    ("times", "finding"),
    [
        ([NAIVE], "`at` of `events` holds times without a zone, and `at` of the source holds times with a zone"),
        ([5], "`at` of `events` holds numbers, and `at` of the source holds times"),
        ([True], "holds bool, not times or numbers"),
        (["2024-01-01 10:00"], "`at` of `events`: `2024-01-01 10:00` has no zone"),
    ],
)
def test_times_of_unlike_kinds_are_refused(shop, tmp_path, times, finding):
    write(tmp_path / "events" / "part-000.parquet", {"user": [7], "at": times, "kind": ["buy"]})
    assert finding in message(shop())


def test_times_that_are_all_text_must_agree_on_zones(shop, tmp_path):
    write(tmp_path / "events" / "part-000.parquet", {"user": [7], "at": ["2024-01-01 10:00"], "kind": ["buy"]})
    write(tmp_path / "source" / "part-000.parquet", {"row": [1], "user": [7], "at": ["2024-01-01 12:00Z"]})
    assert "`2024-01-01 12:00Z` has a zone, and other times of the joins have none" in message(shop())


@pytest.mark.parametrize(("names", "task_bytes"), [(["age"], 1 << 28), (["age", "seen"], 1 << 28), (["age"], CRAMPED)])
def test_a_repeated_key_is_named_with_both_places(shop, tmp_path, names, task_bytes):
    later = write(tmp_path / "users" / "part-001.parquet", {"user": [1.0, *[9.0] * 60], "age": [1] * 61})
    places = f"in {later.with_name('part-000.parquet')}, row 1 and in {later}, row 1."
    assert f"The table `users` has a key twice: `user` is `9.0` {places}" in message(shop(names), task_bytes)
    assert not (tmp_path / "out").exists()


def test_a_join_that_matches_nothing_stops_the_build_and_an_aggregate_is_noted(shop):
    found = message(shop(join=USERS | {"key": {"row": "user"}, "columns": "age", "unmatched": "filter"}))
    assert "The join with `users` matches none of the 3 rows. Check that the source's `row` holds" in found
    notes = build(shop(["n"], aggregate=COUNT | {"where": "kind = 'Buy'"})).notes
    assert any(note.startswith("`events.n` found nothing for any row") for note in notes)


def test_checks_limit_match_rates(shop):
    found = message(shop(checks={"matched": "70%"})).splitlines()
    assert found[1:] == ["  matched: 66.67% of the records match `users`, and the least is 70%."]
    assert "match `events.n`" in message(shop(checks={"matched": {"users": "60%", "events.*": 0.9}}))


def test_a_table_that_loses_many_rows_stops_the_build(shop, tmp_path):
    write(tmp_path / "events" / "part-000.parquet", {"user": [7] * 40, "at": [START, None] * 20, "kind": ["buy"] * 40})
    assert message(shop(max_rejected=None)).startswith("The table `events`: 20 of 40 records (50.0%) were rejected")


@pytest.mark.slow
def test_a_list_too_long_for_memory_asks_for_last(shop, tmp_path):
    write(tmp_path / "events" / "part-000.parquet", {"user": [7] * 3000, "at": [START] * 3000, "v": range(3000)})
    found = message(shop(["n"], aggregate=COUNT | {"columns": {"n": "list(v)"}}), 64 << 10)
    assert "The list `n` has 3,000 items in one row" in found
    assert "Set `last`" in found


def test_the_remedy_for_a_file_of_a_table_names_that_table(shop, tmp_path):
    (path := tmp_path / "users.csv").write_text("user,age,height\n,years,cm\n7,30,170\n9,40,180\n")
    spec = shop()
    spec["tables"]["users"]["path"] = str(path)
    assert "Under `tables.users`, `skip_rows: [2]`" in message(spec)


def test_a_table_stores_no_secret(shop, tmp_path):
    spec = shop()
    spec["tables"]["users"]["storage_options"] = {"secret": "hunter2"}
    build(spec)
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    spec["tables"]["users"]["filter"] = "fee != 'ftp://me:hunter2@127.0.0.1/a'"
    assert "`filter` is stored with the dataset as written" in message(spec)


@pytest.mark.parametrize(("name", "time"), [("when", START), ("createdAt", "2024-01-01T10:00Z"), ("ts", 1.7e9)])
def test_an_aggregate_over_a_table_whose_time_was_forgotten_is_refused(shop, tmp_path, name, time):
    write(tmp_path / "events" / "part-000.parquet", {"user": [7], "kind": ["buy"], name: [time]})
    spec = shop(["n"], aggregate=COUNT)
    del spec["tables"]["events"]["time"]
    found = message(spec)
    assert found.startswith("spec.tables.events: `tables`: the table `events` has no `time`")
    assert f"`time: {name}`" in found
    spec["tables"]["events"]["static"] = True
    build(spec)
    assert {row: own["n"] for row, own in stored_rows(spec).items()} == {1: 1, 2: 0, 3: 1}


def test_a_lookup_whose_rows_have_a_time_of_change_is_refused_without_it(shop, tmp_path):
    users = {"user": [7], "age": [30], "born": [START.replace(year=1990)]}
    write(tmp_path / "users" / "part-000.parquet", users | {"updated_at": [START + timedelta(hours=2)]})
    spec = shop(["age"])
    assert "`time: updated_at`" in message(spec)
    spec["tables"]["users"]["time"] = "updated_at"
    build(spec)
    assert {row: own["age"] for row, own in stored_rows(spec).items()} == {1: None, 2: None, 3: 30}
    write(tmp_path / "users" / "part-000.parquet", users)
    build(spec := shop(["age"]))
    assert {row: own["age"] for row, own in stored_rows(spec).items()} == {1: 30, 2: None, 3: 30}


def test_an_aggregate_over_dates_must_say_when_a_day_is_known(shop, tmp_path):
    write(tmp_path / "source" / "part-000.parquet", {"row": [1], "user": [7], "at": [datetime(2026, 1, 2, 9)]})
    write(tmp_path / "events" / "part-000.parquet", {"user": [7, 7], "at": [date(2026, 1, 1), date(2026, 1, 2)]})
    spec = shop(["n"], aggregate=COUNT)
    assert "`at` of `events` has only dates" in message(spec)
    for delay, count in (("1d", 1), ("0s", 2)):
        spec["tables"]["events"]["delay"] = delay
        build(spec)
        assert stored_rows(spec)[1]["n"] == count


def test_a_join_to_dates_does_not_see_its_own_day_unless_rows_are_valid_from_it(shop, tmp_path):
    write(tmp_path / "source" / "part-000.parquet", {"row": [1], "user": [7], "at": [datetime(2026, 1, 2, 9)]})
    days = [date(2026, 1, 1), date(2026, 1, 2)]
    write(tmp_path / "events" / "part-000.parquet", {"user": [7, 7], "at": days, "validFrom": days, "sold": [1, 2]})
    spec = shop(["sold"], join=[USERS, {"table": "events", "key": "user", "columns": ["sold"]}])
    del spec["aggregate"]
    assert "`at` of `events` has only dates" in message(spec)
    for keys, sold in (({"time": "validFrom"}, 2), ({"time": "at", "delay": "1d"}, 1)):
        spec["tables"]["events"] |= keys
        build(spec)
        assert stored_rows(spec)[1]["sold"] == sold


@pytest.mark.parametrize("second", [1, 1.0])
def test_unix_times_in_unlike_units_are_refused(shop, tmp_path, second):
    write(tmp_path / "source" / "part-000.parquet", {"row": [1], "user": [7], "at": [1_700_000_000_000]})
    times = [1_600_000_000 * second, 1_800_000_000 * second]
    write(tmp_path / "events" / "part-000.parquet", {"user": [7, 7], "at": times})
    spec = shop(["n"], aggregate=COUNT)
    assert "`at` of `events` count seconds, and those in the source's `at` milliseconds" in message(spec)
    spec["tables"]["events"]["derive"] = {"at": "at * 1000"}
    build(spec)
    assert stored_rows(spec)[1]["n"] == 1
    data, tables = etl.Dataset(spec["output"]), {"events": [{"user": 7, "at": time} for time in times]}
    assert data.transform({"user": 7, "at": 1_700_000_000_000}, tables=tables)["n"] == [1]
    for given in (tables, data.index_tables(tables)):
        with pytest.raises(etl.InputError, match="`events` count milliseconds, and those of the rows seconds"):
            data.transform([{"user": 7, "at": 1_700_000_000_000}, {"user": 7, "at": 1_700_000_000}], tables=given)


def test_the_remedy_for_keys_of_unlike_kinds_keeps_codes_apart(shop, tmp_path):
    write(tmp_path / "users" / "part-000.parquet", {"user": ["007", "7", "A8"], "age": [1, 2, 3]})
    spec = shop(["age"], aggregate=[])
    del spec["tables"]["events"]
    assert "`derive: {user: cast(user as text)}` in the spec" in message(spec)
    build(spec := spec | {"derive": {"user": "cast(user as text)"}})
    assert {row: own["age"] for row, own in stored_rows(spec).items()} == {1: 2, 2: None, 3: 2}
