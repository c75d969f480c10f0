"""Batch budgets, and what `etl inspect` says of them beforehand."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from etl.cli.main import app
from etl.errors import InputError
from etl.reader.epoch.sizing import Sizing
from etl.report.inspect.forecast import forecast
from tests.audio.sounds import built, noise, save, write_lines

RATE = 4000


def dataset(folder, durations, count=8, **more):
    save(folder / "all.wav", noise(max(durations), rate=RATE), RATE)
    rows = [{"audio_filepath": "all.wav", "offset": 0, "duration": s, "n": n} for n, s in enumerate(durations)]
    bucket = {"feature": "audio", "count": count} if count else None
    return built(write_lines(folder / "m.json", rows), folder / "out", {"sample_rate": RATE}, bucket=bucket, **more)


def usual_durations():
    return np.random.default_rng(0).lognormal(-1, 0.7, 400).clip(0.05, 4).round(3).tolist()


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return dataset(
        tmp_path_factory.mktemp("skewed"), usual_durations(), split={"fractions": {"train": 0.9, "test": 0.1}}
    )


def padding(batches):
    return 1 - sum(batch["audio_length"].sum() for batch in batches) / sum(batch["audio"].size for batch in batches)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("budget", [{"max_seconds": 5}, {"batch_size": 7}, {"max_seconds": 8, "quadratic_seconds": 1}])
def test_the_forecast_is_what_the_loader_does(skewed, budget, world_size):
    told = forecast(skewed, "train", Sizing(**budget), world_size)
    ranks = [
        [skewed.batches(**budget, rank=rank, world_size=world_size, seed=seed) for rank in range(world_size)]
        for seed in range(4)
    ]
    assert told.steps == len(ranks[0][0]) == len(list(ranks[0][0]))
    assert [bucket.batch_size for bucket in told.buckets] == list(ranks[0][0].batch_sizes)
    batches = [batch for epoch in ranks for rank in epoch for batch in rank if not batch.filler]
    assert (told.padding, told.padding_is_bound) == (pytest.approx(padding(batches), abs=0.01), False)


def test_the_forecast_without_buckets_is_what_such_a_dataset_does(tmp_path, skewed):
    plain = dataset(tmp_path, usual_durations(), None, split={"fractions": {"train": 0.9, "test": 0.1}})
    told = forecast(skewed, "train", Sizing(max_seconds=8), 1)
    assert (
        told.unbucketed_steps
        == len(plain.batches(max_seconds=8))
        == forecast(plain, "train", Sizing(max_seconds=8), 1).steps
    )
    size = round(plain.rows() / told.steps)
    batches = [batch for seed in range(8) for batch in plain.batches(batch_size=size, seed=seed)]
    assert told.unbucketed_padding == pytest.approx(padding(batches), abs=0.03)


def test_other_splits_get_a_bound(skewed):
    told = forecast(skewed, "test", Sizing(batch_size=2), 1)
    assert told.padding_is_bound
    assert padding(list(skewed.batches("test", batch_size=2))) <= told.padding < 0.3


def test_inspect_shows_buckets_and_steps(skewed):
    def run(*arguments):
        return CliRunner().invoke(app, ["inspect", skewed.uri, *arguments])

    assert "hours" in run().stdout
    steps = len(skewed.batches(max_seconds=5, rank=0, world_size=2))
    assert f"{steps} steps an epoch on 2 ranks" in run("--max-seconds", "5", "--world-size", "2").stdout
    found = json.loads(run("--max-seconds", "5", "--world-size", "2", "--json").stdout)
    assert [own["steps"] for own in found["forecasts"] if own["split"] == "train"] == [steps]
    assert sum(bucket["hours"] for bucket in found["buckets"]) == pytest.approx(sum(usual_durations()) / 3600)
    for arguments in (["--max-seconds", "0.1"], ["--world-size", "2"], ["--batch-size", "2", "--world-size", "0"]):
        assert run(*arguments).exit_code == 2


def test_a_quadratic_cost_shrinks_only_long_batches(skewed):
    plain, costed = (skewed.batches(max_seconds=8, quadratic_seconds=q) for q in (None, 2))
    for batch in costed:
        rows, seconds = len(batch["audio"]), batch["audio"].shape[1] / RATE
        assert rows == 1 or rows * (seconds + seconds**2 / 2) <= 8
    assert costed.batch_sizes[0] > 0.85 * plain.batch_sizes[0]
    assert costed.batch_sizes[-2] <= 0.6 * plain.batch_sizes[-2]
    with pytest.raises(InputError, match="needs `max_seconds`"):
        skewed.batches(batch_size=2, quadratic_seconds=2)


def test_a_rare_long_clip_costs_one_step(tmp_path):
    usual, rare = (dataset(tmp_path / name, usual_durations() + more) for name, more in (("a", []), ("b", [58.0])))
    batches = list(rare.batches(max_seconds=60))
    assert len(batches) <= len(usual.batches(max_seconds=60)) + 1
    assert max(batch["audio"].size for batch in batches) <= 60 * RATE
    assert [len(batch["n"]) for batch in batches if 400 in batch["n"]] == [1]
