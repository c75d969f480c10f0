"""Later builds with joins, where `retain`, a split or the fit also decides what is built again."""

import random
from datetime import timedelta

import pyarrow as pa
import pytest

import etl
from etl.pipeline.joins import run
from tests.joins.builds import CRAMPED, build, full_spec, stored_rows
from tests.joins.oracle import START, assert_same, expected_rows, random_log
from tests.tables import stored, write

USER = {"user": "user"}
CASE = {
    "tables": {"users": {}, "events": {"time": "at", "delay": "1h"}},
    "join": [{"table": "users", "key": USER, "columns": ["home"]}],
    "aggregate": [
        {"table": "events", "key": USER, "window": "1d", "columns": {"seen": "count(*)", "most": "max(n)"}},
        {"table": "source", "key": {"shop": "shop"}, "last": 20, "columns": {"earlier": "list(n)"}},
    ],
}


def by_split(spec, name="row"):
    data = etl.Dataset(spec["output"])
    return {split: sorted(stored(data, split)[name].to_pylist()) for split in data.splits}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"retain": "2d", "split": {"time": "at", "last": {"test": "1d"}, "gap": "1h"}},
        {"retain": "3d", "split": {"fractions": {"train": 0.6, "test": 0.4}}, "filter": "seen != 2"},
        {"split": {"time": "at", "fractions": {"train": 0.7, "test": 0.3}}},
        {"split": {"by": "home", "fractions": {"train": 0.7, "test": 0.3}}},
    ],
    ids=["retain and last", "retain and identity", "fractions of time", "by a joined column"],
)
def test_nights_give_the_rows_of_a_nested_loop_in_the_splits_of_a_fresh_build(tmp_path, keys):
    rng, files = random.Random(0), {"source": {}, "events": {}, "users": {}}
    spec = full_spec(tmp_path, CASE, **keys)

    def arrive(table, name, rows):
        write(tmp_path / table / f"{name}.parquet", files[table].setdefault(name, rows))

    for day in range(6):
        hours = range(24 * day, 24 * day + 24)
        rows = random_log(rng, 30, 100 * day, hours, keys=8)
        arrive("source", day, rows.append_column("row", rows["n"]))
        # Some events are late. Later events have far larger numbers, so the scaler has to be fitted again.
        arrive("events", day, random_log(rng, 40, 10**day, range(hours.start - 30 * (day == 3), hours.stop), keys=8))
        arrive("users", day, pa.table({"user": [day], "home": [f"home {day}"]}))
        spec["features"]["scaled"] = {"type": "number", "column": "most", "missing": 0}
        if day:
            build(spec, allow_shrink=True)
            now = {name: pa.concat_tables(own.values()) for name, own in files.items()}
            found, expected = stored_rows(spec), expected_rows(CASE, now)
            assert_same(found, {number: expected[number] for number in found})
    build(fresh := spec | {"output": str(tmp_path / "fresh")})
    assert by_split(spec) == by_split(fresh)
    assert len(found) > 30


def test_segments_that_the_fit_reopens_see_their_own_part_of_a_table(tmp_path):
    recent = {"table": "events", "key": "user", "window": "2h", "columns": {"spend": "sum(x)"}}
    spec = full_spec(tmp_path, {"tables": {"events": {"time": "at"}}, "aggregate": recent}, names=["spend"])
    spec["features"]["scaled"] = {"type": "number", "column": "spend"}
    for day, amounts in enumerate([[1.0, 2.0], [500.0, 600.0]]):
        at = START + timedelta(days=day)
        write(tmp_path / "events" / f"{day}.parquet", {"user": [1, 2], "at": [at] * 2, "x": amounts})
        rows = {"row": [2 * day, 2 * day + 1], "user": [1, 2], "at": [at + timedelta(hours=1)] * 2}
        write(tmp_path / "source" / f"{day}.parquet", rows)
        result = build(spec)
    assert (result.segments_kept, by_split(spec, "spend")) == (0, {"train": [1.0, 2.0, 500.0, 600.0]})


def test_a_table_that_holds_out_a_trained_row_is_noticed(tmp_path):
    case = {"tables": {"folds": {}}, "join": {"table": "folds", "key": "row"}}
    split = {"column": "fold", "values": {"train": ["a"], "test": ["b"]}}
    spec = full_spec(tmp_path, case, names=[], split=split, source=str(tmp_path / "source"), update="freeze")
    spec["features"]["word"] = {"type": "category", "column": "word"}
    write(tmp_path / "source" / "rows.parquet", {"row": [1, 2, 3], "word": ["x", "y", "z"]})
    write(tmp_path / "folds" / "all.parquet", {"row": [1, 2, 3], "fold": list("aab")})
    build(spec)
    write(tmp_path / "folds" / "all.parquet", {"row": [1, 2, 3], "fold": list("abb")})
    with pytest.raises(etl.InputError, match="rows that were trained on are held out now"):
        build(spec)


def test_the_size_of_joined_columns_moves_no_row_among_equal_ones(tmp_path, monkeypatch):
    case = {"tables": {"users": {}}, "join": {"table": "users", "key": "user"}}
    write(tmp_path / "users" / "all.parquet", {"user": [0, 1, 2], "age": [30, 40, 50]})
    write(tmp_path / "source" / "rows.parquet", {"user": [0, 1, 2] * 100})
    keys = {"source": str(tmp_path / "source"), "split": {"fractions": {"train": 0.5, "test": 0.5}}}
    keys["features"] = {"age": {"type": "copy", "column": "age"}}
    build(whole := full_spec(tmp_path, case, "whole", [], **keys))
    monkeypatch.setattr(run, "CHUNK_BYTES", 1000)
    build(cut := full_spec(tmp_path, case, "cut", [], **keys))
    assert by_split(cut, "age") == by_split(whole, "age")


@pytest.mark.parametrize(
    ("split", "keys", "task_bytes"),
    [
        ({"fractions": {"train": 0.8, "test": 0.2}}, {"unmatched": "filter"}, 256 << 20),
        ({"fractions": {"train": 0.8, "test": 0.2}}, {}, CRAMPED),
        ({"last": {"test": 10}}, {"unmatched": "reject"}, 256 << 20),
    ],
)
def test_cutoffs_follow_the_rows_that_joins_leave(tmp_path, split, keys, task_bytes):
    """The outcomes of the newest 30 rows are not known yet."""
    case = {"tables": {"outcomes": {}}, "join": [{"table": "outcomes", "key": "row", **keys}]}
    case |= {"filter": [] if keys else "bought is not null", "split": {"time": "at", **split}}
    spec = full_spec(tmp_path, case, names=["bought"])
    for known in (50, 130):
        rows = range(known - 50, known + 30)
        write(tmp_path / "source" / f"{known}.parquet", {"row": rows, "at": rows})
        write(tmp_path / "outcomes" / "all.parquet", {"row": range(known), "bought": [1] * known})
        build(spec, task_bytes)
        first = known - (10 if "last" in split else known // 5)
        assert by_split(spec) == {"train": [*range(first)], "test": [*range(first, known)]}
