"""Each task through Trainer or TRL: the stock trainer's losses and updates, and one evaluation loss on any ranks."""

import json

import numpy as np
import pytest

from tests.text.peers import run_there

pytestmark = pytest.mark.slow
OF_TRAINER = ["text", "packed text", "classes", "tags", "T5", "Whisper", "wav2vec2"]
OF_TRL = ["SFT", "packed SFT", "DPO", "KTO", "reward"]
TASKS = [*OF_TRAINER, *OF_TRL, *(f"{name} of a fixed shape" for name in ("classes", "scores", "DPO"))]
RANKS = ["1", "3", "8"]
ROWS = 7


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    run_there("-m", "tests.trainers.tasks_job", folder)
    found = json.loads((folder / "results.json").read_text())
    assert set(found["1"]) == {*TASKS, "generated"}
    return found


def alone(results, name):
    result = results["alone"][name]
    assert "failure" not in result, result["failure"]
    return result


def stock_loss(results, task):
    """wav2vec2's is a sum over the batch, and ours is for one clip."""
    return alone(results, task)["theirs"]["metrics"]["eval_loss"] / (ROWS if task == "wav2vec2" else 1)


@pytest.mark.parametrize("task", TASKS)
def test_losses_and_updates_are_those_of_the_stock_trainer(results, task):
    ours, theirs = (alone(results, task)[side] for side in ("ours", "theirs"))
    assert ours["metrics"]["eval_loss"] == pytest.approx(stock_loss(results, task), rel=1e-4)
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4)
    assert np.abs(theirs["update"]).max() > 1e-3
    np.testing.assert_allclose(ours["update"], theirs["update"], atol=1e-6, rtol=1e-4)
    if task == "KTO":
        assert ours["metrics"]["eval_kl"] == pytest.approx(theirs["metrics"]["eval_kl"], rel=1e-4)
        assert theirs["metrics"]["eval_kl"] > 0, "the mismatched completions would have no effect"


@pytest.mark.parametrize("task", TASKS)
def test_an_evaluation_loss_is_the_same_on_1_3_and_8_ranks(results, task):
    metrics = [rank.get("metrics", rank) for count in RANKS for rank in results[count][task]]
    # KTO's loss depends on the size of its batches.
    expected = metrics[0]["eval_loss"] if task == "KTO" else stock_loss(results, task)
    assert [own["eval_loss"] for own in metrics] == pytest.approx([expected] * 12, rel=1e-5)
    if task == "KTO":
        assert [own["eval_kl"] for own in metrics] == pytest.approx([metrics[0]["eval_kl"]] * 12, rel=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_a_stand_in_has_no_weight_in_training(results, task):
    steps = [step for rank in results["8"][task] for step in rank["steps"]]
    assert {(filler, loss > 0) for filler, loss in steps} == {(True, False), (False, True)}
    assert all(loss == 0 for filler, loss in steps if filler)
    assert all(rank["finite"] for rank in results["8"][task])


def test_generation_gives_each_row_once_on_any_ranks(results):
    first, *others = (rank for count in RANKS for rank in results[count]["generated"])
    assert len(first["rows"]) == ROWS
    assert [(own["rows"], own["loss"]) for own in others] == [(first["rows"], pytest.approx(first["loss"]))] * 11


def test_packed_documents_are_apart_or_training_stops(results):
    found = alone(results, "packs")
    trained = {name: gap for name, gap in found.items() if isinstance(gap, float)}
    assert max(trained.values()) < 1e-4, trained
    assert trained.keys() >= {"Llama", "GPT-2", "gpt-oss", "OPT", "Flash"}
    assert all("`bucket` in place of `pack`" in found[name] for name in found.keys() - trained.keys())
    assert "Its conv layers carry state" in found["LFM2"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("masking", "would never run. Do its work in"),
        ("prompts too", "It trains every token"),
        ("label padding", "It pads labels with 0"),
        ("one length", "It pads to one length"),
        ("own collator", "would never run"),
        ("settings", "`packing`: Use `pack` in the spec.\n  `assistant_only_loss`"),
        ("too long", "the trainer's `max_length` is 20"),
        ("no pairs", "DPOTrainer needs a `preference` feature of chosen and rejected replies"),
        ("no labels", "SFTTrainer needs a `text` or `chat` feature"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(results, mistake, words):
    assert words in str(alone(results, "mistakes")[mistake])


@pytest.mark.parametrize("case", ["all tokens", "pairs for KTO", "unprepared"])
def test_what_means_the_same_is_accepted(results, case):
    assert alone(results, "mistakes")[case] == 2
