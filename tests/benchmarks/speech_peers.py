"""The speech job on loose files and on lhotse: `speech_peers.py export|read MANIFEST SHAR_FOLDER`.

It runs in an environment of its own, and prints JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

import soundfile
import torch
from lhotse import AudioSource, CutSet, Recording, SupervisionSegment
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from torch.utils.data import DataLoader
from warm import warm

RATE, BUCKETS, BATCH_SECONDS = 16_000, 30, 200


def cuts_of(rows):
    """From the manifest's own durations, which spares lhotse from opening every file twice."""
    for row in rows:
        name, samples = str(row["row_id"]), round(row["duration"] * RATE)
        cut = Recording(name, [AudioSource("file", [0], row["path"])], RATE, samples, samples / RATE).to_cut()
        cut.supervisions = [SupervisionSegment(name, name, 0, cut.duration, text=row["text"])]
        yield cut


def padded(waves):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, waves)), batch_first=True), sum(map(len, waves))


def from_files(rows):
    return padded([soundfile.read(row["path"], dtype="float32")[0] for row in rows])


class FromCuts:
    def __getitem__(self, cuts):
        return padded([cut.load_audio()[0] for cut in cuts])


def epoch(loader, folder):
    warm(folder)
    began, samples, cells = time.perf_counter(), 0, 0
    for audio, count in loader:
        samples, cells = samples + count, cells + audio.numel()
    return {"audio_s": samples / RATE, "seconds": time.perf_counter() - began, "padding": 1 - samples / cells}


def read(rows, shar):
    clips = Path(os.path.commonpath(row["path"] for row in rows))
    # With more threads, padding a batch takes longer.
    torch.set_num_threads(1)
    cuts = CutSet.from_cuts(cuts_of(rows))
    options = {"max_duration": BATCH_SECONDS, "num_buckets": BUCKETS, "shuffle": True}
    files = DynamicBucketingSampler(cuts, **options)
    # With the edges given, a sampler need not read the shards once to estimate them.
    options["duration_bins"] = files.duration_bins
    whole, halves = (
        IterableDatasetWrapper(
            FromCuts(), DynamicBucketingSampler(CutSet.from_shar(in_dir=shar, split_for_dataloading=split), **options)
        )
        for split in (False, True)
    )
    return {
        "loose files, 2 workers": epoch(
            DataLoader(rows, 32, shuffle=True, collate_fn=from_files, num_workers=2), clips
        ),
        "lhotse files, 2 workers": epoch(DataLoader(FromCuts(), None, sampler=files, num_workers=2), clips),
        "lhotse Shar, 2 workers": epoch(DataLoader(halves, None, num_workers=2), shar),
        "lhotse Shar, no workers": epoch(whole, shar),
    }


def export(rows, shar):
    CutSet.from_cuts(cuts_of(rows)).to_shar(shar, fields={"recording": "wav"}, shard_size=500, num_jobs=2)


if __name__ == "__main__":
    job, manifest, shar = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    rows = [row | {"path": str(manifest.parent / row["audio_filepath"])} for row in rows]
    print(json.dumps({"export": export, "read": read}[job](rows, shar)))
