"""Other loaders on click rows. This runs in the peers' environment, so it imports nothing from this project.

python reader_peers.py FOLDER ENVIRONMENT  write the format of each of its loaders
python reader_peers.py FOLDER NAME WORKERS print one epoch's rows and seconds
"""

import json
import os
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from warm import warm

BATCH = 4096
# Loaders that work row by row get fewer rows, so that an epoch takes seconds.
ROWS = {"datasets": 200_000, "litdata": 200_000, "mosaic": 200_000, "webdataset": 20_000, "ray-data": 4_000_000}
ROWS |= {"datasets-unshuffled-torch": 1_000_000, "datasets-unshuffled-numpy": 1_000_000}


def labels():
    return np.random.default_rng(1).integers(0, 2, max(ROWS.values()))


@cache
def clicks():
    rng, rows = np.random.default_rng(0), max(ROWS.values())
    return {
        "dense": rng.random((rows, 13), dtype=np.float32),
        "sparse": rng.integers(0, 1000, (rows, 26), dtype=np.int32),
        "label": labels(),
    }


def click(number):
    return {name: values[number] if values.ndim > 1 else int(values[number]) for name, values in clicks().items()}


def arrow_table():
    import pyarrow as pa

    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else values
            for name, values in clicks().items()
        }
    )


def write_ray(folder):
    import pyarrow.parquet as pq

    (folder / "ray-data").mkdir(parents=True, exist_ok=True)
    table = arrow_table()
    for first in range(0, len(table), 250_000):
        pq.write_table(table.slice(first, 250_000), folder / "ray-data" / f"{first}.parquet", compression="none")


def write_mosaic(folder):
    from streaming import MDSWriter

    columns = {"dense": "ndarray:float32:13", "sparse": "ndarray:int32:26", "label": "int"}
    with MDSWriter(out=str(folder / "mosaic"), columns=columns, size_limit="8mb", exist_ok=True) as writer:
        for number in range(ROWS["mosaic"]):
            writer.write(click(number))


def write_readers(folder):
    import datasets
    import litdata
    import webdataset

    for name, own in {"datasets": "datasets-unshuffled-torch", "datasets-small": "datasets"}.items():
        datasets.Dataset(arrow_table().slice(0, ROWS[own])).save_to_disk(folder / name)
    numbers = list(range(ROWS["litdata"]))
    litdata.optimize(click, numbers, str(folder / "litdata"), chunk_bytes="8MB", num_workers=2, mode="overwrite")
    (folder / "webdataset").mkdir(exist_ok=True)
    with webdataset.ShardWriter(str(folder / "webdataset" / "%d.tar"), maxcount=2500, verbose=0) as shards:
        for number in range(ROWS["webdataset"]):
            dense, sparse, label = click(number).values()
            shards.write({"__key__": str(number), "dense.npy": dense, "sparse.npy": sparse, "label.cls": label})


def as_tensors(batch):
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def ray_opener(folder, workers):
    """Starting Ray and its workers is not timed."""
    # With usage reporting off, Ray still asks the clouds' metadata addresses where it is, unless this file says so.
    home = folder.parent / "ray-home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Without clusters it uses loopback, and opens no socket towards a public address to learn its own.
    os.environ.update(HOME=str(home), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(num_cpus=workers, resources={"TPU": 0}, include_dashboard=False, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False

    def batches(paths=str(folder)):
        rows = ray.data.read_parquet(paths, shuffle="files")
        for table in rows.iter_batches(batch_size=BATCH, batch_format="pyarrow", local_shuffle_buffer_size=6 * BATCH):
            columns = {name: table[name].combine_chunks() for name in ("dense", "sparse")}
            arrays = {name: own.flatten().to_numpy().reshape(len(own), -1) for name, own in columns.items()}
            yield as_tensors(arrays | {"label": table["label"].to_numpy()})

    sum(1 for _ in batches(sorted(map(str, folder.iterdir()))[:workers]))
    return batches


def opener(name, folder, workers):
    """Imports the loader, and returns a function that opens it."""
    if name == "ray-data":
        return ray_opener(folder / name, workers)
    if name == "mosaic":
        from streaming import StreamingDataset

        return lambda: DataLoader(
            StreamingDataset(local=str(folder / name), shuffle=True, batch_size=BATCH), BATCH, num_workers=workers
        )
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
    folder, name = Path(sys.argv[1]), sys.argv[2]
    if len(sys.argv) == 3:
        {"readers": write_readers, "ray": write_ray, "mosaic": write_mosaic}[name](folder)
        print(json.dumps("written"))
    else:
        start, count, positives = opener(name, folder, int(sys.argv[3])), 0, 0
        for own in folder.glob("datasets*" if name.startswith("datasets") else name):
            warm(own)
        began = time.perf_counter()
        for batch in start():
            assert (batch["dense"].shape[1], batch["sparse"].shape[1]) == (13, 26)
            count, positives = count + len(batch["label"]), positives + int(batch["label"].sum())
        seconds = time.perf_counter() - began
        assert (count, positives) == (ROWS[name], labels()[:count].sum())
        print(json.dumps([count, seconds]))
