"""The speech workload: FLAC clips whose lengths are log-normal, mostly short with a tail to a minute."""

import json
import string
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import soundfile

from tests.benchmarks.measure import WORK

RATE = 16_000


def spec_of(manifest, output, buckets=30, **more):
    features = {
        "audio": {"type": "audio", "column": "audio_filepath", "sample_rate": RATE},
        "transcript": {"type": "text", "column": "text", "tokenizer": "characters"},
        "row_id": {"type": "copy", "column": "row_id"},
    }
    bucket = {"feature": "audio", "count": buckets} if buckets else None
    return {"source": str(manifest), "output": str(output), "features": features, "bucket": bucket, **more}


def speech_manifest(clips):
    """Written on first use. A smaller set is the start of a larger one, and shares its files."""
    manifest = WORK / "speech" / f"manifest-{clips}.jsonl"
    if not manifest.exists():
        with ThreadPoolExecutor(2) as pool:
            rows = list(pool.map(partial(_clip, manifest.parent), range(clips)))
        manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return manifest


def _clip(folder, number):
    random = np.random.default_rng(number)
    count = int(RATE * min(60.0, max(0.5, random.lognormal(1.5, 0.8))))
    words = ["".join(random.choice(list(string.ascii_lowercase), 5)) for _ in range(1 + count // 6400)]
    path = folder / f"clips/{number // 1000}/{number}.flac"
    if not path.exists():
        turns = np.arange(count, dtype=np.float32) * np.float32(2 * np.pi / RATE)
        syllables = np.sin(turns * int(random.integers(90, 250))) * np.sin(turns * 3) ** 2
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = syllables / 5 + random.standard_normal(count, np.float32) / 100
        soundfile.write(path.with_suffix(".part"), samples, RATE, format="FLAC")
        path.with_suffix(".part").rename(path)
    name = str(path.relative_to(folder))
    return {"audio_filepath": name, "duration": count / RATE, "text": " ".join(words), "row_id": number}
