"""The report on what was filtered out, and on equal rows in two splits."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

import etl
from tests.curation.dedup import built, document, edited, texts
from tests.frozen.reading import FOLDER
from tests.report.test_findings import report_of
from tests.tables import ROW, spec_for, stored, write
from tests.text.talks import write_tokenizer

TEXT = {"text": {"type": "copy", "column": "text"}}


def test_the_funnel_follows_the_rules_order_with_examples_and_clusters(tmp_path):
    page, other = ["<script>", *document(1)], document(2)
    rules = {"dedup": [{"column": "text"}, {"column": "text", "near": 0.7}], "filter": "row != 4"}
    built(tmp_path, {"a": texts(0, page, other, page, edited(page, 70), document(3))}, ROW | TEXT, **rules)
    data, _ = built(tmp_path, {"b": texts(5, other, page)}, ROW | TEXT, **rules)
    report, text = report_of(data, tmp_path)
    stages = "filtered: duplicate text -3 57.1% filtered: near duplicate text -1 42.9% filtered: not row != 4 -1 28.6%"
    assert f"Records read 7 100% {stages} Kept 2" in text.replace("\N{MINUS SIGN}", "-")
    assert [(c.survivor, c.rows) for c in report.funnel.clusters] == [
        ("raw/a.parquet, row 0", 4),
        ("raw/a.parquet, row 1", 2),
    ]
    assert f"raw/a.parquet, row 0 4 records &lt;script&gt; {page[1]}" in text
    assert f"raw/b.parquet, row 0 kept: raw/a.parquet, row 1 {other[0]}" in text
    assert [(example.place, example.text) for example in report.funnel.stages[2].examples] == [
        ("raw/a.parquet, row 4", "")
    ]


def test_the_funnel_has_quality_rules_in_their_order_and_before_duplicates(tmp_path):
    page = ["the", "with", *document(1), "end."]
    rules = {"quality": {"rules": ["gopher_repetition", "gopher"]}, "dedup": {"column": "text"}}
    data, _ = built(tmp_path, {"a": texts(0, page, page, page[:30], page[:20] * 9)}, ROW | TEXT, **rules)
    stages = [stage.reason.partition(":")[0] for stage in report_of(data, tmp_path)[0].funnel.stages]
    assert stages == ["gopher_repetition", "gopher", "duplicate text"]


@pytest.mark.parametrize(("rule", "place"), [("row != 0", 0), ("age > 1", 1)])
def test_a_filter_stands_on_the_side_of_a_join_where_it_ran(tmp_path, rule, place):
    write(tmp_path / "ages.parquet", {"row": [0, 1, 2], "age": [1, 2, 3]})
    joins = {"tables": {"t": {"path": str(tmp_path / "ages.parquet")}}}
    joins["join"] = [{"table": "t", "key": "row", "unmatched": "filter"}]
    data, _ = built(tmp_path, {"a": {"row": range(5)}}, ROW, filter=rule, **joins)
    report, _ = report_of(data, tmp_path)
    assert [stage.reason for stage in report.funnel.stages].index(f"not {rule}") == place
    assert report.joins["t"].matched + report.joins["t"].unmatched == 4 + place


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ("mixed", "web frozen://mixed/raw/web json 25% 20 0 20 books frozen://mixed/raw/books parquet 75% 14 2 12"),
        ("delta", "source frozen://delta/raw delta, version 1 48 0 48"),
        ("sql", "source select * from items sql 48 0 48"),
    ],
)
def test_each_source_is_shown_with_its_place_and_its_records(tmp_path, kind, shown):
    assert shown in report_of(etl.Dataset(FOLDER / "0.3.0" / kind / "dataset"), tmp_path)[1]


def test_files_that_retain_leaves_unread_are_counted(tmp_path):
    for day in (1, 2, 9):
        write(tmp_path / "raw" / f"{day}.parquet", {"row": [day], "at": [datetime(2026, 1, day)]})
    source = {"path": str(tmp_path / "raw"), "time": "at"}
    data = etl.Dataset(etl.build(spec_for(tmp_path, ROW, retain="3d") | {"source": source}).uri)
    assert "Not read, since older than 3d: 2 files." in report_of(data, tmp_path)[1]


def test_equal_rows_in_two_splits_are_named_until_dedup_removes_them(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1500, 4)).round(2)[rng.integers(1500, size=2000)]
    table = {"id": np.arange(2000), **dict(zip("abcd", values.T, strict=True))}
    features = {"x": {"type": "number", "columns": list("abcd")}, "id": {"type": "copy", "column": "id"}}
    split = {"fractions": {"train": 0.9, "validation": 0.1}}
    data, _ = built(tmp_path, {"wine": table}, features, split=split)
    train, held = (
        [tuple(values[row]) for row in stored(data, name)["id"].to_pylist()] for name in ("train", "validation")
    )
    expected = f"{sum(row in set(train) for row in held)} of the {len(held)} rows of `validation` are training rows too"
    remedy = "which flatters a model. `dedup` on `a`, `b`, `c`, `d` removes them."
    assert report_of(data, tmp_path)[0].findings[0] == f"{expected}, {remedy}"
    data, _ = built(tmp_path, None, features, split=split, dedup={"columns": list("abcd")})
    assert not report_of(data, tmp_path)[0].overlaps


def test_rows_that_are_equal_by_chance_are_not_named(tmp_path):
    rng = np.random.default_rng(0)
    table = {name: rng.integers(6, size=3000) for name in "abcd"}
    features = {"x": {"type": "category", "columns": list("abcd")}}
    data, _ = built(tmp_path, {"a": table}, features, split={"fractions": {"train": 0.9, "validation": 0.1}})
    assert not report_of(data, tmp_path)[0].overlaps


@pytest.mark.parametrize("pack", [None, {"feature": "ids", "length": 128}])
def test_equal_documents_are_found_in_packs_too(tmp_path, pack):
    write_tokenizer(tmp_path / "tokenizer")
    documents = [" ".join(document(seed, 8)) for seed in range(60)]
    for name, chosen in (("train", documents[:50]), ("test", documents[45:])):
        write(tmp_path / f"{name}.parquet", pa.table({"text": chosen}))
    features = {"ids": {"type": "text", "column": "text", "tokenizer": str(tmp_path / "tokenizer")}}
    source = {name: str(tmp_path / f"{name}.parquet") for name in ("train", "test")}
    data, _ = built(tmp_path, None, features, source=source, pack=pack)
    assert dict(report_of(data, tmp_path)[0].overlaps["test"]) == {"equal": 5, "read": 15, "columns": ("text",)}
