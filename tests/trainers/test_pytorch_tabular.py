"""PyTorch Tabular, for real."""

import json
import re
import shutil

import pytest

from tests.tables import stored
from tests.trainers import requirements
from tests.trainers.running import EXAMPLES, two_ranks
from tests.trainers.tables import LABEL, PRICE, TWO_FLIGHTS, build_flights, build_sales, chance_loss, price_of, sale

pytestmark = pytest.mark.trainer


@pytest.fixture(scope="module")
def trainer(install_trainer):
    return install_trainer("pytorch-tabular", requirements.PYTORCH_TABULAR)


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    return build_sales(tmp_path_factory.mktemp("sales"), LABEL)


@pytest.fixture
def run(trainer, tmp_path):
    """The JSON that a script prints last. It runs in a folder of its own, where PyTorch Tabular leaves files."""
    return lambda *arguments: json.loads(trainer.run(*arguments, cwd=tmp_path).splitlines()[-1])


JOB = ("-m", "tests.trainers.tabular_job")


def serials(data):
    return sorted(row[0] for row in stored(data)["dense"].to_pylist())


def test_the_example_learns_real_flights_and_scores_raw_rows_without_the_dataset(trainer, run, tmp_path):
    data = build_flights(tmp_path)
    printed = trainer.run(EXAMPLES / "tabular_train.py", data.uri, tmp_path / "run", "--epochs=1", cwd=tmp_path)
    loss, chance = float(re.search(r"validation loss: (.+)", printed)[1]), chance_loss(data, "late")
    print(f"validation loss {loss:.3f}, against {chance:.3f} by chance")
    assert loss < 0.6 * chance
    shutil.rmtree(data.uri)
    late, early = run(EXAMPLES / "tabular_predict.py", tmp_path / "run/model", json.dumps(TWO_FLIGHTS))
    assert (late["late_prediction"], early["late_prediction"]) == (True, False)
    assert late["late_True_probability"] > 0.9


@pytest.mark.parametrize("saved_at", ["mid-epoch", "the last step"])
def test_a_crashed_run_goes_on_with_the_very_next_batch(run, sales, tmp_path, saved_at):
    steps = -(-sales.rows("train") // 64)
    saved = 7 if saved_at == "mid-epoch" else steps
    result = run(*JOB, "resume", sales.uri, tmp_path, saved)
    whole, first, second = result["seen"]
    assert sorted(serial for batch in whole for serial in batch) == sorted(serials(sales) * 3)
    assert first[:saved] + second == whole
    assert result["weights"][0] == result["weights"][1]


def test_two_ranks_share_an_epoch(run, sales, tmp_path):
    seen = run(*two_ranks(), *JOB, "ranks", sales.uri, tmp_path / "run")
    assert sorted(serial for rank in seen for batch in rank for serial in batch) == serials(sales)


def test_the_validation_loss_is_the_same_on_1_3_and_8_ranks(run, sales):
    found = run(*JOB, "evaluations", sales.uri)
    print({count: ranks[0] for count, ranks in found.items()})
    whole = found["1"][0][1]
    assert [loss for ranks in found.values() for loss, _ in ranks] == pytest.approx([whole] * 12, rel=1e-5)


def test_a_regression_predicts_on_the_raw_scale(run, tmp_path):
    data = build_sales(tmp_path, LABEL | PRICE)
    losses = run(*JOB, "regression", data.uri, tmp_path / "raw", tmp_path / "model")
    print(losses)
    assert max(losses.values()) < 0.05
    rows = [(40, "north"), (100, "south")]
    predicted = run(EXAMPLES / "tabular_predict.py", tmp_path / "model", json.dumps([sale(*row) for row in rows]))
    assert [row["price_prediction"] for row in predicted] == pytest.approx([price_of(*row) for row in rows], rel=0.1)


def test_other_families_learn_and_a_wrong_task_is_refused(run, sales):
    result = run(*JOB, "families", sales.uri)
    print(result)
    assert max(result["losses"].values()) < chance_loss(sales, "label") / 2
    assert "targets are for classification" in result["error"]
