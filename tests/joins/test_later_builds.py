"""A later build with joins keeps the segments that a change cannot reach, and equals a fresh one."""

import random
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.pipeline.joins import work
from etl.report.inspect.verify import verify
from tests.joins.builds import build, full_spec, stored_rows
from tests.joins.oracle import START, assert_same, expected_rows, random_case, random_log
from tests.tables import spec_for, write


def at(day, hour):
    return START + timedelta(days=day, hours=hour)


class Nightly:
    """Three days, built one at a time. Day n has one impression, of user n at noon, and an event at 6 o'clock."""

    def __init__(self, folder, table="events"):
        self.folder = folder
        recent = {"table": table, "key": "shop", "window": "1d", "columns": {"n": "count(*)"}}
        named = {"users": {}} | ({"events": {"time": "at"}} if table == "events" else {})
        case = {"tables": named, "join": {"table": "users", "key": "user"}, "aggregate": recent}
        self.spec = full_spec(folder, case, names=["age", "n"])
        self.users({0: 20, 1: 21, 2: 22})
        for day in range(3):
            self.impressions(day, at(day, 12))
            self.events(day, at(day, 6))
            assert build(self.spec).segments_kept == day

    def users(self, ages):
        write(self.folder / "users" / "all.parquet", {"user": list(ages), "age": list(ages.values())})

    def impressions(self, day, time):
        write(self.folder / "source" / f"{day}.parquet", {"row": [day], "user": [day], "shop": [1], "at": [time]})

    def events(self, name, *times):
        write(self.folder / "events" / f"{name}.parquet", {"shop": [1] * len(times), "at": list(times)})

    def rebuilt(self):
        planned = etl.plan(self.spec).segments
        build(self.spec)
        return [number for segment in planned if segment.action == "rebuild" for number in segment.segments]

    def column(self, name):
        return [row[name] for _, row in sorted(stored_rows(self.spec).items())]


def test_a_change_rebuilds_only_the_segments_that_could_see_it(tmp_path, monkeypatch):
    night = Nightly(tmp_path)
    night.events("tomorrow", at(2, 12), at(3, 1))
    assert not build(night.spec).built

    night.events("late", at(0, 13), at(3, 2))
    assert (night.rebuilt(), night.column("n")) == ([2], [1, 2, 1])
    (tmp_path / "events" / "0.parquet").unlink()
    assert (night.rebuilt(), night.column("n")) == ([1], [0, 2, 1])

    night.users({0: 20, 1: 21, 2: 22, 3: 23})
    assert not build(night.spec).built
    night.users({3: 23, 0: 20, 1: 21, 2: 99})
    assert (night.rebuilt(), night.column("age")) == ([3], [20, 21, 99])

    read, read_unit = [], work.read_unit
    monkeypatch.setattr(work, "read_unit", lambda *given: read.extend(given[1].ranges) or read_unit(*given))
    night.impressions(3, at(3, 12))
    assert (night.rebuilt(), night.column("n")) == ([], [0, 2, 1, 3])
    assert {span.file.name for span in read} == {"3.parquet", "all.parquet", "late.parquet", "tomorrow.parquet"}
    assert build(night.spec).tables["events"].read == 6
    etl.clean(night.spec["output"], keep=1)
    assert verify(etl.Dataset(night.spec["output"])).ok


@pytest.mark.slow
def test_files_may_be_merged_and_a_new_type_or_a_lost_record_rebuilds_all(tmp_path):
    night = Nightly(tmp_path)
    merged = pq.read_table(tmp_path / "events")
    for path in (tmp_path / "events").iterdir():
        path.unlink()
    write(tmp_path / "events" / "all.parquet", merged)
    assert not build(night.spec).built

    night.users({0: 20.5, 1: 21, 2: 22})
    assert (night.rebuilt(), night.column("age")) == ([1, 2, 3], [20.5, 21, 22])
    (tmp_path / "out" / etl.Dataset(night.spec["output"]).manifest.joins.record.path).unlink()
    assert build(night.spec).records_read == 3


@pytest.mark.slow
def test_a_late_row_of_the_source_reaches_its_own_history(tmp_path):
    night = Nightly(tmp_path, "source")
    night.impressions(9, at(1, 13))
    assert (night.rebuilt(), night.column("n")) == ([3], [0, 1, 2, 1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5, 11])
def test_any_history_of_builds_gives_the_rows_of_a_nested_loop(tmp_path, seed):
    case, given = random_case(seed, rows=12, events=25)
    rng, spec = random.Random(seed), full_spec(tmp_path, case)
    files = {name: {"5": table} for name, table in given.items()}
    for name, table in given.items():
        write(tmp_path / name / "5.parquet", table)
    for night in range(1, 6):
        build(spec, allow_shrink=True)
        now = {name: pa.concat_tables(table for _, table in sorted(own.items())) for name, own in files.items()}
        assert_same(stored_rows(spec), expected_rows(case, now))
        for name in ("source", rng.choice(["events", "prices", "facts"])):
            rows = random_log(rng, 8, 10_000 * night, hours=range(first := rng.randrange(12 * night), first + 6))
            rows = rows.append_column("row", rows["n"]) if name == "source" else rows
            # A file may be new, and sort before or after the others, or may replace one.
            files[name][file := rng.choice("1479")] = rows.cast(given[name].schema)
            write(tmp_path / name / f"{file}.parquet", files[name][file])


def test_only_a_rule_that_a_join_reads_has_its_columns_fitted_afresh(tmp_path):
    write(tmp_path / "raw" / "a", {"n": [0, 1], "x": [1, 2]})
    users = write(tmp_path / "users", {"user": [0, 1, 2], "city": ["Oslo", "Lima", "Bern"]})
    keys = {"tables": {"users": {"path": str(users)}}, "join": {"table": "users", "key": "user"}}

    def cities(**derive):
        result = etl.build(spec_for(tmp_path, {"city": {"type": "category", "column": "city"}}, derive=derive, **keys))
        return etl.Dataset(result.uri).vocabulary("city")[3:], bool(result.changes and result.changes.refitted)

    assert cities(user="n") == cities(user="n", y="2 * x") == (["Lima", "Oslo"], False)
    assert cities(user="n + 1") == (["Bern", "Lima"], True)
