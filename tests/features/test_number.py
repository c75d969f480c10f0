from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import preprocessing

import etl
from etl.features.numbers import moments
from etl.features.numbers.quantiles import Sketch
from tests.tables import ROW, build, stored

SCALERS = {
    "standard": preprocessing.StandardScaler(),
    "minmax": preprocessing.MinMaxScaler(),
    "robust": preprocessing.RobustScaler(),
    "quantile": preprocessing.QuantileTransformer(subsample=None),
    "none": preprocessing.FunctionTransformer(),
}
FINITE = st.floats(-1e12, 1e12)


def encode(folder, *parts, **options):
    """The encoded column in source order, and the dataset."""
    starts = np.cumsum([0, *map(len, parts)])
    tables = [{"row": range(start, start + len(part)), "x": part} for start, part in zip(starts, parts, strict=False)]
    data = build(folder, ROW | {"x": {"type": "number", "column": "x", **options}}, *tables)
    return stored(data, by="row")["x"].to_pylist(), data


def test_every_scale_and_fill_equals_scikit_learn(tmp_path):
    rng = np.random.default_rng(0)
    rows = 9000
    values = np.c_[rng.lognormal(size=rows), rng.poisson(2, rows), 1.7e9 + rng.normal(size=rows)]
    values[rng.random(values.shape) < 0.1] = np.nan
    table = pa.table({"row": range(rows), **{f"x{j}": values[:, j] for j in range(3)}})
    features = {
        f"{scale}-{fill}": {"type": "number", "columns": ["x*"], "scale": scale, "missing": fill}
        for scale in SCALERS
        for fill in ("mean", "median")
    }
    parts = table.slice(0, 5000), table.slice(5000)
    data = build(tmp_path, ROW | features, *parts, split={"fractions": {"train": 0.7, "test": 0.3}})
    batches = {split: next(iter(data.batches(split, batch_size=rows))) for split in data.splits}
    training = values[batches["train"]["row"]]
    for name, options in features.items():
        fill = {"mean": np.nanmean, "median": np.nanmedian}[options["missing"]](training, axis=0)
        scaler = SCALERS[options["scale"]].fit(training)
        for batch in batches.values():
            raw = values[batch["row"]]
            assert batch[name].dtype == np.float32
            expected = scaler.transform(np.where(np.isnan(raw), fill, raw))
            np.testing.assert_allclose(batch[name], expected, rtol=1e-6, atol=1e-5, err_msg=name)


def test_the_median_is_that_of_all_files_together(tmp_path):
    encoded, _ = encode(tmp_path, [-1, 0, 0], [0, 1, 1, None], missing="median", scale="none")
    assert encoded == [-1, 0, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust", "quantile"])
def test_a_constant_column_gives_zeros(tmp_path, scale):
    assert encode(tmp_path, [0.1] * 7, [0.1, None, 0.1], scale=scale)[0] == [0] * 10


def test_infinity_is_missing(tmp_path):
    encoded, data = encode(tmp_path, [1, 3, float("inf")])
    statistics = data.features["x"].statistics
    assert (encoded, statistics["mean"], statistics["count"]) == ([-1, 1, 0], [2], [2])


def test_the_order_is_fill_clip_transform_then_statistics(tmp_path):
    raw = [None, float("nan"), 4, 1000, float("inf"), -9]
    encoded, _ = encode(tmp_path, raw, missing=16, clip=[None, 100], transform="sqrt", scale="none")
    assert encoded == [4, 4, 2, 10, 10, 6]


def test_drop_filters_in_a_build_and_fills_in_transform(tmp_path):
    encoded, data = encode(tmp_path, [1, None, 3], missing="drop")
    assert (encoded, data.filtered, data.rejected) == ([-1, 1], {"missing x": 1}, {})
    assert data.transform([{"x": None}, {"x": 2.5}, {"x": "4"}])["x"].tolist() == [0, 0.5, 2]
    with pytest.raises(etl.InputError, match=r"Row 1: column `x` held int64, and 'many' is not that"):
        data.transform([{"x": 1}, {"x": "many"}])


def test_every_numeric_type_is_read(tmp_path):
    columns = {
        "flag": [True, None],
        "money": [Decimal("1.25"), None],
        "half": pa.array(np.array([0.5, np.nan], np.float16)),
        "single": pa.array([0.1, None], pa.float32()),
        "huge": pa.array([2**63, None], pa.uint64()),
        "nothing": pa.nulls(2),
    }
    features = ROW | {"x": {"type": "number", "columns": list(columns), "scale": "none", "missing": -1}}
    data = build(tmp_path, features, columns | {"row": [0, 1]})
    expected = [[1, 1.25, 0.5, np.float32(0.1), 2.0**63, -1], [-1] * 6]
    assert stored(data, by="row")["x"].to_pylist() == expected
    assert data.transform(pa.table(columns).to_pylist())["x"].tolist() == expected


def test_a_range_too_wide_for_a_variance_is_refused(tmp_path):
    with pytest.raises(etl.InputError, match=r"Column `x` of feature `x` ranges from -1e\+300 to 1e\+300"):
        encode(tmp_path, [1e300, -1e300])


@given(st.lists(st.lists(FINITE | st.just(np.nan), max_size=20), min_size=1, max_size=5))
def test_merged_moments_are_those_of_all_values(chunks):
    summary = moments.measure(np.zeros((0, 1)))
    for chunk in chunks:
        summary = moments.merge(summary, moments.measure(np.array(chunk).reshape(-1, 1)))
    values = np.array([value for chunk in chunks for value in chunk if value == value])
    assert summary["count"] == len(values)
    if len(values):
        assert (summary["min"], summary["max"]) == (values.min(), values.max())
        slack = 1e-12 * np.abs(values).max() + 1e-100
        np.testing.assert_allclose(summary["mean"], values.mean(), atol=slack)
        np.testing.assert_allclose(np.sqrt(summary["squares"] / len(values)), values.std(), atol=slack)


@given(st.lists(st.lists(FINITE, min_size=1, max_size=40), min_size=2, max_size=4), st.integers(2, 60))
def test_a_sketch_ignores_merge_order_and_keeps_its_error_bound(chunks, capacity):
    values = np.concatenate(chunks)
    whole = Sketch.of(values, capacity)
    for order in (chunks, chunks[::-1]):
        merged = Sketch.of(np.array(order[0]), capacity)
        for chunk in order[1:]:
            merged = merged.merge(Sketch.of(np.array(chunk), capacity), capacity)
        assert all(np.array_equal(value, vars(whole)[key]) for key, value in vars(merged).items())
    levels = np.linspace(0, 1, 11)
    found, error = whole.quantiles(levels)
    assert len(whole.count) <= capacity
    assert error == 0 or len(np.unique(values)) > capacity
    assert np.abs(found - np.quantile(values, levels)).max() <= error + 1e-12 * np.abs(values).max()
