"""One contract for local disk, S3 and GCS, from building to reading."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import DatasetError, InputError
from etl.reader.batches import Batches
from etl.storage.manifest import read_manifest
from tests.reader.datasets import ids, job, lockstep, make, numbered


def test_a_dataset_is_built_from_the_store_and_read_back(store_root):
    lengths = np.random.default_rng(0).geometric(0.05, 600).tolist()
    lists = [[row + 1] * length for row, length in enumerate(lengths)]
    table = pa.table({"id": range(600), "x": lists, "colour": ["red", "red", "blue"] * 200})
    for part in range(2):
        sink = pa.BufferOutputStream()
        pq.write_table(table.slice(300 * part, 300), sink, row_group_size=100)
        store_root.store.write(f"raw/part[{part}].parquet", sink.getvalue())
    uri, options = store_root.child("built").uri, store_root.options
    spec = {
        "source": {"path": store_root.child("raw").uri, "storage_options": options},
        "output": uri,
        "storage_options": options,
        "features": {
            "id": {"type": "copy", "column": "id"},
            "x": {"type": "copy", "column": "x"},
            "colour": {"type": "category", "column": "colour"},
        },
        "bucket": {"feature": "x", "count": 4},
    }
    etl.build(spec)

    readers = job(uri, 2, max_tokens=400, storage_options=options)
    head = list(islice(lockstep(readers), 5))
    tail = list(lockstep(job(uri, 3, readers[0].state_dict(), max_tokens=500, storage_options=options)))
    assert sorted(row for step in head + tail for row in ids(step)) == [*range(600)]
    assert {step[0].bucket for step in head + tail} == {0, 1, 2, 3}
    for batch in (batch for step in head + tail for batch in step):
        assert batch["x"].size <= 500
        assert [row[row > 0].tolist() for row in batch["x"]] == [lists[row] for row in batch["id"]]
        assert batch["colour"].tolist() == [4 if row % 3 == 2 else 3 for row in batch["id"]]
    data = etl.Dataset(uri, storage_options=options)
    assert sorted(ids(data.batches("train", batch_size=64))) == [*range(600)]


def test_unshuffled_rows_come_in_stored_order(store_root):
    make(store_root.store, numbered(30), numbered(20, 30))
    assert ids(Batches(store_root.uri, batch_size=7, shuffle=False, storage_options=store_root.options)) == [*range(50)]


def test_a_new_version_leaves_a_reader_undisturbed(store_root):
    make(store_root.store, numbered(20))
    batches = Batches(store_root.uri, batch_size=7, storage_options=store_root.options)
    make(store_root.store, numbered(20), numbered(10, 20), version=2)
    assert len(ids(batches)) == 20
    assert len(ids(Batches(store_root.uri, batch_size=7, storage_options=store_root.options))) == 30


def test_an_empty_place_is_no_dataset(store_root):
    with pytest.raises(InputError, match="no dataset here"):
        Batches(store_root.uri, batch_size=1, storage_options=store_root.options)


@pytest.mark.parametrize(
    ("harm", "finding"),
    [("block", "block 1 is damaged"), ("footer", "footer is damaged"), ("cut", "cut off"), ("remove", "is missing")],
)
def test_a_harmed_shard_is_an_error_that_names_it(store_root, harm, finding):
    store = store_root.store
    make(store, numbered(64), shard_blocks=4)
    shard = read_manifest(store).segments[0].shards[2]
    data = bytearray(store.read(shard.path))
    offset, size, _ = json.loads(data[shard.index.offset :][: shard.index.size_bytes])[1]
    data[offset + size - 1 if harm == "block" else shard.index.offset + 2] ^= 1
    if harm == "remove":
        store.remove(shard.path)
    else:
        store.write(shard.path, data[:offset] if harm == "cut" else data)
    batches = Batches(store_root.uri, batch_size=8, shuffle=False, storage_options=store_root.options)
    running = iter(batches)
    assert ids(islice(running, 4)) == [*range(32)]
    with pytest.raises(DatasetError, match=f"{shard.path}: .*{finding}"):
        next(running)
    assert batches.step == 4
