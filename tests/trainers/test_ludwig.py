"""Ludwig, for real."""

import json
import re
import shutil

import pytest

from tests.tables import stored
from tests.trainers import requirements
from tests.trainers.running import EXAMPLES
from tests.trainers.tables import LABEL, PRICE, TWO_FLIGHTS, build_flights, build_sales, chance_loss, price_of, sale

pytestmark = pytest.mark.trainer


@pytest.fixture(scope="module")
def trainer(install_trainer):
    return install_trainer("ludwig", requirements.LUDWIG)


@pytest.fixture
def learn(trainer, tmp_path):
    """Trains the example, deletes the dataset, and predicts raw rows. Gives the losses and the predictions."""

    def run(data, rows, *options):
        printed = trainer.run(EXAMPLES / "ludwig_train.py", data.uri, tmp_path / "model", *options, cwd=tmp_path)
        shutil.rmtree(data.uri)
        predicted = trainer.run(EXAMPLES / "ludwig_predict.py", tmp_path / "model", json.dumps(rows), cwd=tmp_path)
        losses = [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", printed)]
        print("validation loss by epoch:", losses)
        return losses, json.loads(predicted.splitlines()[-1])

    return run


def test_the_example_learns_real_flights_and_scores_raw_rows(learn, tmp_path):
    data = build_flights(tmp_path)
    chance = chance_loss(data, "late")
    losses, predicted = learn(data, TWO_FLIGHTS, "--epochs=1")
    assert losses[0] < 0.6 * chance
    assert predicted == {"late": [True, False]}


def test_a_regression_predicts_on_the_raw_scale(learn, tmp_path):
    rows = [(40, "north"), (100, "south")]
    losses, predicted = learn(build_sales(tmp_path, PRICE), [sale(*row) for row in rows], "--epochs=30")
    assert losses[-1] < losses[0] / 10
    assert predicted["price"] == pytest.approx([price_of(*row) for row in rows], rel=0.1)


def test_the_network_gets_the_shards_values_unchanged(trainer, tmp_path):
    data = build_sales(tmp_path, LABEL)
    result = json.loads(trainer.run("-m", "tests.trainers.ludwig_job", data.uri, cwd=tmp_path).splitlines()[-1])
    fed = zip(*(result["fed"][name] for name in ("serial", "size_m2", "town", "floor")), strict=True)
    assert sorted(fed) == sorted((*row["dense"], *row["sparse"]) for row in stored(data).to_pylist())
    assert "would scale `serial` again" in result["error"]
