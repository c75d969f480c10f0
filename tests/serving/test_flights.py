"""The example of `make etl`, on two months of its flights."""

import re
import runpy
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import etl
from tests.environments import ROOT
from tests.inline import build_inline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("flights")
    example = shutil.copytree(ROOT / "docs/examples/flights", folder / "docs/examples/flights")

    def run(script, path):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", [script, str(folder / path)])
            runpy.run_path(str(example / script))

    run("to_parquet.py", "out/raw/new-york")
    for month in {*range(1, 13)} - {6, 7}:
        shutil.rmtree(folder / f"out/raw/new-york/flights/month={month}")
    build_inline(example / "flights.yaml")
    run.out = folder / "out"
    return run


def test_the_joins_improve_the_model(run, capsys):
    run("train.py", "out/flights")
    alone, joined = map(float, re.findall(r"^  (0\.\d+)", capsys.readouterr().out, re.M))
    assert 0.6 < alone < joined - 0.02


def test_a_flight_sees_only_what_was_known_an_hour_before_it_was_due(run):
    raw, data = run.out / "raw/new-york", etl.Dataset(run.out / "flights")
    flights, weather = pl.read_parquet(raw / "flights"), pl.read_parquet(raw / "weather.parquet")
    planes, [stored] = pl.read_parquet(raw / "planes.parquet"), data.batches("validation", batch_size=1 << 20)
    left = pl.col("time_hour") + pl.duration(minutes=pl.col("minute") + pl.col("dep_delay"))
    for flight in flights.filter(month=7, day=28).drop_nulls("late").sample(5, seed=0).to_dicts():
        now = flight["time_hour"] + timedelta(minutes=flight["minute"] - 60)
        known = {
            "departures": flights.filter(left < now),
            "weather": weather.filter(pl.col("time_hour") + timedelta(hours=1) <= now),
            "planes": planes,
        }
        served = data.transform(flight, tables=known)
        assert np.all([(stored[name] == served[name]).all(axis=1) for name in ("numbers", "joined")], axis=0).any()
