import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile

import etl
from etl.audio.loudness import loudness
from etl.audio.mel import Mel
from etl.errors import InputError, MissingExtraError, SpecError
from etl.features.audio.feature import Audio
from etl.features.loading import loaded_slices
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.pipeline.plan.plan import make_plan
from etl.progress import Progress
from etl.report.inspect.verify import verify
from etl.spec.load import load_spec
from etl.storage.links import Links
from tests.audio.sounds import (
    RATE,
    built,
    corpus,
    encoded,
    noise,
    rejections,
    rows_of,
    same,
    save,
    spec_of,
    tone,
    write_lines,
)

DURATIONS = [0.1, 0.15, 0.2, 0.3, 0.35, 0.5, 0.7, 0.8, 1.0, 1.5, 2.0]
BUCKETS = {"feature": "audio", "count": 4}


@pytest.fixture(scope="module")
def eleven(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("eleven"), DURATIONS)


@pytest.mark.parametrize("storage", ["pcm16", "flac"])
def test_eleven_clips_in_four_buckets_come_back_sample_for_sample(tmp_path, eleven, storage):
    manifest, clips = eleven
    data = built(manifest, tmp_path / "out", {"storage": storage}, bucket=BUCKETS)
    found = rows_of(data)
    assert [same(found[n]["audio"], clip) for n, clip in enumerate(clips)] == [True] * 11
    batches = list(data.batches(max_seconds=2, pad_to_multiple_of=160))
    assert {batch.bucket for batch in batches} == {0, 1, 2, 3}
    for batch in batches:
        assert (batch["audio"].dtype, batch["audio"].size <= 2 * RATE) == (np.float32, True)
        assert not any(row[length:].any() for row, length in zip(batch["audio"], batch["audio_length"], strict=True))
    assert verify(data).ok


@pytest.mark.parametrize("options", [{"storage": "flac"}, {"log_mel": "whisper"}], ids=str)
def test_a_decoded_column_has_the_same_entries_beside_a_ragged_one(tmp_path, eleven, options):
    spec = spec_of(eleven[0], tmp_path / "out", options)
    spec["features"]["said"] = {"type": "text", "column": "text", "tokenizer": "characters"}
    data = etl.Dataset(etl.build(spec).uri)
    [alone], [beside] = (data.batches(batch_size=11, columns=names) for names in (["audio"], ["audio", "said"]))
    assert ("audio_length" in alone) == ("storage" in options)
    assert list(beside) == [*alone, "said", "said_length"]
    assert all(np.array_equal(beside[name], entry) for name, entry in alone.items())


def test_flac_is_smaller_and_any_decoder_reads_it(tmp_path):
    samples = save(tmp_path / "in/a.wav", (tone(2) * 20_000).astype(np.int16))
    data = built(tmp_path / "in", tmp_path / "out", {"column": "audio", "storage": "flac"}, ())
    [row] = pa.ipc.open_file(data.shards()[0]).read_all()["audio"].to_pylist()
    (tmp_path / "row.flac").write_bytes(row["encoded"])
    assert np.array_equal(soundfile.read(tmp_path / "row.flac", dtype="int16")[0], samples)
    assert (row["length"], len(row["encoded"]) < samples.nbytes / 2) == (len(samples), True)


@pytest.mark.parametrize(
    "options", [{}, {"storage": "flac", "sample_rate": 8000}, {"log_mel": True}, {"log_mel": "whisper"}], ids=str
)
def test_transform_equals_the_shards_for_every_form_of_clip(tmp_path, eleven, options):
    manifest, clips = eleven
    data = built(manifest, tmp_path / "out", options | {"min_duration_s": 0.12})
    stored, path = rows_of(data)[3]["audio"], manifest.parent / "clips/3.wav"
    forms = [str(path), path, path.read_bytes(), {"bytes": path.read_bytes(), "path": None}]
    for form in [*forms, {"array": clips[3] / 32768, "sampling_rate": RATE}]:
        assert np.array_equal(data.transform({"audio_filepath": form})["audio"][0], stored)
    assert len(data.transform({"audio_filepath": encoded(noise(0.05))})["audio"]) == 1
    with pytest.raises(InputError, match=r"Row 1 .* missing audio .*gone.wav: no such file"):
        data.transform([{"audio_filepath": path}, {"audio_filepath": "gone.wav"}])
    with pytest.raises(InputError, match="mixes"):
        data.transform([{"audio_filepath": path}, {"audio_filepath": path.read_bytes()}])


