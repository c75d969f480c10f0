"""4,000 speech clips: the build beside lhotse's Shar export, and reading beside lhotse and loose files."""

import io
import json
import shutil
import statistics
import sys
import tarfile
import time
from pathlib import Path

import pyarrow as pa
import soundfile

import etl
from etl.storage.store import checksum
from tests.benchmarks.contest import OURS, alternate, build_command, sized, timed
from tests.benchmarks.measure import WORK, measure
from tests.benchmarks.results import ahead, at_most, verdict
from tests.benchmarks.speech_data import RATE, spec_of, speech_manifest
from tests.benchmarks.warm import warm
from tests.environments import TORCH, environment

BATCH_SECONDS = 200
SHARDS, SHAR = WORK / "speech-shards", WORK / "speech-shar"


def speech_python():
    return environment("speech", [TORCH, "lhotse", "soundfile", "transformers", "urllib3"])


def peer(job, manifest, output):
    return [speech_python(), Path(__file__).with_name("speech_peers.py"), job, manifest, output]


def work_done(name, output):
    """A checksum of each clip's samples, by its number."""
    if name == OURS:
        tables = (pa.ipc.open_file(path).read_all() for path in etl.Dataset(output).shards())
        rows = (row for table in tables for row in zip(table["row_id"], table["audio"], strict=True))
        return {number.as_py(): checksum(clip.values.to_numpy()) for number, clip in rows}
    found = {}
    for path in output.glob("recording.*.tar"):
        with tarfile.open(path) as tar:
            for member in (own for own in tar if own.name.endswith(".wav")):
                samples, _ = soundfile.read(io.BytesIO(tar.extractfile(member).read()), dtype="int16")
                found[int(Path(member.name).stem)] = checksum(samples)
    return found


def build(options):
    """It leaves what each contender wrote, for `read`."""
    output, manifest, clips = WORK / "speech-output", speech_manifest(options.clips), {}

    def contenders(source):
        return {OURS: build_command(spec_of(source, output)), "lhotse": peer("export", source, output)}

    def check(name):
        clips[name] = work_done(name, output)
        assert len(clips[name]) == options.clips
        assert clips[name] == clips[OURS]
        shutil.rmtree(kept := SHARDS if name == OURS else SHAR, ignore_errors=True)
        output.rename(kept)

    for command in contenders(speech_manifest(300)).values():
        timed(command, output)
    runs = alternate(contenders(manifest), output, options.rounds, check, ("clips", manifest))
    return ahead("Building speech", "lhotse", runs[OURS], runs["lhotse"], 1.5, options)


def our_epoch(seed):
    from etl.torch import Loader

    warm(SHARDS)
    began, samples, cells = time.perf_counter(), 0, 0
    for batch in Loader(SHARDS, max_seconds=BATCH_SECONDS, seed=seed):
        samples, cells = samples + int(batch["audio_length"].sum()), cells + batch["audio"].numel()
    return {"audio_s": samples / RATE, "seconds": time.perf_counter() - began, "padding": 1 - samples / cells}


def read(options):
    theirs = peer("read", speech_manifest(options.clips), SHAR)
    our_epoch(0)
    runs = [{"ours": our_epoch(seed), **json.loads(measure(theirs).output)} for seed in range(options.rounds)]
    assert len({round(figures["audio_s"]) for run in runs for figures in run.values()}) == 1, runs
    speed = {name: statistics.median(run[name]["audio_s"] / run[name]["seconds"] for run in runs) for name in runs[0]}
    padding = {name: statistics.median(run[name]["padding"] for run in runs) for name in runs[0]}
    for name in speed:
        print(f"{name:25}{speed[name]:9,.0f} audio s/s   padding {padding[name]:.1%}")
    lhotse = [name for name in speed if name.startswith("lhotse")]
    best, loose = max(lhotse, key=speed.get), speed["ours"] / speed["loose files, 2 workers"]
    rates = [[run[name]["audio_s"] / run[name]["seconds"] for run in runs] for name in ("ours", best)]
    padded = [[run[name]["padding"] for run in runs] for name in ("ours", best)]
    return all(
        [
            ahead("Reading speech", "lhotse", *rates, 8, options, "audio s/s"),
            at_most("Padding of speech", "lhotse", *padded, lambda ours, _: ours, "{:.1%}", 0.03, options, "%"),
            verdict(f"{loose:.1f} times loose files, at least 8", loose >= 8) or options.quick,
        ]
    )


def main():
    options = sized(__doc__, clips=(800, 4000))
    met = [build(options), read(options)]
    for folder in (SHARDS, SHAR):
        shutil.rmtree(folder)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
