"""Shuffled click rows a second into tensors, on one core, beside a bare NumPy gather of the same rows from memory.

Each run is a new process that times one epoch, after its imports. Ours starts by opening the dataset, with a warm page
cache. The gather has its rows and its permutation ready. `--loaders` adds other loaders, which get all cores.
"""

import argparse
import json
import os
import statistics
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from etl.storage.arrays import to_numpy
from etl.storage.store import Store, checksum
from tests.benchmarks.contest import FLOOR, OURS, sized
from tests.benchmarks.measure import WORK, measure
from tests.benchmarks.reader_clicks import BATCH, measured, scratch, write_clicks
from tests.benchmarks.results import ahead
from tests.benchmarks.warm import warm
from tests.environments import ROOT, TORCH, environment

GATHER = "NumPy gather"
PEERS_HOME = WORK / "reader-peers"
PEERS_SCRIPT = Path(__file__).with_name("reader_peers.py")
ENVIRONMENTS = {
    "readers": [TORCH, "datasets", "litdata", "webdataset"],
    "ray": [TORCH, "ray[data]", "aiohttp"],
    # Mosaic imports torchvision, which needs its own release of torch, and 5 GB. The quick size leaves it out.
    "mosaic": ["torch==2.14.1", "torchvision==0.29.1", "mosaicml-streaming"],
}
# Each loader, with its environment and the numbers of worker processes to try.
PEERS = {
    "datasets": ("readers", (0, 2)),
    "datasets-unshuffled-torch": ("readers", (0,)),
    "datasets-unshuffled-numpy": ("readers", (0,)),
    "litdata": ("readers", (0, 2)),
    "webdataset": ("readers", (0, 2)),
    "ray-data": ("ray", (2,)),
    "mosaic": ("mosaic", (0, 2)),
}


def one_epoch(uri):
    from etl.torch import Loader

    warm(Path(uri))
    began = time.perf_counter()
    rows = sum(len(batch["label"]) for batch in Loader(uri, batch_size=BATCH))
    return rows, time.perf_counter() - began


def one_gather(uri):
    import torch

    files = [pa.ipc.open_file(pa.memory_map(str(path))) for path in Path(uri).rglob("*.arrow")]
    blocks = [block for file in files for block in file.read_all().to_batches()]
    columns = {name: np.concatenate([to_numpy(block[name]) for block in blocks]) for name in blocks[0].schema.names}
    order, rows = np.random.default_rng(0).permutation(len(columns["label"])), 0
    began = time.perf_counter()
    for first in range(0, len(order), BATCH):
        # `take` is about three times as fast as indexing.
        batch = {name: torch.from_numpy(own.take(order[first : first + BATCH], 0)) for name, own in columns.items()}
        rows += len(batch["label"])
    return rows, time.perf_counter() - began


ONE_CORE = {OURS: one_epoch, GATHER: one_gather}


def limit(uri):
    """The seconds for only reading the shards and taking their checksums."""
    began, buffer = time.perf_counter(), memoryview(bytearray(1 << 20))
    for path in Path(uri).rglob("*.arrow"):
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                checksum(buffer[:size])
    return time.perf_counter() - began


@cache
def python_of(name):
    """An environment, with the data in the formats of its loaders. Both are made once."""
    python, ready = environment(name, ENVIRONMENTS[name]), PEERS_HOME / f"{name}.ready"
    if not ready.exists():
        measured(PEERS_SCRIPT, PEERS_HOME / "data", name, python=python)
        ready.touch()
    return python


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--loaders", action="store_true")
    options, runs = sized(__doc__, parser, rows=(2_000_000, 10_000_000), rounds=(1, 5)), {}
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(PEERS_HOME / "huggingface"))
    peers = {name: own for name, own in PEERS.items() if options.loaders and not (options.quick and name == "mosaic")}
    with scratch() as folder:
        uri = write_clicks(Store(folder), options.rows)
        for _ in range(options.rounds):
            runs.setdefault((FLOOR, 0), []).append((options.rows / min(limit(uri), limit(uri)), 0))
            for name, (home, choices) in (dict.fromkeys(ONE_CORE, (None, (0,))) | peers).items():
                for workers in choices:
                    theirs = home and [python_of(home), PEERS_SCRIPT, PEERS_HOME / "data", name, str(workers)]
                    run = measure(theirs or [sys.executable, "-m", __spec__.name, "--epoch", name, uri], cwd=ROOT)
                    rows, seconds = json.loads(run.output.splitlines()[-1])
                    assert home or rows == options.rows
                    runs.setdefault((name, workers), []).append((rows / seconds, run.peak_bytes))
    best = {}
    for (name, workers), own in runs.items():
        rates, peaks = zip(*own, strict=True)
        best[name] = max(best.get(name, 0), rate := statistics.median(rates))
        spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"{name:28}{workers} workers {rate:14,.0f} rows/s {spread:30}{max(peaks) / 2**30:5.2f} GiB")
    if fastest := max(peers, key=best.get, default=None):
        print(f"{best[OURS] / best[fastest]:.1f} times the fastest other loader, {fastest}")
    ours, gather = ([rate / 1e6 for rate, _ in runs[name, 0]] for name in (OURS, GATHER))
    return ahead("Reading clicks", GATHER, ours, gather, 1, options, "million rows/s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--epoch"]:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(json.dumps(ONE_CORE[sys.argv[2]](sys.argv[3])))
    else:
        sys.exit(not main())
