"""Hugging Face's Trainer, for real. Starting it takes seconds, so each process runs several jobs."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import etl
from etl.features.copy import CopyEncoder
from tests.paused import PausedBuild
from tests.tables import build, stored
from tests.text.peers import peer_python
from tests.text.talks import said, write_lines, write_tokenizer
from tests.trainers.conftest import Trainer
from tests.trainers.language import build_chats, chat_spec, logged, tiny_model, write_chats
from tests.trainers.running import EXAMPLES, two_ranks

pytestmark = pytest.mark.trainer
# It does not divide an epoch's batches, so each epoch ends with a short step.
WINDOW = 5
ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": WINDOW, "num_train_epochs": 2}
SAVING = {"save_steps": 1}
DROPOUT = {"attention_dropout": 0.1}


@pytest.fixture(scope="module")
def trainer():
    return Trainer(peer_python())


@pytest.fixture(scope="module")
def model(trainer, tmp_path_factory):
    return tiny_model(trainer, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def data(model, tmp_path_factory):
    data = build_chats(tmp_path_factory.mktemp("chats"), model, 80)
    assert data.rows("train") % 2 == data.rows("validation") % 2 == 1, "two ranks would need no stand-in"
    assert -(-data.rows("train") // 2) % WINDOW, "no step would be short"
    return data


@pytest.fixture
def jobs(trainer, model, data, tmp_path):
    """Runs jobs by name in one launch, and gives each one's results by rank."""

    def run(ranks=1, **named):
        usual = {"model": str(model), "data": data.uri}
        listing = tmp_path / f"jobs-{next(iter(named))}.json"
        listing.write_text(json.dumps([usual | {"out": str(tmp_path / name)} | job for name, job in named.items()]))
        trainer.run(*(two_ranks() if ranks == 2 else []), "-m", "tests.trainers.huggingface_job", listing)
        return {
            name: [json.loads((tmp_path / f"{name}.{rank}.json").read_text()) for rank in range(ranks)]
            for name in named
        }

    return run


def unpadded(batches):
    return Counter(tuple(token for token in row if token) for batch in batches for row in batch)


def rows_of(data, times=1):
    return unpadded([stored(data)["input_ids"].to_pylist()] * times)


