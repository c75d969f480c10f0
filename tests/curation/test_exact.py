import datetime
import random

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import etl
from etl.errors import SpecError
from tests.curation.dedup import built, kept, survivors
from tests.tables import ROW, rejected, stored, write


def polars_survivors(files, rules):
    """By each row: the row that stands for it."""
    rows = pl.concat([pl.DataFrame(files[name]) for name in sorted(files)])
    stands = {row: row for row in rows["row"]}
    for rule in rules:
        last, keyless = rule.get("keep") == "last", pl.all_horizontal(pl.col(rule["columns"]).is_null())
        ranked = rows.filter(~keyless).reverse() if last else rows.filter(~keyless)
        if "order" in rule:
            ranked = ranked.sort(rule["order"], descending=last, nulls_last=True, maintain_order=True)
        best = dict(ranked.select("row", best=pl.col("row").first().over(rule["columns"])).iter_rows())
        stands = {row: best.get(other, other) for row, other in stands.items()}
        rows = rows.filter(pl.col("row").is_in(list(stands.values())))
    return stands


@pytest.mark.parametrize(
    "rules",
    [
        [{"columns": ["a", "b"]}],
        [{"columns": ["a"], "keep": "last"}],
        [{"columns": ["a", "b"], "keep": "last", "order": "at"}, {"columns": ["a"], "order": "at"}],
        [{"columns": ["a", "b"]}, {"columns": ["a"]}],
    ],
)
def test_every_build_of_a_history_keeps_what_polars_keeps(tmp_path, small_spans, rules):
    rng, files, numbers = random.Random(len(str(rules))), {}, iter(range(10**6))

    def rows(count):
        values = {"a": [None, *range(25)], "b": [None, "x", "y"], "at": [None, 1, 2, 3]}
        columns = {name: [rng.choice(choices) for _ in range(count)] for name, choices in values.items()}
        types = {"row": pa.int64(), "a": pa.int64(), "b": pa.string(), "at": pa.int64()}
        return pa.table({"row": [next(numbers) for _ in range(count)], **columns}, pa.schema(types))

    for change in [{"0": rows(30), "1": rows(25)}, {"2": rows(30)}, {"1": rows(9)}, {"3": rows(20)}, {"0": None}]:
        files = {name: table for name, table in (files | change).items() if table is not None}
        data, _ = built(tmp_path, change, dedup=rules, options={"allow_shrink": True}, segment_size=1)
        expected = polars_survivors(files, rules)
        assert kept(data) == sorted(set(expected.values()))
        assert survivors(data) == {row: other for row, other in expected.items() if row != other}
        assert data.manifest.accounts.read == len(expected)
    sizes = sorted((list(expected.values()).count(row) for row in set(expected.values())), reverse=True)
    assert [cluster.rows for cluster in data.manifest.duplicates.largest] == [n for n in sizes if n > 1][:10]


def test_whole_rows_compare_by_value_whatever_their_files_types(tmp_path):
    first = {"n": pa.array([1, 2, None], pa.int32()), "tags": [["a", "b"], ["a"], None], "text": ["\u00e9", "b", ""]}
    later = {"text": ["e\u0301", "b", None], "tags": [["a", "b"], ["a", "a"], []], "n": [1.0, 2.0, None]}
    features = {"n": {"type": "number", "column": "n"}}
    built(tmp_path, {"a": first}, features, dedup={"columns": "*"})
    data, _ = built(tmp_path, {"b": later}, features, dedup={"columns": "*"})
    assert (data.rows(), data.filtered) == (5, {"duplicate row": 1})


def test_the_latest_state_of_a_record_decides_the_filter(tmp_path):
    log = {"row": [0, 1, 2, 3], "id": ["A", "b", "a", "B"], "state": ["new", "gone", "gone", "new"]}
    rules = {"derive": {"key": "lower(id)"}, "dedup": {"column": "key", "keep": "last"}, "filter": "state != 'gone'"}
    data, _ = built(tmp_path, {"log": log}, **rules)
    assert (kept(data), data.filtered) == ([3], {"duplicate key": 2, "not state != 'gone'": 1})
    assert data.transform([{"row": 7, "id": "a", "state": "new"}] * 2)["row"].tolist() == [7, 7]


