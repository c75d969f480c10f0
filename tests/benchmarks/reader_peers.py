"""Other loaders on click rows. This runs in the peers' environment, so it imports nothing from this project.

python reader_peers.py FOLDER              write each loader's own format
python reader_peers.py FOLDER NAME WORKERS print one epoch's rows a second
"""

import json
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

BATCH = 4096
# Loaders that work row by row get fewer rows, so that an epoch takes seconds.
ROWS = {"datasets": 1_000_000, "datasets-small": 200_000, "litdata": 200_000, "webdataset": 20_000}


@cache
def clicks():
    rng, rows = np.random.default_rng(0), max(ROWS.values())
    return {
        "dense": rng.random((rows, 13), dtype=np.float32),
        "sparse": rng.integers(0, 1000, (rows, 26), dtype=np.int32),
        "label": rng.integers(0, 2, rows),
    }


def click(number):
    return {name: values[number] if values.ndim > 1 else int(values[number]) for name, values in clicks().items()}


def write(folder):
    import datasets
    import litdata
    import pyarrow as pa
    import webdataset

    table = pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else values
            for name, values in clicks().items()
        }
    )
    for name in ("datasets", "datasets-small"):
        datasets.Dataset(table.slice(0, ROWS[name])).save_to_disk(folder / name)
    numbers = list(range(ROWS["litdata"]))
    litdata.optimize(click, numbers, str(folder / "litdata"), chunk_bytes="8MB", num_workers=2, mode="overwrite")
    (folder / "webdataset").mkdir(exist_ok=True)
    with webdataset.ShardWriter(str(folder / "webdataset" / "%d.tar"), maxcount=2500, verbose=0) as shards:
        for number in range(ROWS["webdataset"]):
            dense, sparse, label = click(number).values()
            shards.write({"__key__": str(number), "dense.npy": dense, "sparse.npy": sparse, "label.cls": label})


def as_tensors(batch):
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def opener(name, folder, workers):
    """Imports the loader, and returns a function that opens it."""
    if name == "litdata":
        import litdata

        return lambda: litdata.StreamingDataLoader(
            litdata.StreamingDataset(str(folder / name), shuffle=True), batch_size=BATCH, num_workers=workers
        )
    if name == "webdataset":
        import webdataset

        def tars():
            paths = sorted(map(str, (folder / name).iterdir()))
            rows = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(BATCH).decode()
            rows = rows.rename(dense="dense.npy", sparse="sparse.npy", label="label.cls", keep=False)
            return DataLoader(rows, batch_size=BATCH, num_workers=workers)

        return tars
    from datasets import load_from_disk

    def whole_batches():
        rows = load_from_disk(folder / "datasets-small").with_format("numpy")
        sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(rows), BATCH, drop_last=False)
        return DataLoader(rows, sampler=sampler, batch_size=None, num_workers=workers)

    return {
        "datasets": whole_batches,
        "datasets-unshuffled-torch": lambda: load_from_disk(folder / "datasets").with_format("torch").iter(BATCH),
        "datasets-unshuffled-numpy": lambda: map(
            as_tensors, load_from_disk(folder / "datasets").with_format("numpy").iter(BATCH)
        ),
    }[name]


if __name__ == "__main__":
    if len(sys.argv) == 2:
        write(Path(sys.argv[1]))
        print(json.dumps("written"))
    else:
        start = opener(sys.argv[2], Path(sys.argv[1]), int(sys.argv[3]))
        began = time.perf_counter()
        count = sum(len(batch["label"]) for batch in start())
        print(json.dumps(count / (time.perf_counter() - began)))
