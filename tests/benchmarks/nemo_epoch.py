"""An epoch of a small NeMo CTC model from loose files, from NeMo's tarred and bucketed loaders, and from our Loader.

The tars are our export of the same shards, so the classic loader has our buckets and batch sizes. NeMo's loaders run
with and without worker processes, and on FLAC and WAV. All take turns in one process, after one uncounted round.
`python -m tests.benchmarks.nemo_epoch [CLIPS] [ROUNDS]`. The environment is kept, in out/environments/nemo.
"""

import json
import os
import statistics
import subprocess
import sys

import etl
from tests.benchmarks.measure import WORK, machine
from tests.benchmarks.results import verdict
from tests.benchmarks.speech_data import spec_of, speech_manifest
from tests.environments import ROOT, environment
from tests.trainers.conftest import QUIET
from tests.trainers.export_requirements import NEMO

# What an average batch of 32 clips holds.
BUCKETS, SECONDS = 15, 200
OURS = "our Loader"


def main(clips=1000, rounds=3):
    print(machine())
    python, manifest = environment("nemo", NEMO), speech_manifest(int(clips))
    data = etl.Dataset(etl.build(spec_of(manifest, WORK / f"nemo-{clips}" / "shards", BUCKETS)).uri)
    folder = WORK / f"nemo-{clips}" / f"version-{data.version}"
    for audio_format in ("flac", "wav"):
        etl.export(data, folder / audio_format, "nemo", audio_format=audio_format, max_seconds=SECONDS)
    results = folder / "results.json"
    # The trainer gets every core, as it would from a user.
    variables = {name: value for name, value in QUIET.items() if name != "OMP_NUM_THREADS"}
    command = [python, "-m", "tests.benchmarks.nemo_epoch_peers", manifest, data.uri, folder, SECONDS, rounds, results]
    print(f"NeMo's output, with each epoch's time, goes to {folder / 'log.txt'}", flush=True)
    with (folder / "log.txt").open("w") as log:
        subprocess.run(
            list(map(str, command)), cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log, check=True
        )

    seconds = {}
    for name, runs in json.loads(results.read_text()).items():
        assert {run["clips"] for run in runs} == {int(clips)}, (name, runs)
        seconds[name], last = statistics.median(run["seconds"] for run in runs), runs[-1]
        each = " ".join(f"{run['seconds']:.1f}" for run in runs)
        print(f"{name:38}{seconds[name]:6.1f} s  {last['steps']:4} steps  {last['padding']:6.1%} padding  ({each})")
    ours = seconds.pop(OURS)
    best = min(seconds, key=seconds.get)
    return verdict(f"{OURS} is {seconds[best] / ours:.2f} times as fast as the next, {best}", ours < seconds[best])


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
