"""Shuffled click rows a second into tensors: this reader on one core, other loaders on all.

Each run is a new process that times one epoch from opening the dataset, after its imports, with a warm page cache.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

from etl.storage.store import Store
from tests.benchmarks.measure import WORK
from tests.benchmarks.reader_clicks import BATCH, measured, scratch, verdict, write_clicks
from tests.environments import TORCH, environment

ROWS = 10_000_000
PEERS_HOME = WORK / "reader-peers"
PEERS_SCRIPT = Path(__file__).with_name("reader_peers.py")
# Each loader, with the numbers of worker processes to try.
PEERS = {
    "datasets": (0, 2),
    "datasets-unshuffled-torch": (0,),
    "datasets-unshuffled-numpy": (0,),
    "litdata": (0, 2),
    "webdataset": (0, 2),
}


def one_epoch(uri):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    from etl.torch import Loader

    began = time.perf_counter()
    rows = sum(len(batch["label"]) for batch in Loader(uri, batch_size=BATCH))
    assert rows == ROWS
    return rows / (time.perf_counter() - began)


def prepare_peers():
    """The peers' environment and data, made once. Returns its Python."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(PEERS_HOME / "huggingface"))
    python, ready = environment("readers", [TORCH, "datasets", "litdata", "webdataset"]), PEERS_HOME / "ready"
    if not ready.exists():
        measured(PEERS_SCRIPT, PEERS_HOME / "data", python=python)
        ready.touch()
    return python


def main(rounds=3, peers=True):
    python = prepare_peers() if peers else None
    runs = {}
    with scratch() as folder:
        uri = write_clicks(Store(folder), ROWS)
        for _ in range(rounds):
            runs.setdefault(("shard-etl", 0), []).append(measured("-m", __spec__.name, "--epoch", uri))
            for name, choices in PEERS.items() if peers else ():
                for workers in choices:
                    rate = measured(PEERS_SCRIPT, PEERS_HOME / "data", name, workers, python=python)
                    runs.setdefault((name, workers), []).append(rate)
    best = {}
    for (name, workers), rates in runs.items():
        best[name] = max(best.get(name, 0), statistics.median(rates))
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{name:28}{workers} workers {statistics.median(rates):14,.0f} rows/s ({spread})")
    ours = best.pop("shard-etl")
    met = verdict(f"{ours / 1e6:.1f}M rows/s on one core, at least 5M", ours >= 5e6)
    if peers:
        fastest = max(best, key=best.get)
        met &= verdict(f"{ours / best[fastest]:.1f} times {fastest}, at least 8", ours >= 8 * best[fastest])
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--epoch", metavar="URI", help="time one epoch in this process")
    given = parser.parse_args()
    if given.epoch:
        print(json.dumps(one_epoch(given.epoch)))
    else:
        sys.exit(not main(given.rounds, not given.no_peers))
