"""A filter on partitions skips files, and gives what reading them all gives. DuckDB says which rows meet a filter."""

import json
import random
from datetime import date, datetime, timedelta

import duckdb
import pyarrow as pa
import pyarrow.csv
import pytest

import etl
from etl.pipeline.plan import source_pruning
from etl.sources.parquet.format import Parquet
from tests.inline import build_inline
from tests.sources.lakes import add_delta, copying, iceberg_table
from tests.tables import shard_bytes, stored, write

ROWS = pa.Table.from_pylist(
    [
        {"row": n, "x": n % 5, "year": [2023, 2024, 2025, None][n % 4], "land": ["NO", "007", None][n % 3]}
        for n in range(48)
    ]
)
TERMS = ["year >= 2024", "year <> 2023", "year is null", "land = 'NO'", "land in ('007', 'SE')", "x > 1", "x is null"]
TERMS += ["year between 2023 and 2024", "coalesce(land, 'NO') <> 'NO'", "year + x > 2026"]


def hive(folder, suffix="parquet"):
    for year, land in {(row["year"], row["land"]) for row in ROWS.to_pylist()}:
        rows = [{"row": r["row"], "x": r["x"]} for r in ROWS.to_pylist() if (r["year"], r["land"]) == (year, land)]
        place = folder / f"year={year}/land={land}".replace("None", "__HIVE_DEFAULT_PARTITION__")
        place.mkdir(parents=True)
        if suffix == "jsonl":
            (place / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        else:
            (pyarrow.csv.write_csv if suffix == "csv" else pa.parquet.write_table)(
                pa.Table.from_pylist(rows), place / f"a.{suffix}"
            )
    return {"path": str(folder)}


def delta(folder):
    return add_delta(folder, ROWS, partition_by=["year", "land"])


def iceberg(folder):
    table = iceberg_table(folder, ROWS.schema)
    table.update_spec().add_identity("year").add_identity("land").commit()
    table.append(ROWS)
    return {"path": table.location()}


def meeting(condition, rows=ROWS):
    return [row for (row,) in duckdb.sql(f"select row from rows where {condition} order by row").fetchall()]


def built(spec, **options):
    return etl.Dataset(build_inline(spec, **options).uri)


def rows_of(data):
    return sorted(row for split in data.splits for row in stored(data, split)["row"].to_pylist())


@pytest.fixture
def opened(monkeypatch):
    """The Parquet files whose rows are read."""
    uris, read = set(), Parquet.read
    monkeypatch.setattr(Parquet, "read", lambda self, file, *rest: uris.add(file.uri) or read(self, file, *rest))
    return uris


@pytest.mark.parametrize(
    "make",
    [hive, *(pytest.param(make, marks=pytest.mark.slow) for make in (delta, iceberg))],
)
@pytest.mark.parametrize("role", ["source", "own filter", "shared filter", "tables"])
def test_files_that_a_filter_rules_out_are_counted_and_not_read(tmp_path, opened, make, role):
    block, condition = make(tmp_path / "raw"), "x < 4 and (year >= 2024 and land = '007')"
    spec = copying(block, ["row"], tmp_path / "out", filter=condition)
    if role == "tables":
        asking = str(write(tmp_path / "asking.parquet", {"row": range(48)}))
        join = [{"table": "t", "key": "row", "unmatched": "filter"}]
        spec = copying(asking, ["row", "x"], tmp_path / "out", tables={"t": block | {"filter": condition}}, join=join)
    elif role != "source":
        spec["sources"] = {"one": spec.pop("source") | ({"filter": spec.pop("filter")} if role == "own filter" else {})}
    data = built(spec)
    assert rows_of(data) == (kept := meeting(condition))
    accounts = data.manifest.joins.tables["t"].accounts if role == "tables" else data.manifest.accounts
    assert (accounts.read, accounts.filtered) == (48, {f"not ({condition})": 48 - len(kept)})
    assert len({uri for uri in opened if "/raw/" in uri}) == 2


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_any_filter_gives_the_bytes_that_reading_all_files_gives(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)

    def condition(depth):
        if not depth:
            return rng.choice(TERMS)
        return rng.choice(["({} and {})", "({} and {})", "({} or {})", "not ({} and {})"]).format(
            condition(depth - 1), condition(rng.randrange(depth))
        )

    while len(meeting(text := condition(2))) < 8:
        pass
    keys = {"filter": text, "split": {"fractions": {"train": 0.8, "test": 0.2}}}
    data = built(copying(block := hive(tmp_path / "raw"), ["row"], tmp_path / "out", **keys))
    assert rows_of(data) == meeting(text)
    monkeypatch.setattr(source_pruning, "pruned", lambda probes, reasons: probes)
    whole = built(copying(block, ["row"], tmp_path / "whole", **keys))
    assert (shard_bytes(data), data.manifest.accounts) == (shard_bytes(whole), whole.manifest.accounts)


@pytest.mark.parametrize(
    ("keys", "condition"),
    [
        ({"map": {"year": {2023: 2024}}}, "year in (2023, 2024)"),
        ({"derive": {"year": "year + x"}}, "year + x = 2024"),
        ({"function": lambda rows: {"year": pa.array([2024] * len(rows), pa.int64())}}, "true"),
        ({"dedup": {"columns": ["x"]}}, "false"),
    ],
    ids=["map", "derive", "function", "dedup"],
)
@pytest.mark.parametrize("named", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_file_is_skipped_whose_rows_are_changed_or_needed_before_the_filter(tmp_path, keys, condition, named):
    spec = copying(hive(tmp_path / "raw"), ["row"], tmp_path / "out", filter="year = 2024")
    if "dedup" in keys:
        spec |= keys
        [*survivors] = rows_of(built(spec | {"filter": [], "output": str(tmp_path / "unfiltered")}))
        spec["filter"], condition = "year = 2023 and land <> '007'", f"row in {tuple(survivors)} and year = 2023"
        condition += " and land <> '007'"
    spec |= {"sources": {"one": spec.pop("source") | ({} if "dedup" in keys else keys)}} if named else keys
    assert rows_of(built(spec)) == meeting(condition)


def test_the_source_s_own_history_still_sees_the_rows_that_are_filtered(tmp_path):
    aggregate = [{"table": "source", "key": "x", "columns": {"before": "count(*)"}}]
    source = hive(tmp_path / "raw") | {"time": "row"}
    data = built(copying(source, ["row", "before"], tmp_path / "out", filter="year = 2024", aggregate=aggregate))
    assert stored(data, by="row").to_pylist() == [{"row": n, "before": n // 5} for n in meeting("year = 2024")]


def test_a_file_s_own_column_comes_before_its_folder_and_a_failing_filter_still_rejects(tmp_path):
    write(tmp_path / "raw/code=1/a.parquet", {"row": [0, 1], "code": ["1", "2"]})
    write(tmp_path / "raw/code=x/a.parquet", {"row": [2]})
    keys = {"filter": "cast(code as int) = 2", "max_rejected": 1}
    data = built(copying(str(tmp_path / "raw"), ["row"], tmp_path / "out", **keys))
    assert (rows_of(data), data.rejected) == ([1], {"expression failed": 1})


@pytest.mark.parametrize(("suffix", "read", "uncounted"), [("csv", 48, 0), ("jsonl", 12, 9)])
def test_rows_are_counted_where_the_format_tells(tmp_path, suffix, read, uncounted):
    spec = copying(hive(tmp_path / "raw", suffix), ["row"], tmp_path / "out", filter="year = 2024")
    plan = etl.plan(spec)
    assert (plan.files_to_read, [skipped.files for skipped in plan.skipped]) == (3, [9])
    assert any("rules out 9 of 12 files" in note and ("not counted" in note) == bool(uncounted) for note in plan.notes)
    accounts = built(spec).manifest.accounts
    assert (accounts.read, accounts.kept, sum(accounts.counters.values())) == (read, 12, uncounted)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_later_builds_streams_and_samples(tmp_path, stream):
    spec = copying(hive(tmp_path / "raw"), ["row"], tmp_path / "out", filter="year = 2024")
    assert built(spec, stream=stream).manifest.accounts.read == 48
    write(tmp_path / "raw/year=1999/land=NO/a.parquet", {"row": [48, 49], "x": [0, 0]})
    data = built(spec, stream=stream)
    assert (rows_of(data), data.manifest.accounts.read) == (meeting("year = 2024"), 50)
    assert not build_inline(spec).built
    assert built(spec | {"output": str(tmp_path / "sample")}, limit=5).rows("train") == 5
    assert rows_of(built(spec | {"filter": "year < 2024"})) == [*meeting("year = 2023"), 48, 49]
    with pytest.raises(etl.InputError, match="not year = 1"):
        build_inline(spec | {"filter": "year = 1"}, stream=stream)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "transform", "condition", "files"),
    [
        ("seen", "day", "seen >= '2024-02-01' and seen < '2024-02-03 00:00:00'", 2),
        ("seen", "hour", "cast(seen as date) > '2024-02-02'", 1),
        ("day", "month", "day <= '2024-01-31'", 1),
        ("seen", "day", "seen = '2024-02-01 11:00:00'", 4),
    ],
)
def test_iceberg_s_periods_bound_a_time(tmp_path, opened, column, transform, condition, files):
    from pyiceberg.transforms import parse_transform

    times = [datetime(2024, 1, 31, 23) + timedelta(hours=12 * n) for n in range(6)]
    rows = pa.table({"row": range(6), "seen": times, "day": [date(*time.timetuple()[:3]) for time in times]})
    table = iceberg_table(tmp_path / "raw", rows.schema)
    table.update_spec().add_field(column, parse_transform(transform)).commit()
    table.append(rows)
    data = built(copying(table.location(), ["row"], tmp_path / "out", filter=condition))
    assert (rows_of(data), len(opened), data.manifest.accounts.read) == (meeting(condition, rows), files, 6)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("work", ["dedup", "aggregate", "retain"])
def test_work_across_rows_passes_over_skipped_files(tmp_path, opened, work, stream):
    block, kept = delta(tmp_path / "raw"), meeting("year = 2024")
    spec = copying(block | {"time": "row"}, ["row"], tmp_path / "out", filter="year = 2024")
    if work == "dedup":
        spec |= {"sources": {"one": block | {"filter": spec.pop("filter")}}}
        spec["dedup"], kept = {"columns": ["x"], "keep": "last", "order": "row"}, kept[-5:]
        del spec["source"]
    elif work == "aggregate":
        # Lists are never broadcast, so the source's keys are staged too.
        spec["tables"] = {"t": {"path": str(write(tmp_path / "t.parquet", {"row": range(48), "n": range(48)}))}}
        spec["aggregate"] = [{"table": "t", "key": "row", "columns": {"own": "list(n)"}}]
        spec["features"]["own"] = {"type": "copy", "column": "own"}
    else:
        spec["retain"], kept = "10", kept[-3:]
    data = built(spec, stream=stream)
    assert (rows_of(data), data.manifest.accounts.read, sum("/raw/" in uri for uri in opened)) == (kept, 48, 3)
    assert all(row.get("own", [row["row"]]) == [row["row"]] for row in stored(data).to_pylist())