@pytest.mark.parametrize(
    "order",
    [
        pa.array([2**62 + 1, 2**62 + 2, 2**62]),
        pa.array([2**63 + 1, 2**63 + 2, 5], pa.uint64()),
        pa.array([-(2**62) - 1, -(2**62), -(2**62) - 2]),
        pa.array([1_700_000_000_000_000_001, 1_700_000_000_000_000_002, None], pa.timestamp("ns")),
        pa.array([datetime.date(2024, 1, day) for day in (2, 3, 1)]),
        pa.array([1.5, 2.5, float("nan")]),
        pa.array(["2024-01-01T12:00:00+02:00", "2024-01-01T11:00:00Z", "2023-12-31"]),
    ],
    ids=lambda order: str(order.type),
)
def test_order_is_exact(tmp_path, order):
    rule = {"column": "key", "keep": "last", "order": "at"}
    assert kept(built(tmp_path, {"a": {"row": [0, 1, 2], "key": [1, 1, 1], "at": order}}, dedup=rule)[0]) == [1]


def test_text_that_is_no_time_does_not_order_rows(tmp_path):
    rows = {"row": [0, 1], "key": [1, 1], "at": ["soon", "2024-01-01"]}
    data, _ = built(tmp_path, {"a": rows}, dedup={"column": "key", "order": "at"}, max_rejected=1)
    assert (kept(data), [row["detail"] for row in rejected(data)]) == ([1], ["`at` is 'soon', not plainly a time"])


def test_a_copy_takes_the_place_of_a_row_that_is_too_old(tmp_path):
    keys = {"retain": 10, "dedup": {"column": "key"}, "split": None}

    def night(name, rows):
        spec = {"source": {"path": str(tmp_path / "raw"), "time": "at"}, "output": str(tmp_path / "out"), **keys}
        pl.DataFrame(rows, schema=["row", "key", "at"], orient="row").write_parquet(tmp_path / "raw" / name, mkdir=True)
        etl.build(spec | {"features": ROW}, allow_shrink=True)
        return kept(etl.Dataset(spec["output"]))

    assert night("a.parquet", [(0, "x", 1), (1, "y", 8)]) == [0, 1]
    assert night("b.parquet", [(2, "x", 9), (3, "y", 10)]) == [0, 1]
    assert night("c.parquet", [(4, "z", 15)]) == [1, 2, 4]
    assert night("d.parquet", [(5, "z", 19)]) == [2, 3, 4]


def test_aggregates_over_the_source_count_no_duplicates(tmp_path):
    spec = {
        "source": {"path": str(tmp_path / "raw"), "time": "at"},
        "output": str(tmp_path / "out"),
        "dedup": {"column": "event", "keep": "last"},
        "aggregate": [{"table": "source", "key": "user", "columns": {"before": "count(*)"}}],
        "features": ROW | {"before": {"type": "copy", "column": "before"}},
    }

    def night(name, rows):
        frame = pl.DataFrame(rows, schema=["row", "event", "user", "at"], orient="row")
        frame.write_parquet(tmp_path / "raw" / name, mkdir=True)
        etl.build(spec)
        return [tuple(row.values()) for row in stored(etl.Dataset(spec["output"]), by="row").to_pylist()]

    assert night("a.parquet", [(0, "p", 1, 1), (1, "p", 1, 2)]) == [(1, 0)]
    assert night("b.parquet", [(2, "q", 1, 3)]) == [(1, 0), (2, 1)]
    assert night("c.parquet", [(3, "p", 1, 4)]) == [(2, 0), (3, 1)]


