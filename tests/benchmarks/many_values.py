"""A column of 100 million distinct values, of which a million get an id, under `--memory 2GiB`."""

import argparse
import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.benchmarks.measure import WORK, machine, measure
from tests.benchmarks.results import verdict

FILE_ROWS = 5_000_000


def spelled(numbers):
    """An odd multiplier scatters the numbers without collisions."""
    return pa.array(numbers.astype(np.uint64) * np.uint64(0x9E3779B1) % np.uint64(1 << 40)).cast(pa.string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=100_000_000)
    values, folder = parser.parse_args().values, WORK / "many-values"
    # Every hundredth value comes twice, and those must be the ones that get an id.
    repeated = np.arange(0, values, 100)
    (folder / "raw").mkdir(parents=True, exist_ok=True)
    try:
        parts = (np.arange(first, min(values, first + FILE_ROWS)) for first in range(0, values, FILE_ROWS))
        for number, part in enumerate([repeated, *parts]):
            pq.write_table(pa.table({"user": spelled(part)}), folder / "raw" / f"{number:03}.parquet")
        features = {"user": {"type": "category", "column": "user", "max_size": len(repeated)}}
        (folder / "spec.yaml").write_text(json.dumps({"source": "raw", "output": "out", "features": features}))
        run = measure([sys.executable, "-m", "etl", "build", folder / "spec.yaml", "--memory", "2GiB"])
        assert etl.Dataset(folder / "out").vocabulary("user")[3:] == sorted(spelled(repeated).to_pylist())
        print(f"{values:,} distinct values, and the right {len(repeated):,} have an id; {machine()}")
        return verdict(f"{run}: {run.peak_bytes / 2**31:.0%} of the budget, at most all", run.peak_bytes <= 2 << 30)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    sys.exit(not main())
