"""Joins in a build: against a nested loop, in any memory, and with the rest of a spec."""

import json
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import etl
from etl.pipeline.joins import busy, run, tables
from tests.joins.builds import CRAMPED, build, busy_case, full_spec, stored_rows, write_tables
from tests.joins.oracle import START, assert_same, expected_rows, random_case
from tests.paused import PausedBuild
from tests.tables import shard_bytes, write

slow = pytest.mark.slow


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or original(*given, **named))
    return calls


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in (1, 2, 6, 7))])
def test_a_build_equals_a_nested_loop(tmp_path, seed):
    case, given = random_case(seed)
    write_tables(tmp_path, given, files=2)
    result = build(spec := full_spec(tmp_path, case), CRAMPED if seed > 5 else 256 << 20)
    assert_same(stored_rows(spec), expected_rows(case, given))
    assert result.accounts.rejected.get("missing time", 0) == given["source"]["at"].null_count
    for name, accounts in result.tables.items():
        untimed = given[name]["at"].null_count if "time" in case["tables"][name] else 0
        assert (accounts.read, accounts.kept) == (len(given[name]), len(given[name]) - untimed)


@slow
def test_a_key_too_busy_for_memory_gives_the_same_bytes(tmp_path, monkeypatch):
    case, given = busy_case(40, 1200)
    write_tables(tmp_path, given, files=2)
    summaries = counted(monkeypatch, busy._Blocks, "_summary")
    build(roomy := full_spec(tmp_path, case, "roomy"), workers=1)
    assert not summaries
    build(cramped := full_spec(tmp_path, case, "cramped"), 64 << 10, workers=3)
    assert max(len(blocks) for _, _, blocks in summaries) > 5
    assert_same(stored_rows(cramped), expected_rows(case, given))
    assert shard_bytes(etl.Dataset(cramped["output"])) == shard_bytes(etl.Dataset(roomy["output"]))


@slow
@pytest.mark.parametrize("seed", [1, 6])
def test_tasks_of_several_units_and_merged_results_give_the_same_rows(tmp_path, monkeypatch, seed):
    """As in a source that is too large for a task to each unit."""
    monkeypatch.setattr("etl.pipeline.task_sizes.MOST_TASKS", 2)
    monkeypatch.setattr("etl.sources.units.UNIT_ROWS", 3)
    monkeypatch.setattr("etl.shuffle.premerge._FEW_FILES", 0)
    monkeypatch.setattr("etl.shuffle.premerge._MIN_PAGES", 1)
    monkeypatch.setattr(run, "_MOST_WASTE", -1000)
    case, given = random_case(seed)
    for name, table in given.items():
        for number, first in enumerate(range(0, len(table), 14)):
            write(tmp_path / name / f"{number:03}.parquet", table.slice(first, 14), row_group_size=3)
    grouped, merged = counted(monkeypatch, run, "in_tasks"), counted(monkeypatch, run, "merge_groups")
    build(spec := full_spec(tmp_path, case), CRAMPED)
    assert_same(stored_rows(spec), expected_rows(case, given))
    assert len(grouped[0][0]) > 4
    assert any(len(runs) > 1 for _, [runs], _ in merged)


@slow
def test_keys_that_share_a_hash_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "key_words", lambda keys: np.full(len(keys), 256, np.uint64))
    case, given = random_case(3)
    write_tables(tmp_path, given)
    for output, task_bytes in (("roomy", 256 << 20), ("cramped", CRAMPED)):
        build(spec := full_spec(tmp_path, case, output), task_bytes)
        assert_same(stored_rows(spec), expected_rows(case, given))


