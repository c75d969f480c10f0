"""Small synthetic clips and corpora, and ways to read a built dataset back."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import soundfile

import etl

RATE = 16_000


def noise(seconds, seed=0, rate=RATE, channels=1):
    """int16 samples that are never equal for two seeds."""
    shape = (round(seconds * rate), channels) if channels > 1 else round(seconds * rate)
    return np.random.default_rng(seed).integers(-9000, 9000, shape).astype(np.int16)


def tone(seconds, hertz=440.0, rate=RATE, level=0.5):
    return (level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def save(path, samples, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return samples


def encoded(samples, rate=RATE, format="WAV", **options):
    sink = io.BytesIO()
    soundfile.write(sink, samples, rate, format=format, **options)
    return sink.getvalue()


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus(folder, durations):
    """A NeMo manifest and its clips' samples. Row `n` has the number n."""
    clips = [save(folder / f"clips/{n}.wav", noise(seconds, n)) for n, seconds in enumerate(durations)]
    rows = [
        {"audio_filepath": f"clips/{n}.wav", "duration": s, "text": f"clip {n}", "n": n}
        for n, s in enumerate(durations)
    ]
    return write_lines(folder / "manifest.json", rows), clips


def spec_of(source, output, audio=None, copies=("n",), **more):
    features = {"audio": {"type": "audio", "column": "audio_filepath", **(audio or {})}}
    features |= {name: {"type": "copy", "column": name} for name in copies}
    return {
        "source": source if isinstance(source, dict) else str(source),
        "output": str(output),
        "features": features,
        **more,
    }


def built(source, output, audio=None, copies=("n",), **more):
    etl.build(spec_of(source, output, audio, copies, **more))
    return etl.Dataset(output, storage_options=more.get("storage_options"))


def rows_of(data, key="n", split="train"):
    """Every row by its key, with the padding cut off."""
    rows = {}
    for batch in data.batches(split, batch_size=16):
        for i, name in enumerate(batch[key]):
            assert name not in rows
            rows[name] = {
                column: values[i][: batch[f"{column}_length"][i]] if f"{column}_length" in batch else values[i]
                for column, values in batch.items()
            }
    return rows


def same(stored, samples):
    return np.array_equal(stored * 32768, samples)


def rejections(data):
    return [row for path in data.rejected_files() for row in pq.read_table(path).to_pylist()]
