"""The share of its time that a trainer taking 50 MB/s waits, reading S3 through a proxy that adds 50 ms a request.

The trainer sleeps for each batch, as one does that waits for a GPU. The server (moto) and the proxy stand for other
machines, so they run at low priority. Shards have 16 blocks rather than 64, since moto copies a whole object to serve
any range of it.
"""

import statistics
import sys
import time

from tests.benchmarks.reader_clicks import BATCH, ROW_BYTES, write_clicks
from tests.benchmarks.results import verdict
from tests.servers import fresh_root, serving

ROWS = 3_000_000
DELAY_S = 0.05
BYTES_A_SECOND = 50e6


def one_epoch(root, seed):
    """Seconds to the first batch, and after it the share of time spent waiting and the bytes taken a second."""
    from etl.torch import Loader

    began = time.perf_counter()
    batches = iter(Loader(root.uri, batch_size=BATCH, seed=seed, storage_options=root.options))
    batch = next(batches)
    first, waited_s = time.perf_counter(), 0.0
    due = first
    while batch is not None:
        # A sleep that runs over shortens the next, so that the pace holds. Time spent waiting is never made up.
        due += len(batch["label"]) * ROW_BYTES / BYTES_A_SECOND
        time.sleep(max(0, due + waited_s - time.perf_counter()))
        asked = time.perf_counter()
        batch = next(batches, None)
        waited_s += time.perf_counter() - asked
    elapsed_s = time.perf_counter() - first
    return first - began, waited_s / elapsed_s, ROWS * ROW_BYTES / elapsed_s


def main(rounds=3):
    with (
        serving("tests.servers", "s3", niceness=19) as endpoint,
        serving("tests.reader.proxy", endpoint, DELAY_S, niceness=19) as proxy,
    ):
        root = fresh_root("s3", endpoint)
        write_clicks(root.store, ROWS, shard_blocks=16)
        runs = [one_epoch(root.through(proxy), seed) for seed in range(rounds)]
    for first_s, waiting, rate in runs:
        print(f"first batch after {first_s:.2f} s; then waited {waiting:.2%} at {rate / 1e6:.1f} MB/s")
    waiting = statistics.median(run[1] for run in runs)
    return verdict(f"waited {waiting:.2%} of the time, under 2%", waiting < 0.02)


if __name__ == "__main__":
    sys.exit(not main())