@slow
def test_a_cluster_gives_the_bytes_of_one_process(tmp_path, client):
    case, given = busy_case(40_000, 80_000)
    write_tables(tmp_path, given, files=3)
    names = ["latest_n", "all4", "day7", "few0", "fact0"]
    etl.build(clustered := full_spec(tmp_path, case, "clustered", names), client=client)
    build(alone := full_spec(tmp_path, case, "alone", names), 4 << 20, workers=1)
    assert shard_bytes(etl.Dataset(clustered["output"])) == shard_bytes(etl.Dataset(alone["output"]))
    # A process of the cluster has digested these rows, and this one must agree.
    (first := tmp_path / "events" / "part-000.parquet").write_bytes(first.read_bytes())
    assert not build(clustered).built


@slow
def test_an_exchange_in_a_bucket_gives_the_same_bytes(tmp_path):
    case, given = busy_case(40, 600)
    write_tables(tmp_path, given)
    build(local := full_spec(tmp_path, case, "local"))
    build(local | {"output": f"bucket://{tmp_path / 'remote'}"}, 64 << 10)
    assert shard_bytes(etl.Dataset(tmp_path / "remote")) == shard_bytes(etl.Dataset(local["output"]))


def column(spec, name):
    build(spec)
    return {number: row[name] for number, row in sorted(stored_rows(spec).items())}


def test_a_list_of_windows_names_its_columns_and_where_guards_an_expression(shop):
    spend = {"table": "events", "key": "user", "window": ["1h", "1d"], "where": "kind = 'buy'"}
    spec = shop(["spend_1h", "spend_1d"], aggregate=spend | {"columns": {"spend": "sum(cast(v as double))"}})
    assert column(spec, "spend_1d") == {1: 1.0, 2: None, 3: 5.0}
    assert column(spec, "spend_1h") == {1: 1.0, 2: None, 3: 4.0}
    assert build(spec).tables["events"].kept == 3


def test_rules_and_splits_see_joined_columns_and_keys_may_be_derived(shop):
    spec = shop(
        ["older"],
        derive={"next_user": "user + 1", "older": "coalesce(age, 0) + n"},
        join={"table": "users", "key": {"next_user": "user"}},
        filter=["row > 1", "n < 3"],
    )
    assert column(spec, "older") == {2: 40}
    accounts = build(spec).accounts
    assert accounts.filtered == {"not n < 3": 1, "not row > 1": 1}
    assert accounts.match_rates == {"events.n": 0.5, "users": 0.5}
    by_age = shop(output=spec["output"] + "2", split={"column": "age", "values": {"train": [30], "test": [40]}})
    assert build(by_age).splits["train"].rows == 2


def test_the_source_sees_its_own_filtered_rows(shop):
    own = {"table": "source", "key": "user", "columns": {"earlier": "list(row)"}}
    spec = shop(["earlier"], aggregate=own, tables={}, join=[], filter="y = 1")
    assert column(spec, "earlier") == {2: [], 3: [1]}


def test_a_table_has_rules_of_its_own_and_its_amounts_are_numbers(shop):
    spec = shop(["age"])
    spec["tables"]["users"] |= {"function": lambda rows: {"age": pc.add(rows["age"], 1)}, "filter": "age < 35"}
    spec["features"]["fee"] = {"type": "number", "column": "fee", "scale": "none", "missing": 0}
    assert column(spec, "age") == {1: 31, 2: None, 3: 31}
    assert column(spec, "fee") == {1: 1200.5, 2: 0, 3: 1200.5}
    assert build(spec).tables["users"].filtered == {"not age < 35": 1}


def test_aggregates_read_money_as_numbers_and_so_does_transform(shop, tmp_path):
    paid = pa.table({"user": [7] * 3, "at": [START] * 3, "paid": ["$1,200.50", "$3.00", "$1.00"], "code": list("9a8")})
    write(tmp_path / "events" / "part-000.parquet", paid)
    calls = {"total": "sum(paid)", "most": "max(paid)", "code": "max(code)"}
    money = {"table": "events", "key": "user", "where": "paid > 2", "columns": calls}
    build(spec := shop(list(calls), aggregate=money))
    assert stored_rows(spec)[1] == {"row": 1, "total": 1203.5, "most": 1200.5, "code": "a"}
    row = {"row": 1, "user": 7, "at": START + timedelta(hours=1)}
    served = etl.Dataset(spec["output"]).transform([row], tables={"events": paid})
    assert (served["total"].tolist(), served["most"].tolist()) == ([1203.5], [1200.5])


