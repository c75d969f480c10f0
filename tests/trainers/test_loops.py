"""DDP, accelerate and Lightning on 1, 3 and 8 real ranks."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.environments import ROOT
from tests.tables import ROW, build, stored

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
RANKS = [1, 3, 8]
TRAIN, VALIDATION = 19, 7


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    count = TRAIN + VALIDATION
    a, b = np.random.default_rng(0).normal(size=(2, count))
    features = {"dense": {"type": "number", "columns": ["a", "b"]}, "label": {"type": "label", "column": "above"}}
    rows = {
        "row": range(count),
        "a": a,
        "b": b,
        "above": a > b,
        "part": ["train"] * TRAIN + ["validation"] * VALIDATION,
    }
    split = {"column": "part", "values": {"train": ["train"], "validation": ["validation"]}}
    return build(tmp_path_factory.mktemp("loops"), features | {"id": ROW["row"]}, rows, split=split)


@pytest.fixture(scope="module")
def results(data, tmp_path_factory):
    pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    folder = tmp_path_factory.mktemp("results")
    command = [sys.executable, "-m", "tests.trainers.loops_job", data.uri, folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr[-6000:]
    return {int(count): own for count, own in json.loads((folder / "results.json").read_text()).items()}


@pytest.fixture
def oracle(data):
    """The examples' model as it starts, and its loss on all validation rows at once."""
    rows = stored(data, "validation").to_pydict()
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    loss = torch.nn.functional.cross_entropy(model(torch.tensor(rows["dense"])), torch.tensor(rows["label"]))
    loss.backward()
    return model, loss.item()


@pytest.mark.parametrize("ranks", RANKS)
def test_the_validation_loss_does_not_depend_on_the_ranks(results, oracle, ranks):
    own = results[ranks]
    logged = [rank[key] for rank in own["lightning"] for key in ("validation_loss", "weighted")]
    print(f"{ranks} ranks: DDP {own['ddp'][0]}, accelerate {own['accelerate'][0]}, Lightning {logged[:2]}")
    assert [*own["ddp"][0], *own["accelerate"][0], *logged] == pytest.approx([oracle[1]] * (2 + 2 * ranks), abs=2e-6)


def test_lightning_leaves_a_stand_in_out_of_sums_and_extremes(results):
    # Each of seven real rows logs 2, and the stand-in 1.
    assert [(rank["sum"], rank["min"]) for rank in results[8]["lightning"]] == [(14, 2)] * 8


def test_lightning_gives_a_stand_in_no_gradient(results, oracle):
    # Seven ranks have a row each, and DDP averages over eight.
    bias = oracle[0].bias
    assert results[8]["lightning"][0]["bias"] == pytest.approx((bias - bias.grad * 7 / 8).tolist(), abs=1e-6)


@pytest.mark.parametrize("ranks", RANKS)
def test_accelerate_follows_its_schedule_and_gathers_each_row_once(results, ranks):
    for rank in results[ranks]["loop"]:
        assert rank["rates"] == pytest.approx([1 - step / rank["updates"] for step in range(rank["updates"])])
        assert sorted(rank["ids"]) == sorted(rank["objects"]) == list(range(TRAIN))
    assert [gradient for rank in results[ranks]["loop"] for gradient in rank["stand-ins"]] == [0] * (-TRAIN % ranks)
