"""The report's figures, against the source's own rows."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example as with_values
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.report import sampling
from etl.report.charts import chart
from etl.report.columns import entries
from etl.report.columns.distribution import histogram
from etl.report.columns.readings import Numbers
from etl.storage.store import Store
from tests.frozen.reading import RELEASES
from tests.tables import ROW, build, spec_for, stored, write
from tests.text import talks

FEATURES = ROW | {
    "dense": {"type": "number", "columns": ["price", "visits"], "transform": "log1p"},
    "city": {"type": "category", "column": "city", "min_count": 3},
    "label": {"type": "label", "column": "bought"},
}
SPLIT = {"fractions": {"train": 0.7, "test": 0.3}}


def sales(count, first=0, dearer=1, cities=("Oslo", "Lima", "Kyiv", None)):
    chance, rows = np.random.default_rng(first), range(first, first + count)
    picks = chance.choice(5, count, p=[0.4, 0.25, 0.15, 0.1, 0.1])
    return {
        "row": list(rows),
        "price": chance.lognormal(3, 0.5, count) * dearer,
        "visits": chance.poisson(3, count),
        "city": [cities[pick] if pick < 4 else f"hamlet {row}" for pick, row in zip(picks, rows, strict=True)],
        "bought": [None if row % 50 == 0 else row % 3 == 0 for row in rows],
    }


def report_of(data, folder, **options):
    return etl.write_report(data.uri, folder / "report.html", **options)


def named(distributions, name):
    [found] = [own for own in distributions if own.name == name]
    return found


def shares(distribution, group):
    return {head.value: head.shares[group] for head in distribution.heads}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The dataset, and the source's rows in each split."""
    source = sales(20_000)
    data = build(tmp_path_factory.mktemp("sales"), FEATURES, source, split=SPLIT, block_size="4KiB")
    return data, {split: pa.table(source).take(stored(data, split)["row"]).to_pydict() for split in data.splits}


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = Counter(), Store.read

    def counting(store, path, *range_):
        counts[path.partition("/")[0]] += len(found := read(store, path, *range_))
        return found

    monkeypatch.setattr(Store, "read", counting)
    return counts


def test_a_small_dataset_is_described_exactly(table, tmp_path):
    data, raw = table
    report = report_of(data, tmp_path)
    assert [(own.exact, own.rows_read) for own in report.splits.values()] == [(True, len(raw[s]["row"])) for s in raw]
    for split, rows in raw.items():
        for name in ("price", "visits"):
            found, values = named(report.distributions, name).histogram, np.array(rows[name])
            counts, _ = np.histogram(values, [-np.inf, *found.edges[1:-1], np.inf])
            assert found.shares[split] == pytest.approx(counts / len(values), abs=1e-9)
            expected = [values.min(), np.quantile(values, 0.5, method="inverted_cdf"), values.mean(), values.max()]
            assert list(dict(found.spreads[split]).values()) == pytest.approx(expected, rel=1e-5)
        cities = Counter("missing" if own is None else "unknown" if " " in own else own for own in rows["city"])
        city = named(report.distributions, "city")
        assert shares(city, split) == pytest.approx({name: count / cities.total() for name, count in cities.items()})
        assert city.unknown[split] == pytest.approx(cities["unknown"] / cities.total())
    assert [(head.value, head.training_count) for head in city.heads[:3]] == [
        (name, raw["train"]["city"].count(name)) for name in ("Oslo", "Lima", "Kyiv")
    ]
    assert city.missing == sum(rows["city"].count(None) for rows in raw.values()) / 19_600
    assert [(own.file, own.row) for own in report.rejected["missing label"]] == [
        ("raw/part-0.parquet", row) for row in (0, 50, 100)
    ]
    assert [text.split(",")[0] for text in report.findings] == [
        "2% of the records were rejected",
        "Many values have no id",
    ]


def test_samples_are_rows_of_the_source(table, tmp_path):
    data, raw = table
    examples = report_of(data, tmp_path, samples=20).examples
    assert len(examples) == 20
    for example in examples:
        cells = {cell.name: cell.items[0] for cell in example.cells}
        row = {name: own[raw["train"]["row"].index(int(cells["row"][0]))] for name, own in raw["train"].items()}
        assert (cells["visits"][0], cells["bought"][0]) == (str(row["visits"]), str(row["bought"]))
        assert float(cells["price"][0]) == pytest.approx(row["price"], rel=1e-3)
        rare = " " in (row["city"] or "")
        assert cells["city"] == (("unknown", True) if rare else (row["city"] or "missing", row["city"] is None))


