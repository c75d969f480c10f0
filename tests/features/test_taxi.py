"""Real files whose types drift from month to month, against pandas and scikit-learn."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

from tests.tables import ROW, build, shard_bytes, write

NUMBERS = ["trip_distance", "fare_amount", "passenger_count"]
CATEGORIES = ["PULocationID", "DOLocationID", "payment_type", "store_and_fwd_flag"]
FEATURES = {
    "continuous": {"type": "number", "columns": NUMBERS},
    "categorical": {"type": "category", "columns": CATEGORIES},
    "target": {"type": "copy", "column": "tip_amount"},
}
SPLIT = {"fractions": {"train": 0.9, "validation": 0.1}}


def whole(data, split):
    return next(iter(data.batches(split, batch_size=data.rows(split), shuffle=False)))


@pytest.fixture(scope="module")
def taxi(real_data, tmp_path_factory):
    """The dataset of the files as they are, the raw rows, and for each split which raw row each stored one is."""
    folder, first, frames = tmp_path_factory.mktemp("taxi"), 0, []
    for path in sorted((real_data / "tables" / "taxi").glob("green_*.parquet")):
        table = pq.read_table(path)
        # A column of floats changes neither order nor splits, so a numbered twin shows where each row went.
        write(folder / "raw" / path.name, table.append_column("row", [np.arange(first, first + len(table), 1.0)]))
        first += len(table)
        frames.append(table.to_pandas())
    twin = build(folder, ROW, split=SPLIT, output="twin")
    data = build(folder, FEATURES, source=real_data / "tables" / "taxi" / "green_*.parquet", split=SPLIT)
    return (
        data,
        pd.concat(frames, ignore_index=True),
        {split: whole(twin, split)["row"].astype(int) for split in twin.splits},
        folder,
    )


def test_numbers_equal_scikit_learn(taxi):
    data, raw, rows, _ = taxi
    assert raw["passenger_count"].isna().any()
    reference = make_pipeline(StandardScaler(), SimpleImputer()).fit(raw.loc[rows["train"], NUMBERS])
    statistics = data.features["continuous"].statistics
    np.testing.assert_allclose(statistics["mean"], reference[0].mean_, rtol=1e-12)
    np.testing.assert_allclose(statistics["std"], reference[0].scale_, rtol=1e-12)
    for split, own in rows.items():
        batch = whole(data, split)
        # One float32 rounding.
        np.testing.assert_allclose(
            batch["continuous"], reference.transform(raw.loc[own, NUMBERS]), rtol=1e-7, atol=1e-12
        )
        np.testing.assert_array_equal(batch["target"], raw.loc[own, "tip_amount"])


@pytest.mark.parametrize("column", CATEGORIES)
def test_categories_equal_scikit_learn(taxi, column):
    data, raw, rows, _ = taxi
    counts = raw.loc[rows["train"], column].value_counts()
    ranked = sorted(counts.index, key=lambda value: (-counts[value], value))
    assert data.vocabulary("categorical", column) == [None] * 3 + ranked
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    encoder.fit(raw.loc[rows["train"], [column]].dropna())
    ids = np.array([3 + ranked.index(value) for value in encoder.categories_[0]] + [2])
    for split, own in rows.items():
        values = raw.loc[own, [column]]
        expected = np.where(values[column].isna(), 1, ids[encoder.transform(values)[:, 0].astype(int)])
        np.testing.assert_array_equal(whole(data, split)["categorical"][:, CATEGORIES.index(column)], expected)


def test_nothing_from_validation_rows_reaches_the_fit(taxi):
    folder, split = taxi[-1], SPLIT | {"by": "row"}
    data = build(folder, FEATURES | ROW, output="clean-out", split=split)
    for path in (folder / "raw").iterdir():
        frame = pq.read_table(path).to_pandas()
        held_out = frame["row"].isin(whole(data, "validation")["row"])
        frame.loc[held_out, [*NUMBERS, *CATEGORIES[:3]]] = 9999
        frame.loc[held_out, "store_and_fwd_flag"] = "poison"
        (folder / "poisoned").mkdir(exist_ok=True)
        frame.to_parquet(folder / "poisoned" / path.name)
    poisoned = build(folder, FEATURES | ROW, source="poisoned", output="poisoned-out", split=split)
    assert poisoned.features["continuous"].statistics == data.features["continuous"].statistics
    assert (whole(poisoned, "validation")["categorical"] == 2).all()
    train = [{key: shard for key, shard in shard_bytes(one).items() if key[0] == "train"} for one in (poisoned, data)]
    assert train[0] == train[1]


def test_transform_equals_the_stored_rows(taxi):
    data, raw, rows, _ = taxi
    again = data.transform(raw.loc[rows["validation"], [*NUMBERS, *CATEGORIES, "tip_amount"]].to_dict("records"))
    assert {key: values.tobytes() for key, values in again.items()} == {
        key: values.tobytes() for key, values in whole(data, "validation").items()
    }
