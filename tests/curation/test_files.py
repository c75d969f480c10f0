"""`dedup` on a column of clips or images."""

import shutil

import numpy as np
import pytest
import soundfile
from PIL import Image

import etl
from tests.curation.dedup import built, kept
from tests.inline import build_inline
from tests.tables import ROW, write

pytestmark = pytest.mark.slow

AUDIO = ROW | {"audio": {"type": "audio", "column": "audio", "sample_rate": 8000}}


def clip(path, seed):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.random.default_rng(seed).uniform(-0.5, 0.5, 800), 8000)
    return path.read_bytes()


def test_clips_are_compared_by_their_bytes_across_corpora_and_nights(tmp_path):
    for name, seed in {"a/1": 1, "a/2": 2, "a/3": 1, "b/1": 3, "b/2": 2}.items():
        clip(tmp_path / f"{name}.wav", seed)
    write(tmp_path / "a/list.parquet", {"row": [0, 1, 2], "audio": ["1.wav", "2.wav", "3.wav"]})
    write(tmp_path / "b/list.parquet", {"row": [3, 4], "audio": ["1.wav", "2.wav"], "offset": [None, None]})
    inline = [{"bytes": clip(tmp_path / "other.wav", seed), "path": "1.wav"} for seed in (3, 4)]
    write(tmp_path / "c/list.parquet", {"row": [5, 6], "audio": inline})
    sources = {name: str(tmp_path / name / "list.parquet") for name in "abc"}
    spec = {"sources": sources, "output": str(tmp_path / "out"), "features": AUDIO, "dedup": {"column": "audio"}}
    build_inline(spec)
    assert kept(etl.Dataset(spec["output"])) == [0, 1, 3, 6]
    clip(tmp_path / "b/2.wav", 4)
    build_inline(spec, allow_shrink=True)
    assert kept(etl.Dataset(spec["output"])) == [0, 1, 3, 4]


def test_segments_of_one_recording_are_no_duplicates_and_missing_files_are_rejected(tmp_path):
    clip(tmp_path / "talk.wav", 0)
    paths = ["../talk.wav"] * 4 + ["gone.wav"] * 2
    rows = {"row": list(range(6)), "audio": paths, "ms": [0, 50, 50, 0, 0, 0], "duration": [0.05] * 3 + [0.02] * 3}
    data, result = built(tmp_path, {"a": rows}, AUDIO, derive={"offset": "ms / 1000"}, dedup={"column": "audio"})
    assert (kept(data), result.accounts.rejected) == ([0, 1, 3], {"missing audio": 2})


def test_arrays_of_samples_are_compared_with_their_rate(tmp_path):
    clips = [([0.1, 0.2], 8000), ([0.1, 0.2], 4000), ([0.1, 0.3], 8000), ([0.1, 0.2], 8000)]
    audio = [{"array": array * 50, "sampling_rate": rate, "path": str(n)} for n, (array, rate) in enumerate(clips)]
    data, _ = built(tmp_path, {"a": {"row": [0, 1, 2, 3], "audio": audio}}, AUDIO, dedup={"column": "audio"})
    assert kept(data) == [0, 1, 2]


def test_images_are_compared_by_their_bytes(tmp_path):
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    shutil.copy(tmp_path / "red.png", tmp_path / "copy.png")
    rows = {"row": [0, 1, 2], "image": ["../red.png", "../copy.png", "../blue.png"]}
    features = ROW | {"image": {"type": "image", "column": "image", "size": 8}}
    assert kept(built(tmp_path, {"a": rows}, features, dedup={"column": "image"})[0]) == [0, 2]