@pytest.mark.parametrize("fate", ["filter", "reject"])
def test_unmatched_rows_are_dropped_and_counted(shop, fate):
    spec = shop(join={"table": "users", "key": "user", "unmatched": fate})
    assert list(column(spec, "age")) == [1, 3]
    data = etl.Dataset(spec["output"])
    assert getattr(data.manifest.accounts, f"{fate}ed") == {"no match in users": 1}
    assert data.manifest.accounts.match_rates["users"] == 2 / 3
    assert fate == "filter" or pq.read_table(data.rejected_files())["detail"].to_pylist() == ["`user` is `8`"]


def test_times_may_be_numbers_or_text(shop, tmp_path):
    count = {"table": "events", "key": "user", "columns": {"n": "count(*)"}}
    write(tmp_path / "source" / "part-000.parquet", {"row": [1], "user": [7], "at": [2**60 + 10]})
    write(tmp_path / "events" / "part-000.parquet", {"user": [7] * 4, "at": [2**60 + n for n in (6, 7, 9, 10)]})
    assert column(shop(["n"], aggregate=count | {"window": 3}), "n") == {1: 2}

    write(tmp_path / "source" / "part-000.parquet", {"row": [1], "user": [7], "at": ["2024-01-01T12:00:00+02:00"]})
    (tmp_path / "events" / "part-000.parquet").unlink()
    lines = [{"user": 7, "at": f"2024-01-01 {time}Z"} for time in ("08:59:59", "09:00:00", "10:00:00", "soon")]
    (tmp_path / "events" / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    spec = shop(["n"], aggregate=count | {"window": "1h"}, output=str(tmp_path / "text"))
    assert column(spec, "n") == {1: 1}
    data = etl.Dataset(spec["output"])
    [rejected] = pq.read_table(data.store.uri(data.manifest.joins.tables["events"].rejected[0].path)).to_pylist()
    assert (rejected["row"], rejected["reason"]) == (4, "missing time")


@slow
@pytest.mark.parametrize("options", [{"limit": 20}, {"stream": True}])
def test_a_sample_and_a_stream_see_whole_tables(tmp_path, options):
    case, given = random_case(1, rows=90)
    write_tables(tmp_path, given, files=3)
    build(spec := full_spec(tmp_path, case), **options)
    found, expected = stored_rows(spec), expected_rows(case, given)
    assert 15 <= len(found) <= 20 if "limit" in options else found.keys() == expected.keys()
    assert_same(found, {number: expected[number] for number in found})


def test_a_rerun_resumes_the_joins_unless_a_table_has_changed(shop, tmp_path, monkeypatch):
    def gone(*_):
        raise etl.StoreError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(run, "join_partition", gone)
        with pytest.raises(etl.StoreError):
            build(shop())
    writers = counted(monkeypatch, tables.KeyWriter, "add")
    assert (column(shop(), "n"), writers) == ({1: 1, 2: 0, 3: 3}, [])

    PausedBuild(spec := shop(output=str(tmp_path / "again")), 3).fail(etl.StoreError("gone"))
    write(tmp_path / "events" / "late.parquet", {"user": [8], "at": [START], "kind": ["buy"]})
    assert column(spec, "n") == {1: 1, 2: 1, 3: 3}


def test_the_plan_says_how_each_join_runs(shop):
    again = {"table": "users", "key": {"row": "user"}, "prefix": "other_"}
    joins = etl.plan(shop(join=[{"table": "users", "key": "user"}, again])).joins
    assert [(join.name, join.kind, join.exchange, join.records, join.columns) for join in joins] == [
        ("users by user", "lookup", 1, 2, ("age",)),
        ("users by row", "lookup", None, 2, ()),
        ("events.n", "aggregate", 1, 3, ("n", "seen")),
    ]