def test_a_clip_is_transformed_without_its_transcript(tmp_path, eleven):
    spec = spec_of(eleven[0], tmp_path / "out")
    spec["features"]["transcript"] = {"type": "text", "tokenizer": "characters"}
    etl.build(spec)
    batch = etl.Dataset(tmp_path / "out").transform({"audio_filepath": encoded(noise(0.1))}, features=["audio"])
    assert list(batch) == ["audio", "audio_length"]


def test_log_mel_is_scaled_by_the_training_split_alone(tmp_path, eleven):
    manifest, clips = eleven
    loud = save(tmp_path / "loud.wav", tone(1), subtype="FLOAT")
    held_out = write_lines(tmp_path / "test.json", [{"audio_filepath": "loud.wav", "n": 0}])
    source = {"path": {"train": str(manifest), "test": str(held_out)}}
    data = built(source, tmp_path / "out", {"log_mel": {"n_mels": 40}}, bucket=BUCKETS)
    mel = Mel(RATE, 40, 512, 400, 160, 0, 8000)
    frames = np.concatenate([mel.log(clip / 32768) for clip in clips]).astype(np.float64)
    expected = (mel.log(loud) - frames.mean(axis=0)) / frames.std(axis=0)
    np.testing.assert_allclose(rows_of(data, split="test")[0]["audio"], expected, atol=1e-4)
    assert max(batch["audio"].shape[0] * batch["audio"].shape[1] for batch in data.batches(max_seconds=3)) <= 300


