"""After many nightly builds: the days that a batch mixes, and the reader's start and speed, beside a single build's."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from etl.reader.batches import Batches
from tests.benchmarks.results import verdict
from tests.reader.datasets import make

BATCH, WIDTH = 256, 14
BLOCK_ROWS = (1 << 20) // (4 * WIDTH + 8)
# The rows of each day. A block holds 16,384.
HISTORIES = {
    "30 small days": [2000] * 30,
    "120 small days": [2000] * 120,
    "30 days of 3 blocks": [45_000] * 30,
    "120 uneven days": [3000, 18_000, 9000, 1000] * 30,
}


def datasets(folder, day_rows):
    """One segment for each day, and one segment of the same rows, shuffled as a build shuffles them."""
    random, days = np.random.default_rng(0), np.repeat(np.arange(len(day_rows)), day_rows)
    values = pa.FixedSizeListArray.from_arrays(random.random(len(days) * WIDTH, np.float32), WIDTH)
    table, layout = pa.table({"day": days, "x": values}), {"block_rows": BLOCK_ROWS, "shard_blocks": 64}
    nightly = make(folder / "nightly", *map(table.slice, np.cumsum([0, *day_rows]), day_rows), **layout)
    return nightly, make(folder / "fresh", table.take(random.permutation(len(days))), **layout)


def one_epoch(uri, seed, world_size):
    """The mean number of days in one rank's batch, and CPU seconds until the first batch and for the epoch."""
    began = time.process_time()
    batches = iter(Batches(uri, batch_size=BATCH, seed=seed, rank=0, world_size=world_size))
    days = [next(batches)["day"]]
    start_s = time.process_time() - began
    days += [batch["day"] for batch in batches]
    epoch_s = time.process_time() - began
    return statistics.mean(len(np.unique(own)) for own in days), start_s, epoch_s


def main(rounds=5):
    shares = []
    print(f"{'nightly / fresh':32}{'days in a batch':>18}{'first batch, CPU ms':>22}{'epoch, CPU ms':>16}")
    for name, day_rows in HISTORIES.items():
        with tempfile.TemporaryDirectory() as folder:
            uris = datasets(Path(folder), day_rows)
            for world_size in (1, 8):
                runs = [[one_epoch(uri, seed, world_size) for uri in uris] for seed in range(rounds)]
                figures = np.median(runs, axis=0).T * [[1], [1000], [1000]]
                days, start, epoch = (f"{nightly:.0f} / {fresh:.0f}" for nightly, fresh in figures)
                print(f"{f'{name}, {world_size} ranks':32}{days:>18}{start:>22}{epoch:>16}")
                shares.append(figures[0, 0] / figures[0, 1])
    return verdict(f"a batch mixes at least {min(shares):.0%} as many days, and 80% is required", min(shares) >= 0.8)


if __name__ == "__main__":
    sys.exit(not main())
