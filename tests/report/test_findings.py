"""The report on joins, on columns that all but determine the label, and on what a build changed."""

import re
from pathlib import Path

import numpy as np
import pytest

import etl
from tests.tables import build, spec_for, write

ROWS = 6000


def report_of(data, folder):
    report = etl.write_report(data.uri, folder / "report.html")
    return report, re.sub(r"(\s|<[^>]*>)+", " ", Path(report.file).read_text())


def features_of(columns, label):
    texts = [name for name, values in columns.items() if np.asarray(values).dtype.kind in "UO" and name != "y"]
    numbers = [name for name in columns if name not in (*texts, "y")]
    return {
        "numbers": {"type": "number", "columns": numbers},
        "categories": {"type": "category", "columns": texts},
        "y": {"type": label, "column": "y"},
    }


def test_match_rates_and_the_accounts_of_each_table(tmp_path):
    write(tmp_path / "users.parquet", {"user": [0, 1, 2, 3], "age": [30, 40, 50, -1]})
    write(tmp_path / "events.parquet", {"user": [0, 0, 1, 5], "at": [0, None, 500, 0]})
    rows = {"user": [n % 10 for n in range(100)], "at": list(range(1, 101))}
    write(tmp_path / "raw" / "0.parquet", rows)
    events = {"path": str(tmp_path / "events.parquet"), "time": "at"}
    spec = {
        "source": {"path": str(tmp_path / "raw"), "time": "at"},
        "output": str(tmp_path / "out"),
        "max_rejected": 1,
        "tables": {"users": {"path": str(tmp_path / "users.parquet"), "filter": "age > 0"}, "events": events},
        "join": [{"table": "users", "key": "user"}],
        "aggregate": [{"table": "events", "key": "user", "columns": {"seen": "count(*)"}}],
        "features": {"numbers": {"type": "number", "columns": ["age", "seen"]}},
    }
    report, text = report_of(etl.Dataset(etl.build(spec).uri), tmp_path)
    assert "users join 100 70 30 30% events.seen aggregate 100 80 20 20%" in text
    assert re.search(r"users \S*/users.parquet joined 1 filtered: not age &gt; 0 4 1 3", text)
    assert re.search(r"events \S*/events.parquet joined 1 rejected: missing time 4 1 3", text)
    assert report.findings[0].startswith("25% of the records of `events` were rejected")
    assert report.findings[1] == "Most records have no match in `users` (70%)."


@pytest.mark.parametrize("share", [pytest.param(0.5, marks=pytest.mark.slow), 0.04])
def test_planted_leaks_of_classes_are_named_and_nothing_else(tmp_path, share):
    chance = np.random.default_rng(0)
    score = chance.normal(size=ROWS)
    y = score > np.quantile(score, 1 - share)
    slips = chance.random(ROWS) < share / 100
    leaks = {
        "score": score,
        "refund": np.where(y, chance.lognormal(size=ROWS), np.nan),
        "status": np.where(y ^ slips, chance.choice(["lost", "closed"], ROWS), "open"),
    }
    honest = {
        "strong": score + chance.normal(0, 0.3, ROWS),
        "agrees": np.where(y ^ (chance.random(ROWS) < share / 5), "yes", "no"),
        "needed": np.where(y | (chance.random(ROWS) < share), "transfer", "other"),
        "number": chance.permutation(ROWS),
        "token": [f"t{n}" for n in range(ROWS)],
        "pair": [f"p{n // 2}" for n in np.argsort(np.argsort(y))],
        "constant": np.ones(ROWS),
    }
    columns = leaks | honest | {"y": y}
    features = features_of(columns, "label") | {"kept": {"type": "copy", "column": "y"}}
    data = build(tmp_path, features, columns, downsample={"where": "not y", "keep": 0.9})
    report, text = report_of(data, tmp_path)
    assert {leak.column for leak in report.leaks} == set(leaks)
    assert report.findings[0].startswith("The label `y` is all but determined by `")
    assert "The label y is all but determined by" in text


def test_planted_leaks_of_a_number_are_named_and_nothing_else(tmp_path):
    chance = np.random.default_rng(0)
    logs = chance.normal(size=ROWS)
    y = np.exp(2 * logs)
    leaks = {
        "with_tax": y * chance.normal(1.2, 0.02, ROWS),
        "inverse": 1 / y,
        "band": [f"b{n}" for n in np.argsort(np.argsort(y)) * 40 // ROWS],
    }
    honest = {
        # It explains 96% of the variance.
        "strong": logs + chance.normal(0, 0.2, ROWS),
        "outlier": np.where(y > np.quantile(y, 0.999), y, 0),
        "number": chance.permutation(ROWS),
        "token": [f"t{n}" for n in range(ROWS)],
    }
    columns = leaks | honest | {"y": y}
    report, _ = report_of(build(tmp_path, features_of(columns, "target"), columns), tmp_path)
    assert {leak.column for leak in report.leaks} == set(leaks)


@pytest.mark.parametrize(("by", "named"), [({"by": "user"}, []), ({}, ["user"])])
def test_a_label_of_the_user_leaks_through_the_id_only_if_users_cross_splits(tmp_path, by, named):
    chance, users = np.random.default_rng(0), np.arange(ROWS) % 200
    columns = {
        "user": [f"u{n}" for n in users],
        "income": chance.random(200)[users],
        "y": chance.integers(3, size=200)[users],
    }
    split = {"fractions": {"train": 0.8, "test": 0.2}, **by}
    report, _ = report_of(build(tmp_path, features_of(columns, "label"), columns, split=split), tmp_path)
    assert [leak.column for leak in report.leaks] == named


def test_what_a_build_changed_outlasts_the_version_before(tmp_path):
    def day(cities, count):
        return {"city": cities * count, "price": [float(n % 7) for n in range(len(cities) * count)]}

    features = {
        "city": {"type": "category", "column": "city", "max_size": 3},
        "price": {"type": "number", "column": "price"},
    }
    data = build(tmp_path, features, day(["Oslo", "Lima"], 50), day(["Kyiv"], 30))
    assert "Changes" not in report_of(data, tmp_path)[1]

    (tmp_path / "raw" / "part-1.parquet").unlink()
    write(tmp_path / "raw" / "part-2.parquet", day(["Rome"], 40))
    etl.build(spec := spec_for(tmp_path, features))
    etl.clean(data.uri, keep=1, grace=0)
    report, text = report_of(data, tmp_path)
    assert "Records kept in version 1 130 Added 40 Removed 30 Kept now 140 Segments rebuilt or dropped" in text
    assert "Vocabulary Ids added Retired city 1 1 No feature was fitted afresh." in text
    assert (
        "Ids that were retired: 1. A model of version 1 reads this one with `vocabulary_version=1`." in report.findings
    )

    etl.build(spec | {"update": "refit"})
    report, text = report_of(data, tmp_path)
    assert re.search(r"Added 0 Removed 0 .* price was fitted afresh, since [^.]*refit", text)
    [note] = [note for note in report.findings if note.startswith("Fitted afresh")]
    assert note.endswith("`city`, `price`. A model of version 2 needs `version=2`.")