def test_a_record_that_cannot_be_parsed_stands_for_no_other(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.csv").write_text("key,row\nx,oops\nx,1\ny,2\n")
    source = {"path": str(tmp_path / "raw"), "types": {"row": "integer"}}
    spec = {"source": source, "output": str(tmp_path / "out"), "features": ROW, "max_rejected": 1}
    etl.build(spec | {"dedup": {"column": "key"}})
    assert kept(etl.Dataset(spec["output"])) == [1, 2]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"column": "kee"}, "no column `kee`. Did you mean `key`"),
        ({}, "give either `column` or `columns`"),
        ({"column": "row", "near": 0.8}, "holds int64, not text"),
        ({"column": "key", "near": 0.8, "keep": "last"}, "`near` keeps the first"),
        ({"column": "key", "near": 80}, "near"),
        ({"column": "key", "order": "tags"}, "not times or numbers"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(tmp_path, rule, message):
    with pytest.raises(SpecError, match=message):
        built(tmp_path, {"a": {"row": [1], "key": ["a"], "tags": [[1]]}}, dedup=[rule])


def test_a_newer_state_of_a_record_stays_in_its_split(tmp_path):
    rules = {"dedup": {"column": "order", "keep": "last"}, "split": {"fractions": {"train": 0.5, "test": 0.5}}}

    def orders_in_test(night):
        rows = {"row": range(1000 * night, 1000 * night + 200), "order": [n // 2 for n in range(200)]}
        data, _ = built(tmp_path, {str(night): pa.table(rows)}, **rules)
        return sorted(row % 1000 // 2 for row in stored(data, "test")["row"].to_pylist())

    assert 30 < len(first := orders_in_test(0)) < 70
    assert orders_in_test(1) == first


def test_whole_rows_are_equal_across_sources_and_adding_one_builds_only_that(tmp_path):
    write(tmp_path / "web" / "0.parquet", {"row": [0, 1], "text": ["a", "b"]})
    (tmp_path / "books.csv").write_text("text,row\nb,1\nb,2\n")
    spec = {"output": str(tmp_path / "out"), "features": ROW, "dedup": {"columns": "*"}}
    web, books = {"web": str(tmp_path / "web")}, {"books": str(tmp_path / "books.csv")}
    etl.build(spec | {"sources": web})
    assert etl.build(spec | {"sources": books | web}).segments_kept == 1
    data = etl.Dataset(spec["output"])
    assert (kept(data), data.source_accounts["books"].filtered) == ([0, 1, 2], {"duplicate row": 1})
    [listed] = pl.read_parquet(data.duplicate_files()).select("unit", "row", "survivor_unit", "survivor_row").rows()
    assert listed == ("line", 2, "row", 1)


def test_a_source_may_lack_a_whole_key_but_not_a_part_of_one(tmp_path):
    write(tmp_path / "web" / "0.parquet", {"row": [0, 1], "url": ["a", "a"], "at": [1, 2], "language": ["en"] * 2})
    write(tmp_path / "books" / "0.parquet", {"row": [2, 3], "language": ["en"] * 2})
    spec = {"sources": {name: str(tmp_path / name) for name in ("web", "books")}, "features": ROW}
    spec["output"] = str(tmp_path / "out")
    etl.build(spec | {"dedup": {"columns": ["url"], "keep": "last", "order": "at"}})
    assert kept(etl.Dataset(spec["output"])) == [1, 2, 3]
    etl.build(spec | {"dedup": {"columns": "*"}})
    assert kept(etl.Dataset(spec["output"])) == [0, 1, 2, 3]
    with pytest.raises(SpecError, match="`books` has no column `url`"):
        etl.build(spec | {"dedup": {"columns": ["url", "language"]}})


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_csv(path / "a.csv"),
        lambda frame, path: frame.rename_axis("Unnamed: 0").to_csv(path / "a.csv"),
        lambda frame, path: frame.to_parquet(path / "a.parquet", index=True),
    ],
)
def test_the_row_numbers_of_pandas_neither_tell_rows_apart_nor_decide_splits(tmp_path, save):
    frame, split = pd.DataFrame({"row": [*range(60), *range(20)]}), {"fractions": {"train": 0.5, "test": 0.5}}
    (tmp_path / "raw").mkdir()
    save(frame, tmp_path / "raw")
    data, _ = built(tmp_path, dedup={"columns": "*"}, split=split)
    assert kept(data) == frame.drop_duplicates()["row"].tolist()
    held = sorted(stored(data, "test")["row"].to_pylist())
    save(frame[::-1].reset_index(drop=True), tmp_path / "raw")
    assert sorted(stored(built(tmp_path, dedup={"columns": "*"}, split=split)[0], "test")["row"].to_pylist()) == held


def test_a_newer_state_in_another_source_stays_in_its_split(tmp_path):
    spec = {"sources": {}, "output": str(tmp_path / "out"), "features": ROW, "dedup": {"column": "url", "keep": "last"}}
    spec["split"], held = {"fractions": {"train": 0.5, "test": 0.5}}, []
    for year in (1, 2):
        write(tmp_path / f"{year}.parquet", {"row": [100 * year + n for n in range(60)], "url": list(range(60))})
        spec["sources"][f"crawl{year}"] = str(tmp_path / f"{year}.parquet")
        etl.build(spec, allow_shrink=True)
        held.append(sorted(row - 100 * year for row in stored(etl.Dataset(spec["output"]), "test")["row"].to_pylist()))
    assert held[0] == held[1] != []


def test_codes_that_are_equal_as_numbers_are_different_keys(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.csv").write_text("row,section,size\n0,1.1,1.5\n1,1.10,1.5\n2,1.10,1.50\n")
    features = ROW | {"size": {"type": "copy", "column": "size"}}
    data, _ = built(tmp_path, None, features, dedup={"columns": ["section", "size"]})
    assert stored(data, by="row").to_pydict() == {"row": [0, 1], "size": [1.5, 1.5]}
