"""Frames as sources, against what each library says that they hold."""

import os
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import etl
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.sources.copied import pieces
from etl.sources.copied.content import Digest
from tests.audio.sounds import corpus
from tests.sources.copied_kinds import FRAMES
from tests.tables import shard_bytes, stored

ROWS = pa.table({"id": np.arange(200), "word": [None if n % 9 == 0 else f"w{n % 7}" for n in range(200)]})


def spec_for(folder, source, names=("id", "word"), **keys):
    features = {name: {"type": "copy", "column": name} for name in names}
    return {"source": source, "output": str(folder / "out"), "features": features, **keys}


def rows_of(result, split="train"):
    return stored(etl.Dataset(result.uri), split, by="id").to_pylist()


@pytest.mark.slow
def test_an_equal_frame_of_any_library_makes_no_new_version(tmp_path):
    assert rows_of(etl.build(spec_for(tmp_path, ROWS))) == ROWS.to_pylist()
    import dask.dataframe as dd

    plain = ROWS.to_pandas()
    others = [plain, plain.astype({"word": "category"}), plain.astype({"word": object}), dd.from_pandas(plain, 7)]
    others += [pl.from_arrow(ROWS), pl.from_arrow(ROWS).lazy(), ROWS.to_reader(17), pyarrow.dataset.dataset(ROWS)]
    for frame in others:
        assert not etl.build(spec_for(tmp_path, frame)).built, type(frame)
    assert etl.plan(spec_for(tmp_path, plain)).up_to_date
    plain.loc[150, "word"] = "other"
    assert not etl.plan(spec_for(tmp_path, plain)).up_to_date
    assert rows_of(etl.build(spec_for(tmp_path, plain)))[150]["word"] == "other"
    assert not (tmp_path / "out" / "_staging").exists()


def test_the_batches_of_a_frame_change_no_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "GROUP_BYTES", 300)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 900)
    first, second = (etl.build(spec_for(tmp_path / str(n), ROWS.to_reader(n))) for n in (7, 200))
    assert rows_of(first) == ROWS.to_pylist()
    assert shard_bytes(etl.Dataset(first.uri)) == shard_bytes(etl.Dataset(second.uri))


NESTED = pa.schema({"a": pa.list_(pa.struct({"s": pa.string(), "b": pa.bool_()})), "m": pa.map_(pa.int8(), pa.int8())})
ITEMS = st.none() | st.fixed_dictionaries({"s": st.sampled_from([None, "", "a"]), "b": st.sampled_from([None, False])})
PAIRS = st.lists(st.tuples(st.integers(0, 1), st.none() | st.integers(0, 1)), max_size=2)
RECORDS = st.lists(
    st.fixed_dictionaries({"a": st.none() | st.lists(ITEMS, max_size=2), "m": st.none() | PAIRS}), max_size=4
)


@settings(max_examples=30)
@given(RECORDS, RECORDS, st.integers(1, 3))
def test_digests_are_equal_exactly_if_the_rows_are(first, second, step):
    def digest_of(records, step):
        list((digest := Digest()).passed(pa.Table.from_pylist(records, NESTED).to_batches(step)))
        return digest

    assert digest_of(first, step) == digest_of(first, 9)
    for other in (second, first[::-1]):
        assert (digest_of(first, step) == digest_of(other, 9)) == (first == other)


def test_pandas_own_kinds_of_column(tmp_path):
    count = 3000
    frame = pd.DataFrame(
        {
            "late": pd.Series([None] * (count - 1) + [date(2024, 2, 29)], dtype=object),
            "mixed": [*range(count - 2), np.nan, "unknown"],
            "real": pd.Series([*range(count - 1), 0.5], dtype=object),
            "whole": pd.array([2**53 + 1] * (count - 1) + [None], "Int64"),
            "path": [Path("a/b")] * count,
            "vector": list(np.ones((count, 2), np.float32)),
            "sparse": pd.arrays.SparseArray(np.zeros(count)),
            7: np.nan,
        }
    ).rename_axis("id")[::-1]
    rows = rows_of(etl.build(spec_for(tmp_path, frame, ["id", *map(str, frame.columns)])))
    assert list(rows[1].values()) == [1, None, "1", 1.0, 2**53 + 1, "a/b", [1, 1], 0, None]
    assert list(rows[-1].values())[:5] == [count - 1, date(2024, 2, 29), "unknown", 0.5, None]
    assert rows[-2]["mixed"] is None


def test_transform_sees_a_pandas_frame_as_the_build_did(tmp_path):
    months = pd.PeriodIndex(["2024-02", None, "2024-03"], freq="M")
    columns = {"band": pd.cut([1, 7, 99], [0, 5, 10]), "month": months, 7: [0.5, 1.5, 2.5], "age": [30, 40, 50]}
    frame = pd.DataFrame(columns).rename_axis("id").set_index("age", append=True)
    spec = spec_for(tmp_path, frame, ["id", "band"])
    spec["features"] |= {
        "numbers": {"type": "number", "columns": ["age", "7"], "scale": "none"},
        "bands": {"type": "category", "column": "band"},
        "month": {"type": "date", "column": "month", "parts": ["month"]},
    }
    rows = rows_of(result := etl.build(spec))
    assert [(row["band"], row["numbers"]) for row in rows] == [
        ("(0, 5]", [30, 0.5]),
        ("(5, 10]", [40, 1.5]),
        (None, [50, 2.5]),
    ]
    data = etl.Dataset(result.uri)
    assert rows[0]["month"] == data.transform({"month": date(2024, 2, 15)})["month"][0].tolist() != rows[2]["month"]
    for given_rows in (frame, frame.reset_index().rename(columns=str).to_dict("records")):
        batch = data.transform(given_rows)
        for name in ("id", "numbers", "bands", "month"):
            assert batch[name].tolist() == [row[name] for row in rows], name


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"id": [1, [2]]}), "column `id` mixes lists and numbers"),
        (pd.DataFrame({"id": [date(2024, 1, 1), datetime(2024, 1, 1, 12)]}), "column `id` mixes dates and times"),
        (pd.DataFrame({"id": [object()]}), "column `id` cannot be read"),
        (pd.DataFrame({"id": [2**70]}), "column `id` cannot be read"),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), "two columns are named `id`"),
        (pd.DataFrame(), "no columns"),
        (pd.Series([1], name="id"), "a Series is no table"),
        (pl.DataFrame({"id": [object()]}), "column `id` holds Python objects"),
        ({"format": "frame"}, r"Pass it, as in `etl.build\(spec, source=frame\)`"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, frame, message):
    with pytest.raises(etl.InputError, match=message):
        etl.build(spec_for(tmp_path, frame, ["id"]))
    assert not (tmp_path / "out").exists()


