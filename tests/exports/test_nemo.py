"""NeMo's tars and manifests, read without NeMo. tests/trainers has them read with it."""

import json
import math

import numpy as np
import pytest
from ruamel.yaml import YAML

import etl
from tests.audio.sounds import noise, save, write_lines
from tests.exports import samples
from tests.exports.samples import batched_rows, by_n, members, samples_of
from tests.text.talks import write_tokenizer


def entries_of(folder):
    """The entries of a folder's manifest, checked against its tars and their own manifests."""
    entries = [json.loads(line) for line in (folder / "tarred_audio_manifest.json").read_text("ascii").splitlines()]
    for number in range(len(list(folder.glob("*.tar")))):
        own = [entry for entry in entries if entry["shard_id"] == number]
        lines = (folder / f"sharded_manifests/manifest_{number}.json").read_text().splitlines()
        assert list(map(json.loads, lines)) == own
        files = members(folder / f"audio_{number}.tar")
        assert list(files) == [entry["audio_filepath"] for entry in own]
        for entry in own:
            entry["samples"] = samples_of(files[entry["audio_filepath"]])
    return entries


@pytest.mark.parametrize(("ranks", "kept"), [(1, 4), (2, 3), (12, 2)])
def test_every_clip_is_in_a_tar_of_its_bucket_with_its_text(speech, tmp_path, ranks, kept):
    result = etl.export(speech, tmp_path, "nemo", world_size=ranks, file_size="40KB", max_seconds=3)
    folders = sorted((tmp_path / "train").iterdir())
    buckets = [entries_of(folder) for folder in folders]
    # Buckets with fewer clips than there are ranks join a neighbour.
    assert [folder.name for folder in folders] == [f"bucket{n + 1}" for n in range(kept)]
    assert all(len(list(folder.glob("*.tar"))) % ranks == 0 for folder in folders)
    bounds = [pick(entry["duration"] for entry in own) for own in buckets for pick in (min, max)]
    assert bounds == sorted(bounds)
    found = {"train": [entry for own in buckets for entry in own], "validation": entries_of(tmp_path / "validation")}
    for split, entries in found.items():
        assert by_n(entries).keys() == batched_rows(speech, split).keys()
        assert len({entry["audio_filepath"] for entry in entries}) == result.splits[split].rows == len(entries)
        for entry in entries:
            assert np.array_equal(entry["samples"], samples.clip(entry["n"]))
            assert int(entry["duration"] * 16_000) == len(entry["samples"])
            assert entry["text"] == samples.said(entry["n"])

    assert result.settings == (tmp_path / "nemo.yaml").read_text()
    settings = YAML(typ="safe").load(result.settings)
    assert settings["export_dir"] == str(tmp_path)
    assert settings["model"]["labels"] == speech.vocabulary("transcript")[3:]
    sizes = settings["model"]["train_ds"]["bucketing_batch_size"]
    for size, longest in zip(sizes, bounds[1::2], strict=True):
        assert int(3 / longest) / min(2, ranks) <= size <= int(3 / longest)
    fewest, most = (
        sum(math.ceil(rounded(len(own) / ranks) / size) for own, size in zip(buckets, sizes, strict=True))
        for rounded in (math.floor, math.ceil)
    )
    assert settings["trainer"]["limit_train_batches"] == fewest
    assert any("more batches" in note for note in result.notes) == (fewest < most)


def test_ranks_that_cannot_have_equal_batches_are_limited_and_told(tmp_path):
    data = samples.speech(tmp_path, count=3)
    result = etl.export(data, tmp_path / "tars", "nemo", world_size=2, max_seconds=0.01)
    assert "limit_train_batches: 1\n" in result.settings
    assert "up to 1 more batches" in result.notes[0]


def test_text_is_decoded_without_special_tokens_and_any_character_can_be_a_label(tmp_path):
    text = 'n y "$\\\u2028\x85🙂#:'
    save(tmp_path / "a.wav", noise(1))
    row = {"audio_filepath": "a.wav", "text": text, "offset": 0.5, "duration": 0.25}
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    features = {
        "audio": {"type": "audio", "column": "audio_filepath"},
        "letters": {"type": "text", "tokenizer": "characters", "bos": True, "eos": True},
        "pieces": {"type": "text", "tokenizer": tokenizer, "bos": True, "eos": True},
        **{name: {"type": "copy", "column": name} for name in ("text", "offset")},
    }
    source = write_lines(tmp_path / "manifest.json", [row])
    uri = etl.build({"source": str(source), "output": str(tmp_path / "out"), "features": features}).uri
    with pytest.raises(etl.InputError, match="Name one with --text: `letters`, `pieces`"):
        etl.export(uri, tmp_path / "none", "nemo")
    for name in ("text", "pieces", "letters"):
        result = etl.export(uri, tmp_path / name, "nemo", text=name)
        [entry] = entries_of(tmp_path / name / "train")
        assert (entry["text"], entry["duration"], entry["source_offset"]) == (text, 0.25, 0.5)
        assert "offset" not in entry
    assert sorted(YAML(typ="safe").load(result.settings)["model"]["labels"]) == sorted(set(text))
    assert "no place for `pieces`" in result.notes[0]
    assert "`offset` is `source_offset`" in result.notes[-1]


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        ({"audio": {"log_mel": True}}, {}, "`audio` holds log-mel frames"),
        ({"features": {"transcript": None}}, {}, "needs each clip's transcript"),
        ({"features": {"transcript": {"type": "text", "column": "ids"}}}, {}, "has ids but no tokenizer"),
        ({}, {"world_size": 3}, "each of 3 ranks needs a tar, and there are 2"),
        ({}, {"text": "transcrip"}, "Did you mean `transcript`"),
        ({}, {"audio": "n"}, "no feature `n` that holds audio"),
    ],
)
def test_speech_that_does_not_fit_is_refused_with_the_reason(tmp_path, build, options, message):
    data = samples.speech(tmp_path, count=2, **build)
    with pytest.raises(etl.InputError, match=message):
        etl.export(data, tmp_path / "new" / "tars", "nemo", **options)
    assert not (tmp_path / "new").exists()


def test_the_unknown_token_of_a_bare_tokenizer_is_marked(tmp_path):
    model = {"type": "WordLevel", "vocab": {"[UNK]": 0, "clip": 1, "say": 2}, "unk_token": "[UNK]"}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (tmp_path / "words.json").write_text(json.dumps(definition))
    feature = {"type": "text", "column": "text", "tokenizer": str(tmp_path / "words.json")}
    data = samples.speech(tmp_path, features={"transcript": feature}, count=1)
    etl.export(data, tmp_path / "nemo", "nemo")
    assert [entry["text"] for entry in entries_of(tmp_path / "nemo/train")] == ["clip \ufffd say"]


def test_pieces_of_transcripts_are_refused(tmp_path):
    feature = {"type": "text", "column": "text", "tokenizer": "characters", "max_length": 5, "too_long": "split"}
    data = samples.speech(tmp_path, features={"transcript": feature}, count=3)
    with pytest.raises(etl.InputError, match="has cut `transcript` into pieces"):
        etl.export(data, tmp_path / "nemo", "nemo")
