"""Scoring new rows, and the examples that go from raw files to a prediction."""

import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import etl
from tests.environments import ROOT
from tests.tables import build, snapshot

EXAMPLES = ROOT / "docs" / "examples"
FEATURES = {
    "dense": {"type": "number", "columns": ["count", "narrow"], "transform": "log1p", "indicator": True},
    "one": {"type": "number", "column": "count", "scale": "quantile_normal", "clip_quantiles": [0.1, 0.9]},
    "sparse": {"type": "category", "columns": ["word", "code"]},
    "flat": {"type": "category", "column": "word", "max_size": 1, "oov_buckets": 3},
    "label": {"type": "label", "column": "code"},
    "target": {"type": "target", "column": "narrow"},
    "id": {"type": "copy", "column": "id"},
}
TABLE = pa.table(
    {
        "id": range(6),
        "count": [1, None, 3, 40, 5, 0],
        "narrow": pa.array([0.1, 2.7, 3.3, 4, 5, 6], pa.float32()),
        "word": ["a", "a", None, "a much longer word", "", "é"],
        "code": [1, 2, 2, -1, 2**40, 1],
    }
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return build(tmp_path_factory.mktemp("served"), FEATURES, TABLE)


def described(batch):
    return {name: (values.dtype, values.shape, values.tobytes()) for name, values in batch.items()}


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.to_pylist,
        pa.Table.to_pandas,
        pl.DataFrame,
        lambda table: table.to_pandas().astype({"word": object}).assign(other=[1, "x", None, 2.5, (), {}]),
        lambda table: table.to_pandas().convert_dtypes().astype({"word": "category"}),
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
        lambda table: table.to_pandas().to_dict("records"),
        lambda table: pl.DataFrame(table).with_columns(pl.col("word").cast(pl.Categorical)),
    ],
)
def test_every_kind_of_table_gives_the_same_batch(data, convert):
    assert described(data.transform(convert(TABLE))) == described(data.transform(TABLE))


NUMBERS = st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.integers(-3, 50) | st.floats()
WORDS = st.none() | st.sampled_from(TABLE["word"].to_pylist()) | st.text(max_size=10) | st.integers(0, 2)


@example({"count": 3, "narrow": 0.1, "word": "a", "code": 2, "id": 1})
@given(
    st.fixed_dictionaries(
        {"word": WORDS},
        optional={
            "count": NUMBERS,
            "narrow": NUMBERS,
            "id": st.integers(),
            "code": st.sampled_from([1, 2, 2.0, 7, None, 2**40]),
        },
    )
)
def test_the_short_cut_for_one_row_gives_what_the_long_way_does(data, row):
    def outcome(**options):
        try:
            return described(data.transform(row, **options))
        except etl.InputError as error:
            return str(error)

    assert outcome() == outcome(features=list(FEATURES))


@pytest.mark.slow
def test_a_saved_state_serves_alone_and_starts_no_cluster(data, tmp_path):
    data.save_fitted(tmp_path / "fitted")
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 50_000
    script = (
        "import etl, sys; print(etl.Preprocessor(sys.argv[1]).transform({'word': 'é', 'code': 2})['sparse'].tolist(),"
        " {'dask', 'distributed', 'prefect'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", script, tmp_path / "fitted"], text=True)
    assert said.strip() == f"{data.transform(TABLE)['sparse'][[5, 1], [0, 1]].reshape(1, 2).tolist()} set()"
    copy = pickle.loads(pickle.dumps(etl.Preprocessor(tmp_path / "fitted")))
    assert described(copy.transform(TABLE)) == described(data.transform(TABLE))


def test_saving_replaces_only_a_fitted_state(data, tmp_path):
    other = build(tmp_path, {"c": {"type": "category", "column": "id"}}, TABLE)
    other.save_fitted(tmp_path / "twice")
    for folder in ("twice", "once"):
        data.save_fitted(tmp_path / folder)
    assert len(list((tmp_path / "twice").rglob("*"))) == len(list((tmp_path / "once").rglob("*")))
    before = snapshot(tmp_path)
    for folder in ("out", "raw"):
        with pytest.raises(etl.InputError, match="something other than a fitted state"):
            data.save_fitted(tmp_path / folder)
    with pytest.raises(etl.InputError, match="This is a dataset"):
        etl.Preprocessor(tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_a_row_of_a_csv_is_encoded_as_the_build_read_it(tmp_path):
    (tmp_path / "raw").write_text("job,age,member,day\nclerk,31,Yes,5 Jan 2024\n?,NA,No,6 Jan 2024\n")
    data = build(
        tmp_path,
        {"c": {"type": "category", "columns": ["job", "member", "day"]}, "n": {"type": "number", "column": "age"}},
    )
    batch = data.transform({"job": "?", "age": "NA", "member": "No", "day": "6 Jan 2024"})
    assert (batch["c"].tolist(), batch["n"].tolist()) == ([[1, 3, 4]], [0])


@pytest.mark.slow
def test_adult_needs_only_a_spec(tmp_path, real_data):
    shutil.copy(EXAMPLES / "adult" / "adult.yaml", tmp_path)
    for name in ("adult.data", "adult.test"):
        (tmp_path / name).symlink_to(real_data / "tables" / "adult" / name)
    data = etl.Dataset(etl.build(tmp_path / "adult.yaml").uri)
    train, test = (next(iter(data.batches(split, batch_size=40_000))) for split in ("train", "test"))
    assert (len(train["label"]), len(test["label"]), data.rejected) == (32_561, 16_281, {})
    assert data.manifest.segments[0].missing["occupation"] == 1843 + 966
    inputs = [np.hstack([batch["numbers"], batch["categories"]]) for batch in (train, test)]
    score = LogisticRegression(max_iter=500).fit(inputs[0], train["label"]).score(inputs[1], test["label"])
    print(f"accuracy {score:.4f}")
    assert score >= 0.85


@pytest.mark.slow
def test_the_clicks_example_trains_resumes_and_predicts(tmp_path):
    def run(script, *arguments):
        command = [sys.executable, EXAMPLES / "clicks" / script, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout + done.stderr

    run("generate.py", tmp_path / "raw", 100_000)
    etl.build(EXAMPLES / "clicks" / "clicks.yaml", source=tmp_path / "raw", output=tmp_path / "out")
    training = ["train.py", tmp_path / "out", tmp_path / "run", "--batch-size", 1000, "--every", 20]
    assert "Stopped after step 50" in run(*training, "--stop", 50)
    said = run(*training)
    loss, baseline = map(float, re.search(r"loss (\S+), baseline (\S+)", said).groups())
    assert "Resuming at step 40" in said
    assert loss < 0.85 * baseline
    shutil.rmtree(tmp_path / "out")
    answer = json.loads(run("predict.py", tmp_path / "run", '{"site": "site-1", "price": 9000, "visits": 0}'))
    assert answer["clicked"] is False
