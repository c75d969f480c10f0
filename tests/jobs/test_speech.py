"""docs/examples/speech: LibriSpeech and Common Voice, split by speaker, to a Whisper fine-tune."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import etl

pytestmark = pytest.mark.slow

ORACLE = Path(__file__).with_name("speech_oracle.py")


@pytest.fixture(scope="module")
def job(example, forks):
    job = example("speech", forks)
    job.run("generate.py")
    job.etl("build", "speech.yaml")
    return job


@pytest.fixture(scope="module")
def data(job):
    return etl.Dataset(job.folder / "datasets" / "speech")


@pytest.fixture(scope="module")
def clips(job):
    """By path: the speaker and the transcript of each good clip, as the corpora's own files have them."""
    found, raw = {}, job.folder / "raw"
    for file in raw.glob("librispeech/*/*/*.trans.txt"):
        for name, _, text in (line.partition(" ") for line in file.read_text().splitlines()):
            found[file.with_name(f"{name}.flac")] = name.partition("-")[0], text.lower()
    for row in csv.DictReader((raw / "common_voice" / "validated.tsv").read_text().splitlines(), delimiter="\t"):
        if (path := raw / "common_voice" / "clips" / row["path"]).stat().st_size and row["down_votes"] == "0":
            found[path] = row["client_id"], row["sentence"]
    return found


def said(data, batch):
    texts = (data.decode("labels", row).removesuffix("<|endoftext|>").rpartition("|>")[2] for row in batch["labels"])
    return list(zip(batch["speaker"], texts, strict=True))


def test_each_good_clip_is_stored_once_and_no_speaker_is_in_two_splits(data, clips):
    train, validation = (said(data, *data.batches(split, batch_size=100)) for split in ("train", "validation"))
    assert Counter(train + validation) == Counter(clips.values())
    assert dict(train).keys().isdisjoint(dict(validation))
    assert 2 <= len(dict(validation)) <= 7


def test_the_fine_tune_has_the_loss_of_whisper_s_own_processor_and_serves_what_was_stored(job, data, clips):
    job.beside_transformers(ORACLE, "new")
    job.beside_transformers("train.py", "--model", "tiny", "--learning-rate", 0.05)
    log = json.loads((job.folder / "models" / "whisper" / "trainer_state.json").read_text())["log_history"]
    first, *_, last = (entry["eval_loss"] for entry in log if "eval_loss" in entry)
    [batch] = data.batches("validation", batch_size=100)
    paths = [str(next(path for path, own in clips.items() if own == row)) for row in said(data, batch)]
    texts = json.dumps({path: clips[Path(path)][1] for path in paths})
    assert last == pytest.approx(float(job.beside_transformers(ORACLE, "loss", texts)), abs=1e-3)
    assert last < first / 2

    served = etl.Preprocessor(job.folder / "models/whisper/fitted").transform([{"audio": path} for path in paths])
    np.testing.assert_array_equal(served["input_features"], batch["input_features"])
    lines = job.beside_transformers("transcribe.py", *paths[:2]).splitlines()
    assert [line.partition("\t")[0] for line in lines] == paths[:2]
