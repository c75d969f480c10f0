"""A shard is a plain Arrow file whose footer lists its blocks."""

import json

import pyarrow as pa
import pytest
import xxhash

from etl.errors import DatasetError
from etl.storage.shard import read_blocks, write_shard
from etl.storage.store import Store
from tests.reader.datasets import sequences, write_shards

TABLE = sequences([3, 0, 7, 1, 2, 2, 5, 4, 6, 1]).append_column("name", pa.array(list("abcdefghi#")))


def test_pyarrow_reads_the_file_and_each_listed_range(store_root):
    (shard,) = write_shards(store_root.store, TABLE)
    data = store_root.store.read(shard.path)
    assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (shard.size_bytes, shard.checksum)
    file = pa.ipc.open_file(data)
    assert file.read_all().equals(TABLE)
    index = file.metadata[b"etl.blocks"]
    assert data[shard.index.offset :][: shard.index.size_bytes] == index
    assert len(json.loads(index)) == shard.blocks == 3
    for number, (offset, size, digest) in enumerate(json.loads(index)):
        assert xxhash.xxh3_64_hexdigest(data[offset : offset + size]) == digest
        assert pa.ipc.read_record_batch(data[offset : offset + size], TABLE.schema).equals(file.get_batch(number))
    assert shard.lengths["x"].model_dump() == {"min": 0, "max": 7, "total": 31}


def test_the_same_rows_give_the_same_shard(tmp_path):
    assert write_shards(Store(tmp_path / "a"), TABLE) == write_shards(Store(tmp_path / "b"), TABLE)


@pytest.mark.parametrize(("rows", "given_rows"), [(12, 4), (10, 3), (8, 4)])
def test_blocks_that_do_not_add_up_leave_no_file(tmp_path, rows, given_rows):
    store, place = Store(tmp_path), {"split": "train", "bucket": 0, "number": 0}
    with pytest.raises(RuntimeError, match="rows"):
        write_shard(store, TABLE.to_batches(given_rows), schema=TABLE.schema, rows=rows, block_rows=4, **place)
    assert store.files() == []


@pytest.mark.parametrize("request_bytes", [1, 1 << 20])
def test_read_blocks_gives_the_blocks_asked_for_and_finds_damage(tmp_path, monkeypatch, request_bytes):
    monkeypatch.setattr("etl.storage.shard._REQUEST_BYTES", request_bytes)
    store = Store(tmp_path)
    (shard,) = write_shards(store, TABLE)
    blocks = TABLE.combine_chunks().to_batches(shard.block_rows)
    assert list(read_blocks(store, shard, TABLE.schema)) == blocks
    for numbers in ([], [1, 2], [0, 2], [2, 0]):
        assert list(read_blocks(store, shard, TABLE.schema, numbers)) == [blocks[number] for number in numbers]
    store.write(shard.path, b"?" + store.read(shard.path)[1:])
    with pytest.raises(DatasetError, match="the file is damaged"):
        list(read_blocks(store, shard, TABLE.schema))
    store.remove(shard.path)
    with pytest.raises(DatasetError, match="the file is missing"):
        list(read_blocks(store, shard, TABLE.schema, [0]))
