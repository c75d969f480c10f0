"""Blocks from the page cache, long rows that stay in their blocks, and slices of windows, against plain reading."""

import os
import threading

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import DatasetError
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch
from etl.reader.page_cache import PageCache
from etl.storage.arrays import to_arrow
from tests.reader.datasets import ids, make, numbered, sequences

ROWS = 2000


def slowly(uri):
    """A reader that requests few blocks ahead, so that most requests come after the first reads."""
    return Batches(uri, batch_size=50, fetch=Fetch(ahead_bytes=1))


@pytest.fixture
def cached(tmp_path):
    uri = make(tmp_path, numbered(ROWS), block_rows=25, shard_blocks=40)
    if PageCache().read(str(next(tmp_path.glob("shards/train/*"))), 0, 1) is None:
        pytest.skip("this system cannot read without waiting")
    return uri


@pytest.mark.parametrize("misses", [(), range(60, 63), range(999)], ids=["none", "some", "all"])
def test_cached_blocks_need_no_fetching_thread_and_the_others_get_one(cached, monkeypatch, misses):
    expected, preadv, threads = ids(Batches(cached, batch_size=50)), os.preadv, []

    def evicting(*arguments):
        threads.append(threading.current_thread().name)
        if len(threads) - 1 in misses:
            raise BlockingIOError
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", evicting)
    batches = slowly(cached)
    assert ids(batches) == expected
    assert batches.stats.requests == 80 + 2
    assert threads[60] == ("etl-fetch" if 0 in misses else "etl-collate")
    assert ("etl-fetch" in threads[61:]) == bool(misses)


@pytest.mark.parametrize("long_row_bytes", [0, 1 << 20], ids=["long rows", "short rows"])
def test_a_cached_block_is_verified(cached, tmp_path, monkeypatch, long_row_bytes):
    monkeypatch.setattr("etl.reader.fetch._LONG_ROW_BYTES", long_row_bytes)
    last = ids(Batches(cached, batch_size=50))[-1]
    shard = sorted(tmp_path.glob("shards/train/*"))[last // 1000]
    block = np.arange(last - last % 25, last - last % 25 + 25).tobytes()
    shard.write_bytes(shard.read_bytes().replace(block, block[::-1]))
    with pytest.raises(DatasetError, match="is damaged"):
        list(slowly(cached))


@pytest.mark.parametrize("long_row_bytes", [0, 1 << 20], ids=["long rows", "short rows"])
def test_cached_blocks_give_the_rows_and_the_counts_of_plain_reads(cached, monkeypatch, long_row_bytes):
    monkeypatch.setattr("etl.reader.fetch._LONG_ROW_BYTES", long_row_bytes)
    quick, plain = slowly(cached), slowly(cached)
    rows = ids(quick)
    monkeypatch.delattr(os, "RWF_NOWAIT")
    assert rows == ids(plain)
    assert (quick.stats.requests, quick.stats.fetched_bytes) == (plain.stats.requests, plain.stats.fetched_bytes)


def test_a_block_of_long_rows_is_freed_before_the_rest_of_its_window(tmp_path, monkeypatch, allocated_bytes):
    uri = make(tmp_path, sequences([50_000] * 4), block_rows=1)
    monkeypatch.setattr("etl.reader.batches.Prefetcher", lambda source: (item for item, _ in source))
    first, _, _, last = (allocated_bytes() for _ in Batches(uri, batch_size=1))
    assert first - last > 2 * 4 * 50_000


@pytest.mark.parametrize("missing", [[], [None], [[1, None]]], ids=["whole", "a null row", "a null item"])
def test_long_rows_give_the_batches_of_joined_blocks(tmp_path, monkeypatch, missing):
    lists = [list(range(row, row * 9)) for row in range(30)] + missing
    table = numbered(len(lists)).append_column("x", pa.array(lists, pa.list_(pa.int16())))
    uri = make(tmp_path, table, table, changes={"x": {"dtype": "float32", "scale": 0.5, "pad": -1}})
    joined = list(Batches(uri, batch_size=7))
    monkeypatch.setattr("etl.reader.rows._LONG_ROW_ITEMS", 1)
    for apart, plain in zip(Batches(uri, batch_size=7), joined, strict=True):
        np.testing.assert_equal(dict(apart), dict(plain))


@pytest.mark.parametrize(
    "options", [{}, {"fixed_shape": True}, {"shuffle": False}, {"rank": 1, "world_size": 2}], ids=str
)
def test_slices_of_a_gathered_window_are_the_batches_that_are_gathered_one_by_one(tmp_path, monkeypatch, options):
    rows = np.arange(203)
    table = pa.table({"id": rows, "x": to_arrow(np.outer(rows, [1, 2])), "gaps": pa.array(rows, mask=rows % 9 == 0)})
    table = table.append_column("time", pa.array(rows, pa.timestamp("ms")))
    table = table.append_column("day", pa.array(rows.astype(np.int32), pa.date32()))
    table = table.append_column("flag", pa.array(rows % 3 == 0))
    changes = {"x": {"dtype": "float32", "scale": 0.5}}
    uri = make(tmp_path, table, block_rows=10, changes=changes)
    sliced = list(Batches(uri, batch_size=7, **options))
    assert any(batch["id"].base.size > 7 for batch in sliced)
    monkeypatch.setattr("etl.reader.windows._MOST_SLICES", 0)
    for first, second in zip(sliced, Batches(uri, batch_size=7, **options), strict=True):
        np.testing.assert_equal((dict(first), first.is_null("gaps")), (dict(second), second.is_null("gaps")))
        assert [entry.dtype for entry in first.values()] == [entry.dtype for entry in second.values()]


@pytest.mark.parametrize("columns", [["id"], ["id", "x"]], ids=["sliced", "gathered"])
def test_a_batch_is_the_callers_to_keep_and_to_change(tmp_path, monkeypatch, columns):
    monkeypatch.setattr("etl.reader.rows._LONG_ROW_ITEMS", 1)
    batches, kept = Batches(make(tmp_path, sequences([200] * 600), block_rows=50), batch_size=20, columns=columns), []
    for batch in batches:
        kept += [(entry, entry.copy()) for entry in batch.values() if batch.step % 2]
        for entry in () if batch.step % 2 else batch.values():
            entry[...] = -1
    assert sorted(ids(batches)) == [*range(600)]
    assert all((entry == copy).all() and copy.min() >= 0 for entry, copy in kept)
