"""An epoch of a small classifier from loose files, shards and bucketed shards, on a disk and 50 ms away.

The model convolves the waveform, and its class is the transcript's first letter.

The remote store is MinIO, or moto where that is absent, behind a proxy. moto and the proxy run at low priority, since
they stand for other machines. Loose files get two DataLoader workers, each of which fetches a batch's clips side by
side. Shards are 8 MiB, since moto copies a whole object to serve any range of it.
`python -m tests.benchmarks.speech_epoch [local|remote] [ROUNDS]` runs one half.
"""

import io
import json
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import soundfile
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import etl
from etl.storage.store import Store
from etl.torch import Loader
from tests.benchmarks.measure import WORK, machine
from tests.benchmarks.results import verdict
from tests.benchmarks.speech_data import spec_of, speech_manifest
from tests.flows.services import s3_server
from tests.servers import fresh_root, serving

CLIPS, BATCH, DELAY_S, HOP = 500, 32, 0.05, 320
# What an average batch of 32 clips holds.
BATCH_SECONDS = 200


def classifier(symbols, width=48):
    """A learned filter bank and two convolutions, at 50 frames a second."""
    hidden = [layer for _ in range(2) for layer in (nn.Conv1d(width, width, 5, padding=2), nn.ReLU())]
    return nn.Sequential(nn.Conv1d(1, width, HOP, HOP), nn.ReLU(), *hidden, nn.Conv1d(width, symbols, 1))


def epoch(make_loader, symbols):
    torch.manual_seed(0)
    model = classifier(symbols)
    optimizer = torch.optim.Adam(model.parameters())
    began, rows = time.perf_counter(), 0
    for batch in make_loader():
        scores, frames = model(batch["audio"][:, None]), batch["audio_length"][:, None] // HOP
        pooled = (scores * (torch.arange(scores.shape[2]) < frames)[:, None]).sum(2) / frames
        loss = nn.functional.cross_entropy(pooled, batch["transcript"][:, 0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows += len(batch["audio"])
    assert rows == CLIPS
    assert loss.isfinite()
    return time.perf_counter() - began


def loose_loader(store, rows, characters):
    def collate(chosen):
        with ThreadPoolExecutor(1 if store.is_local else BATCH) as pool:
            files = list(pool.map(store.read, [row["audio_filepath"] for row in chosen]))
        waves = [torch.from_numpy(soundfile.read(io.BytesIO(file), dtype="float32")[0]) for file in files]
        texts = [torch.tensor([characters.index(char) for char in row["text"]]) for row in chosen]
        batch = {}
        for name, values in (("audio", waves), ("transcript", texts)):
            batch |= {
                name: pad_sequence(values, batch_first=True),
                f"{name}_length": torch.tensor(list(map(len, values))),
            }
        return batch

    return torch.utils.data.DataLoader(rows, BATCH, shuffle=True, collate_fn=collate, num_workers=2)


def compare(place, stores, rows, characters, rounds):
    loose, plain, bucketed = stores
    loaders = {
        "loose files": lambda: loose_loader(loose, rows, characters),
        "shards": lambda: Loader(plain.root, batch_size=BATCH, storage_options=plain.options),
        "bucketed shards": lambda: Loader(bucketed.root, max_seconds=BATCH_SECONDS, storage_options=bucketed.options),
    }
    runs = []
    for _ in range(rounds):
        runs.append({name: round(epoch(make, len(characters)), 2) for name, make in loaders.items()})
        print(place, runs[-1], flush=True)
    seconds = {name: statistics.median(run[name] for run in runs) for name in loaders}
    for name, taken in seconds.items():
        print(f"{place:7}{name:17}{taken:6.1f} s")
    unbucketed = seconds["loose files"] / seconds["shards"]
    gain = min(seconds["loose files"], seconds["shards"]) / seconds["bucketed shards"]
    first = verdict(f"shards are {unbucketed:.2f} times as fast as loose files, at least 1", unbucketed >= 1)
    return verdict(f"bucketed shards are {gain:.2f} times as fast as either, at least 2", gain >= 2) and first


def uploaded(store, paths, root):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: root.store.write(path, store.read(path)), paths))
    return root


def main(half=None, rounds=3):
    print(machine())
    manifest = speech_manifest(CLIPS)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    stores = [Store(manifest.parent), Store(WORK / "speech-epoch-plain"), Store(WORK / "speech-epoch-bucketed")]
    for store, buckets in zip(stores[1:], (None, 15), strict=True):
        etl.build(spec_of(manifest, store.root, buckets, shard_size="8MiB"))
    characters = etl.Dataset(stores[1].root).vocabulary("transcript")
    passed = half == "remote" or compare("local", stores, rows, characters, int(rounds))
    if half != "local":
        with ExitStack() as stack:
            print("The store is", "MinIO" if shutil.which("minio") else "moto")
            endpoint = stack.enter_context(s3_server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            proxy = stack.enter_context(serving("tests.reader.proxy", endpoint, DELAY_S, niceness=19))
            paths = [[row["audio_filepath"] for row in rows], *(store.files() for store in stores[1:])]
            roots = [uploaded(*pair, fresh_root("s3", endpoint)) for pair in zip(stores, paths, strict=True)]
            passed &= compare("remote", [root.through(proxy).store for root in roots], rows, characters, int(rounds))
    return passed


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
