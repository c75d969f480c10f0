"""Fetching through delays, failures and damage, and how much is fetched."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import StoreError
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch
from etl.storage.store import Store
from tests.reader.datasets import ids, job, lockstep, make, numbered, sequences
from tests.reader.proxy import Proxy
from tests.servers import fresh_root


@pytest.fixture(params=["s3", "gcs"])
def remote(request):
    """A proxy in front of 64 rows in 16 blocks, and a function that opens them through it."""
    endpoint = request.getfixturevalue(f"{request.param}_endpoint")
    root = fresh_root(request.param, endpoint)
    make(root.store, numbered(64), shard_blocks=16)
    with Proxy(endpoint) as proxy:
        options = root.through(proxy.endpoint).options
        if request.param == "s3":
            # Or botocore's own back-off would take most of these tests' time.
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        # Connect now, so that setting up a client does not count against a short time-out.
        Store(root.uri, options).files()
        yield proxy, lambda **fetch: Batches(root.uri, batch_size=8, storage_options=options, fetch=Fetch(**fetch))


def on_ranges(*fates):
    """A fault that meets the first range requests with these fates."""
    waiting = list(fates)
    return lambda path, span: waiting.pop(0) if span and waiting else None


@pytest.mark.parametrize("fate", [503, 507, "flip", "cut", pytest.param("stall", marks=pytest.mark.slow)])
def test_a_passing_fault_is_retried(remote, fate):
    proxy, reader = remote
    batches = reader(timeout_s=12 if fate == "stall" else 60, concurrency=1)
    proxy.fault = on_ranges(None, fate)
    assert sorted(ids(batches)) == [*range(64)]
    # The drivers deal with some of the others unseen.
    assert batches.stats.retries >= (fate in (507, "flip", "stall"))


def test_retries_back_off_and_end_in_a_time_out(remote):
    proxy, reader = remote
    batches = reader(timeout_s=3)
    proxy.fault = lambda path, span: 507
    with pytest.raises(StoreError, match=r"shards/train/.*\.arrow: timed out after 3 s"):
        list(batches)
    assert batches.stats.requests <= 7


def test_a_stalled_store_times_out(remote):
    proxy, reader = remote
    batches = reader(timeout_s=3)
    proxy.fault = lambda path, span: "stall"
    with pytest.raises(StoreError, match=r"shards/train/.*\.arrow: timed out"):
        list(batches)
    with pytest.raises(StoreError, match="timed out"):
        reader(timeout_s=0.2)
    assert batches.step == 0


def test_a_refusal_is_not_retried(remote):
    proxy, reader = remote
    batches = reader()
    proxy.fault = lambda path, span: 403
    with pytest.raises(StoreError, match=r"shards/train/.*\.arrow: Forbidden"):
        list(batches)
    assert batches.stats.retries == 0


def test_requests_overlap_and_are_counted(remote):
    proxy, reader = remote
    # More than botocore's default pool allows.
    together, footer = threading.Barrier(16), threading.Lock()

    def meet(path, span):
        if span and not footer.acquire(blocking=False):
            together.wait(30)

    batches, proxy.fault = reader(), meet
    assert len(ids(batches)) == 64
    assert not together.broken
    assert (batches.stats.requests, batches.stats.fetched_bytes) == (17, proxy.shard_bytes)


def test_a_hung_disk_times_out(tmp_path):
    batches = Batches(make(tmp_path, numbered(4)), batch_size=4, fetch=Fetch(timeout_s=0.1))
    (shard,) = tmp_path.glob("shards/train/*")
    shard.unlink()
    os.mkfifo(shard)
    with pytest.raises(StoreError, match=f"{shard.name}: timed out"):
        list(batches)
    os.close(os.open(shard, os.O_WRONLY))


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_each_of_four_ranks_fetches_little_more_than_its_share(tmp_path, batch_size):
    # Three buckets of just over 20 blocks a lane, with cuts that fall inside blocks.
    uri = make(tmp_path, sequences([100, 200, 300] * 1301), edges=[100, 200], block_rows=16, shard_blocks=30)
    share = sum(path.stat().st_size for path in Path(uri).glob("shards/train/*")) / 4
    readers = job(uri, 4, batch_size=batch_size)
    assert sum(len(ids(reader)) for reader in readers) == 3903
    assert max(reader.stats.fetched_bytes for reader in readers) <= 1.15 * share


def test_ranks_that_divide_the_lanes_fetch_their_share_after_a_resume(tmp_path):
    uri = make(tmp_path, sequences([200] * 1301), block_rows=16, shard_blocks=30)
    share = sum(path.stat().st_size for path in Path(uri).glob("shards/train/*")) / 2
    readers = job(uri, 2, job(uri, 4, batch_size=7)[0].state_dict(), batch_size=9)
    assert sum(len(ids(step)) for step in lockstep(readers)) == 1301
    assert max(reader.stats.fetched_bytes for reader in readers) <= 1.15 * share


def test_reading_ahead_stops_at_its_limit_and_passed_blocks_are_freed(tmp_path, allocated_bytes):
    megabyte = 1 << 20
    rows = pa.FixedSizeListArray.from_arrays(np.zeros(64 * megabyte, np.uint8), 1 << 16)
    uri = make(tmp_path, pa.table({"x": rows}), block_rows=4, shard_blocks=64)
    before = allocated_bytes()
    batches = Batches(uri, batch_size=16, fetch=Fetch(ahead_bytes=4 * megabyte))
    for batch in batches:
        if batch.step == 0:
            time.sleep(0.3)
        # Besides the limit: 8 MiB of finished batches, and the windows and batches of 1 MiB in use.
        assert batches.stats.fetched_bytes < (batch.step + 4 + 8 + 4) * megabyte
        assert allocated_bytes() - before < (4 + 8 + 6) * megabyte
