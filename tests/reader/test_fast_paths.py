"""Blocks from the page cache and long rows that stay in their blocks, against the plain ways of reading."""

import os
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import DatasetError
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch
from etl.reader.page_cache import PageCache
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


def test_a_cached_block_is_verified(cached, tmp_path):
    last = ids(Batches(cached, batch_size=50))[-1]
    shard = sorted(tmp_path.glob("shards/train/*"))[last // 1000]
    block = np.arange(last - last % 25, last - last % 25 + 25).tobytes()
    shard.write_bytes(shard.read_bytes().replace(block, block[::-1]))
    with pytest.raises(DatasetError, match="is damaged"):
        list(slowly(cached))


@pytest.mark.parametrize("missing", [[], [None], [[1, None]]], ids=["whole", "a null row", "a null item"])
def test_long_rows_give_the_batches_of_joined_blocks(tmp_path, monkeypatch, missing):
    lists = [list(range(row, row * 9)) for row in range(30)] + missing
    table = numbered(len(lists)).append_column("x", pa.array(lists, pa.list_(pa.int16())))
    uri = make(tmp_path, table, table, changes={"x": {"dtype": "float32", "scale": 0.5, "pad": -1}})
    joined = list(Batches(uri, batch_size=7))
    monkeypatch.setattr("etl.reader.rows._LONG_ROW_ITEMS", 1)
    for apart, plain in zip(Batches(uri, batch_size=7), joined, strict=True):
        np.testing.assert_equal(dict(apart), dict(plain))


def test_a_batch_that_is_kept_never_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("etl.reader.rows._LONG_ROW_ITEMS", 1)
    batches = Batches(make(tmp_path, sequences([200] * 600), block_rows=50), batch_size=20)
    kept = [(batch["id"].copy(), batch["x"][:, 5:]) for batch in islice(batches, 0, None, 3)]
    list(batches)
    assert all((view == rows[:, None] + 1).all() for rows, view in kept)
