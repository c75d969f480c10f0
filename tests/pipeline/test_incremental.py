"""Later builds: only what has changed is read, and what a model has learned stays valid."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import etl
from etl.report.inspect.verify import verify
from etl.report.terminal.changes import plan_text
from tests.inline import build_inline
from tests.tables import ROW, build, build_cramped, shard_bytes, snapshot, spec_for, stored, write

FEATURES = ROW | {
    "x": {"type": "number", "column": "y"},
    "c": {"type": "category", "column": "c", "min_count": 2},
    "y": {"type": "label", "column": "y"},
}
FIRST = {"row": range(5), "c": ["a", "a", "b", "b", "rare"], "y": [1, 1, 3, 3, 1]}
SECOND = {"row": range(100, 106), "c": ["rare", "new", "new", "new", "b", "once"], "y": [1, 0, 3, 3, 1, 1]}


def batch_of(data, **options):
    batch = next(iter(data.batches(batch_size=10_000, **options)))
    return {key: values[batch["row"].argsort()].tolist() for key, values in batch.items()}


@pytest.fixture
def first(tmp_path):
    data = build(tmp_path, FEATURES, FIRST)
    write(tmp_path / "raw" / "second", SECOND)
    return data


def test_a_new_file_is_a_new_segment_and_no_old_file_is_read(tmp_path, first):
    second = SECOND | {"c": ["other", "new", "new", "new", "b", "other"]}
    write(tmp_path / "raw" / "second", second)
    plan = etl.plan(spec_for(tmp_path, FEATURES))
    assert [(own.action, own.files, own.records) for own in plan.segments] == [("keep", 1, 5), ("add", 1, 6)]
    assert {name: own.action for name, own in plan.features.items()} == {"x": "keep", "c": "extend", "y": "extend"}
    result = etl.build(spec_for(tmp_path, FEATURES))
    assert (result.version, result.records_read, result.segments_kept, result.segments) == (2, 6, 1, 2)

    data = etl.Dataset(result.uri)
    assert data.manifest.segments[0] == first.manifest.segments[0]
    assert data.features["x"].statistics == first.features["x"].statistics
    assert (data.vocabulary("c")[3:], data.frequencies("c")[3:].tolist()) == (["a", "b", "new", "other"], [2, 3, 3, 2])
    assert data.vocabulary("y") == [1, 3, 0]
    assert batch_of(data)["c"] == [3, 3, 4, 4, 2, 6, 5, 5, 5, 4, 6]
    assert data.transform(pa.table(second))["c"].tolist() == batch_of(data)["c"][5:]
    assert verify(data).ok
    before = snapshot(tmp_path)
    assert not etl.build(spec_for(tmp_path, FEATURES)).built
    assert snapshot(tmp_path) == before


def test_last_nights_model_reads_tonights_rows(tmp_path):
    features = FEATURES | {
        "spread": {"type": "category", "columns": ["c", "y"], "oov_buckets": 50},
        "items": {"type": "category", "column": "c", "separator": "e"},
        "hot": {"type": "category", "column": "c", "encoding": "one_hot"},
    }
    first = build(tmp_path, features, FIRST)
    write(tmp_path / "raw" / "second", SECOND)
    build(tmp_path, features)
    write(tmp_path / "raw" / "third", {"row": [200], "c": ["once"], "y": [1]})
    build(tmp_path, features)
    # It needs nothing of version 1 itself.
    expected = first.transform(pa.table(SECOND), features=["c", "spread", "items", "hot"])
    cardinalities = {name: own.cardinalities for name, own in first.features.items()}
    etl.clean(first.uri, keep=1, grace=0)
    older = etl.Dataset(first.uri, vocabulary_version=1)
    older.save_fitted(tmp_path / "saved")
    for batch in (
        {key: values[5:11] for key, values in batch_of(older).items()},
        {key: values[5:11] for key, values in batch_of(etl.Dataset(first.uri), vocabulary_version=1).items()},
        *(
            {key: values.tolist() for key, values in own.transform(pa.table(SECOND)).items()}
            for own in (older, etl.Preprocessor(tmp_path / "saved"))
        ),
    ):
        assert {key: batch[key] for key in expected} == {key: values.tolist() for key, values in expected.items()}
        assert batch["y"] == [0, -100, 1, 1, 0, 0]
    assert {name: own.cardinalities for name, own in older.features.items()} == cardinalities
    assert older.transform({"c": "new"})["c"].tolist() == [2]
    assert [len(etl.Dataset(first.uri, vocabulary_version=n).vocabulary("c")) for n in (1, 2, 3)] == [5, 7, 8]

    build(tmp_path, features, update="refit")
    with pytest.raises(
        etl.InputError, match="fitted afresh in version 4, so they mean nothing to a model of version 3"
    ):
        etl.Dataset(first.uri).batches(batch_size=1, vocabulary_version=3)
    with pytest.raises(etl.InputError, match="fitted afresh in version 4"):
        etl.Dataset(first.uri).retired("c")


def test_freeze_changes_nothing_and_refit_equals_a_first_build(tmp_path, first):
    frozen = build(tmp_path, FEATURES, update="freeze")
    assert (frozen.manifest.fit, frozen.rejected) == (first.manifest.fit, {"unseen label": 1})
    with pytest.raises(etl.InputError, match="`update: freeze` would keep it"):
        build(tmp_path, FEATURES, update="freeze", split={"fractions": {"train": 0.9, "test": 0.1}})
    refitted, fresh = (build(tmp_path, FEATURES, update="refit", output=name) for name in ("out", "fresh"))
    assert (refitted.version, len(refitted.manifest.segments), shard_bytes(refitted)) == (3, 1, shard_bytes(fresh))
    assert not etl.build(spec_for(tmp_path, FEATURES, update="refit")).built


def test_changed_and_deleted_files_rebuild_only_their_segments(tmp_path, first):
    build(tmp_path, FEATURES)
    for name in ("third-a", "third-b"):
        write(tmp_path / "raw" / name, {"row": [200 + (name == "third-b")], "c": ["a"], "y": [1]})
    third = build(tmp_path, FEATURES)
    (tmp_path / "raw" / "part-0.parquet").unlink()
    write(tmp_path / "raw" / "third-b", {"row": [300, 301], "c": ["a", "b"], "y": [1, 1]})
    before = snapshot(tmp_path)
    said = plan_text(etl.plan(spec_for(tmp_path, FEATURES)))
    assert snapshot(tmp_path) == before
    for line in (
        "keep segment 2: 1 file",
        "drop segment 1: ",
        "part-0.parquet is gone",
        "rebuild segment 3: 2 files",
        "third-b has changed",
    ):
        assert line in said
    data = build(tmp_path, FEATURES)
    assert data.manifest.segments[0] == third.manifest.segments[1]
    assert batch_of(data)["row"] == [*range(100, 106), 200, 300, 301]
    assert (data.vocabulary("c"), data.frequencies("c")[3:].tolist()) == (third.vocabulary("c"), [2, 2, 3, 1])

    for name in ("third-a", "third-b"):
        (tmp_path / "raw" / name).unlink()
    result = etl.build(spec_for(tmp_path, FEATURES))
    assert (result.built, result.records_read, result.accounts.stored) == (True, 0, 6)
    assert verify(etl.Dataset(result.uri)).ok


@pytest.mark.parametrize(
    ("keys", "refitted"),
    [
        ({"max_rejected": 0, "segment_size": "1GiB", "checks": {"rows": [1, None]}, "update": "freeze"}, None),
        ({"shard_size": "1MiB"}, set()),
        ({"seed": 1}, set()),
        ({"filter": "row <> 2"}, set()),
        ({"map": {"c": {"a": "z"}}}, {"c"}),
        ({"features": FEATURES | {"x": FEATURES["x"] | {"scale": "minmax"}}}, {"x"}),
        ({"features": FEATURES | {"more": {"type": "category", "column": "y"}}}, {"more"}),
        ({"split": {"fractions": {"train": 0.99, "test": 0.01}}}, {"x", "c", "y"}),
    ],
)
def test_a_changed_spec_rebuilds_what_it_must(tmp_path, first, keys, refitted):
    before = build(tmp_path, FEATURES)
    spec = spec_for(tmp_path, FEATURES) | keys
    plan, result = etl.plan(spec), etl.build(spec)
    assert result.built != plan.up_to_date == (refitted is None)
    assert {name for name, own in plan.features.items() if own.action == "fit"} == (refitted or set())
    data = etl.Dataset(result.uri)
    # Shards of different fits never share a version.
    assert refitted is None or [own.fit for own in data.manifest.segments] == [data.manifest.fit]
    assert (data.features["x"].statistics == before.features["x"].statistics) == ("x" not in (refitted or ()))
    assert (data.vocabulary("c") == before.vocabulary("c")) == ("c" not in (refitted or ()))


def test_types_may_widen_and_a_pattern_takes_no_new_column(tmp_path):
    features = ROW | {"c": {"type": "category", "columns": ["c*"]}}
    first = build(tmp_path, features, {"row": pa.array([0, 1], pa.int32()), "c1": [7, 8], "c2": pa.nulls(2)})
    write(
        tmp_path / "raw" / "b", {"row": pa.array([2, 3], pa.int32()), "c1": [8.0, 0.5], "c2": ["x", None], "c3": [1, 1]}
    )
    result = etl.build(spec_for(tmp_path, features))
    assert (result.segments_kept, "leaves out the new column `c3`" in result.notes[0]) == (1, True)
    assert batch_of(etl.Dataset(first.uri))["c"] == [[3, 1], [4, 1], [4, 3], [5, 1]]
    # A copy is stored in its own type, which every shard must share.
    write(tmp_path / "raw" / "c", {"row": [2**40], "c1": [7]})
    data = build(tmp_path, features)
    assert (len(data.manifest.segments), batch_of(data)["c"]) == (1, [[3, 1], [4, 1], [4, 3], [5, 1], [3, 1]])
    write(tmp_path / "raw" / "d", {"row": [5], "c1": ["text"]})
    with pytest.raises(etl.InputError, match=r"holds string, but double in .*raw/b"):
        build(tmp_path, features)


def test_a_later_csv_is_read_in_the_types_of_the_first(tmp_path):
    (tmp_path / "raw").mkdir()
    features = ROW | {"c": {"type": "category", "columns": ["zip", "member"]}}
    for name, text in {
        "a.csv": "row,zip,member\n0,01067,yes\n1,10115,no\n",
        "b.csv": "ROW,Zip,member\n2,10115,no\n",
    }.items():
        (tmp_path / "raw" / name).write_text(text)
        data = build(tmp_path, features)
    assert (len(data.manifest.segments), batch_of(data)["c"]) == (2, [[3, 4], [4, 3], [4, 3]])


def test_rows_keep_their_splits_when_the_list_of_paths_grows_or_the_source_moves(tmp_path):
    keys = {"split": {"fractions": {"train": 0.5, "test": 0.5}}}
    days = [str(write(tmp_path / f"day{n}" / "a", {"row": range(100 * n, 100 * n + 100)}).parent) for n in range(2)]
    before = set(stored(build(tmp_path, ROW, source=days[:1], **keys), "test")["row"].to_pylist())
    for more in ({}, {"block_size": 999}):
        data = build(tmp_path, ROW, source=days, **keys, **more)
        assert {row for row in stored(data, "test")["row"].to_pylist() if row < 100} == before
    build(tmp_path, ROW, source="day0", output="other")
    shutil.move(tmp_path / "day0", tmp_path / "moved")
    assert not etl.build(spec_for(tmp_path, ROW, source="moved", output="other")).built


def test_batches_are_mixed_though_each_segment_holds_one_label(tmp_path):
    for label in range(4):
        write(tmp_path / "raw" / str(label), {"row": np.arange(20_000) + 20_000 * label, "y": [label] * 20_000})
        data = build(tmp_path, ROW | {"y": FEATURES["y"]}, block_size=4000)
    shares = np.array(
        [np.bincount(batch["y"], minlength=4) / len(batch["y"]) for batch in data.batches(batch_size=512)]
    )
    assert len(data.manifest.segments) == 4
    assert np.abs(shares - 0.25).max() < 0.15


def test_a_source_beyond_segment_size_is_fitted_as_one(tmp_path):
    parts = [
        {"row": np.arange(9000) + 9000 * n, "c": np.random.default_rng(n).zipf(1.1, 9000) % 50_000} for n in range(6)
    ]
    features = ROW | {"x": {"type": "number", "column": "row"}, "c": FEATURES["c"] | {"max_size": 500}}
    whole = build(tmp_path, features, *parts)
    cut = build_cramped(spec_for(tmp_path, features, output="cut", segment_size=300_000), 400_000)
    assert len(cut.manifest.segments) > 2
    assert stored(cut, by="row").equals(stored(whole, by="row"))
    assert cut.frequencies("c").tolist() == whole.frequencies("c").tolist()


NIGHTS = st.lists(
    st.dictionaries(st.sampled_from("abcd"), st.none() | st.lists(st.integers(0, 7), max_size=6), min_size=1),
    max_size=5,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(NIGHTS, st.sampled_from([None, 3]))
def test_any_nights_keep_each_row_once_and_each_id(tmp_path_factory, nights, max_size):
    folder, files, known, made = tmp_path_factory.mktemp("nights"), {}, [], 0
    spec = spec_for(folder, ROW | {"c": FEATURES["c"] | {"max_size": max_size}})
    for night in [{"base": [0]}, *nights]:
        for name, values in night.items():
            (folder / "raw" / name).unlink(missing_ok=True)
            files[name] = dict(enumerate(values or (), made))
            made += len(files[name])
            if values is not None:
                write(
                    folder / "raw" / name,
                    pa.table([list(files[name]), values], pa.schema({"row": pa.int64(), "c": pa.int64()}).names).cast(
                        pa.schema({"row": pa.int64(), "c": pa.int64()})
                    ),
                )
        data = etl.Dataset(build_inline(spec, allow_shrink=True).uri)
        rows = {row: value for own in files.values() for row, value in own.items()}
        counts, vocabulary, batch = Counter(rows.values()), data.vocabulary("c")[3:], batch_of(data)
        earned = sorted((v for v in counts if counts[v] >= 2 and v not in known), key=lambda v: (-counts[v], v))
        in_use = [value for value in known if counts[value]]
        assert all(vocabulary.index(value) == known.index(value) for value in in_use)
        assert {value for value in vocabulary if counts[value]} == set((in_use + earned)[:max_size])
        assert data.frequencies("c")[3:].tolist() == [counts[value] for value in vocabulary]
        assert batch["row"] == sorted(rows)
        assert all(
            n == [*vocabulary, rows[row]].index(rows[row]) + 3 or (n == 2 and rows[row] not in vocabulary)
            for row, n in zip(batch["row"], batch["c"], strict=True)
        )
        known = vocabulary
    assert not Path(folder, "out", "_staging").exists()


def test_a_nights_build_works_in_a_bucket(client, store_root, tmp_path):
    spec = spec_for(tmp_path, FEATURES, storage_options=store_root.options) | {"output": store_root.uri}
    for name, part in (("a", FIRST), ("b", SECOND)):
        write(tmp_path / "raw" / name, part)
        result = etl.build(spec, client=client)
    assert etl.clean(store_root.uri, keep=1, storage_options=store_root.options).files == 0
    assert etl.clean(store_root.uri, keep=1, grace=0, storage_options=store_root.options).versions_removed == (1,)
    data = etl.Dataset(store_root.uri, storage_options=store_root.options)
    assert (result.segments, data.vocabulary("c")[3:], verify(data).ok) == (2, ["a", "b", "new", "rare"], True)
    assert etl.compact(spec, client=client).segments == 1
    merged = etl.Dataset(store_root.uri, storage_options=store_root.options)
    assert (merged.rows("train"), verify(merged).ok) == (data.rows("train"), True)
    assert store_root.store.files("_staging") == []