def test_a_large_split_is_sampled_within_a_budget(table, tmp_path, monkeypatch, bytes_read):
    data, raw = table
    monkeypatch.setattr(sampling, "BUDGET_BYTES", 64 << 10)
    report = report_of(data, tmp_path)
    train = report.splits["train"]
    assert (train.exact, train.rows_read < train.rows / 4) == (False, True)
    assert bytes_read["shards"] < 2 * 1.2 * sampling.BUDGET_BYTES
    # Four standard errors.
    error = 4 * np.std(raw["train"]["price"]) / train.rows_read**0.5
    spread = named(report.distributions, "price").histogram.spreads["train"]
    assert spread.mean == pytest.approx(np.mean(raw["train"]["price"]), abs=error)
    assert 'class="basis sampled"' in Path(report.file).read_text()


def test_drift_compares_the_new_rows_and_a_sample_weighs_segments(tmp_path, monkeypatch):
    old, new = sales(9000), sales(1000, 9000, dearer=3, cities=("Rome", "Lima", "Kyiv", None))
    first = build(tmp_path, FEATURES, old, block_size="4KiB")
    assert report_of(first, tmp_path).drift is None
    write(tmp_path / "raw" / "later.parquet", new)
    etl.build(spec := spec_for(tmp_path, FEATURES, block_size="4KiB"))

    report = report_of(first, tmp_path)
    drift = report.drift
    assert (drift.previous, drift.segments_kept, drift.segments_new, drift.refitted) == (1, 1, 1, [])
    assert (drift.rows_before, drift.new_ids, drift.exact) == ({"train": 8820}, {"city/city": 1}, True)
    kept = [pa.table(own).filter(pa.array(own["bought"]).is_valid()).to_pydict() for own in (old, new)]
    then, now = (Counter("?" if " " in (city or "") else city for city in own["city"]) for own in kept)
    moved = sum(abs(then[city] / then.total() - now[city] / now.total()) for city in then | now) / 2
    assert named(drift.distributions, "city").distances["new"].moved == pytest.approx(moved)
    # Two normal curves that are log(3) / 0.5 deviations apart overlap by 27%.
    assert named(drift.distributions, "price").distances["new"].moved == pytest.approx(0.73, abs=0.04)
    assert report.findings[-1].startswith("The new rows differ from version 1 in `price` (")
    assert "visits" not in report.findings[-1]

    with monkeypatch.context() as patch:
        patch.setattr(sampling, "BUDGET_BYTES", 16 << 10)
        rows = named(report_of(first, tmp_path).distributions, "row").histogram
    assert sum(rows.shares["train"][rows.edges.index(9000) :]) == pytest.approx(0.1)

    # The same rows under another fit have not drifted. The ids come out as they were, and the scalers do not.
    etl.build(spec | {"update": "refit"})
    drift = report_of(first, tmp_path).drift
    assert (drift.previous, drift.segments_kept, drift.refitted) == (2, 0, ["dense"])
    assert max(own.distances["new"].moved for own in drift.distributions) < 0.001

    etl.clean(first.uri, keep=1, grace=0)
    assert report_of(first, tmp_path).lacks == ("No earlier complete version is left, so there is no drift.",)


@pytest.mark.slow
@pytest.mark.parametrize("spell", [lambda n: f"value-{n}" * (1 + n % 3), lambda n: n * 7], ids=["text", "numbers"])
def test_only_parts_of_a_large_vocabulary_are_fetched(tmp_path, bytes_read, spell):
    values = [*map(spell, range(100_000)), *[spell(77)] * 500]
    data = build(tmp_path, {"c": {"type": "category", "column": "c"}}, {"c": values})
    [file], vocabulary, ids = (
        data.fitted_state.features["c"].vocabularies,
        data.vocabulary("c"),
        [100_002, 3, 50_000, 4],
    )
    bytes_read.clear()
    assert entries.Entries(data.store, file).take(ids) == [(vocabulary[n], 501 if n == 3 else 1) for n in ids]
    assert bytes_read["fitted"] < file.size_bytes / 20
    head = named(report_of(data, tmp_path).distributions, "c").heads[0]
    assert (head.value, head.training_count) == (str(spell(77)), 501)


