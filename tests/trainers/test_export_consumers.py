"""The snippets of docs/export.md, run by the libraries that they are for."""

import json
import pickle
import re

import numpy as np
import pyarrow.compute as pc
import pytest

import etl
from etl.storage.store import Store
from tests.environments import ROOT
from tests.exports import samples
from tests.exports.samples import batched_rows, by_n
from tests.servers import fresh_root
from tests.tables import build, stored
from tests.trainers.export_requirements import CONSUMERS

pytestmark = pytest.mark.trainer


def snippet(heading):
    page = (ROOT / "docs/export.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?```python\n(.*?)```", page, re.M | re.S)[1]


@pytest.fixture(scope="module")
def run(install_trainer, tmp_path_factory):
    consumers, home = install_trainer("consumers", CONSUMERS), tmp_path_factory.mktemp("consumers")

    def run(headings, result, variables=None, **given):
        """The value of `result` after these snippets."""
        lines = [f"{name} = {json.dumps(str(value))}" for name, value in given.items()]
        lines += [*map(snippet, headings), "import pickle", f"pickle.dump({result}, open('result.pickle', 'wb'))"]
        consumers.run("-c", "\n".join(lines), cwd=home, HF_HOME=str(home), HF_HUB_OFFLINE="1", **(variables or {}))
        return pickle.loads((home / "result.pickle").read_bytes())

    return run


def packed_chat(folder):
    """With the rows that its export must hold."""
    packed = samples.chat(folder / "packed", pack={"feature": "input_ids", "length": 1024})
    return packed, samples.chat(folder / "plain")


def table(folder):
    return (samples.table(folder),) * 2


def webdataset_rows(run, destination):
    rows = []
    for sample in run(["WebDataset"], "list(samples)", destination=destination):
        arrays = {name.removesuffix(".npy"): own.tolist() for name, own in sample.items() if name.endswith(".npy")}
        rows.append(sample["json"] | arrays | {name: own for name, own in sample.items() if name.endswith(".flac")})
    return by_n(rows)


@pytest.mark.parametrize("make", [table, packed_chat])
def test_exports_are_read_with_the_rows_of_the_loader(run, tmp_path, make):
    data, plain = make(tmp_path)
    for to in ("parquet", "webdataset"):
        etl.export(data, tmp_path / to, to, world_size=3)
    found = run(
        ["Parquet"], "{split: list(rows) for split, rows in exported.items()}", destination=tmp_path / "parquet"
    )
    assert {split: by_n(rows) for split, rows in found.items()} == {
        own: batched_rows(plain, own) for own in data.splits
    }
    assert webdataset_rows(run, tmp_path / "webdataset") == batched_rows(plain, "train")


def test_datasets_keeps_splits_of_any_name_apart(run, tmp_path):
    names = ["train", "train2", "test", "test_ood", "dev", "x-y", "x_y", "no"]
    split = {"column": "g", "values": {name: n for n, name in enumerate(names)}}
    rows = {"n": range(80), "g": [n % 8 for n in range(80)]}
    data = build(tmp_path, {"n": {"type": "copy", "column": "n"}}, rows, split=split)
    etl.export(data, tmp_path / "parquet", "parquet")
    result = "{split: sorted(rows['n']) for split, rows in exported.items()}"
    expected = {"x_y_" if name == "x-y" else name: list(range(n, 80, 8)) for n, name in enumerate(names)}
    assert run(["Parquet"], result, destination=tmp_path / "parquet") == expected


def test_exported_clips_are_read_with_their_samples(run, tmp_path):
    data = samples.bucketed_speech(tmp_path)
    for to in ("parquet", "webdataset"):
        etl.export(data, tmp_path / to, to)
    result = "(repr((train := exported['train']).features['audio']), train.data.to_pylist())"
    kind, rows = run(["Parquet"], result, destination=tmp_path / "parquet")
    assert kind.startswith("Audio(sampling_rate=16000")
    rows, tarred, expected = by_n(rows), webdataset_rows(run, tmp_path / "webdataset"), batched_rows(data, "train")
    assert rows.keys() == tarred.keys() == expected.keys()
    for n, row in expected.items():
        assert rows[n]["transcript"] == tarred[n]["transcript"] == row["transcript"]
        for file in (rows[n]["audio"]["bytes"], tarred[n]["audio.flac"]):
            assert np.array_equal(samples.samples_of(file), samples.clip(n))


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_the_recipes_read_the_stored_rows(run, tmp_path, place, request):
    data = samples.table(tmp_path)
    rows, uri, variables = stored(data), data.uri, {}
    if place == "s3":
        endpoint = request.getfixturevalue("s3_endpoint")
        root, variables = fresh_root("s3", endpoint), {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}
        for path in Store(uri).files():
            root.store.write(path, data.store.read(path))
        uri = root.uri
    first = pc.list_element(rows["dense"], 0)
    means = {label: pc.mean(first.filter(pc.equal(rows["label"], label))).as_py() for label in (0, 1)}
    for heading, result in (
        ("Hugging Face datasets", "list(rows), None"),
        ("Polars", "frame.collect().to_dicts(), means.rows()"),
        ("DuckDB", "duckdb.sql('from train').to_arrow_table().to_pylist(), means"),
    ):
        found, averaged = run(["Reading shards in place", heading], f"({result})", variables, uri=uri)
        assert by_n(found) == by_n(rows.to_pylist()), heading
        assert averaged is None or dict(averaged) == pytest.approx(means, abs=1e-6)