def test_a_reader_that_a_plan_has_used_is_not_built_in_part(tmp_path):
    spec = spec_for(tmp_path, ROWS.to_reader(10))
    assert etl.plan(spec).segments[0].records == 200
    with pytest.raises(etl.InputError, match="can be read only once"):
        etl.build(spec)


def test_a_polars_array_with_a_null_and_its_own_types(tmp_path):
    columns = {
        "id": [0, 1],
        "pair": pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
        "kind": pl.Series(["b", None], dtype=pl.Enum(["a", "b"])),
        "kinds": pl.Series([["x"], []], dtype=pl.List(pl.Categorical)),
    }
    frame = pl.DataFrame(columns)
    assert rows_of(etl.build(spec_for(tmp_path, frame, frame.columns))) == frame.to_dicts()


@pytest.mark.slow
def test_a_frame_s_relative_paths_start_at_the_working_folder(tmp_path, monkeypatch):
    corpus(tmp_path / "kind=clips", [0.1, 0.2])
    monkeypatch.chdir(tmp_path / "kind=clips")
    frame = pa.table({"clip": [str(path) for path in Path().rglob("*.wav")]})
    features = {"audio": {"type": "audio", "column": "clip"}, "all": {"type": "copy", "columns": ["*"]}}
    data = etl.Dataset(etl.build(spec_for(tmp_path, frame) | {"features": features}).uri)
    assert data.manifest.accounts.kept == 2
    assert data.features["all"].outputs == [("clip",)]


@pytest.mark.slow
def test_a_dataset_s_selection_splits_and_class_labels(tmp_path):
    import datasets

    whole = datasets.Dataset.from_dict({"id": range(600), "label": [-1 if n == 4 else n % 3 for n in range(600)]})
    whole = whole.cast_column("label", datasets.ClassLabel(names=["poor", "fair", "good"]))
    splits = whole.filter(lambda row: row["id"] % 2 == 0).shuffle(0).train_test_split(0.2, seed=0)
    spec = spec_for(tmp_path, splits.with_format("numpy"), ["id"], filter="label is not null")
    spec["features"]["label"] = {"type": "label", "column": "label"}
    result = etl.build(spec)
    for name, split in splits.items():
        assert rows_of(result, name) == [row for row in split.sort("id") if row["label"] >= 0]
    assert etl.Dataset(result.uri).manifest.snapshots["source"]["class_names"] == {"label": ["poor", "fair", "good"]}
    streamed = {"path": {name: split.to_iterable_dataset() for name, split in splits.items()}}
    assert not etl.build(spec | {"source": streamed}).built
    with pytest.raises(etl.InputError, match="has a transform"):
        etl.build(spec | {"source": whole.with_transform(lambda rows: rows)})


@pytest.mark.parametrize("persisted", [False, True])
def test_a_dask_frame_is_computed_and_written_by_the_workers(tmp_path, client, monkeypatch, persisted):
    import dask.dataframe as dd

    plain = ROWS.to_pandas()
    frame = dd.from_pandas(plain, 4)
    frame = (frame if persisted else frame.shuffle("word")).map_partitions(
        lambda part: part.assign(process=os.getpid())
    )
    # Neither writing nor a shuffle through this machine's disk can happen here.
    monkeypatch.setattr(pieces, "_write", None)
    monkeypatch.setattr("dask.dataframe.dask_expr._shuffle.DiskShuffle._layer", None)
    spec = spec_for(tmp_path, client.persist(frame) if persisted else frame, ["id", "word", "process"])
    rows = rows_of(etl.build(spec, client=client))
    with client.as_current():
        assert DaskExecutor().dask_scheduler() is client
    assert os.getpid() not in {row.pop("process") for row in rows}
    assert rows == ROWS.to_pylist()


@pytest.mark.parametrize("library", ["pandas", "dask"])
@pytest.mark.slow
def test_init_samples_a_whole_frame_and_its_spec_builds_with_it(tmp_path, monkeypatch, library):
    monkeypatch.setattr(pieces, "SAMPLE_ROWS", 100)
    frame = FRAMES[library](ROWS.append_column("late", pa.array([None] * 150 + [n / 7 for n in range(50)])))
    found = etl.init(frame, tmp_path / "spec.yaml", target="word")
    assert 40 < found.sampled_rows <= 100
    assert any("late" in columns for columns in found.columns.values())
    assert etl.Dataset(etl.build(found.spec, source=frame).uri).manifest.accounts.read == 200
