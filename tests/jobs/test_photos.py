"""docs/examples/photos: photos joined to a table, to a classifier."""

import re
from collections import Counter
from pathlib import Path

import pytest

import etl

pytestmark = pytest.mark.slow

ORACLE = Path(__file__).with_name("photos_oracle.py")


@pytest.fixture(scope="module")
def job(example, forks):
    job = example("photos", forks)
    job.environment["MODEL"] = str(job.folder / "tiny")
    job.run("generate.py")
    job.beside_transformers(ORACLE, "new")
    job.etl("build", "photos.yaml")
    return job


def test_each_photo_is_stored_once_and_each_fruit_has_its_share_of_unseen_products(job):
    data = etl.Dataset(job.folder / "datasets" / "photos")
    [train], [validation] = (data.batches(split, batch_size=1000, columns=["photo"]) for split in data.splits)
    files = [f"photos/{path.name}" for path in (job.folder / "raw" / "photos").iterdir()]
    assert (sorted([*train["photo"], *validation["photo"]]), data.rejected) == (sorted(files), {"missing image": 1})
    seen, unseen = ({int(re.search(r"\d+", path)[0]) for path in batch["photo"]} for batch in (train, validation))
    assert seen.isdisjoint(unseen)
    assert [n in (2, 3) for n in Counter(product % 8 for product in unseen).values()] == [True] * 8


def test_the_classifier_learns_from_both_and_has_the_loss_of_the_model_s_own_processor(job):
    assert int(re.search(r"(\d+)%", job.beside_transformers("train.py"))[1]) >= 90
    ours, theirs = map(float, job.beside_transformers(ORACLE, "losses").split())
    assert ours == pytest.approx(theirs, abs=1e-3)
    for grams, fruit in {150: "apple", 8: "cherry"}.items():
        assert job.beside_transformers("predict.py", "raw/photos/0-0.jpg", grams, "Spain").startswith(fruit)
