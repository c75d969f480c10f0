"""The input of the wav2vec2 family: normalized samples and their mask."""

import numpy as np
import pytest

import etl
from etl.errors import InputError, SpecError
from tests.audio.sounds import noise, save, tone
from tests.inline import build_inline
from tests.text.peers import run_there

CLIPS = {
    "loud": noise(0.3, 1) / np.float32(32768),
    "quiet, off centre": tone(0.21, level=1e-4) + np.float32(0.01),
    "silent": np.zeros(800, np.float32),
    "one sample": np.float32([0.5]),
}


def built(folder, others=None, name="input_values", **options):
    for clip, samples in CLIPS.items():
        save(folder / f"in/{clip}.wav", samples, subtype="FLOAT")
    features = {name: {"type": "audio", "column": "audio", **options}, "name": {"type": "copy", "column": "name"}}
    build_inline({"source": str(folder / "in"), "output": str(folder / "out"), "features": features | (others or {})})
    return etl.Dataset(folder / "out")


def test_each_clip_is_scaled_by_its_own_samples_and_masked(tmp_path):
    data = built(tmp_path, normalize=True)
    [batch] = data.batches(batch_size=4)
    assert list(batch) == ["input_values", "attention_mask", "name"]
    for name, row, mask in zip(batch["name"], batch["input_values"], batch["attention_mask"], strict=True):
        clip = CLIPS[name].astype(np.float64)
        assert mask.tolist() == [1] * len(clip) + [0] * (len(row) - len(clip))
        np.testing.assert_allclose(row[: len(clip)], (clip - clip.mean()) / (clip.var() + 1e-7) ** 0.5, atol=1e-5)
        assert not row[len(clip) :].any()
        served = data.transform({"audio": tmp_path / f"in/{name}.wav"}, features=["input_values"])
        assert np.array_equal(served["input_values"][0], row[: len(clip)])
    with pytest.raises(InputError, match="without `normalize`"):
        etl.export(data.uri, tmp_path / "nemo", "nemo")


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"attention_mask": False}, ["input_values", "input_values_length"]),
        ({"name": "audio"}, ["audio", "audio_length"]),
        ({"name": "frames", "log_mel": True, "attention_mask": True}, ["frames", "attention_mask"]),
        (
            {"others": {"attention_mask": {"type": "copy", "column": "id"}}},
            ["input_values", "input_values_length", "attention_mask"],
        ),
    ],
)
def test_a_clip_has_a_mask_or_its_length(tmp_path, options, keys):
    [batch] = built(tmp_path, **options).batches(batch_size=4)
    assert [key for key in batch if key != "name"] == keys


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": True, "log_mel": True}, "it applies to samples"),
        ({"normalize": True, "storage": "flac"}, "stored as float32"),
        ({"attention_mask": True, "log_mel": "whisper"}, "takes no mask"),
    ],
)
def test_options_that_exclude_each_other_are_named(tmp_path, options, message):
    with pytest.raises(SpecError, match=message):
        built(tmp_path, **options)


@pytest.mark.slow
def test_a_batch_equals_the_feature_extractor_of_transformers(tmp_path):
    [batch] = built(tmp_path, normalize=True).batches(batch_size=4)
    np.savez(tmp_path / "clips.npz", *(CLIPS[name] for name in batch["name"]))
    run_there("-c", _EXTRACT, tmp_path / "clips.npz", tmp_path / "theirs.npz")
    theirs = np.load(tmp_path / "theirs.npz")
    np.testing.assert_allclose(batch["input_values"], theirs["input_values"], atol=1e-5)
    assert np.array_equal(batch["attention_mask"], theirs["attention_mask"])


_EXTRACT = """
import sys, numpy as np, transformers
extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
np.savez(sys.argv[2], **extractor(list(np.load(sys.argv[1]).values()), sampling_rate=16000, padding=True))
"""
