"""Real NeMo CTC models, trained from shards and from an export of them."""

import json
import zlib

import numpy as np
import pytest
import sentencepiece

import etl
from tests.audio.sounds import RATE, save, tone, write_lines
from tests.trainers.export_requirements import NEMO

pytestmark = pytest.mark.trainer

PITCHES = {"a": 300, "b": 700, "c": 1500, "d": 2800, " ": 5000}
CLIPS = 200
# As in nemo_jobs.py.
SECONDS = 12


def utterance(n):
    """Each letter is a tone."""
    chance = np.random.default_rng(n)
    text = " ".join("".join(chance.choice(list("abcd"), chance.integers(1, 4))) for _ in range(chance.integers(1, 5)))
    pause = np.zeros(RATE // 25)
    wave = np.concatenate([own for char in text for own in (pause, tone(chance.uniform(0.06, 0.1), PITCHES[char]))])
    return text, (wave * 20_000 + chance.normal(0, 200, len(wave))).astype(np.int16)


def spec(folder, output, **more):
    features = {
        "audio": {"type": "audio", "column": "audio_filepath"},
        "transcript": {"type": "text", "column": "text", "tokenizer": "characters"},
        "n": {"type": "copy", "column": "n"},
    }
    place = {"source": str(folder / "manifest.json"), "output": str(folder / output)}
    return place | {"features": features, "split": {"fractions": {"train": 0.85, "validation": 0.15}}} | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("nemo"), []
    for n in range(CLIPS):
        text, samples = utterance(n)
        save(folder / f"clips/{n}.wav", samples)
        rows.append({"audio_filepath": f"clips/{n}.wav", "text": text, "n": n})
    write_lines(folder / "manifest.json", rows)
    etl.build(spec(folder, "out", bucket={"feature": "audio", "count": 3}))
    (folder / "tokenizer").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row["text"] for row in rows),
        model_prefix=folder / "tokenizer/tokenizer",
        vocab_size=12,
        minloglevel=2,
    )
    (folder / "tokenizer/vocab.txt").write_text("")
    return folder


@pytest.fixture(scope="module")
def run(install_trainer, folder):
    nemo = install_trainer("nemo", NEMO)

    def run(job):
        nemo.run("-m", "tests.trainers.nemo_jobs", job, folder)
        return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{job}-*.json"))]

    return run


def source_clips(folder, split):
    numbers = [n for batch in etl.Dataset(folder / "out").batches(split, batch_size=CLIPS) for n in batch["n"]]
    return sorted([zlib.crc32(samples), text] for text, samples in map(utterance, numbers))


def clips_in(batches):
    return sorted(clip for batch in batches for clip in batch)


def steps_of(folder, ranks=1):
    return len(etl.Dataset(folder / "out").batches(max_seconds=SECONDS, rank=0, world_size=ranks))


def falls(losses):
    return np.mean(losses[-10:]) < np.mean(losses[:5]) / 2


def test_a_model_learns_to_transcribe_under_max_epochs_and_max_steps(run, folder):
    [found], steps = run("train"), steps_of(folder)
    for name, taken in (("epochs", 12 * steps), ("steps", 50), ("subword", 50)):
        seen = found[name]
        print(name, seen["losses"][0], seen["losses"][-1], seen["wer"])
        assert len(seen["train"]) == seen["planned"] == taken
        assert falls(seen["losses"])
        assert clips_in(seen["train"][:steps]) == clips_in(seen["train"][steps : 2 * steps])
        assert clips_in(seen["train"][:steps]) == source_clips(folder, "train")
        assert seen["train"][:steps] != seen["train"][steps : 2 * steps]
        assert clips_in(seen["validation"]) == source_clips(folder, "validation")
    assert found["epochs"]["wer"] < 0.1
    assert sum(heard == utterance(n)[0] for n, heard in enumerate(found["heard"])) >= 7
    assert found["accumulated"]["planned"] == 2 * -(-steps // 4)


def test_a_resumed_run_is_the_run_that_was_not_cut_off(run):
    [found] = run("resume")
    for name in ("epochs", "steps"):
        for place in ("within", "last step", "between"):
            before, after = found[f"{name} {place}"]
            assert 0 < len(before["train"]) < len(found[name]["train"])
            assert before["train"] + after["train"] == found[name]["train"], (name, place)
            for key in ("losses", "rates"):
                assert before[key] + after[key] == pytest.approx(found[name][key], rel=1e-4), (name, place, key)


def test_two_ranks_share_each_epoch(run, folder):
    (first, second), steps = run("ranks"), steps_of(folder, 2)
    assert len(first["train"]) == len(second["train"]) == first["planned"] == 2 * steps
    assert clips_in(first["train"][:steps] + second["train"][:steps]) == source_clips(folder, "train")
    assert clips_in(first["validation"] + second["validation"]) == source_clips(folder, "validation")


def test_an_evaluation_is_the_same_on_1_3_and_8_ranks(run, folder):
    # The clips have one length, since NeMo's model hears a clip's padding.
    splits, rows = ["train", "validation", "test"], []
    for n in range(7):
        text, samples = utterance(n)
        save(folder / f"even/{n}.wav", np.resize(samples, RATE))
        rows += [{"audio_filepath": f"even/{n}.wav", "text": text, "n": n, "part": split} for split in splits]
    write_lines(folder / "seven.json", rows)
    by_part = {"column": "part", "values": {split: [split] for split in splits}}
    etl.build(spec(folder, "seven", source=str(folder / "seven.json"), split=by_part))
    [found] = run("evaluations")
    losses, tokens = np.transpose(found["clips"][0])
    for case, divisor in (("mean_batch", 7), ("mean_volume", tokens.sum()), ("fixed shape", 7)):
        ranks = [rank for count in "138" for rank in found[count][case]]
        print(case, losses.sum() / divisor, [found[count][case][0] for count in "138"])
        for kind in ("val", "test"):
            assert [rank[f"{kind}_loss"] for rank in ranks] == pytest.approx([losses.sum() / divisor] * 12, rel=1e-5)
            assert [rank[f"{kind}_wer"] for rank in ranks] == pytest.approx([ranks[0]["val_wer"]] * 12)
        assert all(rank["finite"] for rank in ranks)


def test_nemos_own_loaders_read_an_export_with_the_settings_that_it_prints(run, folder, client):
    options = {"to": "nemo", "max_seconds": SECONDS, "file_size": "512KiB", "client": client}
    etl.export(folder / "out", folder / "tars", **options)
    etl.export(etl.build(spec(folder, "plain")).uri, folder / "flat", audio_format="wav", **options)
    [found] = run("exported")
    for name in ("buckets", "flat"):
        assert clips_in(found[name]["train"]) == source_clips(folder, "train")
    for name in ("buckets", "flat", "lhotse"):
        assert clips_in(found[name]["validation"]) == source_clips(folder, "validation")
    assert clips_in(found["lhotse once"]) == source_clips(folder, "train")
    assert falls(found["lhotse"]["losses"])


def test_two_ranks_share_an_export(run, folder):
    etl.export(folder / "out", folder / "shared", "nemo", max_seconds=SECONDS, world_size=2)
    first, second = run("exported_ranks")
    assert len(first["train"]) == len(second["train"])
    assert clips_in(first["train"] + second["train"]) == source_clips(folder, "train")