def test_the_ids_of_a_date_are_shown_as_its_parts(tmp_path):
    when = {"type": "date", "column": "at", "parts": ["month", "weekday"], "encoding": "id"}
    report = report_of(build(tmp_path, {"when": when}, {"at": ["2024-03-04", "2024-12-01"]}), tmp_path)
    assert [[head.value for head in own.heads] for own in report.distributions] == [["3", "12"], ["Monday", "Sunday"]]


def test_lengths_and_padding_are_those_of_real_batches(tmp_path):
    lengths = np.random.default_rng(0).geometric(0.08, 6000)
    rows = {"items": [[1] * length for length in lengths]}
    features = {"items": {"type": "copy", "column": "items"}}

    def padding(data):
        batches = list(data.batches(batch_size=32))
        return 1 - lengths.sum() / sum(batch["items"].size for batch in batches)

    plain = build(tmp_path, features, rows, output="plain")
    bucketed = build(tmp_path, features, bucket={"feature": "items", "count": 5})
    found = report_of(bucketed, tmp_path).bucketing
    assert (found.exact, found.edges) == (True, list(bucketed.manifest.buckets.edges))
    assert (found.padding, found.unbucketed_padding) == pytest.approx((padding(bucketed), padding(plain)), abs=0.015)
    assert found.histogram.shares["train"][:20] == pytest.approx(np.bincount(lengths)[1:21] / 6000)
    assert report_of(plain, tmp_path).findings[-1].endswith("padding in `items`. Try `bucket` in the spec.")


def test_packs_and_trained_tokens(tmp_path):
    records = [{"messages": talks.said(f"Question {n}?", "Reply " * (1 + n % 5) + str(n)), "n": n} for n in range(60)]
    features = {
        "input_ids": {"type": "chat", "tokenizer": talks.write_tokenizer(tmp_path / "tokenizer")},
        "n": {"type": "copy", "column": "n"},
    }
    data = talks.built(tmp_path, records, features, pack={"feature": "input_ids", "length": 200})
    report, packs = report_of(data, tmp_path), stored(data)["input_ids"].to_pylist()
    tokens = sum(map(len, packs))
    assert dict(report.packs.splits["train"]) == {
        "packs": len(packs),
        "documents": 60,
        "tokens": tokens,
        "fill": pytest.approx(tokens / len(packs) / 200),
    }
    assert named(report.distributions, "length").histogram.spreads["train"].mean == pytest.approx(tokens / 60)
    for example in report.examples:
        reply = records[int(example.cells[0].items[0][0])]["messages"][1]["content"]
        assert [own.text for own in example.texts[0].document.pieces if own.trained] == [f"{reply}<|end|>\n"]


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(own, marks=[pytest.mark.slow] * (release != RELEASES[0]))
        for release in RELEASES
        for own in sorted(release.glob("*/dataset"))
        if "stratified" not in own.parent.name
    ],
    ids=lambda path: path.parent.name,
)
def test_every_frozen_dataset_has_a_report(folder, tmp_path):
    report, then = etl.write_report(folder, tmp_path / "r.html"), json.loads((folder / "../expected.json").read_text())
    assert {split: own.rows_read for split, own in report.splits.items()} == then["rows"]
    assert {own.feature for own in report.distributions} == set(then["features"])
    assert {reason: len(own) > 0 for reason, own in report.rejected.items()} == dict.fromkeys(then["rejected"], True)
    assert (report.lacks, len(report.examples) > 3) == ((), True)


