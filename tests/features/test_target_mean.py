"""`target_mean` against scikit-learn's `TargetEncoder`, on the folds that the stored rows show."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import TargetEncoder

import etl
from etl.errors import BudgetError, SpecError
from etl.pipeline.prepare import target_sums
from etl.report.findings import findings
from etl.report.summary import summarize
from tests.inline import build_inline
from tests.tables import ROW, build_cramped, shard_bytes, spec_for, stored, write

SPLIT = {"fractions": {"train": 0.8, "test": 0.2}, "by": "row"}
COLUMNS = ["city", "user"]
FEATURES = ROW | {
    "clicks": {"type": "target_mean", "columns": COLUMNS, "target": "clicked"},
    "spend": {"type": "target_mean", "columns": COLUMNS, "target": "spend", "smooth": 0},
    # No row shares its value, so each gets the mean of the other folds, which tells its own.
    "fold": {"type": "target_mean", "column": "row", "target": "spend"},
}


def day(number, rows=600):
    random = np.random.default_rng(number)
    users = random.zipf(1.3, rows) % 500
    return pa.table(
        {
            "row": np.arange(rows) + number * rows,
            "city": random.choice(np.array(["Oslo", "Bergen", "", None], object), rows),
            "user": users,
            "clicked": random.random(rows) < 0.2 + 0.5 * (users % 2),
            "spend": random.lognormal(users % 3),
        }
    )


def built(folder, *parts, features=FEATURES, **keys):
    for number, part in enumerate(parts):
        if not (path := folder / "raw" / f"day-{number}.parquet").exists():
            write(path, part)
    spec = spec_for(folder, features, split=SPLIT, **keys)
    build_inline(spec)
    return etl.Dataset(spec["output"])


def folds_of(data):
    means = np.float32(data.features["fold"].statistics["fold_means"]).tolist()
    return np.array([means.index(mean) for mean in stored(data, by="row")["fold"].to_pylist()])


def assert_equals_scikit_learn(data, raw):
    train, test = (stored(data, split, by="row") for split in ("train", "test"))
    raw = raw.to_pandas().set_index("row", drop=False)
    raw_train, raw_test = raw.loc[train["row"].to_numpy()], raw.loc[test["row"].to_numpy()]
    for name, target, smooth in (("clicks", "clicked", 20), ("spend", "spend", 0)):
        oracle = TargetEncoder(target_type="continuous", smooth=smooth, cv=PredefinedSplit(folds_of(data)))
        out_of_fold = oracle.fit_transform(raw_train[COLUMNS], raw_train[target].astype(float))
        np.testing.assert_allclose(train[name].to_pylist(), out_of_fold, rtol=1e-7)
        np.testing.assert_allclose(test[name].to_pylist(), oracle.transform(raw_test[COLUMNS]), rtol=1e-7)
        served = data.transform(raw_train[COLUMNS])[name]
        np.testing.assert_allclose(served, oracle.transform(raw_train[COLUMNS]), rtol=1e-7)
        assert data.transform(raw_test)[name].tolist() == test[name].to_pylist()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return built(tmp_path_factory.mktemp("means"), day(0), day(1))


def test_it_equals_scikit_learn(data):
    assert_equals_scikit_learn(data, pa.concat_tables([day(0), day(1)]))
    assert np.bincount(folds_of(data)).min() > 150


def test_a_saved_state_encodes_values_in_any_type(data, tmp_path):
    data.save_fitted(tmp_path)
    fitted = etl.Preprocessor(tmp_path)
    batches = [fitted.transform({"city": "Oslo", "user": user})["clicks"] for user in (1, 1.0, "1", 1.5)]
    assert batches[0].dtype == np.float32
    assert batches[0].tolist() == batches[1].tolist() == batches[2].tolist()
    assert batches[3][0, 1] == np.float32(fitted.features["clicks"].statistics["mean"]) != batches[0][0, 1]
    frame = fitted.transform(pd.DataFrame({"city": ["Oslo"], "user": [1]}), frame=True)
    assert list(frame) == ["clicks_city", "clicks_user", "spend_city", "spend_user", "fold"]


def test_folds_are_no_drift(data):
    assert [note for note in findings(summarize(data, 0)) if "differs from" in note] == []


def test_joined_columns_are_encoded_and_serving_needs_no_table_for_the_target(tmp_path):
    raw = day(0)
    write(cities := tmp_path / "cities.parquet", raw.select(["row", "city"]))
    write(targets := tmp_path / "targets.parquet", raw.select(["row", "clicked", "spend"]))
    tables = {"cities": {"path": str(cities)}, "targets": {"path": str(targets)}}
    joins = [{"table": name, "key": "row"} for name in tables]
    data = built(tmp_path, raw.select(["row", "user"]), tables=tables, join=joins)
    assert_equals_scikit_learn(data, raw)
    test = stored(data, "test")
    served = data.transform(raw.take(test["row"]).select(["row", "user"]), tables={"cities": raw})
    assert served["clicks"].tolist() == test["clicks"].to_pylist()


def test_no_target_reaches_its_own_fold_or_comes_from_a_test_row(data, tmp_path):
    raw, train = pa.concat_tables([day(0), day(1)]), stored(data, by="row")
    own = folds_of(data) == 0
    changed = np.isin(raw["row"], [*train["row"].to_numpy()[own], *stored(data, "test")["row"].to_numpy()])
    raw = raw.set_column(4, "spend", pa.array(np.where(changed, 1e18, raw["spend"])))
    before, after = (
        train["spend"].to_pylist(),
        stored(built(tmp_path, raw[:600], raw[600:]), by="row")["spend"].to_pylist(),
    )
    assert np.array(before)[own].tolist() == np.array(after)[own].tolist()
    assert before != after


def test_a_later_build_equals_a_fresh_one_as_rows_come_go_and_move(tmp_path):
    built(tmp_path, day(0))
    assert_equals_scikit_learn(built(tmp_path, day(0), day(1)), both := pa.concat_tables([day(0), day(1)]))
    before = stored(etl.Dataset(tmp_path / "out"), by="row")
    for number in (0, 1):
        (tmp_path / f"raw/day-{number}.parquet").unlink()
    write(tmp_path / "raw/a.parquet", both.take(np.arange(1199, 599, -1)))
    write(tmp_path / "raw/b.parquet", both[:600])
    assert stored(built(tmp_path), by="row") == before
    (tmp_path / "raw/a.parquet").unlink()
    assert_equals_scikit_learn(built(tmp_path), day(0))


@pytest.mark.parametrize(("options", "update"), [({"refit_after": 0.5}, "extend"), ({}, "freeze")])
def test_kept_means_rebuild_no_segment_and_leave_out_a_new_rows_fold(tmp_path, options, update):
    keys = {"features": {name: FEATURES[name] | (options if name != "row" else {}) for name in FEATURES}}
    days = [day(0), day(1)[:200], day(2)[:200]]
    first, second = (built(tmp_path, *days[:count], update=update, **keys) for count in (1, 2))
    assert set(first.shards()) < set(second.shards())
    train, folds = stored(second, by="row"), folds_of(second)
    raw = pa.concat_tables(days).to_pandas().set_index("row").loc[train["row"].to_numpy()]
    for fold in range(5):
        others = raw[(raw.index < 600) & (folds != fold)]
        oracle = TargetEncoder(target_type="continuous", smooth=0).fit(others[COLUMNS], others["spend"])
        expected = oracle.transform(raw[folds == fold][COLUMNS])
        np.testing.assert_allclose(np.array(train["spend"].to_pylist())[folds == fold], expected, rtol=1e-7)
    if update == "extend":
        assert_equals_scikit_learn(built(tmp_path, *days, **keys), pa.concat_tables(days))


def test_a_stream_ends_with_the_means_of_all_rows(tmp_path):
    for number in range(3):
        write(tmp_path / f"raw/day-{number}.parquet", day(number))
    build_inline(spec_for(tmp_path, FEATURES, split=SPLIT, segment_size="8KiB"), stream=True)
    assert_equals_scikit_learn(etl.Dataset(tmp_path / "out"), pa.concat_tables(map(day, range(3))))


def test_rare_values_and_rows_without_a_target(tmp_path):
    raw = {"x": ["a", "a", "a", "b", "c", "c"], "y": [1, 2, None, 6, 3, float("inf")]}
    write(tmp_path / "raw/a.parquet", raw)
    feature = {"type": "target_mean", "column": "x", "target": "y", "smooth": 1, "min_count": 2}
    build_inline(spec_for(tmp_path, {"x": feature}))
    data = etl.Dataset(tmp_path / "out")
    assert data.rows() == 6
    assert data.transform([{"x": x} for x in "abcd"])["x"].tolist() == [2, 3, 3, 3]


def test_sums_that_pass_through_many_files_give_the_same_bytes_in_any_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(target_sums, "_ENTRIES", 40)
    write(tmp_path / "raw/a.parquet", raw := day(0, 1200))
    small, large = (
        build_cramped(spec_for(tmp_path, FEATURES, output=str(size), split=SPLIT), size) for size in (1 << 19, 1 << 28)
    )
    assert shard_bytes(small) == shard_bytes(large)
    assert_equals_scikit_learn(small, raw)


def test_too_many_values_stop_the_build_until_min_count_is_raised(tmp_path):
    write(tmp_path / "raw/a.parquet", day(0, 10_000))
    with pytest.raises(BudgetError, match=r"means for 10,000 values.*Raise `min_count`"):
        build_cramped(spec_for(tmp_path, {"x": FEATURES["fold"]}), 1 << 20)
    assert build_cramped(spec_for(tmp_path, {"x": FEATURES["fold"] | {"min_count": 2}}), 1 << 20).rows() == 10_000


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"column": "user", "target": "city"}, "`city` holds string, not numbers or booleans"),
        ({"column": "user", "target": "clicks"}, "no column `clicks`. Did you mean `clicked`"),
        ({"columns": ["user", "clicked"], "target": "clicked"}, "would give it away"),
    ],
)
def test_bad_options(tmp_path, options, words):
    with pytest.raises(SpecError, match=words):
        built(tmp_path, day(0), features={"x": {"type": "target_mean", **options}})