def column(result, key):
    return [line[key] for line in result["log"] if key in line]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(jobs, data, tmp_path, ranks):
    batches = -(-data.rows("train") // (2 * ranks))
    updates = -(-batches // WINDOW)
    stops = [2, updates - 1, updates, updates + 1, 2 * updates]
    job = {"arguments": ACCUMULATING | SAVING, "config": DROPOUT}
    resumed = {f"from{stop}": job | {"resume": str(tmp_path / f"whole/checkpoint-{stop}")} for stop in stops}
    results = jobs(ranks, whole=job, **resumed)
    whole = results["whole"]
    assert unpadded(batch for rank in whole for batch in rank["seen"]) == rows_of(data, 2)
    assert whole[0]["steps"] == 2 * updates
    losses = column(whole[0], "loss")
    print(f"{ranks} ranks: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < 0.8 * losses[0]
    for stop in stops:
        done = stop // updates * batches + stop % updates * WINDOW
        for ours, theirs in zip(results[f"from{stop}"], whole, strict=True):
            assert ours["seen"] == theirs["seen"][done:]
            assert ours["weights"] == theirs["weights"]
            assert column(ours, "epoch")[: 2 * updates] == column(theirs, "epoch")[: 2 * updates]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_a_resume_on_other_ranks_still_trains_each_row_once_an_epoch(jobs, data, tmp_path, before, after):
    first = jobs(before, first={"arguments": ACCUMULATING | SAVING})["first"]
    job = {"arguments": ACCUMULATING, "resume": str(tmp_path / "first/checkpoint-2")}
    results = jobs(after, rest=job, limited=job | {"arguments": ACCUMULATING | {"max_steps": 40}})
    seen = [batch for rank in first for batch in rank["seen"][: 2 * WINDOW]]
    assert unpadded(seen + [batch for rank in results["rest"] for batch in rank["seen"]]) == rows_of(data, 2)
    rest = results["rest"][0]
    assert column(rest, "epoch")[-1] == 2
    # The schedule ends with the rows: its last rate is a step above zero.
    assert column(rest, "learning_rate")[-1] == pytest.approx(0.01 / rest["steps"])
    assert results["limited"][0]["steps"] == 40


def test_stand_ins_count_neither_in_training_nor_in_evaluation(jobs, data):
    plain = {"num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.5, "per_device_eval_batch_size": 1}
    job = {"odd": "evaluate", "shards": {"lanes": 2}}
    whole_epoch = plain | {"gradient_accumulation_steps": 1000, "per_device_train_batch_size": 1}
    (alone,) = jobs(alone=job | {"arguments": whole_epoch})["alone"]
    local = plain | {"per_device_train_batch_size": 1, "average_tokens_across_devices": False}
    results = jobs(
        2,
        pair=job | {"arguments": whole_epoch},
        local=job | {"arguments": local | {"logging_nan_inf_filter": False}},
        uneven=job | {"arguments": whole_epoch | {"per_device_eval_batch_size": 3}},
    )
    assert sum(rank["seen"].count([]) for rank in results["pair"]) == 1
    # One step over all rows: its gradient does not depend on how the ranks share them.
    np.testing.assert_allclose(results["pair"][0]["weights"], alone["weights"], atol=1e-6)
    assert np.isfinite([*results["local"][0]["weights"], *column(results["local"][0], "loss")]).all()
    trained = sum(int((batch["labels"] != -100).sum()) for batch in data.batches("validation", batch_size=99))
    for result in (alone, *results["pair"], *results["uneven"]):
        assert (result["metrics"]["eval_rows"], result["metrics"]["eval_labels"]) == (data.rows("validation"), trained)
        losses, tokens = zip(*result["row_losses"], strict=True)
        assert result["metrics"]["eval_loss"] == pytest.approx(np.average(losses, weights=tokens), rel=1e-5)


def test_it_trains_while_the_build_runs_and_resumes_after_it(jobs, client, model, tmp_path, monkeypatch):
    monkeypatch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_rows=120))
    write_chats(tmp_path, 100, files=10)
    spec = chat_spec(tmp_path, model)
    spec["features"]["id"] = {"type": "copy", "column": "id"}
    arguments = ACCUMULATING | SAVING | {"max_steps": 14}
    job = {"data": spec["output"], "shards": {"follow": True}, "arguments": arguments}
    with ThreadPoolExecutor(1) as pool, PausedBuild(spec, 5, stream=True) as run:
        assert 4 * WINDOW <= etl.Dataset(spec["output"], version=1).rows() < 100, "it must hold one step, and not all"
        training = pool.submit(jobs, 2, whole=job | {"signal": str(tmp_path / "stepped")})
        while not ((tmp_path / "stepped").exists() or training.done()):
            time.sleep(0.1)
        assert run.advance(1000).built
    whole = training.result()["whole"]
    assert whole[0]["steps"] == 14
    steps = [unpadded(step) for step in zip(*(rank["seen"] for rank in whole), strict=True)]
    totals = list(np.cumsum([step.total() for step in steps]))
    assert sum(steps[: totals.index(100) + 1], Counter()) == rows_of(etl.Dataset(spec["output"]))
    resumed = {f"from{stop}": job | {"resume": str(tmp_path / f"whole/checkpoint-{stop}")} for stop in (1, 5, 12)}
    for name, ranks in jobs(2, **resumed).items():
        for ours, theirs in zip(ranks, whole, strict=True):
            assert ours["seen"] == theirs["seen"][WINDOW * int(name.removeprefix("from")) :]
            assert ours["weights"] == theirs["weights"]


def test_a_classifier_gets_its_label_and_no_column_that_it_lacks(jobs, model, tmp_path):
    features = {
        "input_ids": {"type": "text", "tokenizer": str(model)},
        "label": {"type": "label", "column": "kind"},
        "note": {"type": "copy", "column": "text"},
    }
    rows = {"text": [f"{n} {'ab'[n % 2] * 4}" for n in range(200)], "kind": [n % 2 for n in range(200)]}
    data = build(tmp_path, features, rows)
    job = {"data": data.uri, "kind": "SequenceClassification", "arguments": {"num_train_epochs": 2}}
    losses = column(jobs(classifier=job)["classifier"][0], "loss")
    assert losses[-1] < 0.1 < 0.5 < losses[0]


def test_what_would_train_wrongly_is_refused(jobs, model, data, tmp_path):
    brief = {"arguments": {"max_steps": 2, "per_device_train_batch_size": 2} | SAVING}
    other = tmp_path / "other"
    write_tokenizer(other)
    definition = json.loads((other / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    packed = build_chats(tmp_path / "packs", model, 40, pack={"feature": "input_ids", "length": 256})
    foreign = {"resume": str(tmp_path / "listed/checkpoint-1")}
    results = jobs(
        listed=brief | {"odd": "list"},
        stateless=brief | foreign,
        ignoring=foreign | {"arguments": brief["arguments"] | {"ignore_data_skip": True}},
        packed=brief | {"data": packed.uri},
        elsewhere=brief | {"resume": str(tmp_path / "packed/checkpoint-1")},
        cached={"data": packed.uri, "arguments": brief["arguments"] | {"use_cache": True}},
        tokens=brief | {"data": build_chats(tmp_path / "swapped", other, 20).uri},
        collator=brief | {"odd": "collator"},
    )
    assert [results[name][0]["steps"] for name in ("listed", "ignoring", "packed")] == [2, 2, 2]
    assert results["cached"][0]["weights"] == results["packed"][0]["weights"]
    for name, words in {
        "stateless": "has no etl_loader.json",
        "elsewhere": "is from other data",
        "tokens": "built with another tokenizer",
        "collator": "would never run",
    }.items():
        assert words in results[name][0]["error"]
        assert not results[name][0]["seen"]


def test_the_example_learns_on_two_ranks_and_goes_on_with_one(trainer, model, data, tmp_path):
    command = [EXAMPLES / "huggingface_train.py", data.uri, model, tmp_path / "run", "--learning-rate=0.01"]
    trainer.run(*two_ranks(), *command)
    losses = logged(tmp_path / "run", "eval_loss")
    trainer.run(*command, "--epochs=3")
    losses += logged(tmp_path / "run", "eval_loss")
    print("validation loss by epoch:", losses)
    assert len(losses) == 3
    assert losses == sorted(losses, reverse=True)


def test_the_dpo_example_learns_on_two_ranks_and_finds_nothing_left_on_one(trainer, model, tmp_path):
    pairs = [{"chosen": said(str(n), "the end"), "rejected": said(str(n), "no")} for n in range(60)]
    write_lines(tmp_path / "pairs.jsonl", pairs)
    spec = {"source": str(tmp_path / "pairs.jsonl"), "output": str(tmp_path / "data")}
    spec["features"] = {"pair": {"type": "preference", "tokenizer": str(model)}}
    etl.build(spec | {"split": {"fractions": {"train": 0.8, "validation": 0.2}}})
    command = [EXAMPLES / "dpo_train.py", spec["output"], model, tmp_path / "run"]
    trainer.run(*two_ranks(), *command)
    losses = logged(tmp_path / "run", "eval_loss")
    print("validation loss by epoch:", losses)
    assert np.log(2) > losses[0] > losses[1] > losses[2]
    trainer.run(*command)
    # The last checkpoint was saved before the last evaluation.
    assert logged(tmp_path / "run", "eval_loss") == losses[:2]