def test_odd_columns_and_an_empty_split(tmp_path):
    columns = {
        "same": [2.5] * 4,
        "absent": pa.array([None] * 4, pa.float64()),
        "huge": [-1.7e308, 1.7e308, float("inf"), float("nan")],
        "whole": [1, None, 2**62, 3],
        "flag": [True, None, False, True],
        "at": pa.array([0, 10**18, None, 5], pa.timestamp("ns", "UTC")),
        "day": pa.array([0, 19_000, 19_001, None], pa.date32()),
        "took": pa.array([1, 2, 3, None], pa.duration("ms")),
        "blob": [b"\xff", b"", None, b"a"],
        "nested": [{"a": 1}, None, {"a": 2}, {"a": 3}],
        "none": pa.array([[], None, [], []], pa.list_(pa.float32())),
        "wide": pa.array([[0.5] * 20] * 4, pa.list_(pa.float32(), 20)),
    }
    features = {name: {"type": "copy", "column": name} for name in columns} | {
        "numbers": {"type": "number", "columns": ["same", "absent"], "scale": "quantile_normal"},
        "share": {"type": "category", "column": "flag", "encoding": "frequency"},
        "cycle": {"type": "date", "column": "at"},
        "year": {"type": "date", "column": "day", "parts": ["year"], "encoding": "number"},
    }
    data = build(tmp_path, features, columns, split={"fractions": {"train": 0.999999, "test": 0.000001}})
    report = report_of(data, tmp_path)
    assert {own.feature for own in report.distributions} == set(features) - {"absent", "blob", "nested"}
    assert shares(next(own for own in report.distributions if own.feature == "flag"), "train") == {
        "True": 0.5,
        "False": 0.25,
        "missing": 0.25,
    }
    assert "2001-09-09" in Path(report.file).read_text()
    assert report.findings[:3] == (
        "The split `test` has no rows.",
        "Most values are missing in `absent` (100%).",
        "Every training row that was read has one value in `same` (2.5), `absent` (0).",
    )
    json.dumps(report.model_dump(mode="json"), allow_nan=False)


@given(st.lists(st.floats(-1e150, 1e150) | st.integers(0, 10**6), min_size=1, max_size=30), st.booleans())
@with_values([0.0, 0.0, 1.0, 1e60], False)
def test_any_numbers_get_a_histogram_that_can_be_drawn(values, even):
    found = histogram({"train": Numbers.of(np.array(values, float), np.ones(len(values)), len(values))}, even=even)
    assert (sorted(set(found.edges)), len(found.edges) <= 62) == (found.edges, True)
    assert sum(found.shares["train"]) == pytest.approx(1)
    assert all(0 <= bar.x <= bar.x + bar.width <= 340 for bar in chart(found, "", 340, 130).bars)


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_a_harmed_shard_is_named(tmp_path, harm):
    copy = shutil.copytree(RELEASES[0] / "csv" / "dataset", tmp_path / "copy")
    shard = Path(etl.Dataset(copy).shards()[0])
    shard.unlink() if harm == "missing" else shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(etl.DatasetError, match=f"{shard.name}: .*{harm}"):
        etl.write_report(copy, tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_missing_values_belong_to_their_source_column_and_close_bins_stay_apart(tmp_path):
    rows = {
        "length": [1.0, None, None, None] * 10,
        "tags": [["a"], ["a", "b"]] * 20,
        "from": pa.array([0, None, None, None] * 10, pa.timestamp("s")),
        "until": pa.array([0, 86_400] * 20, pa.timestamp("s")),
        "x": [1.00005, 1.00015, 1.00025, 1.00035] * 10,
        "far": pa.array([[2**55]] * 40, pa.list_(pa.timestamp("ms"))),
    }
    features = {
        "size": {"type": "number", "column": "length"},
        "tags": {"type": "category", "column": "tags"},
        "when": {"type": "date", "columns": ["from", "until"], "parts": ["month", "weekday"]},
        "x": {"type": "bins", "column": "x", "edges": [1.0001, 1.0002, 1.0003]},
        "far": {"type": "copy", "column": "far"},
    }
    report = report_of(build(tmp_path, features, rows), tmp_path)
    missing = {(own.feature, own.name.split(",")[0]): own.missing for own in report.distributions if own.missing}
    assert missing == dict.fromkeys([("size", "length"), ("when", "from: month"), ("when", "from: weekday")], 0.75)
    assert "Most values are missing in `length` (75%), `from` (75%)." in report.findings
    bins = {head.value: head.shares["train"] for head in named(report.distributions, "x").heads}
    assert bins == dict.fromkeys(["below 1.0001", "1.0001 to 1.0002", "1.0002 to 1.0003", "from 1.0003"], 0.25)
