"""Reading ten sources by weight: a rank's CPU time and fetched bytes, beside an unweighted epoch of the same data."""

import sys
import tempfile
import time

import numpy as np
import pyarrow as pa

from etl.reader.batches import Batches
from tests.benchmarks.results import verdict
from tests.reader.datasets import make_sources

SOURCES = 10
# A row's bytes, and one rank's batch size.
SHAPES = {"table": (128, 4096), "packed text": (8192, 4)}


def dataset(folder, row_bytes, total_bytes):
    random, sources = np.random.default_rng(0), {}
    for number in range(SOURCES):
        rows = int(total_bytes / 3 * (2 / 3) ** number) // row_bytes
        values = pa.array(random.random(rows * row_bytes // 4, np.float32))
        sources[f"s{number}"] = [pa.table({"x": pa.FixedSizeListArray.from_arrays(values, row_bytes // 4)})]
    # Blocks shrink with the data, so that a rank's share has as many at any size.
    return make_sources(folder, sources, block_rows=max(1, total_bytes // 2048 // row_bytes), shard_blocks=64)


def one_epoch(uri, **options):
    """CPU seconds and fetched bytes of one rank."""
    began, batches = time.process_time(), Batches(uri, rank=0, **options)
    for _ in batches:
        pass
    return time.process_time() - began, batches.stats.fetched_bytes


def main(total_bytes):
    fetched = []
    print(f"{'weighted / unweighted':28}{'CPU s':>16}{'fetched MB':>16}")
    for name, (row_bytes, batch_size) in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            uri = dataset(folder, row_bytes, total_bytes)
            for world_size in (1, 8):
                options = {"batch_size": batch_size, "world_size": world_size}
                (cpu_s, size), (plain_s, plain) = one_epoch(uri, temperature=2, **options), one_epoch(uri, **options)
                times, sizes = f"{cpu_s:.2f} / {plain_s:.2f}", f"{size / 1e6:.0f} / {plain / 1e6:.0f}"
                print(f"{f'{name}, {world_size} ranks':28}{times:>16}{sizes:>16}")
                fetched.append(size / plain)
    return verdict(f"weights fetch at most {max(fetched):.2f} times the bytes, and 1.5 is allowed", max(fetched) <= 1.5)


if __name__ == "__main__":
    sys.exit(not main(64 << 20 if "--quick" in sys.argv else 2 << 30))