@pytest.mark.parametrize("seconds", [0.01, 1.234, 29.99, 30])
def test_the_whisper_preset_equals_its_definition(tmp_path, seconds):
    import torch

    samples = save(tmp_path / "in/a.wav", noise(seconds) // np.int16(1 + int(seconds)))
    save(tmp_path / "in/long.wav", noise(30.01))
    options = {"column": "audio", "log_mel": {"preset": "whisper", "n_mels": 128}}
    data = built(tmp_path / "in", tmp_path / "out", options, ())
    whole = torch.from_numpy(np.pad(samples / 32768, (0, 30 * RATE - len(samples))))
    power = (
        torch.stft(whole, 400, 160, window=torch.hann_window(400, dtype=torch.float64), return_complex=True)[
            :, :-1
        ].abs()
        ** 2
    )
    logs = np.log10(np.maximum(Mel.of_whisper(128).filters.T @ power.numpy(), 1e-10))
    [batch] = data.batches(batch_size=2)
    np.testing.assert_allclose(batch["audio"], (np.maximum(logs, logs.max() - 8)[None] + 4) / 4, atol=1e-5)
    assert data.rejected == {"audio too long": 1}


def test_loudness_is_levelled_but_never_clipped(tmp_path):
    click = np.concatenate([tone(1, level=0.001), np.float32([0.9]), tone(1, level=0.001)])
    for name, samples in {"quiet": tone(1, level=0.01), "loud": tone(1), "click": click, "silent": 0 * click}.items():
        save(tmp_path / f"in/{name}.wav", samples, subtype="FLOAT")
    data = built(tmp_path / "in", tmp_path / "out", {"column": "audio", "loudness_lufs": -23}, ("name",))
    found = {name: row["audio"] for name, row in rows_of(data, "name").items()}
    assert [loudness(found[name], RATE) for name in ("quiet", "loud")] == pytest.approx([-23, -23], abs=0.01)
    assert (found["click"].max(), found["silent"].any()) == (32767 / 32768, False)
    assert list(data.manifest.accounts.counters.values()) == [1, 1]


def test_filters_count_their_reasons(tmp_path, eleven):
    paced = {"transcript_column": "text", "min_characters_per_second": 6.5, "max_characters_per_second": 25}
    data = built(eleven[0], tmp_path / "out", {"min_duration_s": 0.15, "max_duration_s": 1.0, **paced})
    assert sorted(rows_of(data)) == [3, 4, 5, 6, 7]
    assert data.filtered == {
        "shorter than 0.15 s": 1,
        "more than 25 characters a second": 2,
        "fewer than 6.5 characters a second": 1,
        "longer than 1 s": 2,
    }


def test_bad_clips_are_rejected_with_path_and_reason(tmp_path):
    save(tmp_path / "good.wav", noise(1))
    save(tmp_path / "long.wav", noise(1.01))
    (tmp_path / "empty.wav").touch()
    (tmp_path / "junk.wav").write_text("junk" * 99)
    os.mkfifo(tmp_path / "pipe.wav")
    names = ["good.wav", "gone.wav", "empty.wav", "junk.wav", "long.wav", "pipe.wav", "nul\0.wav", "no://a.wav", None]
    manifest = write_lines(tmp_path / "m.json", [{"audio_filepath": name, "n": 0} for name in names])
    data = built(manifest, tmp_path / "out", {"limit_s": 1})
    found = sorted(rejections(data), key=lambda row: row["row"])
    reasons = ["missing audio", "empty audio", "undecodable audio", "audio too long", *["missing audio"] * 4]
    assert [(row["row"], row["reason"]) for row in found] == list(enumerate(reasons, 2))
    assert all(row["detail"].startswith(f"{tmp_path / name}: ") for row, name in zip(found, names[1:7], strict=False))
    assert data.rows() == 1


def test_a_replaced_or_restored_clip_is_a_changed_input(tmp_path):
    manifest, clips = corpus(tmp_path, [0.1, 0.1])
    (tmp_path / "clips/1.wav").unlink()

    def rebuilt():
        data = built(manifest, tmp_path / "out")
        return data.version, rows_of(data)

    assert [rebuilt()[0] for _ in range(2)] == [1, 1]
    save(tmp_path / "clips/1.wav", clips[1])
    assert sorted(rebuilt()[1]) == [0, 1]
    other = save(tmp_path / "clips/0.wav", noise(0.1, 99))
    version, found = rebuilt()
    assert (version, same(found[0]["audio"], other), rebuilt()[0]) == (3, True, 3)


@pytest.mark.slow
def test_many_clips_make_many_units_and_the_same_bytes_at_any_workers_and_memory(client, tmp_path):
    for n in range(20):
        save(tmp_path / f"{n}.flac", noise(0.2 + n * 0.2, n, 22_050), 22_050)
    rows = [{"audio_filepath": f"{n % 20}.flac", "text": "word " * 24, "n": n} for n in range(600)]
    manifest = write_lines(tmp_path / "m.json", rows)
    with manifest.open("a") as file:
        file.write("broken\n")
    spec = spec_of(
        manifest, tmp_path / "a", bucket=BUCKETS, shard_size="4MiB", split={"fractions": {"train": 0.9, "b": 0.1}}
    )
    spec["features"]["frames"] = {
        "type": "audio",
        "column": "audio_filepath",
        "sample_rate": 8000,
        "log_mel": {"n_mels": 8},
    }
    assert len(make_plan(load_spec(spec), DaskExecutor(client=client), Progress()).units) >= 3
    etl.build(spec, client=client)
    etl.build(spec, output=tmp_path / "b", workers=1, memory="520MiB")
    first, second = (etl.Dataset(tmp_path / name) for name in "ab")
    assert first.manifest.segments[0].shards == second.manifest.segments[0].shards
    assert sorted([*rows_of(first), *rows_of(first, split="b")]) == list(range(600))
    assert first.rejected == {"malformed JSON": 1}


def test_a_chunk_ends_when_its_clips_fill_it(tmp_path):
    save(tmp_path / "a.wav", noise(100))
    rows = pa.record_batch({"path": [str(tmp_path / "a.wav")] * 7})
    encoder = Audio(type="audio", column="path").encoder("audio", rows.schema, {})
    assert [cut[:2] for cut in loaded_slices([encoder], rows, Links())] == [(0, 3), (3, 6), (6, 7)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 8000}, "Did you mean `sample_rate`?"),
        ({"column": "n"}, "holds int64, not paths"),
        ({"offset_column": "start"}, "no column `start`"),
        ({"offset_column": "text"}, "holds string, not seconds"),
        ({"duration_column": "n"}, "applies to clips with an offset"),
        ({"max_characters_per_second": 9}, "`transcript_column`"),
        ({"transcript_column": "text"}, "it serves only"),
        ({"min_duration_s": 2, "max_duration_s": 1}, "is above the maximum"),
        ({"max_duration_s": 900}, "Raise that too"),
        ({"log_mel": "whisper", "sample_rate": 8000}, "Whisper takes 16000 Hz"),
        ({"log_mel": {"preset": "whisper", "hop_length": 100}}, "decides `hop_length`"),
        ({"log_mel": {"n_mels": 500}}, "would be empty"),
        ({"log_mel": {"fmax": 9000}}, "at most 8000 Hz"),
        ({"log_mel": True, "storage": "flac"}, "Remove `storage`"),
    ],
)
def test_faulty_options_are_named(tmp_path, eleven, options, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        built(eleven[0], tmp_path / "out", options)


def test_the_missing_extra_is_named(tmp_path, eleven, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(MissingExtraError, match=r"shard-etl\[audio\]"):
        built(eleven[0], tmp_path / "out")


@pytest.mark.slow
def test_the_example_learns_spoken_digits(tmp_path, real_data):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/spoken_digits.py"))
    etl.build(example["spec"](str(real_data / "audio/fsdd"), str(tmp_path / "out")))
    assert example["train"](etl.Dataset(tmp_path / "out"), epochs=5) > 0.85
