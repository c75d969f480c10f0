"""How much of the copy to a GPU the loader hides behind a training step. Needs a GPU.

Each round times an epoch of each loop in turn, less its first steps. No loop reads a result before its end.
"""

import statistics
import sys
import time
from itertools import cycle, islice

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from etl.storage.arrays import to_arrow
from etl.storage.store import Store
from etl.torch import Loader
from tests.benchmarks.contest import sized
from tests.benchmarks.reader_clicks import BATCH, scratch, write_clicks
from tests.reader.datasets import make

WARM_STEPS = 8
IMAGES = 128
COMPUTE, COPY, OURS, PLAIN = "compute alone", "copy alone", 'device="cuda"', 'plain .to("cuda")'


class ClickModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(1000, 32)
        hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.layers = nn.Sequential(nn.Linear(13 + 26 * 32, width), nn.ReLU(), *hidden, nn.Linear(width, 2))

    def forward(self, batch):
        return self.layers(torch.cat([batch["dense"], self.embedding(batch["sparse"]).flatten(1)], 1))


class ImageModel(nn.Module):
    """Half the layers of ViT-B/16."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 768, 16, 16), nn.Linear(768, 2)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072, 0, batch_first=True) for _ in range(6)))

    def forward(self, batch):
        return self.head(self.layers(self.patches(batch["image"]).flatten(2).transpose(1, 2)).mean(1))


def write_images(store, rows):
    """Stored as 8-bit pixels and read as float32, like an `image` feature."""
    rng = np.random.default_rng(0)
    pixels = to_arrow(rng.integers(0, 256, (rows, 3, 224, 224), dtype=np.uint8))
    scaled = {"dtype": "float32", "mean": (0.5,) * 3, "std": (0.25,) * 3}
    table = pa.table({"image": pixels, "label": rng.integers(0, 2, rows)})
    return make(store, table, changes={"image": scaled}, block_rows=8, shard_blocks=64)


def training_step(model):
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=1e-3)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(batch), batch["label"])
        loss.backward()
        optimizer.step()

    return step


def loops(uri, batch_size, step):
    """By name: a function that gives an epoch's batches, and what is done with each."""
    on_cpu, on_gpu = Loader(uri, batch_size=batch_size), Loader(uri, batch_size=batch_size, device="cuda")
    held = list(islice(Loader(uri, batch_size=batch_size), WARM_STEPS))
    resident = [batch.to("cuda") for batch in held]
    return {
        COMPUTE: (lambda: islice(cycle(resident), len(on_cpu)), step),
        COPY: (lambda: islice(cycle(held), len(on_cpu)), lambda batch: batch.to("cuda")),
        OURS: (lambda: on_gpu, step),
        PLAIN: (lambda: on_cpu, lambda batch: step(batch.to("cuda"))),
    }


def milliseconds_a_step(batches, work):
    for number, batch in enumerate(batches(), 1):
        work(batch)
        if number == WARM_STEPS:
            torch.cuda.synchronize()
            began = time.perf_counter()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began) / (number - WARM_STEPS)


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(title, contenders, rounds):
    # The first round loads the kernels and fills the allocators.
    runs = [{name: milliseconds_a_step(*loop) for name, loop in contenders.items()} for _ in range(rounds + 1)][1:]
    print(f"\n{title}: ms a step, as the median and range of {rounds} rounds")
    for name in contenders:
        print(f"  {name:20}{spread([run[name] for run in runs], '.3f')}")
    hidden = [1 - (run[OURS] - run[COMPUTE]) / run[COPY] for run in runs]
    print(f"  {'copy hidden':20}{spread(hidden, '.0%')}")
    print(f"  {'plain / ours':20}{spread([run[PLAIN] / run[OURS] for run in runs], '.2f')}", flush=True)


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and PyTorch sees none.")
    options = sized(__doc__, rounds=(1, 7), table_steps=(50, 300), image_steps=(16, 40))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with scratch() as folder:
        clicks = write_clicks(Store(f"{folder}/clicks"), options.table_steps * BATCH)
        images = write_images(Store(f"{folder}/images"), options.image_steps * IMAGES)
        jobs = {
            "4,096 click rows (0.7 MB), layers of 512": (clicks, BATCH, ClickModel(512)),
            "4,096 click rows (0.7 MB), layers of 4,096": (clicks, BATCH, ClickModel(4096)),
            "128 images (77 MB), a vision transformer": (images, IMAGES, ImageModel()),
        }
        for title, (uri, batch_size, model) in jobs.items():
            compare(title, loops(uri, batch_size, training_step(model)), options.rounds)


if __name__ == "__main__":
    main()
