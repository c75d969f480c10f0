"""Real gloo jobs for test_ranks.py: `python -m tests.reader.gloo_job FOLDER`.

Ranks are forked, so that torch is imported once.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import uuid
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from etl.errors import EtlError
from etl.torch import Loader
from tests.reader.datasets import make, numbered


def launch(folder, world_size, work):
    """Run the ranks to their end, and return their exit codes."""
    meeting = f"file://{folder}/meeting-{uuid.uuid4().hex}"

    def as_rank(rank):
        def join():
            dist.init_process_group("gloo", meeting, timedelta(seconds=60), world_size, rank)

        work(folder, rank, join)

    ranks = [multiprocessing.get_context("fork").Process(target=as_rank, args=[n]) for n in range(world_size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def train(folder, rank, join):
    """The "model" counts how often it has seen each row. Without a checkpoint, a rank is killed between two saves."""
    join()
    loader, checkpoint = Loader(folder / "data", max_tokens=40), folder / "checkpoint.json"
    saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else None
    seen = torch.zeros(loader.state_dict()["dataset"]["rows"], dtype=torch.int64)
    if saved:
        loader.load_state_dict(saved["loader"])
        seen += torch.tensor(saved["seen"])
    for batch in loader:
        counts = torch.bincount(batch["id"], minlength=len(seen)) * (not batch.filler)
        dist.all_reduce(counts)
        seen += counts
        if rank == 0 and loader.step % 5 == 0:
            name = "result.json" if saved else checkpoint.name
            (folder / name).write_text(json.dumps({"loader": loader.state_dict(), "seen": seen.tolist()}))
        if not saved and rank == 1 and loader.step == 13:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def open_loaders(folder, rank, join):
    """Each rank has its own view of the store, and only that of rank 1 shows version 2 yet."""
    early = Loader(folder / "view0", batch_size=4)
    join()
    attempts = {
        "unpinned": lambda: Loader(folder / f"view{rank}", batch_size=4).version,
        "pinned apart": lambda: Loader(folder / "view1", batch_size=4, version=rank + 1),
        "one fails": lambda: Loader(folder / ("absent" if rank else "view0"), batch_size=4),
        "made early": lambda: next(iter(early)),
        "by hand": lambda: rank or len(Loader(folder / "view0", batch_size=4, rank=0, world_size=1)),
    }
    outcomes = {}
    for name, attempt in attempts.items():
        try:
            outcomes[name] = attempt()
        except EtlError as error:
            outcomes[name] = str(error)
    (folder / f"outcomes{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


def published_between(folder, rank, make_loader):
    """Rank 0 opens version 1 and publishes version 2. Only then does rank 1 open the dataset."""
    while rank and not (folder / "manifests" / "00000002.json").exists():
        time.sleep(0.01)
    loader = make_loader()
    if not rank:
        make(folder, numbered(12), version=2)
    return loader


def open_before_joining(folder, rank, join):
    """Ranks that know each other from the environment alone, as under srun."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    loader = published_between(folder / "unlaunched", rank, partial(Loader, folder / "unlaunched", batch_size=4))
    join()
    outcome = None
    for turn in range(2):
        try:
            outcome = len(list(loader)) if turn == rank else outcome
        except EtlError as error:
            outcome = str(error)
        dist.barrier()
    given = partial(Loader, folder / "given", batch_size=4, rank=rank, world_size=2)
    versions = [published_between(folder / "given", rank, given).version, given().version]
    (folder / f"unlaunched{rank}.json").write_text(json.dumps([outcome, versions]))
    dist.barrier()
    dist.destroy_process_group()


def under_torchrun(folder):
    rank, loader = int(os.environ["RANK"]), partial(Loader, folder / "torchrun", batch_size=4)
    versions = [published_between(folder / "torchrun", rank, loader).version, loader().version]
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    return versions


def torchrun(folder):
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1", "run_id": "test"}
    return elastic_launch(LaunchConfig(1, 1, 2, **meeting, max_restarts=0, start_method="fork"), under_torchrun)(folder)


if __name__ == "__main__":
    home = Path(sys.argv[1])
    codes = {
        "killed": launch(home, 2, train),
        "resumed": launch(home, 3, train),
        "opened": launch(home, 2, open_loaders),
        "unlaunched": launch(home, 2, open_before_joining),
        "torchrun": torchrun(home),
    }
    print(json.dumps(codes))
