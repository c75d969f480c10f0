"""Small datasets of each kind, and the rows that an export of one must hold, by way of the reader."""

import datetime
import io
import json
import tarfile
from decimal import Decimal
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import soundfile

import etl
from tests.audio.sounds import noise, save, write_lines
from tests.tables import build
from tests.text import talks

SPLIT = {"fractions": {"train": 0.8, "validation": 0.2}}
SMALL = {"block_size": "4KB", "shard_size": "16KB"}
# 1,001 / 16,000 * 16,000 is just below 1,001.
CLIP_SAMPLES = [1001, *np.random.default_rng(0).integers(800, 8000, 46).tolist(), 40_000]


def table(folder, rows=600):
    chance = np.random.default_rng(1)
    source = {
        "n": range(rows),
        "a": chance.normal(size=rows),
        "b": chance.normal(size=rows),
        "city": chance.choice(["Oslo", "Lima", "東京"], rows),
        "size": chance.choice(["S", "M"], rows),
        "y": chance.choice(["no", "yes"], rows),
        "remark": [None if n % 7 == 0 else f'row "{n}"\n' for n in range(rows)],
        "steps": pa.array([[n] * (n % 4) for n in range(rows)], pa.list_(pa.int16())),
    }
    features = {
        "dense": {"type": "number", "columns": ["a", "b"]},
        "sparse": {"type": "category", "columns": ["city", "size"]},
        "hot": {"type": "category", "column": "city", "encoding": "one_hot"},
        "label": {"type": "label", "column": "y"},
    }
    features |= {name: {"type": "copy", "column": name} for name in ("n", "remark", "steps")}
    return build(folder, features, source, split=SPLIT, **SMALL)


ODD = {
    "n": pa.array([0, 1]),
    "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Asia/Tokyo")),
    "day": pa.array([datetime.date(2024, 2, 29), None]),
    "wait": pa.array([5, None], pa.duration("ns")),
    "price": pa.array([Decimal("0.10"), None]),
    "blob": pa.array([b"\0\xff", None]),
    "count": pa.array([2**62 + 1, None]),
    "holes": pa.array([[1, None], None]),
    "gaps": pa.array([[1.5, None], None]),
    "nested": pa.array([{"k": b"\xff", "words": ["é"]}, None]),
}


def odd_types(folder):
    return build(folder, {name: {"type": "copy", "column": name} for name in ODD}, ODD)


def chat(folder, **keys):
    records = [{"messages": talk, "n": n} for n, talk in enumerate(talks.random_talks(80))]
    features = {
        "input_ids": {"type": "chat", "tokenizer": talks.write_tokenizer(folder / "tokenizer")},
        "n": {"type": "copy", "column": "n"},
    }
    return talks.built(folder, records, features, split=SPLIT, **SMALL, **keys)


def said(n):
    return f"clip {n} say" + "é" * (n % 3)


def clip(n):
    return noise(CLIP_SAMPLES[n] / 16_000, n)


def speech(folder, audio=None, features=None, count=None, **keys):
    """Clip `n` has the samples `clip(n)` and the text `said(n)`. A feature given as None is left out."""
    rows = []
    for n in range(count or len(CLIP_SAMPLES)):
        save(folder / f"clips/{n}.wav", clip(n))
        rows.append({"audio_filepath": f"clips/{n}.wav", "text": said(n), "n": n, "ids": [n % 5, 1]})
    all_features = {
        "audio": {"type": "audio", "column": "audio_filepath", **(audio or {})},
        "transcript": {"type": "text", "column": "text", "tokenizer": "characters"},
        "n": {"type": "copy", "column": "n"},
    } | (features or {})
    spec = {
        "source": str(write_lines(folder / "manifest.json", rows)),
        "output": str(folder / "out"),
        "features": {name: feature for name, feature in all_features.items() if feature},
        "block_size": "32KB",
        "shard_size": "128KB",
    }
    return etl.Dataset(etl.build(spec | keys).uri)


def bucketed_speech(folder):
    return speech(folder, split=SPLIT, bucket={"feature": "audio", "count": 4})


def batched_rows(data, split):
    """By `n`, each row as a batch of one has it, in Python's types."""
    rows = {}
    for batch in data.batches(split, batch_size=1, shuffle=False):
        row = {name: values if isinstance(values, list) else values.tolist() for name, values in batch.items()}
        rows[row["n"][0]] = {name: values[0] for name, values in row.items() if not name.endswith("_length")}
    return rows


def by_n(rows):
    found = {row["n"]: row for row in rows}
    assert len(found) == len(rows)
    return found


def samples_of(file):
    samples, rate = soundfile.read(io.BytesIO(file), dtype="int16")
    assert rate == 16_000
    return samples


def members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def tar_samples(folder):
    """Each sample's members by their endings."""
    named = [item for path in sorted(Path(folder).glob("*.tar")) for item in members(path).items()]
    grouped = [
        (key, {name.partition(".")[2]: content for name, content in own})
        for key, own in groupby(named, lambda item: item[0].partition(".")[0])
    ]
    assert len(dict(grouped)) == len(grouped)
    return [sample for _, sample in grouped]


def tar_rows(folder):
    return [
        json.loads(sample.pop("json"))
        | {
            name.rpartition(".")[0]: np.load(io.BytesIO(content)).tolist() if name.endswith(".npy") else content
            for name, content in sample.items()
        }
        for sample in tar_samples(folder)
    ]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
