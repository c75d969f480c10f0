"""What holds for any build: the same bytes, every row once, a true shuffle, even shards."""

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import etl
from tests.tables import ROW, build, build_cramped, shard_bytes, spec_for, stored, write

FEATURES = ROW | {
    "dense": {"type": "number", "columns": ["x*"], "missing": "median", "scale": "robust", "transform": "log1p"},
    "mean": {"type": "number", "column": "x0"},
    "sparse": {"type": "category", "columns": ["word", "code"], "min_count": 2},
    "label": {"type": "label", "column": "label"},
    "note": {"type": "copy", "column": "note"},
    "flag": {"type": "copy", "column": "flag"},
    "items": {"type": "copy", "column": "items"},
    "nested": {"type": "copy", "column": "nested"},
}
KEYS = {
    "max_rejected": "20%",
    "split": {"fractions": {"train": 0.8, "test": 0.2}},
    "shard_size": "200KiB",
    "block_size": "7KiB",
}


def mixed_table(rows, seed=0):
    rng = np.random.default_rng(seed)

    def holes(values):
        return pa.array(values, mask=rng.random(rows) < 0.1)

    lengths = rng.geometric(0.2, rows)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.table(
        {
            "row": np.arange(rows),
            "x0": holes(rng.lognormal(size=rows)),
            "x1": holes(rng.integers(0, 1000, rows)),
            "word": holes([f"a rather long word {n}" for n in rng.zipf(1.2, rows)]),
            "code": holes(rng.integers(0, rows // 2, rows)),
            # The rare labels are each in one row, so some are in the test split alone.
            "label": holes(np.where(rng.random(rows) < 0.002, np.arange(rows), rng.integers(0, 3, rows))),
            "note": holes(["n" * n for n in lengths]),
            "flag": holes(rng.random(rows) < 0.5),
            "items": pa.ListArray.from_arrays(offsets, rng.integers(0, 99, offsets[-1]).astype("int16")),
            "nested": [None if n % 5 == 0 else {"a": [True, None][: n % 3], "b": str(n)} for n in lengths],
        }
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    table = mixed_table(60_000)
    write(folder / "raw" / "a.parquet", table.slice(0, 41_000), row_group_size=4500)
    write(folder / "raw" / "b.parquet", table.slice(41_000))
    return folder, table


@pytest.fixture(scope="module")
def reference(mixed):
    return build(mixed[0], FEATURES, **KEYS)


@pytest.mark.slow
def test_same_bytes_on_one_worker_with_the_least_memory(mixed, reference):
    spec = spec_for(mixed[0], FEATURES, output="alone", **KEYS)
    etl.build(spec, workers=1, memory="512MiB")
    assert len(shard_bytes(reference)) > 10
    assert shard_bytes(etl.Dataset(spec["output"])) == shard_bytes(reference)


# In the smaller memory, counts are cut by range, and runs are merged before the shards are written.
@pytest.mark.parametrize("task_bytes", [1_000_000, pytest.param(250_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bucket", [{}, {"bucket": {"feature": "items", "count": 5}}], ids=["plain", "bucketed"])
def test_same_bytes_when_every_step_has_to_spill(mixed, tmp_path, bucket, task_bytes):
    # A short vocabulary, since a task this small could not hold the whole one.
    features = FEATURES | {"sparse": FEATURES["sparse"] | {"max_size": 300}}
    roomy = build(tmp_path, features, source=mixed[0] / "raw", **KEYS, **bucket)
    spec = spec_for(tmp_path, features, source=mixed[0] / "raw", output="cramped", **KEYS, **bucket)
    cramped = build_cramped(spec, task_bytes)
    assert len(cramped.manifest.segments[0].summaries["counts/sparse/code"]) > 1
    assert shard_bytes(cramped) == shard_bytes(roomy)
    assert cramped.manifest.accounts == roomy.manifest.accounts


def test_every_record_is_stored_once_or_rejected(mixed, reference):
    table = mixed[1]
    rows = {split: stored(reference, split)["row"].to_pylist() for split in reference.splits}
    labels = table["label"].to_pylist()
    known = {labels[row] for row in rows["train"]}
    unseen = [row for row, label in enumerate(labels) if label is not None and label not in known]
    assert unseen
    assert reference.rejected == {"missing label": labels.count(None), "unseen label": len(unseen)}
    assert sorted(rows["train"] + rows["test"]) == [row for row, label in enumerate(labels) if label in known]
    accounts = reference.manifest.accounts
    assert (accounts.read, accounts.kept) == (table.num_rows, len(rows["train"]) + len(rows["test"]))


@pytest.mark.parametrize("split", ["train", "test"])
def test_transform_equals_the_stored_rows_bit_for_bit(mixed, reference, split):
    for batch in list(reference.batches(split, batch_size=997, shuffle=False))[:3]:
        raw = mixed[1].take(batch["row"])
        for given in (raw, raw.to_pylist()):
            again = reference.transform(given)
            assert list(again) == list(batch)
            for key, values in batch.items():
                if isinstance(values, list):
                    assert again[key] == values
                else:
                    assert (again[key].dtype, again[key].shape) == (values.dtype, values.shape)
                    assert again[key].tobytes() == values.tobytes()
    for at, row in enumerate(raw.slice(0, 50).to_pylist()):
        alone = reference.transform(row)
        assert all(alone[key].tobytes() == batch[key][at].tobytes() for key in ("dense", "mean", "sparse", "label"))


def test_copies_come_back_unchanged(mixed, reference):
    rows = stored(reference)
    names = ["row", "note", "flag", "items", "nested"]
    assert rows.select(names).to_pylist() == mixed[1].take(rows["row"]).select(names).to_pylist()


def test_a_source_sorted_by_label_is_mixed_in_every_block(tmp_path):
    rows, rate = 400_000, 0.25
    table = pa.table({"row": np.arange(rows), "y": np.arange(rows) >= rows * (1 - rate)})
    parts = [table.slice(start, 50_000) for start in range(0, rows, 50_000)]
    features = ROW | {"y": {"type": "label", "column": "y"}}
    data = build(tmp_path, features, *parts, shard_size="1MiB", block_size="32KiB")
    blocks = stored(data).to_batches()
    assert len(blocks) > 150
    scores = [(b["y"].to_numpy().mean() - rate) / np.sqrt(rate * (1 - rate) / b.num_rows) for b in blocks]
    assert np.abs(scores).max() < 5
    # Too even a mix would be no shuffle either.
    assert 0.8 < np.std(scores) < 1.2
    order = stored(data)["row"].to_numpy()
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01


@pytest.mark.slow
def test_5000_tiny_files_and_one_large_file_give_shards_of_the_same_size(tmp_path):
    table = pa.table({"row": np.arange(50_000)})
    write(tmp_path / "one" / "all.parquet", table)
    for number in range(5000):
        write(tmp_path / "many" / f"{number}.parquet", table.slice(10 * number, 10))
    sizes = {}
    for source in ("one", "many"):
        data = build(tmp_path, ROW, source=source, output=f"{source}-out", shard_size="60KB")
        sizes[source] = [(shard.rows, shard.size_bytes) for shard in data.manifest.segments[0].shards]
        assert stored(data, by="row").equals(table)
    assert sizes["one"] == sizes["many"]
    assert {rows for rows, _ in sizes["one"]} == {7142, 7143}


def test_the_order_is_pinned_and_follows_the_seed_but_not_the_folder(tmp_path):
    def order(folder, seed):
        return stored(build(tmp_path / folder, ROW, {"row": range(8)}, seed=seed))["row"].to_pylist()

    def plain_key(seed, row):
        word = (xxhash.xxh3_64_intdigest(b"part-0.parquet", seed) + (row + 1) * 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    assert order("here", 0) == order("there", 0) == sorted(range(8), key=lambda row: plain_key(0, row))
    assert order("other", 7) == sorted(range(8), key=lambda row: plain_key(7, row)) != order("here", 0)
