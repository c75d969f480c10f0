"""What runs on the hosts: `python -m tests.hosts.jobs NAME ARGUMENTS`. Each answers in lines of JSON."""

import json
import sys
from collections import Counter
from datetime import datetime, timedelta


def say(value):
    print(json.dumps(value), flush=True)


def upload(folder, uri):
    import s3fs

    s3fs.S3FileSystem().put(folder, uri, recursive=True)


def download(uri, folder):
    import s3fs

    s3fs.S3FileSystem().get(uri, folder, recursive=True)


def watch(scheduler):
    """For each line that it is sent: by name, how many tasks each worker is running, and how many it has ended."""
    import distributed

    def workers(dask_scheduler):
        ended = dask_scheduler.plugins["ended"].counts
        return {own.name: [len(own.processing), ended[own.address]] for own in dask_scheduler.workers.values()}

    class Ended(distributed.SchedulerPlugin):
        name = "ended"

        def __init__(self):
            self.counts = Counter()

        def transition(self, key, start, finish, *_, worker=None, **__):
            self.counts[worker] += (start, finish) == ("processing", "memory")

    with distributed.Client(scheduler, timeout=300) as client:
        client.register_plugin(Ended())
        for _ in sys.stdin:
            say(client.run_on_scheduler(workers))


def build(scheduler):
    """Build each spec that it is sent. It names each step, and waits for a line before it goes on."""
    import etl
    from etl.progress import Progress
    from etl.sources import units

    units.UNIT_FILES = 1

    class Steps(Progress):
        def begin(self, step, total, unit):
            self.note(step)
            say(step)
            input()

        def note(self, text):
            print(f"{datetime.now():%T} {text}", file=sys.stderr, flush=True)

    for line in sys.stdin:
        say(etl.build(json.loads(line), scheduler=scheduler, progress=Steps()).version)


def train(uri):
    """One rank of an epoch, under torchrun."""
    import torch
    import torch.distributed as dist

    from etl.torch import Loader

    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    rows, losses = [], []
    for batch in Loader(uri, "train", batch_size=64):
        loss = torch.nn.functional.mse_loss(model(batch["dense"]).flatten(), batch["spend"].flatten())
        loss.backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.1 * weights.grad
        model.zero_grad()
        losses.append(loss.item())
        rows += [] if batch.filler else batch["row"].tolist()
    say({"rows": rows, "losses": losses, "weights": model.module.weight.tolist()})
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
