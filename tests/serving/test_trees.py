"""Tree models: `missing: keep`, and the frame that `transform` gives."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.preprocessing import QuantileTransformer, StandardScaler

import etl
from tests.tables import ROW, build, stored

ROWS = 1500
RANDOM = np.random.default_rng(0)
GAPS = RANDOM.random(ROWS) < 0.3
RAW = pa.table(
    {
        "row": range(ROWS),
        "price": pa.array(RANDOM.lognormal(size=ROWS), mask=GAPS),
        "visits": RANDOM.poisson(3, ROWS),
        "city": (cities := RANDOM.choice(["Oslo", "Bergen", "Bodø"], ROWS)),
        # No model can learn this from prices that were filled in as it can from NaN.
        "bought": GAPS ^ (cities == "Oslo"),
    }
)
FEATURES = ROW | {
    "numbers": {"type": "number", "columns": ["price", "visits"], "missing": "keep"},
    "rank": {"type": "number", "column": "price", "missing": "keep", "scale": "quantile"},
    "city": {"type": "category", "column": "city"},
    "bought": {"type": "label", "column": "bought"},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return build(tmp_path_factory.mktemp("trees"), FEATURES, RAW, split={"fractions": {"train": 0.8, "test": 0.2}})


def test_missing_values_stay_nan_as_in_scikit_learn(data):
    table = stored(data)
    raw = RAW.take(table["row"]).to_pandas()
    expected = StandardScaler().fit_transform(raw[["price", "visits"]])
    assert np.isnan(expected).any()
    np.testing.assert_allclose(table["numbers"].to_pylist(), expected, atol=1e-6)
    ranks = QuantileTransformer(n_quantiles=min(1000, raw["price"].count())).fit_transform(raw[["price"]])
    np.testing.assert_allclose(table["rank"], ranks[:, 0], atol=2e-6)
    assert np.isnan(data.transform({"price": float("inf"), "visits": None})["numbers"]).all()


def test_xgboost_trains_on_frames_and_scores_raw_rows(data, tmp_path):
    xgboost = pytest.importorskip("xgboost")
    train, test = (pd.concat(data.frames(split), ignore_index=True) for split in ("train", "test"))
    model = xgboost.XGBClassifier(n_estimators=10, n_jobs=1).fit(train.drop(columns=["row", "bought"]), train["bought"])
    expected = model.predict_proba(test.drop(columns=["row", "bought"]))
    assert (expected.argmax(axis=1) == test["bought"]).all()

    data.save_fitted(tmp_path)
    fitted, raw = etl.Preprocessor(tmp_path), RAW.take(test["row"].to_numpy())
    pd.testing.assert_frame_equal(fitted.transform(raw, frame=True), test, check_exact=True)
    rows = raw.drop_columns(["row", "bought"]).to_pylist()
    np.testing.assert_array_equal(model.predict_proba(fitted.transform(rows, frame=True)), expected)
    for row, scores in zip(rows[:5], expected, strict=False):
        np.testing.assert_array_equal(model.predict_proba(fitted.transform(row, frame=True)), [scores])
