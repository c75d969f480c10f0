"""The reader's memory as a dataset grows tenfold, and its time to a first batch with a billion rows.

Memory is the process's peak without file-backed pages. The billion-row manifest lists one real shard under many names.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import psutil

from etl.reader.batches import Batches
from etl.storage.store import Store
from tests.benchmarks.reader_clicks import BATCH, BLOCK_ROWS, click_shards, measured, scratch, write_clicks
from tests.benchmarks.results import verdict
from tests.reader.datasets import publish

SMALL_ROWS = 2_000_000


def peak_bytes(uri):
    """The peak before the reader is made, and while it feeds a trainer slow enough for the read-ahead to fill."""

    def held():
        memory = process.memory_info()
        return memory.rss - memory.shared

    process = psutil.Process()
    before = peak = held()
    for _ in Batches(uri, batch_size=BATCH):
        time.sleep(0.001)
        peak = max(peak, held())
    return before, peak


def first_batch_s(uri, progress):
    """From opening the dataset as rank 5 of 64, and resuming at this fraction of the epoch."""
    began = time.perf_counter()
    batches = Batches(uri, batch_size=BATCH, rank=5, world_size=64)
    state = batches.state_dict()
    batches.load_state_dict(state | {"consumed": [int(state["dataset"]["rows"] * float(progress))]})
    next(iter(batches))
    return time.perf_counter() - began


def write_billion(store):
    schema, (shard,) = click_shards(store, 64 * BLOCK_ROWS)
    copies = [shard.model_copy(update={"path": f"shards/train/{n}.arrow"}) for n in range(10**9 // shard.rows + 1)]
    for copy in copies:
        os.link(store.uri(shard.path), store.uri(copy.path))
    publish(store, schema, [copies])
    return store.root


def main(rounds=3):
    def median(*arguments, key=lambda result: result):
        return statistics.median(key(measured("-m", __spec__.name, *arguments)) for _ in range(rounds))

    with scratch() as folder:
        added = []
        for rows in (SMALL_ROWS, 10 * SMALL_ROWS):
            uri = write_clicks(Store(Path(folder) / str(rows)), rows)
            added.append(median("peak_bytes", uri, key=lambda result: result[1] - result[0]))
            print(f"{rows:,} rows: the reader adds {added[-1] / 2**20:.0f} MiB to its process")
        uri = write_billion(Store(Path(folder) / "billion"))
        fresh_s, resumed_s = (median("first_batch_s", uri, progress) for progress in (0, 0.99))
    flat = verdict(
        f"{added[1] / added[0]:.2f} times the memory for 10 times the rows, under 1.2", added[1] < 1.2 * added[0]
    )
    text = f"first batch of a billion rows in {fresh_s:.2f} s, or {resumed_s:.2f} s resuming at 99%, within 2 s"
    return verdict(text, max(fresh_s, resumed_s) < 2) and flat


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(not main())
    print(json.dumps({"peak_bytes": peak_bytes, "first_batch_s": first_batch_s}[sys.argv[1]](*sys.argv[2:])))
