"""4,000 speech clips: the build beside lhotse's Shar export, and reading beside lhotse and loose files.

`python -m tests.benchmarks.speech [build|read] [ROUNDS]` runs one half; `read` needs what `build` wrote.
"""

import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

from tests.benchmarks.measure import WORK, machine, measure, median
from tests.benchmarks.reader_clicks import verdict
from tests.benchmarks.speech_data import RATE, spec_of, speech_manifest
from tests.environments import TORCH, environment

CLIPS, BATCH_SECONDS = 4000, 200
OURS, SHAR = WORK / "speech-shards", WORK / "speech-shar"


def speech_python():
    return environment("speech", [TORCH, "lhotse", "soundfile", "transformers", "urllib3"])


def peer(job):
    return measure([speech_python(), Path(__file__).with_name("speech_peers.py"), job, speech_manifest(CLIPS), SHAR])


def build(rounds):
    spec = WORK / "speech.yaml"
    spec.write_text(json.dumps(spec_of(speech_manifest(CLIPS), OURS)))
    ours, theirs = [], []
    for _ in range(rounds):
        shutil.rmtree(OURS, ignore_errors=True)
        ours.append(measure([sys.executable, "-m", "etl", "build", spec, "--workers", "2", "--memory", "2GiB"]))
        shutil.rmtree(SHAR, ignore_errors=True)
        theirs.append(peer("export"))
        print(f"ours {ours[-1]}    lhotse {theirs[-1]}", flush=True)
    inner_s = statistics.median(json.loads(run.output)["seconds"] for run in theirs)
    print(f"etl build           {median(ours)}")
    print(f"lhotse Shar export  {median(theirs)}  ({inner_s:.1f} s after its imports)")
    ratio = median(theirs).seconds / median(ours).seconds
    return verdict(f"the build is {ratio:.2f} times as fast as the export, at least 1", ratio >= 1)


def our_epoch(seed):
    from etl.torch import Loader

    began, samples, cells = time.perf_counter(), 0, 0
    for batch in Loader(OURS, max_seconds=BATCH_SECONDS, seed=seed):
        samples, cells = samples + int(batch["audio_length"].sum()), cells + batch["audio"].numel()
    return {"audio_s": samples / RATE, "seconds": time.perf_counter() - began, "padding": 1 - samples / cells}


def read(rounds):
    runs = [{"ours": our_epoch(seed), **json.loads(peer("read").output)} for seed in range(rounds)]
    assert len({round(figures["audio_s"]) for run in runs for figures in run.values()}) == 1, runs
    speed = {name: statistics.median(run[name]["audio_s"] / run[name]["seconds"] for run in runs) for name in runs[0]}
    padding = {name: statistics.median(run[name]["padding"] for run in runs) for name in runs[0]}
    for name in speed:
        print(f"{name:25}{speed[name]:9,.0f} audio s/s   padding {padding[name]:.1%}")
    lhotse = [name for name in speed if name.startswith("lhotse")]
    best, loose = speed["ours"] / max(map(speed.get, lhotse)), speed["ours"] / speed["loose files, 2 workers"]
    return all(
        [
            verdict(f"{best:.1f} times lhotse's best, at least 4", best >= 4),
            verdict(f"{loose:.1f} times loose files, at least 8", loose >= 8),
            verdict("less padding than lhotse", padding["ours"] < min(map(padding.get, lhotse))),
        ]
    )


def main(half=None, rounds=3):
    # Otherwise every run would compile all of lhotse and torch again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(machine())
    return all([job(int(rounds)) for job in (build, read) if half in (None, job.__name__)])  # noqa: C419


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
